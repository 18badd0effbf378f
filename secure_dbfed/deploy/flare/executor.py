"""The class that the job names at a site. It takes no argument, so the job chooses nothing."""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.shareable import Shareable
from nvflare.private.fed.client.client_runner import _TASK_CHECK_RESULT_OK

from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare.job import NUDGE
from secure_dbfed.deploy.flare.process import importing, keep_pandas_from_arrow
from secure_dbfed.deploy.flare.workspace import EVENTS, JOB_SETTINGS
from secure_dbfed.deploy.messages import Done, Message, OtherVersionError, Pause

if TYPE_CHECKING:
    from secure_dbfed.deploy.participant import Participant

_SECONDS_WITHOUT_NUDGE = _SECONDS_OF_TRUST = 1.0


class RunExecutor(Executor):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._participant: Participant | None = None
        self._nudged = threading.Event()
        self._heard: float | None = None  # when the task came, until its answer is first sent

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        request, self._heard = Message(shareable["head"], shareable["body"]), time.monotonic()
        if self._participant is None and (pause := _pause_in(request)):
            kind: Literal["dismissed", "paused"] = "dismissed" if pause.for_good else "paused"
            EventFile(EVENTS).tell(Event(kind=kind, text=pause.reason[:2000]))
            return Shareable(Message.of(Done())._asdict())
        self._participant = self._participant or _participant()
        return Shareable(self._participant.answer(request)._asdict())

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(NUDGE, self._nudge)
            runner = fl_ctx.get_prop(FLContextKey.RUNNER)
            runner._check_task_once = partial(self._check_connection, runner._check_task_once)
        elif event_type == EventType.BEFORE_PULL_TASK:
            self._nudged.wait(_SECONDS_WITHOUT_NUDGE)
            self._nudged.clear()

    def _check_connection(self, check: Any, *arguments: Any) -> Any:
        """FLARE tries the connection before every answer, which one that just worked is spared."""
        heard, self._heard = self._heard, None
        is_fresh = heard is not None and time.monotonic() - heard < _SECONDS_OF_TRUST
        return _TASK_CHECK_RESULT_OK if is_fresh else check(*arguments)

    def _nudge(self, topic: str, request: Any, fl_ctx: Any) -> Any:
        self._nudged.set()
        return Shareable()


def _pause_in(request: Message) -> Pause | None:
    """A pause comes in a job of its own, which need not load torch."""
    with suppress(OtherVersionError, ValueError, LookupError, TypeError):  # a participant refuses
        if isinstance(content := request.content(), Pause):
            return content
    return None


def _participant() -> "Participant":
    """Made at the first task: torch takes longer to load than FLARE gives a job to start."""
    with importing():
        keep_pandas_from_arrow()
        from secure_dbfed.deploy.participant import Participant
        from secure_dbfed.deploy.site_settings import SiteSettings

    site_settings = SiteSettings.model_validate_json(JOB_SETTINGS.read_bytes())
    return Participant(site_settings, EventFile(EVENTS).with_room().tell)
