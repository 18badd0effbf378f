"""One person more or less, with any number of rows, moves an answer no further than one row may."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed import ClippedSum, Histogram, Train
from secure_dbfed.clipping import bookkeeping, dense, whole_rows
from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.whole_rows import OpacusClipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.rows import Occasion
from secure_dbfed.core.sharing import ALONE
from secure_dbfed.core.units import People
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.federation.stage import State
from secure_dbfed.models.networks import network_of
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.model import NetworkModel
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.privacy.kit import COUNTS, plan_of, rows_of

OTHERS, NORM, ROUNDING = 12, 0.05, 1.001
SPEC = ModelSpec(
    network="mlp",
    input_shape=(4,),
    classes=("a", "b"),
    groups=("x", "y"),
    positive=1,
    slices=2,
    slice_rule="mean-probability",
)


class Noiseless(PrivacyGuard):
    """The real guard's sampling, of everyone. It keeps what it would have noised."""

    def __init__(self, people, seed):
        self.plan = plan_of(rows=people, rate=1, clip_norm=NORM, steps=1)
        self._generator, self._prepaid, self.kept = np.random.default_rng(seed), {1}, []
        self._cohort = ALONE

    def _samples(self, units, rate):
        yield np.arange(units)

    def _add_noise(self, total, deviation):
        self.kept.append(total.numpy().ravel().copy())

    def histogram(self, what, round_, counts, norm=None, once=False):
        self.kept.append(counts.ravel())
        return counts

    clipped_sum = histogram

    def deviation(self, what):
        return 1.0


def everything(inputs, label, group, probabilities):
    return torch.cat([inputs, label, group, probabilities])


def asks(query):
    return lambda rows, model: rows.answer(query, Occasion(model, 1))


# Each kind of query, its sensitivity, and the engine.
KINDS = {
    "train": (asks(Train(cell_weights=np.full((2, 2), 9.0))), NORM, False),
    "train-with-opacus": (asks(Train()), NORM, True),
    "histogram": (asks(Histogram(COUNTS, ["group", "label", "prediction"])), 1, False),
    "clipped-sum": (asks(ClippedSum(COUNTS, everything, NORM)), NORM, False),
    "rows": (asks(Histogram(COUNTS, ["group", "label"], rows_each=4)), 4, False),
}


def influence(kind, rows_of_newcomer, seed, alike):
    """In sensitivities. The newcomer is drawn last, so both sides draw the same for the others."""
    ask, sensitivity, force_opacus = KINDS[kind]
    generator = np.random.default_rng(seed)
    sizes = [*generator.integers(1, 6, OTHERS), rows_of_newcomer]
    people = generator.permutation(np.repeat(np.arange(OTHERS + 1), sizes))
    source = people if alike else np.arange(len(people))
    inputs = torch.from_numpy(generator.normal(0, 5, (len(people) + OTHERS, 4))[source]).float()
    labels, groups = generator.integers(2, size=(2, len(people) + OTHERS))[:, source]

    answers = []
    for count in OTHERS, OTHERS + 1:
        kept = people < count
        rows = Examples(TensorInputs(inputs[kept]), labels[kept], groups[kept], people[kept])
        torch.manual_seed(0)
        network = network_of(SPEC)
        clipper = choose_clipper(network, torch.randn(4, 4), force_opacus=force_opacus)
        trainer = Trainer(network, objective_of(SPEC), Schedule(1, 1, 64, lr=0.1), clipper, 5)
        guard = Noiseless(count, seed)
        ask(rows_of(rows, guard), NetworkModel(trainer, State(SPEC, get_weights(network), {})))
        answers.append(guard.kept)
    return max(np.linalg.norm(b - a) for a, b in zip(*answers, strict=True)) / sensitivity


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(rows=st.integers(1, 50), seed=st.integers(0, 1000), alike=st.booleans())
def test_one_person_moves_an_answer_by_at_most_its_sensitivity(kind, rows, seed, alike):
    assert 0 < influence(kind, rows, seed, alike) <= ROUNDING


@pytest.mark.parametrize("kind", KINDS)
def test_without_the_bound_on_a_person_that_property_fails(kind, monkeypatch):
    monkeypatch.setattr("secure_dbfed.core.rows.row_weights", lambda *_: None)
    for engine in bookkeeping, dense, whole_rows:
        monkeypatch.setattr(engine, "by_owner", lambda squared_norms, _: squared_norms)
    # The check before training would stop this fault first.
    monkeypatch.setattr("secure_dbfed.clipping.engine._verified", lambda clipper, *_: clipper)
    assert influence(kind, 50, seed=0, alike=True) > 7


@pytest.mark.parametrize("engine", [DenseClipper, BookkeepingClipper, OpacusClipper])
def test_a_persons_rows_are_scaled_alike_until_their_norms_fit(engine, device):
    torch.manual_seed(0)
    network, inputs = network_of(SPEC).to(device), torch.randn(6, 4, device=device)
    owners = torch.tensor([0, 2, 0, 1, 0, 2], device=device)

    def losses(logits):
        return logits.square().sum(1)

    def flat(parts):
        return torch.cat([part.flatten() for part in parts])

    weights = list(network.parameters())
    rows = torch.stack(
        [flat(torch.autograd.grad(losses(network(x[None])), weights)) for x in inputs]
    )
    norm = 1.5 * float(rows[3].norm())  # that person is not clipped
    own = [rows[owners == person] for person in range(3)]
    expected = sum(one.sum(0) * min(1, norm / float(one.norm(dim=1).sum())) for one in own)
    found = flat(engine(network).clipped_sum(inputs, losses, norm, owners))
    assert (found - expected).norm() < 1e-4 * expected.norm() < 0.1 * (found - rows.sum(0)).norm()


def test_a_step_takes_different_rows_of_the_sampled_people_only():
    codes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [3, 5, 40]))
    rows = People(codes).some_rows_each(np.random.default_rng(0), np.array([0, 2]))
    assert len(set(rows)) == len(rows) and list(np.bincount(codes[rows])) == [3, 0, 8]


def test_each_of_a_persons_rows_is_drawn_as_often():
    people, generator = People(np.array([7, 3, 7, 7, 3, 9])), np.random.default_rng(0)
    drawn = np.array([people.one_row_each(generator) for _ in range(3000)])
    expected = [1 / 3, 1 / 2, 1 / 3, 1 / 3, 1 / 2, 1]
    assert np.bincount(drawn.ravel()) / 3000 == pytest.approx(expected, abs=0.04)
