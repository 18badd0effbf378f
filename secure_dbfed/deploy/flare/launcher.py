"""Starts a job's process through our entry point, which FLARE's own launcher would pass by."""

import shlex
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.job_launcher_spec import JobProcessArgs
from nvflare.app_common.job_launcher.process_launcher import ProcessJobLauncher
from nvflare.utils.job_launcher_utils import get_client_job_args, get_server_job_args

from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare.process import command
from secure_dbfed.deploy.flare.workspace import EVENTS


class Launcher(ProcessJobLauncher):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._previous: Any = None

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == EventType.SYSTEM_START:
            EventFile(EVENTS).tell(Event(kind="connected"))
        elif event_type == EventType.JOB_COMPLETED:  # by now the server has been told
            EventFile(EVENTS).tell(Event(kind="ended"))

    def launch_job(self, job_meta: dict[str, Any], fl_ctx: Any) -> Any:
        # An aborted job may still be in its round, and hold the run folder.
        if self._previous is not None and self._previous.adapter.poll() is None:
            self._previous.terminate()
        self._previous = super().launch_job(job_meta, fl_ctx)
        return self._previous

    def get_command(self, job_meta: dict[str, Any], fl_ctx: Any) -> str:
        """Quoted, since FLARE's own command breaks on a path with a space."""
        given = fl_ctx.get_prop(FLContextKey.JOB_PROCESS_ARGS)
        module = given[JobProcessArgs.EXE_MODULE][1]
        names = get_client_job_args if ".client." in module else get_server_job_args
        wanted = names(include_exe_module=False, include_set_options=False)
        arguments = [str(word) for name in wanted for word in given.get(name, ())]
        flag, options = given[JobProcessArgs.OPTIONS]
        return shlex.join(command(module, *arguments, flag, *options.split()))
