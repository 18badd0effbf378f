"""The class that the job names at the coordinator. It drives the run over FLARE."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nvflare.apis.controller_spec import Task, TaskCompletionStatus
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable

from secure_dbfed.deploy.coordinator import (
    JobSettings,
    RegroupError,
    SilenceError,
    coordinate,
    pause,
)
from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare.job import NUDGE, TASK
from secure_dbfed.deploy.flare.workspace import EVENTS, JOB_SETTINGS, SITE_IS_BACK
from secure_dbfed.deploy.messages import Message
from secure_dbfed.errors import SecureDbfedError, listing
from secure_dbfed.federation.messages import SitesNeededError

_BRIEF_SECONDS, _LOOK_SECONDS = 10, 0.2


class _JobLostError(SilenceError):
    """The job ended under the run, which a new job can take up."""


@dataclass
class _FlareChannel:
    controller: Any
    job_settings: JobSettings
    fl_ctx: Any
    abort_signal: Any
    sites_listen: bool = False  # for nudges, which they do once they have had a task

    @property
    def sites(self) -> Sequence[str]:
        return self.job_settings.sites

    def is_anyone_back(self) -> bool:
        return SITE_IS_BACK.exists()

    def broadcast(
        self, request: Message, sites: Sequence[str], *, briefly: bool = False
    ) -> dict[str, Message]:
        sites = list(sites)
        seconds = _BRIEF_SECONDS if briefly else self.job_settings.step_seconds
        replies: dict[str, Message] = {}
        heard = threading.Semaphore(0)

        def keep(client_task: Any, fl_ctx: Any) -> None:
            result, client_task.result = client_task.result, None  # FLARE keeps old tasks a while
            if result.get_return_code() == ReturnCode.OK:
                replies[client_task.client.name] = Message(result["head"], result["body"])
            heard.release()

        task = Task(TASK, Shareable(request._asdict()), timeout=seconds, result_received_cb=keep)
        self.controller.broadcast(task, self.fl_ctx, sites, len(sites), 0)
        if self.sites_listen:
            engine = self.fl_ctx.get_engine()
            engine.send_aux_request(sites, NUDGE, Shareable(), 0, self.fl_ctx, optional=True)
        self.sites_listen = True
        communicator = self.controller.communicator
        while task.completion_status is None and not self.abort_signal.triggered:
            if heard.acquire(timeout=_LOOK_SECONDS):  # FLARE itself looks too seldom
                communicator.check_tasks()
        communicator.wait_for_task(task, self.abort_signal)
        task.data.clear()
        if silent := [site for site in sites if site not in replies]:
            if task.completion_status != TaskCompletionStatus.TIMEOUT:
                raise _JobLostError(f"{listing(silent)} left the job")
            raise SilenceError(
                f"{listing(silent)} did not answer within {seconds} s. If a round takes longer "
                "there, raise --step-timeout.",
                silent,
            )
        return {site: replies.pop(site) for site in sites}


class RunController(Controller):  # type: ignore[misc]
    def start_controller(self, fl_ctx: Any) -> None:
        pass

    def stop_controller(self, fl_ctx: Any) -> None:
        pass

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        def tell(event: Event) -> None:
            EventFile(EVENTS).tell(event.model_copy(update={"job": fl_ctx.get_job_id()}))

        job_settings = JobSettings.model_validate_json(JOB_SETTINGS.read_bytes())
        tell(Event(kind="started"))
        channel = _FlareChannel(self, job_settings, fl_ctx, abort_signal)
        if job_settings.pause:
            pause(channel, job_settings.pause)
            return
        try:
            coordinate(channel, job_settings.offer, tell)
        except _JobLostError as error:
            tell(Event(kind="broken", text=str(error)))
        except RegroupError as error:
            tell(Event(kind="regrouping", text=str(error)))
        except SilenceError as error:
            tell(Event(kind="stalled", text=str(error), sites=error.sites))
        except SitesNeededError as error:
            tell(Event(kind="needs", text=str(error), sites=error.sites))
        except Exception as error:
            if not isinstance(error, SecureDbfedError):
                self.logger.exception("The run failed")
            tell(Event.of_failure(error))
