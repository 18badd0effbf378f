"""The trainer's clipped sum on the fast path against the sum in Opacus' own optimiser."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional

from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import trainable
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.precision import has_quick_float64
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.networks import build_network, feature_head
from secure_dbfed.models.objective import Objective
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.privacy.kit import clipped_by

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

CLASSES = 3
ROWS = st.sampled_from([2, 1, 7, 0, 3, 5])  # 7 is cut into micro-batches
CLIP_NORMS = st.sampled_from([0.05, 1.0, 100.0])
FROZEN = st.sets(st.integers(0, 5), max_size=3)  # places among the parameters


def opacus_sum(network, inputs, labels, clip_norm):
    twin = GradSampleModule(copy.deepcopy(network), loss_reduction="sum", strict=False)
    optimizer = DPOptimizer(
        torch.optim.SGD(trainable(twin), lr=0),
        noise_multiplier=0,
        max_grad_norm=clip_norm,
        expected_batch_size=1,
        loss_reduction="sum",
    )
    functional.cross_entropy(twin(inputs), labels, reduction="sum").backward()
    optimizer.clip_and_accumulate()
    return torch.cat([parameter.summed_grad.flatten() for parameter in optimizer.params])


def assert_agrees(network, shape, rows, clip_norm, kind, device="cpu"):
    network.to(device)
    inputs, labels = torch.randn(8, *shape), torch.randint(CLASSES, (8,))
    clipper = choose_clipper(network, inputs[:4].to(device))
    assert type(clipper) is kind
    objective = Objective(CLASSES)
    trainer = Trainer(network, objective, Schedule(1, 1, 8, 0.1), clipper, micro_batch_size=5)
    examples = Examples(TensorInputs(inputs), labels.numpy(), np.zeros(8, int))
    found = clipped_by(trainer, examples)(np.arange(rows), clip_norm)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = opacus_sum(
            network, inputs[:rows].to(device), labels[:rows].to(device), clip_norm
        )
    assert found.shape == expected.shape
    # Gram matrices in float32 overstate a norm by the most that their rounding could hide.
    tolerance = 1e-4 if has_quick_float64(trainer.device) else 2e-3
    assert (found - expected).norm() <= tolerance * expected.norm()


def frozen_at(places, network):
    """The last parameter always trains."""
    for place, parameter in enumerate(list(network.parameters())[:-1]):
        parameter.requires_grad_(place not in places)
    return network


@given(widths=st.lists(st.integers(1, 40), min_size=1, max_size=4), rows=ROWS, clip_norm=CLIP_NORMS)
def test_stacks_of_dense_layers(widths, rows, clip_norm):
    torch.manual_seed(0)
    layers = [nn.Flatten()]
    for sizes in pairwise([2 * widths[0], *widths[1:], CLASSES]):
        layers += nn.Linear(*sizes), nn.ReLU()
    assert_agrees(nn.Sequential(*layers[:-1]), (2, widths[0]), rows, clip_norm, DenseClipper)


@given(
    widths=st.lists(st.integers(2, 24), min_size=2, max_size=4),
    positions=st.sampled_from([(), (2,), (30,), (2, 3)]),
    bias=st.booleans(),
    frozen=FROZEN,
    rows=ROWS,
    clip_norm=CLIP_NORMS,
)
def test_dense_layers_at_many_positions(widths, positions, bias, frozen, rows, clip_norm):
    torch.manual_seed(0)
    layers = []
    for sizes in pairwise(widths):
        layers += nn.Linear(*sizes, bias=bias), nn.Tanh()
    head = nn.Linear(widths[-1] * int(np.prod(positions)), CLASSES)
    network = frozen_at(frozen, nn.Sequential(*layers, nn.Flatten(), head))
    assert_agrees(network, (*positions, widths[0]), rows, clip_norm, BookkeepingClipper)


@settings(max_examples=80)
@given(
    channels=st.sampled_from([4, 32]),
    kernel=st.sampled_from([1, 3, (3, 2)]),
    stride=st.sampled_from([1, 2, (1, 3)]),
    padding=st.sampled_from([0, 1, (2, 0)]),
    dilation=st.sampled_from([1, 2, (1, 2)]),
    groups=st.sampled_from([1, 1, 2, 4]),
    bias=st.booleans(),
    size=st.sampled_from([5, 8, 14]),
    frozen=FROZEN,
    rows=ROWS,
    clip_norm=CLIP_NORMS,
)
def test_convolutions(
    channels, kernel, stride, padding, dilation, groups, bias, size, frozen, rows, clip_norm
):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(channels, 2 * channels, kernel, stride, padding, dilation, groups, bias),
        nn.GroupNorm(2, 2 * channels),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * channels, CLASSES),
    )
    shape = channels, size, size + 1
    assert_agrees(frozen_at(frozen, network), shape, rows, clip_norm, BookkeepingClipper)


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("linear", (9,), DenseClipper),
        ("mlp", (3, 4, 4), DenseClipper),
        ("features", (512,), DenseClipper),
        ("cnn", (3, 16, 16), BookkeepingClipper),
        pytest.param("resnet18", (3, 32, 32), BookkeepingClipper, marks=pytest.mark.slow),
    ],
)
def test_every_built_in_network_takes_the_fast_path(name, shape, kind, device):
    torch.manual_seed(0)
    network = feature_head(CLASSES) if name == "features" else build_network(name, shape, CLASSES)
    assert_agrees(network, shape, 3, 0.5, kind, device)
