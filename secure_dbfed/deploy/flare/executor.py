"""The class that the job names at a site. It takes no argument, so the job chooses nothing."""

from typing import TYPE_CHECKING, Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.shareable import Shareable

from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare.workspace import BRIEF, EVENTS
from secure_dbfed.deploy.messages import Message

if TYPE_CHECKING:
    from secure_dbfed.deploy.participant import Participant


class RunExecutor(Executor):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._tell = EventFile(EVENTS).tell
        self._participant: Participant | None = None

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        if self._participant is None:  # torch takes longer to load than FLARE gives a job to start
            from secure_dbfed.deploy.holdings import Holdings
            from secure_dbfed.deploy.participant import Participant

            holdings = Holdings.model_validate_json(BRIEF.read_bytes())
            self._participant = Participant(holdings, self._tell)
        reply = self._participant.answer(Message(shareable["head"], shareable["body"]))
        return Shareable(reply._asdict())

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.END_RUN:
            self._tell(Event(kind="ended"))
