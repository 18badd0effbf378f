"""The additive model's sums move by no more than their noise was sized for."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from secure_dbfed import InputError
from secure_dbfed.attacks.layer_canary import probe_layers
from secure_dbfed.clipping import whitened
from secure_dbfed.clipping.sparse import SparseRows
from secure_dbfed.clipping.whitened import WhitenedClipper
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.queries import Sample
from secure_dbfed.core.units import row_weights
from secure_dbfed.data.encoding import TableInputs
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.stages.additive.trainer import BoundedErrors

WIDTH = 12
MODEL = SimpleNamespace(names=SimpleNamespace(shape=(2, 2)))
SCALES = st.sampled_from([1e-3, 1.0, 1e3, 1e30, np.inf, np.nan])


def clipper_for(generator, outputs=2):
    network = build_network("additive", (WIDTH,), outputs)
    blocks = [generator.normal(size=(size, size)) for size in (5, 3, 4, 1)]
    clipper, matrix = WhitenedClipper(network), sparse.block_diag(blocks)
    clipper.whiten_by(matrix)
    return network, clipper, matrix.toarray()


def rows_for(generator, count, scale=1.0, people=None):
    """Only the first row has the `scale`."""
    slots = np.stack([generator.permutation(WIDTH)[:4] for _ in range(count)])
    values = generator.normal(size=slots.shape).astype(np.float32)
    values[0] *= scale
    inputs = TableInputs(torch.from_numpy(slots).short(), torch.from_numpy(values), WIDTH)
    return Examples(inputs, *generator.integers(2, size=(2, count)), people)


def summed(clipper, rows, clip_norm, *, is_sparse):
    inputs, labels = rows.inputs, torch.from_numpy(rows.labels)
    seen = SparseRows(inputs.slots.long(), inputs.values, WIDTH)
    weight, bias = clipper.clipped_sum(
        seen if is_sparse else inputs.take(torch.arange(len(rows))),
        lambda logits: 50 * Objective(2).losses(logits, labels, labels),
        clip_norm,
        None if rows.people is None else torch.from_numpy(rows.people),
    )
    return torch.cat([weight, bias[:, None]], 1).double()


@given(seed=st.integers(0, 99), scale=SCALES, own=st.integers(1, 3), is_sparse=st.booleans())
def test_one_person_moves_a_step_by_one_clip_norm_at_most(seed, scale, own, is_sparse):
    generator = np.random.default_rng(seed)
    clipper, people = clipper_for(generator)[1], np.r_[[5] * own, np.arange(5)]
    rows = rows_for(generator, own + 5, scale, people if own > 1 else None)
    both = rows, rows.select(np.arange(own, own + 5))
    with_, without = (summed(clipper, one, 0.7, is_sparse=is_sparse) for one in both)
    assert (with_ - without).norm() <= 0.7001


@pytest.mark.parametrize("is_sparse", [False, True])
def test_without_clipping_it_sends_the_whitened_gradient(is_sparse):
    generator = np.random.default_rng(0)
    (network, clipper, matrix), rows = clipper_for(generator), rows_for(generator, 9)
    labels = torch.from_numpy(rows.labels)
    logits = network(rows.inputs.take(torch.arange(9)))
    (50 * Objective(2).losses(logits, labels, labels)).sum().backward()
    gradient = torch.cat([network[1].weight.grad, network[1].bias.grad[:, None]], 1).numpy()
    found = summed(clipper, rows, 1e9, is_sparse=is_sparse)
    assert found.numpy() == pytest.approx(gradient @ matrix.T, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("fault", [None, "lengths", "people"])
def test_canaries_catch_a_fault_in_the_clipping(monkeypatch, fault):
    generator = np.random.default_rng(0)
    network, clipper, _ = clipper_for(generator)
    if fault == "lengths":
        clipper._lengths = clipper._lengths / 3
    elif fault == "people":
        monkeypatch.setattr(whitened, "by_owner", lambda norms, owners: norms)
    rows = rows_for(generator, 4, people=np.arange(4))
    verdict = probe_layers(network, clipper, Objective(2), rows)["verdict"]
    assert verdict == ("leak" if fault else "no-leak-found")


@given(seed=st.integers(0, 99), classes=st.integers(2, 5), groups=st.sampled_from([0, 2, 4]))
def test_bounded_errors_need_no_clipping_and_vanish_at_the_truth(seed, classes, groups):
    logits = 3 * torch.randn(1, classes + groups, generator=torch.Generator().manual_seed(seed))
    objective, labels = BoundedErrors(classes, group_outputs=groups), torch.arange(classes)
    errors = objective.gradients(logits.repeat(classes, 1), labels, 0 * labels)
    assert errors.norm(dim=1).max() <= 1.0001
    assert (logits[0, :classes].softmax(0) @ errors[:, :classes]).abs().max() < 1e-6


@given(seed=st.integers(0, 99), scale=SCALES, own=st.integers(1, 3), by_cell=st.booleans())
def test_one_person_moves_an_outer_sum_by_its_norm_at_most(seed, scale, own, by_cell):
    generator, people = np.random.default_rng(seed), np.r_[[5] * own, np.arange(5)]
    cells = 9 * generator.normal(size=(3, 2, 3)) if by_cell else None
    query = OuterSum("moments", generator.normal(size=(WIDTH, 4)), 2.0, by_cell=cells)
    rows = rows_for(generator, own + 5, scale, people)
    with np.errstate(all="ignore"):
        with_, without = (
            query.total(Sample(one, row_weights(one.people, 1), None), MODEL)
            for one in (rows, rows.select(np.arange(own, own + 5)))
        )
    assert np.linalg.norm(with_ - without) <= 1.0001 * query.sensitivity


def test_an_outer_sum_counts_squares_that_underflow_and_needs_a_line_for_every_cell():
    sample, left = Sample(rows_for(np.random.default_rng(0), 1), None, None), np.eye(WIDTH)
    query = OuterSum("moments", 1e-165 * left, 1e-20, by_cell=np.full((3, 2, 1), 1e150))
    assert np.linalg.norm(query.total(sample, MODEL)) <= query.sensitivity
    with pytest.raises(InputError, match="need the shape"):
        OuterSum("moments", left, 1, by_cell=np.ones((2, 2, 1))).total(sample, MODEL)


def test_an_outer_sum_is_exact_below_its_norm_however_the_rows_are_stored():
    generator = np.random.default_rng(0)
    rows, left = rows_for(generator, 30), generator.normal(size=(WIDTH, 4))
    dense = rows.inputs.take(torch.arange(30))
    projected = dense.numpy() @ left
    for inputs in (rows.inputs, TensorInputs(dense)):
        sample = Sample(Examples(inputs, rows.labels, rows.groups), None, None)
        assert OuterSum("", left, 1e6).total(sample, None) == pytest.approx(projected.T @ projected)
