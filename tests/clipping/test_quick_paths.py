"""Each shortcut in a private step gives what the plain way gives."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import LossesWithGradients
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.sparse import SparseRows
from secure_dbfed.clipping.whole_rows import OpacusClipper
from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.gradients import Batches, Loss, sparse_rows
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.data.encoding import encode_inputs
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.learner import learner_of
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.data.tables import WIDE, read
from tests.privacy.kit import clipped_by, guard_of, rows_of
from tests.samples import patients

ROWS = 30
OBJECTIVE = Objective(classes=2, slices=2, common_head=True)
SCHEDULE = Schedule(2, 1, 10, lr=0.1, optimizer="sgd")


def table_rows(people=None):
    frame = patients(ROWS)
    frame.loc[0, "dose"], frame.loc[1, "dose"], frame.loc[2, "ward"] = None, 1e9, "unseen"
    inputs = encode_inputs([read(frame)], WIDE, [])
    return Examples(inputs, np.arange(ROWS) % 2, np.arange(ROWS) // 2 % 2, people)


def clipped_sum(network, kind, examples, clip_norm, cell_weights=None):
    trainer = Trainer(network, OBJECTIVE, SCHEDULE, kind(network), micro_batch_size=12)
    return clipped_by(trainer, examples, cell_weights)(np.arange(ROWS), clip_norm)


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("people", [None, np.arange(ROWS) // 3], ids=["rows", "people"])
@pytest.mark.parametrize("clip_norm", [0.01, 100])
def test_a_table_clipped_by_its_entries_gives_opacus_sum(model, people, clip_norm):
    examples, weights = table_rows(people), np.array([[1, 2], [0.5, 3]])
    network = build_network(model, examples.inputs.shape, OBJECTIVE.outputs)
    assert sparse_rows(DenseClipper(network), examples.inputs, torch.arange(2))
    found, expected = (
        clipped_sum(network, kind, examples, clip_norm, weights)
        for kind in (DenseClipper, OpacusClipper)
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_no_slot_comes_twice_in_a_row():
    """Two entries in one slot would add up to more than the norm that is clipped."""
    assert table_rows().inputs.slots.sort(1).values.diff(dim=1).min() > 0


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e19, 1e38, torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["values", "gradients"])
def test_no_scale_carries_a_sparse_row_over_the_clip_norm(scale, where):
    values, gradients = (scale, 1e18) if where == "values" else (1e18, scale)
    row = SparseRows(torch.tensor([[7, 2, 4]]), torch.full((1, 3), values), 9)
    clipper = DenseClipper(nn.Sequential(nn.Linear(9, 4)))
    sums = clipper.clipped_sum(row, lambda logits: (logits * gradients).sum(1), 1e-3)
    assert torch.cat([part.flatten() for part in sums]).double().norm() <= 1e-3


def test_a_step_before_the_first_layer_is_never_skipped():
    inputs = table_rows().inputs
    network = nn.Sequential(nn.Sigmoid(), nn.Linear(inputs.width, 2))
    assert sparse_rows(DenseClipper(network), inputs, torch.arange(2)) is None


def test_the_check_before_training_covers_sparse_rows(monkeypatch):
    real = SparseRows.matrix
    monkeypatch.setattr(SparseRows, "matrix", lambda rows: 2 * real(rows))
    clipper = choose_clipper(build_network("mlp", (6,), 2), torch.randn(4, 6))
    assert not isinstance(clipper, DenseClipper)


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("group_outputs", [0, 3])
@pytest.mark.parametrize("common_head", [False, True])
def test_the_written_out_gradient_is_autograds(slices, group_outputs, common_head, device):
    objective = Objective(4, slices, group_outputs=group_outputs, common_head=common_head)
    objective = replace(objective, offsets=torch.randn(3, 4, device=device))
    logits = torch.randn(24, objective.outputs, device=device, requires_grad=True)
    codes = torch.arange(24, device=device) % 4, torch.arange(24, device=device) % 3
    (expected,) = torch.autograd.grad(objective.losses(logits, *codes).sum(), logits)
    assert torch.allclose(objective.gradients(logits.detach(), *codes), expected, atol=1e-6)


@pytest.mark.parametrize(
    "objective",
    [
        Objective(2, loss=torch.dot),
        Objective(2, terms=torch.ones(1)),
        type("Other", (Objective,), {})(2),
    ],
)
def test_any_other_loss_goes_through_autograd(objective):
    batches = Batches(table_rows(), Loss(objective, torch.device("cpu")))
    assert not isinstance(batches.losses(torch.arange(2)), LossesWithGradients)


@pytest.mark.parametrize("local_steps", [1, 3])
def test_channels_last_learns_what_opacus_learns(tmp_path, monkeypatch, local_steps):
    monkeypatch.setattr(PrivacyGuard, "_add_noise", lambda *_: None)
    torch.manual_seed(0)
    first = build_network("cnn", (3, 24, 24), OBJECTIVE.outputs)
    last = copy.deepcopy(first).to(memory_format=torch.channels_last)
    examples = replace(table_rows(), inputs=TensorInputs(torch.rand(ROWS, 3, 24, 24)))
    schedule, start = replace(SCHEDULE, local_steps=local_steps), get_weights(first)
    found, expected = (
        Trainer(network, OBJECTIVE, schedule, kind(network)).train(
            start,
            rows_of(
                examples,
                guard_of(tmp_path / f"{kind.name}.json", rows=ROWS, rate=0.3, steps=local_steps),
            ),
            round_=1,
            penalty=lambda now, _: sum(0.01 * one.square().sum() for one in now.values()),
        )
        for network, kind in ((last, BookkeepingClipper), (first, OpacusClipper))
    )
    for name, change in expected.items():
        assert np.linalg.norm(found[name] - change) < 0.01 * np.linalg.norm(change) + 1e-6


@pytest.mark.parametrize("rows", [0, 5, ROWS])
def test_nothing_of_one_step_is_left_in_the_sum_of_the_next(rows):
    examples = table_rows()
    network = build_network("mlp", examples.inputs.shape, OBJECTIVE.outputs)
    trainer = Trainer(network, OBJECTIVE, SCHEDULE, DenseClipper(network), micro_batch_size=12)
    step, sample = clipped_by(trainer, examples), np.arange(rows)
    fresh = step(sample, 1.0).clone()
    step(np.arange(ROWS), 1.0).fill_(1e3)
    reused = step(sample, 1.0)
    assert torch.equal(reused, fresh) and fresh.norm() <= rows


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "window", [{"padding": (2, 1)}, {"stride": (2, 1)}, {"dilation": (1, 2), "stride": 3}]
)
def test_patches_taken_by_lines_give_opacus_sum(channels, window):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, OBJECTIVE.outputs, (3, 2), **window)
    network = nn.Sequential(layer, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    examples = replace(table_rows(), inputs=TensorInputs(torch.randn(ROWS, channels, 20, 17)))
    found, expected = (
        clipped_sum(network, kind, examples, 0.01) for kind in (BookkeepingClipper, OpacusClipper)
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("threads", [2, 8])
def test_on_several_threads_a_row_leaves_the_other_rows_gradients_alone(threads):
    config = TrainConfig(model="cnn", device="cpu", method="fedavg", dp_epsilon=8)
    config = resolve(config, [1000], images=True)
    spec = ModelSpec(
        network="cnn",
        input_shape=(3, 128, 128),
        classes=tuple("0123"),
        groups=("all",),
        positive=0,
        slices=1,
        slice_rule=config.slice_rule,
        norm="group",
    )
    clipper = learner_of(config, spec, None).trainer.clipper
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(15, 3, 1, 1, generator=generator).expand(15, 3, 128, 128).contiguous()
    labels = torch.randint(4, (15,), generator=generator)

    def total(rows):
        losses = partial(nn.functional.cross_entropy, target=labels[rows], reduction="none")
        return torch.cat([one.flatten() for one in clipper.clipped_sum(images[rows], losses, 1.0)])

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        shift = total(slice(None)) - total(slice(1, None)) - total(slice(1))
    finally:
        torch.set_num_threads(before)
    assert shift.norm() < 2e-4


@pytest.mark.parametrize("is_sparse", [False, True])
def test_sites_that_are_clipped_at_once_each_get_their_own_sum(is_sparse):
    clipper, sizes = DenseClipper(build_network("mlp", (40,), 2)), [3, 0, 1, 5]
    slots, values = torch.rand(9, 40).argsort()[:, :4], torch.randn(9, 4)
    values[3] = torch.nan
    labels, dense = torch.arange(9) % 2, torch.zeros(9, 40).scatter(1, slots, values)

    def given(rows):
        inputs = SparseRows(slots[rows], values[rows], 40) if is_sparse else dense[rows]
        return inputs, lambda z: nn.functional.cross_entropy(z, labels[rows], reduction="none"), 0.1

    together = clipper.clipped_sums(*given(torch.arange(9)), None, sizes)
    for site, rows in enumerate(torch.arange(9).split(sizes)):
        own = [sums[site] for sums in together]
        nothing = [torch.zeros_like(one) for one in own]
        torch.testing.assert_close(
            own, clipper.clipped_sum(*given(rows)) if site % 3 == 0 else nothing
        )
