import base64
import json
import os
import stat
import traceback

import pytest
from typer.testing import CliRunner

from secure_dbfed.aggregation.identities import Identity
from secure_dbfed.aggregation.keyring import Keyring
from secure_dbfed.aggregation.scratch import scratch_file
from secure_dbfed.cli.main import app
from secure_dbfed.errors import InputError

posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


NORTH = Identity.generate("north")


@pytest.fixture
def key_file(tmp_path):
    NORTH.write(tmp_path / "site.key")
    return tmp_path / "site.key"


def test_every_key_is_new():
    assert len({Keyring.simulated(2).key for _ in range(5)}) == 5


def test_no_secret_is_printed():
    keyring = Keyring.simulated(2)
    assert repr(keyring.key)[2:40] not in repr(keyring)
    assert repr(NORTH.seed)[2:20] not in repr(NORTH)


@posix
@pytest.mark.parametrize("memory_files", [True, False])
def test_only_the_owner_can_read_any_file_that_holds_a_key(tmp_path, monkeypatch, memory_files):
    if not memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    umask = os.umask(0)
    try:
        Identity.generate("south").write(tmp_path / "site.key")
        with scratch_file() as scratch:
            assert stat.S_IMODE(os.fstat(scratch.file.fileno()).st_mode) == 0o600
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600]


@posix
def test_a_key_that_others_can_read_gets_a_warning(key_file, caplog):
    Identity.read(key_file)
    assert not caplog.messages
    key_file.chmod(0o644)
    Identity.read(key_file)
    assert "chmod 600" in caplog.text


def test_a_key_file_is_never_overwritten(key_file):
    with pytest.raises(InputError, match="never overwritten"):
        Identity.generate("south").write(key_file)
    assert Identity.read(key_file) == NORTH


@posix
def test_a_key_is_not_written_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="never overwritten"):
        NORTH.write(tmp_path / "link")
    assert not (tmp_path / "elsewhere").exists()


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        NORTH.write(tmp_path / "site.key")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-20],
        lambda content: content[:-14] + content[-10:],
        lambda content: content[:-30] + content[-30:].swapcase(),
        lambda content: content.replace(b"format_version = 1", b""),
        lambda content: content.replace(b'public_key = "', b'public_key = "0'),
        lambda content: content + b"\xff",
        lambda content: b"secret = 5",
    ],
)
def test_a_damaged_file_is_refused_without_quoting_it(key_file, damage):
    key_file.write_bytes(damage(key_file.read_bytes()))
    with pytest.raises(InputError, match="damaged") as failure:
        Identity.read(key_file)
    shown = "".join(traceback.format_exception(failure.value))
    assert base64.b64encode(NORTH.seed).decode()[:12] not in shown


def test_a_newer_format_asks_for_an_upgrade(key_file):
    key_file.write_text(key_file.read_text().replace("format_version = 1", "format_version = 2"))
    with pytest.raises(InputError, match="Upgrade"):
        Identity.read(key_file)


@pytest.mark.parametrize("name", ["absent.key", "."])
def test_a_path_without_a_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read the identity"):
        Identity.read(tmp_path / name)


def test_keygen_needs_a_site():
    result = CliRunner().invoke(app, ["keygen"])
    assert result.exit_code == 2 and "--site" in result.stderr


def test_keygen_as_json(tmp_path):
    words = ["keygen", "--site", "north", "--out", str(tmp_path / "a.json"), "--json"]
    summary = json.loads(CliRunner().invoke(app, words).stdout)
    assert summary["public_key"] == Identity.read(tmp_path / "a.json").public_key
    assert summary.keys() == {"format_version", "site", "path", "public_path", "public_key"}


def test_keygen_into_a_missing_folder(tmp_path):
    result = CliRunner().invoke(
        app, ["keygen", "--site", "north", "--out", str(tmp_path / "absent" / "a.key")]
    )
    assert result.exit_code == 2
    assert "Cannot create" in result.stderr
