"""Nothing is charged or trained where a lock would let a second machine in."""

import errno
import os
from types import SimpleNamespace

import psutil
import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.release import Release
from secure_dbfed.locks import locked


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to the table of mounts, and returns its folder."""
    mounts = []
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    def add(name, fstype, opts="rw", device="server:/export"):
        (folder := tmp_path.resolve() / name).mkdir(exist_ok=True)
        line = {"mountpoint": str(folder), "fstype": fstype, "opts": opts, "device": device}
        mounts.append(SimpleNamespace(**line))
        return folder

    return add


@pytest.mark.parametrize(
    "line",
    [
        ("nfs", "rw,vers=3,nolock,local_lock=all"),
        ("nfs4", "rw,local_lock=flock"),
        ("cifs", "rw,nobrl"),
        ("lustre", "rw,localflock"),
        ("gpfs",),
        ("fuse.sshfs",),
        ("fuse", "rw", "mountpoint-s3"),
    ],
)
def test_a_share_whose_locks_stay_on_one_machine_is_refused(tmp_path, mount, line):
    mount("share", "autofs")
    (tmp_path / "link").symlink_to(share := mount("share", *line))
    with pytest.raises(InputError, match="other machines"), locked(tmp_path / "link/a", "it"):
        pass
    assert not list(share.iterdir())


def test_only_the_mount_that_holds_the_file_counts(tmp_path, mount):
    inner = mount("share", "gpfs") / "inner"
    mount("share/inner", "nfs4", "rw,vers=4.2,local_lock=none")
    (tmp_path / "shared").mkdir()
    for folder in (inner, tmp_path / "shared"):
        second = locked(folder / "a", "it", "It is busy.")
        with locked(folder / "a", "it"), pytest.raises(InputError, match="busy"), second:
            pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.raises(InputError, match="has no locks"), locked(tmp_path / "a", "it"):
        pass


def test_a_run_is_refused_before_it_writes_anything(tmp_path, mount):
    share, private = mount("share", "nfs", "nolock"), {"dp_epsilon": 8}
    with pytest.raises(InputError, match="Put --private-out on a local disk"):
        secure_dbfed.train(private, out=share / "run")
    with pytest.raises(InputError, match="Put --out on a local disk"):
        secure_dbfed.train({}, out=share / "run")
    with pytest.raises(InputError, match="Put the lifetime ledger on"):
        LifetimeLedger(share / "budget.json", 10, 1e-5)
    assert list(tmp_path.rglob("*")) == [share]


def test_a_charge_through_a_link_reaches_the_ledger_itself(tmp_path):
    run = [Release(what="dp-sgd", noise_multiplier=5, sample_rate=1, count=1)]
    ledger, link = tmp_path / "ledger.json", tmp_path / "link.json"
    link.symlink_to(ledger)
    for path in (ledger, link):
        LifetimeLedger(path, 10, 1e-5).charge(path.stem, "run", run)
    assert LifetimeLedger(ledger, 10, 1e-5).balance()["runs"] == 2
