"""FLARE's folders and configuration, written by each party for itself at every start."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from secure_dbfed.aggregation.parameters import MOST_CLIENTS
from secure_dbfed.deploy import kit as names
from secure_dbfed.deploy.events import EventFile
from secure_dbfed.deploy.flare.job import CONTROLLER, EXECUTOR
from secure_dbfed.deploy.kit import ADMIN, COORDINATOR, Kit
from secure_dbfed.disk_space import errors_for
from secure_dbfed.storage import Document, to_json, write_atomically

# FLARE's processes run in the workspace. A job's id cannot name any of these.
JOB_SETTINGS = Path("job_settings.json")
EVENTS = Path("events.jsonl")
SITE_IS_BACK = Path("site_is_back.flag")  # asks the coordinator's job to end after a round

_PROJECT = "secure-dbfed"
_OURS = "secure_dbfed.deploy.flare"
_STORAGE = "nvflare.app_common.storages.filesystem_storage.FilesystemStorage"
_LAUNCHER = {"id": "launcher", "path": f"{_OURS}.launcher.Launcher"}
_TLS = {"ssl_root_cert": "rootCA.pem", "connection_security": "mtls"}
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {"root": {"level": "WARNING", "handlers": ["console"]}},
}
_RIGHTS = {"submit_job": "any", "manage_job": "any", "view": "any"}
_DENIED = {"byoc": "none", "shell_commands": "none", "operate": "none"}


def events_of(kit: Kit) -> EventFile:
    return EventFile(kit.work / EVENTS)


def change_job(kit: Kit, job_settings: Document) -> None:
    """For the next job that is submitted."""
    (kit.work / SITE_IS_BACK).unlink(missing_ok=True)
    write_atomically(kit.work / JOB_SETTINGS, job_settings.model_dump_json())


def ask_to_regroup(kit: Kit) -> None:
    with errors_for(kit.work / SITE_IS_BACK):
        (kit.work / SITE_IS_BACK).touch()


def prepare_site(kit: Kit, job_settings: Document) -> None:
    server = {"name": _PROJECT, "service": _service(kit.address), "identity": COORDINATOR}
    own = {"ssl_private_key": "client.key", "ssl_cert": "client.crt", **_TLS}
    resources = {
        "class_allow_list": [EXECUTOR],
        "allow_log_streaming": False,
        "app_validator": {"path": f"{_OURS}.hardening.OnlyOurJob"},
        "client": {"retry_timeout": 30},
        "components": [
            _LAUNCHER,
            {
                "id": "resource_manager",
                "path": "nvflare.app_common.resource_managers.list_resource_manager."
                "ListResourceManager",
                "args": {"resources": {}},
            },
        ],
    }
    start = {"servers": [server], "client": own | {"fqsn": kit.card.name, "is_leaf": True}}
    _prepare(kit, "client", job_settings, start, resources)


def prepare_coordinator(kit: Kit, job_settings: Document) -> None:
    """FLARE listens on loopback alone if that is the host, and otherwise on every interface."""
    server = {
        "name": _PROJECT,
        "service": _service(kit.address),
        "admin_port": kit.card.port,
        "ssl_private_key": "server.key",
        "ssl_cert": "server.crt",
        **_TLS,
    }
    snapshots = {"root_dir": str(kit.work / "snapshots"), "uri_root": "/"}
    resources = {
        "class_allow_list": [CONTROLLER],
        "servers": [{"admin_storage": "transfer", "max_num_clients": MOST_CLIENTS}],
        "snapshot_persistor": {
            "path": "nvflare.app_common.state_persistors.storage_state_persistor."
            "StorageStatePersistor",
            "args": {"uri_root": "/", "storage": {"path": _STORAGE, "args": snapshots}},
        },
        "components": [
            _LAUNCHER,
            {"id": "job_store", "path": _STORAGE},
            {
                "id": "job_scheduler",
                "path": "nvflare.app_common.job_schedulers.job_scheduler.DefaultJobScheduler",
                # A job that was aborted takes a while to leave its place.
                "args": {"max_jobs": 8, "min_schedule_interval": 1, "max_schedule_interval": 4},
            },
            {
                "id": "job_manager",
                "path": "nvflare.apis.impl.job_def_manager.SimpleJobDefManager",
                "args": {"uri_root": str(kit.work / "jobs"), "job_store_id": "job_store"},
            },
        ],
    }
    _prepare(kit, "server", job_settings, {"servers": [server]}, resources)
    _prepare_admin(kit)


def _prepare_admin(kit: Kit) -> None:
    admin = {
        "project_name": _PROJECT,
        "username": ADMIN,
        "server_identity": COORDINATOR,
        "scheme": "http",
        "host": kit.as_seen_by_itself.card.host,
        "port": kit.card.port,
        "connection_security": "mtls",
        "uid_source": "user_input",
        "with_file_transfer": True,
        "upload_dir": "transfer",
        "download_dir": "transfer",
        "client_key": "client.key",
        "client_cert": "client.crt",
        "ca_cert": "rootCA.pem",
    }
    folder = kit.work / "admin"
    documents = {"startup/fed_admin.json": {"format_version": 1, "admin": admin}}
    _write(folder, documents | {"local/resources.json": {"format_version": 1, "admin": {}}})
    _copy_identity(kit, folder, "client", names.ADMIN_CERTIFICATE, names.ADMIN_KEY)


def _service(address: str) -> dict[str, str]:
    return {"target": address, "scheme": "http"}  # a WebSocket, inside TLS


def _prepare(
    kit: Kit, role: str, job_settings: Document, start: dict[str, Any], resources: dict[str, Any]
) -> None:
    if kit.work.exists():
        shutil.rmtree(kit.work)
    kit.work.mkdir(mode=0o700)
    version = {"format_version": 2}
    permissions = {"project_admin": _RIGHTS | _DENIED if role == "client" else "any"}
    documents = {
        f"startup/fed_{role}.json": version | start,
        "local/resources.json": version | {"class_list_enforcement_mode": "enforce"} | resources,
        "local/authorization.json": {"format_version": "1.0", "permissions": permissions},
        "local/log_config.json": _LOGGING,
        str(JOB_SETTINGS): job_settings.model_dump(mode="json"),
    }
    _write(kit.work, documents)
    _copy_identity(kit, kit.work, role, names.CERTIFICATE, names.PRIVATE_KEY)


def _write(folder: Path, documents: Mapping[str, Any]) -> None:
    for name, content in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with errors_for(folder / name):
            (folder / name).write_text(to_json(content))


def _copy_identity(kit: Kit, folder: Path, stem: str, certificate: str, key: str) -> None:
    copies = {names.AUTHORITY: "rootCA.pem", certificate: f"{stem}.crt", key: f"{stem}.key"}
    for source, copy in copies.items():
        shutil.copy(kit.path / source, folder / "startup" / copy)
