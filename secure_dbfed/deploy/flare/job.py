"""The one job there is. It holds no setting, so a site can compare all of it with its own copy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secure_dbfed.storage import to_json

TASK = "message"
CONTROLLER = "secure_dbfed.deploy.flare.controller.RunController"
EXECUTOR = "secure_dbfed.deploy.flare.executor.RunExecutor"

# Sites pull their tasks. FLARE's two seconds between pulls would be added to every message, and
# pulling without a pause keeps a core busy. So a site pulls when the coordinator nudges it.
NUDGE = "secure-dbfed.nudge"
PAUSE_SECONDS = 0.01

FILES: dict[str, Any] = {
    "config/config_fed_server.json": {
        "format_version": 2,
        "server": {"task_request_interval": PAUSE_SECONDS},
        "workflows": [{"id": "run", "path": CONTROLLER}],
    },
    "config/config_fed_client.json": {
        "format_version": 2,
        "executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR}}],
    },
}
# Added on the way. They are checked, and never run.
_SIGNATURES = {".__nvfl_sig.json", ".__nvfl_submitter.crt"}


def write_job(folder: Path, sites: Sequence[str]) -> Path:
    meta = {
        "name": "secure-dbfed",
        "deploy_map": {"app": ["server", *sites]},
        "min_clients": len(sites),
        "mandatory_clients": list(sites),
    }
    (folder / "app" / "config").mkdir(parents=True, exist_ok=True)
    (folder / "meta.json").write_text(to_json(meta))
    for name, content in FILES.items():
        (folder / "app" / name).write_text(to_json(content))
    return folder


def fault_in(files: dict[str, bytes]) -> str | None:
    """Why these files, by their paths in the app, are not the job."""
    signatures = {f"{folder}{name}" for folder in ("", "config/") for name in _SIGNATURES}
    if files.keys() - signatures != FILES.keys():
        return "it holds other files than the secure-dbfed job, and a site runs only installed code"
    if any(files[name] != to_json(content).encode() for name, content in FILES.items()):
        return "it names other classes or settings than the secure-dbfed job"
    return None
