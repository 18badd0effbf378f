"""One row more or less moves what is noised by no more than the noise was sized for."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed import train
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.federation.session import Session
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.privacy.kit import PRIVATE, plan_of, rows_of
from tests.samples import patients, triple

ROUNDING = 1.001
ENGINES = pytest.mark.parametrize("engine", ["auto", "opacus"])

SCHEMA = Schema(
    public=True,
    target="outcome",
    sensitive=("sex",),
    columns=(
        Column(name="age", type="number", min=0, max=120, knots=5),
        Column(name="dose", type="number", min=0, max=100, scale="log", knots=5),
        Column(name="ward", type="category", categories=("east", "north", "west")),
        Column(name="sex", type="category", categories=("Female", "Male", "Other")),
        Column(name="outcome", type="category", categories=("no", "yes")),
    ),
)


class Observer:
    """Takes a guard's place, and keeps what it would have noised.

    Its answers ignore the rows, as composition assumes: neighbours are compared given the same
    earlier releases. So any other path from the rows to a message shows as a difference.
    """

    def __init__(self, clip_norm):
        self.clip_norm, self.sums, self.histograms, self.plan = clip_norm, [], [], plan_of()
        self.moments = []

    def gradients(self, round_, rows, clipped_sum):
        self.sums.append((total := clipped_sum(np.arange(rows), self.clip_norm)).cpu().clone())
        return iter([torch.zeros_like(total)])

    def histogram(self, what, index, counts, norm, once):
        self.histograms.append(counts)
        return 1 + 40 * np.arange(counts.size).reshape(counts.shape)

    def clipped_sum(self, what, index, total, norm, once):
        self.moments.append(total / norm)
        return 1.0 + np.arange(total.size).reshape(total.shape) % 7

    def deviation(self, what):
        return 1.0


def observe_round(folder, frame, method, engine, clip_norm):
    """A whole run of one round on a table, and the messages that its client sent."""
    folder.mkdir()
    (folder / "schema.toml").write_text(SCHEMA.to_toml(), encoding="utf-8")
    config = PRIVATE | {"method": method, "dp_engine": engine, "schema": folder / "schema.toml"}
    config |= {"clients": 1, "rounds": 1, "batch_size": 128}
    if engine == "whitened":
        config = {n: config[n] for n in ("method", "schema", "clients", "rounds", "dp_epsilon")}
        config["model"] = "additive"
    observer, messages, ask = Observer(clip_norm), {}, Session.ask

    def tapped(session, turn, payload):
        for reply in ask(session, turn, payload):
            messages.update({(turn.topic, name): values.tolist() for name, values in reply.items()})
            yield reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "ask", tapped)
        patch.setattr("secure_dbfed.runs.survey.noisy_counts", lambda *_: np.array([80]))
        for name in ("gradients", "histogram", "clipped_sum", "deviation"):
            patch.setattr(PrivacyGuard, name, getattr(observer, name))
        train(config, out=folder / "run", data=frame, test=patients(10, seed=9))
    return observer, messages


@pytest.mark.parametrize(
    ("method", "engine"),
    [
        ("dbfed", "auto"),
        ("dbfed", "whitened"),
        ("fairfed", "opacus"),
        *(pytest.param(m, "auto", marks=pytest.mark.slow) for m in ("fairfed", "fedavg", "local")),
    ],
)
@pytest.mark.parametrize(
    "newcomer",
    [
        {"age": 10**12, "dose": -1e30, "ward": "a new ward", "sex": "Other", "outcome": "yes"},
        {"age": None, "dose": None, "ward": None, "sex": "Female", "outcome": "no"},
    ],
    ids=["outlier", "blank"],
)
def test_one_more_table_row_changes_only_what_is_noised(tmp_path, method, engine, newcomer):
    frame, clip_norm = patients(80), 0.3
    larger = pd.DataFrame([newcomer, *frame.to_dict("records")])
    without, sent_without = observe_round(tmp_path / "a", frame, method, engine, clip_norm)
    with_, sent_with = observe_round(tmp_path / "b", larger, method, engine, clip_norm)

    (before,), (after,) = without.sums, with_.sums
    assert 0 < (after - before).norm() <= clip_norm * ROUNDING
    pairs = zip(without.histograms, with_.histograms, strict=True)
    moved = [np.abs(after - before).sum() for before, after in pairs]
    trained = {"dbfed": 3, "fairfed": 4, "fedavg": 2, "local": 0}[method]
    assert moved[:trained] == [1] * trained and set(moved[trained:]) == {0}  # of the test rows
    moments = zip(without.moments, with_.moments, strict=True)
    moved = [np.linalg.norm(after - before) for before, after in moments]
    assert len(moved) == 3 * (method != "local") + 2 * (engine == "whitened")
    assert all(0 < one <= ROUNDING for one in moved)
    assert sent_with and sent_with == sent_without


@pytest.mark.parametrize("method", ["dbfed", "fairfed"])
def test_the_sum_over_a_table_is_the_sum_over_its_halves(tmp_path, method):
    """It would not be if scales or reweighing used exact statistics of the rows.

    Nothing is clipped here, since clipping would hide a change in a row's weight.
    """
    frame = patients(80).sort_values("age")
    whole, young, old = (
        observe_round(tmp_path / str(i), part, method, "auto", clip_norm=1e6)[0].sums[0]
        for i, part in enumerate((frame, frame[:40], frame[40:]))
    )
    assert (whole - young - old).norm() < 1e-4 * whole.norm()


def clipped_sum(inputs, labels, groups, engine, clip_norm, cell_weights=None, device="cpu"):
    torch.manual_seed(0)
    objective = Objective(classes=2, slices=2)
    network = build_network("mlp", (6,), objective.outputs).to(device)
    clipper = choose_clipper(network, torch.randn(4, 6).to(device), force_opacus=engine == "opacus")
    observer = Observer(clip_norm)
    Trainer(network, objective, Schedule(1, 1, 64, lr=0.1), clipper, micro_batch_size=8).train(
        get_weights(network),
        rows_of(Examples(TensorInputs(inputs), labels.numpy(), groups.numpy()), observer),
        round_=1,
        cell_weights=cell_weights,
    )
    return observer.sums[0]


def influence(rows, removed, **options):
    kept = torch.arange(len(rows[0])) != removed
    fewer = (part[kept] for part in rows)
    return (clipped_sum(*rows, **options) - clipped_sum(*fewer, **options)).norm()


@ENGINES
@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 20),
    scale=st.sampled_from([1e-3, 1, 1e3, 1e10]),
    clip_norm=st.sampled_from([1e-3, 1, 50]),
    weight=st.sampled_from([0.01, 1, 1e4]),
)
def test_removing_a_row_moves_the_sum_by_at_most_the_clip_norm(
    engine, seed, count, scale, clip_norm, weight
):
    inputs, labels, groups = triple(count, seed=seed)
    weights = np.array([[weight, 1], [1, weight]])
    rows, options = (inputs * scale, labels, groups), {"engine": engine, "clip_norm": clip_norm}
    assert influence(rows, seed % count, cell_weights=weights, **options) <= clip_norm * ROUNDING


@ENGINES
def test_a_heavily_weighted_row_reaches_the_bound_exactly(engine, device):
    weights = np.full((2, 2), 1000.0)
    moved = influence(
        triple(12), 3, engine=engine, clip_norm=0.5, cell_weights=weights, device=device
    )
    assert moved == pytest.approx(0.5, rel=1e-3)


@ENGINES
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -1e19, 1e15, 1e-30])
@pytest.mark.parametrize("label", [0, 1])
def test_a_row_that_overflows_neither_spoils_nor_moves_the_sum(engine, device, value, label):
    inputs, labels, groups = triple(12)
    inputs[5, :3], labels[5] = value, label
    rows = inputs, labels, groups
    assert influence(rows, 5, engine=engine, clip_norm=1, device=device) <= ROUNDING
