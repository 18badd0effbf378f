"""Small runs, and ways to stop and to inspect them."""

import itertools

import pytest

import secure_dbfed
from secure_dbfed.stages.network.model import NetworkModel
from tests.folders import private
from tests.samples import COLUMNS, patients

QUICK = {"rounds": 3, "local_epochs": 1, "batch_size": 32, "lr": 0.03, "clients": 2}


def on_file(folder, **settings):
    """Settings that train on a CSV file, which is written to `folder`."""
    patients().to_csv(folder / "patients.csv", index=False)
    return QUICK | COLUMNS | {"data": folder / "patients.csv", "device": "cpu"} | settings


def interrupt_at(patch, turn):
    """Press Ctrl-C just after a client's training. `turn` counts from 0, through all rounds."""
    turns, train = itertools.count(), NetworkModel.update

    def interrupted(*arguments, **options):
        change = train(*arguments, **options)
        if next(turns) == turn:
            raise KeyboardInterrupt
        return change

    patch.setattr(NetworkModel, "update", interrupted)


def train_until(turn, settings, out, **supplied):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, turn)
        secure_dbfed.train(settings, out=out, **supplied)
    return out


def contents(folder):
    """With the files of its private folder."""
    return {
        path.relative_to(place).as_posix(): path.read_bytes()
        for place in (private(folder), folder)
        for path in place.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def assert_same_groups(report, other, tolerance):
    """Figures from counts are equal, and those from scores agree within the tolerance."""
    for one, two in zip(report["groups"], other["groups"], strict=True):
        assert one | {"scores": None} == two | {"scores": None}
        for name in ("auc", "average_precision", "brier", "calibration_error"):
            assert one["scores"][name] == pytest.approx(two["scores"][name], abs=tolerance)
