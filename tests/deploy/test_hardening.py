"""A real site, and a coordinator of the test's own that asks for more than a run."""

import copy
import io
import json
import shutil
import socket
import ssl
import zipfile
from argparse import Namespace
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("nvflare")

from nvflare.apis.shareable import Shareable
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.datum import Datum
from nvflare.fuel.utils.fobs.decomposer import DATA_CONTENT
from nvflare.private.defs import RequestHeader
from nvflare.private.fed.utils.fed_utils import fobs_initialize

from secure_dbfed.deploy.coordinator import JobSettings
from secure_dbfed.deploy.flare import admin, decoding, hardening, job, workspace
from secure_dbfed.deploy.kit import Kit
from secure_dbfed.deploy.provisioning import provision
from secure_dbfed.storage import to_json
from tests.deploy.parties import QUICK, SITES, offer_in, write_sites
from tests.deploy.processes import Deployment, until

CLIENT = "config/config_fed_client.json"
OURS = {name: to_json(content) for name, content in job.FILES.items()}
STOCK_CLASS = OURS[CLIENT].replace(job.EXECUTOR, "nvflare.app_common.np.np_trainer.NPTrainer")
AN_ID = "b4b6882f-22ec-4232-916e-33acacb4e46b"


def archive(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zipped:
        for name, text in files.items():
            zipped.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("job_id", "body", "cause"),
    [
        ("local", archive(OURS), "its id"),
        (f"{AN_ID}\n", archive(OURS), "its id"),
        (AN_ID, archive(OURS | {"custom/extra.py": ""}), "other files"),
        (AN_ID, archive(OURS | {"custom/.__nvfl_sig.json": ""}), "other files"),
        (AN_ID, archive(OURS | {".__nvfl_sig.json": " " * 10**6}), "other files"),
        (AN_ID, archive(OURS | {CLIENT: STOCK_CLASS}), "other classes"),
        (AN_ID, b"no archive", "not an archive"),
    ],
    ids=["local", "newline", "code", "hidden", "huge", "class", "garbage"],
)
def test_a_job_is_refused_before_anything_is_unpacked(tmp_path, monkeypatch, job_id, body, cause):
    monkeypatch.chdir(tmp_path)
    request = SimpleNamespace(body=body, get_header={RequestHeader.JOB_ID: job_id}.get)
    assert cause in hardening._CheckedDeploy().process(request, app_ctx=None).body
    assert [path.name for path in tmp_path.iterdir()] == ["events.jsonl"]


def test_the_validator_accepts_exactly_our_job(tmp_path):
    app = job.write_job(tmp_path, SITES) / "app"
    assert hardening.OnlyOurJob().validate(str(app)) == ("", {})
    (app / "notes.txt").touch()
    assert "other files" in hardening.OnlyOurJob().validate(str(app))[0]


@pytest.fixture
def harden(monkeypatch, tmp_path):
    """Everything that it replaces is put back afterwards."""
    for owner, name in [
        (hardening.ClientRequestProcessors, "request_processors"),
        (hardening.AdminCommands, "commands"),
        (hardening.fed_client_base, "NetAgent"),
        (hardening.AuxRunner, "register_aux_message_handler"),
        (decoding.fobs.Packer, "unpack"),
        (decoding.DatumManager, "externalize"),
        (decoding.lobs, "get_datum_dir"),
        (decoding.lobs, "get_dot_handler"),
    ]:
        monkeypatch.setattr(owner, name, copy.copy(getattr(owner, name)))
    monkeypatch.setenv("NVFLARE_DATUM_DIR", str(tmp_path / "attached"))
    fobs_initialize()
    return hardening.harden


def test_every_kept_handler_exists_and_no_other_is_left(harden):
    harden()
    left = {type(one).__name__ for one in hardening.ClientRequestProcessors.request_processors}
    assert left == hardening.KEPT_HANDLERS | {"_CheckedDeploy", "_Refusing"}
    commands = {type(one).__name__ for one in hardening.AdminCommands.commands}
    assert commands == hardening.KEPT_JOB_COMMANDS
    runner = hardening.AuxRunner(engine=None)
    for topic in ("fed.event", "__do_task__", *hardening.KEPT_TOPICS):
        runner.register_aux_message_handler(topic, print)
    assert set(runner.topic_table) == hardening.KEPT_TOPICS


def test_a_message_cannot_make_a_site_send_a_file(harden, tmp_path):
    (tmp_path / "rows.csv").write_text("a private row")
    fields = vars(Datum.file_datum(str(tmp_path / "rows.csv"))) | {"datum_type": 3}
    named = {"__fobs_type__": f"{Datum.__module__}.Datum", "__fobs_data__": {DATA_CONTENT: fields}}
    request = fobs.dumps({"cookie": named})
    echoed = fobs.loads(request)
    assert b"a private row" in fobs.dumps(echoed)  # as FLARE comes
    harden()
    for step in (lambda: fobs.loads(request), lambda: fobs.dumps(echoed)):
        with pytest.raises(ValueError, match="no run needs"):
            step()


def test_a_site_decodes_a_large_message_but_no_attachment_or_array(harden, tmp_path):
    (tmp_path / "sent").write_text("anything")
    attached = Datum.file_datum(str(tmp_path / "sent"))
    unwanted = [fobs.dumps({"value": value}) for value in (attached, np.float64(1), Namespace())]
    harden()
    large = Shareable({"head": "{}", "body": bytes(12_000_000)})
    assert fobs.loads(fobs.dumps(large)) == large
    for message in unwanted:
        with pytest.raises(ValueError, match="no run needs"):
            fobs.loads(message)
    assert not (tmp_path / "attached").exists()


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    folder = write_sites(tmp_path_factory.mktemp("hardened"))
    with closing(Deployment(folder)) as deployment:
        kit = Kit.read(deployment.kits["coordinator"], "coordinator")
        workspace.prepare_coordinator(
            kit, JobSettings(offer=offer_in(folder, QUICK), sites=SITES, step_seconds=60)
        )
        site = deployment.join("north")
        with admin.serving(kit) as server:
            until(lambda: "north" in server.jobs_by_site(), "the site")
            yield deployment, server, site


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"custom/sitecustomize.py": "open('ran', 'w')"}, "runs only installed code"),
        ({CLIENT: STOCK_CLASS}, "names other classes"),
    ],
    ids=["code", "class"],
)
def test_a_site_refuses_any_other_job(connected, tmp_path, changed, cause):
    deployment, server, site = connected
    for name, text in changed.items():
        path = job.write_job(tmp_path, ["north"]) / "app" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    submitted = server.session.submit_job(str(tmp_path))
    ending = until(lambda: server.ending_of(submitted), "the job to end")
    assert "FAILED_TO_RUN" in ending and cause in ending
    site.says(cause)
    work = deployment.kits["north"] / "work"
    assert not (work / submitted).exists() and not (work / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "cat north job_settings.json",
        "ls north",
        "sys_info client",
        "report_env north",
        "restart client",
    ],
)
def test_a_site_refuses_shell_and_diagnostic_commands(connected, command):
    deployment, server, site = connected
    reply = json.dumps(server.session.api.do_command(command), default=str)
    assert "refused" in reply or "not authorized" in reply.lower()
    assert (
        "job_settings.json" not in reply.replace(command, "")
        and str(deployment.folder) not in reply
    )
    assert site.process.poll() is None and "north" in server.jobs_by_site()


@pytest.mark.slow
def test_a_kit_from_another_federation_is_not_let_in(connected):
    deployment, server, _ = connected
    foreign = provision(deployment.folder / "foreign", "127.0.0.1", deployment.port, SITES, 1)
    shutil.copytree(foreign["south"], deployment.kits["south"], dirs_exist_ok=True)
    assert "different federations" in deployment.join("south").ends_with(2).stderr

    def answer_to(kit):
        """From a client that, unlike join, does not mind whose server it is."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.load_cert_chain(kit / "own.crt", kit / "own.key")
        plain = socket.create_connection(("127.0.0.1", deployment.port), timeout=30)
        with plain, suppress(ssl.SSLError, ConnectionError), context.wrap_socket(plain) as secure:
            secure.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return secure.recv(4)

    assert answer_to(deployment.kits["west"]) == b"HTTP"
    assert not answer_to(foreign["west"])
    assert list(server.jobs_by_site()) == ["north"]
