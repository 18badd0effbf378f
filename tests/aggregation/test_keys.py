import base64
import json
import os
import stat
import traceback

import numpy as np
import pytest
from typer.testing import CliRunner

from secure_dbfed.aggregation.encrypted import EncryptedAdder
from secure_dbfed.aggregation.keys import Key
from secure_dbfed.aggregation.scratch import scratch_file
from secure_dbfed.cli.main import app
from secure_dbfed.errors import InputError
from tests.aggregation.cohort import TOPIC, sealer, shared_key

posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


@pytest.fixture
def key_file(tmp_path):
    shared_key().write(tmp_path / "site.key")
    return tmp_path / "site.key"


def test_a_key_read_back_opens_what_the_original_sealed(key_file):
    uploads = [sealer(2).seal({"n": np.array([4])}, topic=TOPIC, client=n) for n in (0, 1)]
    key = Key.read(key_file)
    assert key.fingerprint == shared_key().fingerprint
    assert sealer(2, key=key).open(EncryptedAdder().add(uploads), topic=TOPIC)["n"] == 8


def test_every_key_is_new():
    assert len({Key.generate().fingerprint for _ in range(5)}) == 5


def test_a_key_prints_as_its_fingerprint():
    key = shared_key()
    assert repr(key) == str(key) == f"Key(fingerprint='{key.fingerprint}')"


@posix
@pytest.mark.parametrize("memory_files", [True, False])
def test_only_the_owner_can_read_any_file_that_holds_a_key(tmp_path, monkeypatch, memory_files):
    if not memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    umask = os.umask(0)
    try:
        Key.generate().write(tmp_path / "site.key")
        with scratch_file() as scratch:
            assert stat.S_IMODE(os.fstat(scratch.file.fileno()).st_mode) == 0o600
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600]


@posix
def test_a_key_that_others_can_read_gets_a_warning(key_file, caplog):
    Key.read(key_file)
    assert not caplog.messages
    key_file.chmod(0o644)
    Key.read(key_file)
    assert "chmod 600" in caplog.text


def test_a_key_file_is_never_overwritten(key_file):
    with pytest.raises(InputError, match="never overwritten"):
        Key.generate().write(key_file)
    assert Key.read(key_file) == shared_key()


@posix
def test_a_key_is_not_written_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="never overwritten"):
        shared_key().write(tmp_path / "link")
    assert not (tmp_path / "elsewhere").exists()


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        shared_key().write(tmp_path / "site.key")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-2000],
        lambda content: content[:2000] + content[2004:],
        lambda content: content[:2000] + content[2000:2100].swapcase() + content[2100:],
        lambda content: content.replace(b"format_version = 1", b""),
        lambda content: content.replace(b'fingerprint = "', b'fingerprint = "0'),
        lambda content: content + b"\xff",
        lambda content: b"secret = 5",
    ],
)
def test_a_damaged_file_is_refused_without_quoting_it(key_file, damage):
    key_file.write_bytes(damage(key_file.read_bytes()))
    with pytest.raises(InputError, match="damaged") as failure:
        Key.read(key_file)
    shown = "".join(traceback.format_exception(failure.value))
    assert base64.b64encode(shared_key().secret).decode()[:12] not in shown


@pytest.mark.parametrize("change", [lambda secret: secret[:-8], lambda s: b"\xff" * len(s)])
def test_a_well_formed_file_without_a_valid_key_is_refused(tmp_path, change):
    Key(change(shared_key().secret)).write(tmp_path / "site.key")
    with pytest.raises(InputError, match="not a key file"):
        Key.read(tmp_path / "site.key")


def test_a_newer_format_asks_for_an_upgrade(key_file):
    key_file.write_text(key_file.read_text().replace("format_version = 1", "format_version = 2"))
    with pytest.raises(InputError, match="Upgrade"):
        Key.read(key_file)


@pytest.mark.parametrize("name", ["absent.key", "."])
def test_a_path_without_a_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read the key"):
        Key.read(tmp_path / name)


def test_keygen_writes_a_key_once_and_shows_its_fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (CliRunner().invoke(app, ["keygen"]) for _ in range(2))
    assert first.exit_code == 0
    assert first.stdout == f"Fingerprint: {Key.read('secure-dbfed.key').fingerprint}\n"
    assert second.exit_code == 2
    assert "never overwritten" in second.stderr


def test_keygen_as_json(tmp_path):
    result = CliRunner().invoke(app, ["keygen", "--out", str(tmp_path / "a.json"), "--json"])
    summary = json.loads(result.stdout)
    assert summary["fingerprint"] == Key.read(summary["path"]).fingerprint
    assert summary.keys() == {"format_version", "path", "fingerprint", "scheme", "security_bits"}


def test_keygen_into_a_missing_folder(tmp_path):
    result = CliRunner().invoke(app, ["keygen", "--out", str(tmp_path / "absent" / "a.key")])
    assert result.exit_code == 2
    assert "Cannot create" in result.stderr
