"""No round is paid for that cannot be saved."""

import errno
import itertools
import os

import numpy as np
import pytest
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.errors import WriteError
from secure_dbfed.federation.session import Session
from secure_dbfed.methods.method import Method
from secure_dbfed.stages.network.model import NetworkModel
from tests.cli.calling import refusal
from tests.disks import Disk, file_size_limit
from tests.folders import private
from tests.runs.small_runs import QUICK, contents, on_file, train_until
from tests.samples import triple

PRIVATE = QUICK | {"dp_epsilon": 8, "device": "cpu"}
SUMMED = {"local_epochs": None, "local_steps": 1, "rounds": 60}
GROWING = pytest.mark.parametrize(
    "settings",
    [{"method": "fairfed"}, {"method": "local"}, SUMMED],
    ids=["fairfed", "local", "adam"],
)


def given():
    """Weights that outweigh every margin."""
    model = nn.Sequential(nn.Linear(6, 3000), nn.ReLU(), nn.Linear(3000, 2))
    return {"data": triple(), "model": model}


def paid(folder):
    return [
        Ledger(path).trained_rounds()
        for path in sorted(private(folder).glob("ledger/client-*.json"))
    ]


def set_up_only(settings, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Session, "begin", interrupt)
        secure_dbfed.train(settings, out=folder, **given())
    return folder


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


@pytest.mark.parametrize("cause", ["limit", "full"])
@pytest.mark.slow
def test_twenty_resumes_on_a_full_disk_forfeit_no_further_round(tmp_path, disk, cause):
    folder = train_until(2, PRIVATE | {"rounds": 30}, tmp_path / "run", **given())
    before = contents(folder)
    disk.fill(8192 if cause == "full" else 10**9)
    for _ in range(20):
        with file_size_limit(8192 if cause == "limit" else -1), pytest.raises(WriteError) as caught:
            secure_dbfed.resume(folder, **given())
    assert contents(folder) == before
    assert f"Cannot write {private(folder) / 'checkpoint.safetensors'}: " in str(caught.value)
    assert ("ulimit -f" if cause == "limit" else "Free") in str(caught.value)
    disk.free()
    assert secure_dbfed.resume(folder, **given()).report["training"]["forfeited_rounds"] == [2]


@GROWING
def test_the_room_allows_for_state_that_the_first_round_adds(tmp_path, settings):
    folder = set_up_only(PRIVATE | settings, tmp_path / "run")
    first = (private(folder) / "checkpoint.safetensors").stat().st_size
    with file_size_limit(first + 100), pytest.raises(WriteError):
        secure_dbfed.resume(folder, **given())
    if settings != {"method": "fairfed"}:
        with file_size_limit(3 * first - 9000), pytest.raises(WriteError):
            secure_dbfed.resume(folder, **given())
    assert paid(folder) == [[], []]


@GROWING
def test_a_disk_that_fills_during_a_round_loses_nothing(tmp_path, disk, monkeypatch, settings):
    train = NetworkModel.update

    def filling(*arguments, **options):
        disk.fill()
        return train(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(WriteError):
        patch.setattr(NetworkModel, "update", filling)
        secure_dbfed.train(PRIVATE | settings, out=tmp_path / "run", **given())
    assert all(paid(tmp_path / "run")) and not disk.held()
    disk.free()
    report = secure_dbfed.resume(tmp_path / "run", **given()).report
    assert report["training"]["forfeited_rounds"] == []


def test_the_room_allows_for_what_a_method_adds_unforeseen(tmp_path, register):
    class Hoarding(Method):
        def train(self, site):
            site.memory["hoard"] = np.zeros(50_000)
            return super().train(site)

    folder = set_up_only(PRIVATE | register(Hoarding), tmp_path / "run")
    for _ in range(3):
        with file_size_limit(500_000), pytest.raises(WriteError):
            secure_dbfed.resume(folder, **given())
    assert paid(folder) == [[], []]


def test_room_is_held_only_under_dp_and_only_while_rounds_remain(tmp_path, disk):
    for name, epsilon in ("plain", None), ("private", 8):
        held = []
        secure_dbfed.train(
            PRIVATE | {"dp_epsilon": epsilon},
            out=tmp_path / "run" / name,
            on_round=lambda _, held=held: held.append(disk.held() > 0),
            **given(),
        )
        assert held == [bool(epsilon), bool(epsilon), False]


def test_the_command_names_the_file_and_how_to_go_on(tmp_path, disk):
    folder = train_until(2, on_file(tmp_path, dp_epsilon=8), tmp_path / "run")
    disk.fill()
    message = refusal("train", "--resume", folder, code=1)
    assert "No space left" in message and ".tmp" not in message
    assert message.endswith(f"Then continue with: secure-dbfed train --resume {folder}")


def failing_at(patch, write, error):
    """The files stay as a kill would leave them, drafts included."""
    writes, replace = itertools.count(), os.replace

    def replacing(draft, path):
        if next(writes) == write:
            (path.parent / f".{path.name}.abcd_123.tmp").write_text("half")
            raise error
        replace(draft, path)

    patch.setattr(os, "replace", replacing)


@pytest.mark.parametrize("write", range(12))
@pytest.mark.slow
def test_a_start_that_fails_at_any_file_is_made_again_by_the_same_call(tmp_path, write):
    settings, folder = on_file(tmp_path, dp_epsilon=8, rounds=1), tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="same command again"):
        failing_at(patch, write, OSError(errno.EFBIG, "File too large"))
        secure_dbfed.train(settings, out=folder)
    secure_dbfed.train(settings, out=folder)
    assert not [name for name in contents(folder) if name.startswith(".") or ".tmp" in name]


@pytest.fixture
def failed(tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        failing_at(patch, 11, KeyboardInterrupt())
        secure_dbfed.train(on_file(tmp_path, dp_epsilon=8), out=tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("own", ["notes.txt", "config.toml", "ledger/mine.txt", "a charge"])
def test_a_new_start_never_removes_a_users_file_or_a_charge(tmp_path, failed, own):
    if own == "a charge":
        Ledger(private(failed) / "ledger/client-1.json").charge_training(1)
    else:
        (failed if own == "config.toml" else private(failed)).joinpath(own).write_text("mine")
    before = contents(failed)
    with pytest.raises(InputError, match="--out"):
        secure_dbfed.train(on_file(tmp_path, dp_epsilon=8), out=failed)
    assert contents(failed) == before


def test_resuming_a_failed_start_says_what_works(failed):
    with pytest.raises(InputError, match="Run the command that began it again"):
        secure_dbfed.resume(failed)


def test_a_sweep_goes_on_after_each_write_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("secure_dbfed.sweeps.results.sweep_files", lambda *_: {})
    settings = on_file(tmp_path, method="dbfed", dp_epsilon=8, seeds=1)
    folder, too_large = tmp_path / "sweep", OSError(errno.EFBIG, "File too large")
    for write, advice in (3, "same command again"), (20, "sweep --resume"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(WriteError, match=advice):
            failing_at(patch, write, too_large)
            secure_dbfed.sweep(settings, out=folder)
    assert list(private(folder).glob("runs/*/ledger/*.json"))
    (run,) = secure_dbfed.sweep(resume=folder).report["runs"]
    assert run["training"]["forfeited_rounds"] == []
