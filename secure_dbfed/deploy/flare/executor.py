"""The class that the job names at a site. It takes no argument, so the job chooses nothing."""

import threading
from typing import TYPE_CHECKING, Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.shareable import Shareable

from secure_dbfed.deploy.events import EventFile
from secure_dbfed.deploy.flare.job import NUDGE
from secure_dbfed.deploy.flare.workspace import EVENTS, JOB_SETTINGS
from secure_dbfed.deploy.messages import Message

if TYPE_CHECKING:
    from secure_dbfed.deploy.participant import Participant

_SECONDS_WITHOUT_NUDGE = 1.0


class RunExecutor(Executor):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._participant: Participant | None = None
        self._nudged = threading.Event()

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        self._participant = self._participant or _participant()
        reply = self._participant.answer(Message(shareable["head"], shareable["body"]))
        return Shareable(reply._asdict())

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(NUDGE, self._nudge)
        elif event_type == EventType.BEFORE_PULL_TASK:
            self._nudged.wait(_SECONDS_WITHOUT_NUDGE)
            self._nudged.clear()

    def _nudge(self, topic: str, request: Any, fl_ctx: Any) -> Any:
        self._nudged.set()
        return Shareable()


def _participant() -> "Participant":
    """Made at the first task: torch takes longer to load than FLARE gives a job to start."""
    from secure_dbfed.deploy.participant import Participant
    from secure_dbfed.deploy.site_settings import SiteSettings

    return Participant(
        SiteSettings.model_validate_json(JOB_SETTINGS.read_bytes()), EventFile(EVENTS).tell
    )
