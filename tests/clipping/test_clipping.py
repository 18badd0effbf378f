"""The single-pass clipper against Opacus' per-row gradients, and both against plain autograd."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import trainable
from secure_dbfed.clipping.dense import DenseClipper, is_dense_stack
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.whole_rows import OpacusClipper
from secure_dbfed.errors import InputError
from secure_dbfed.models.networks import build_network


def losses(logits):
    return logits.logsumexp(1) - logits[:, 0]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def row_by_row(network, inputs, clip_norm):
    total = 0
    for row in inputs:
        loss = losses(network(row[None])).sum()
        gradient = flat(torch.autograd.grad(loss, trainable(network), materialize_grads=True))
        total = total + gradient * min(1, clip_norm / gradient.norm().clamp(min=1e-30))
    return total


def assert_engines_agree(network, inputs, clip_norm):
    expected = row_by_row(network, inputs, clip_norm)
    fast = flat(BookkeepingClipper(network).clipped_sum(inputs, losses, clip_norm))
    opacus = flat(OpacusClipper(network).clipped_sum(inputs, losses, clip_norm))
    scale = expected.norm() + 1e-3
    assert (fast - opacus).norm() <= 1e-4 * scale
    assert (fast - expected).norm() <= 1e-4 * scale


@pytest.mark.parametrize(("name", "norm"), [("cnn", "group"), ("resnet18", "locked")])
def test_built_in_image_networks(name, norm):
    torch.manual_seed(0)
    network = build_network(name, (3, 16, 16), 4, norm)
    assert_engines_agree(network, torch.rand(2, 3, 16, 16), 0.5)


def test_an_in_place_activation_is_clipped_correctly():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    inputs = torch.randn(6, 4)
    found = flat(BookkeepingClipper(network).clipped_sum(inputs, losses, 0.2))
    assert torch.allclose(found, row_by_row(network, inputs, 0.2), atol=1e-5)


def shared_weight():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def unknown_layer():
    return nn.Sequential(nn.Linear(4, 4), nn.PReLU(4))


def with_an_idle_layer():
    network = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    network[1].idle = nn.Linear(4, 4)
    return network


def stack(first, last):
    return nn.Sequential(first, nn.ReLU(), last)


def stack_with_a_shared_weight():
    return stack(*shared_weight()[::2])


class Doubled(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


def subclass_of_a_known_layer():
    return stack(Doubled(4, 4), nn.Linear(4, 4))


@pytest.mark.parametrize(
    "build",
    [
        shared_weight,
        with_an_idle_layer,
        unknown_layer,
        stack_with_a_shared_weight,
        subclass_of_a_known_layer,
    ],
)
def test_other_networks_go_to_opacus_and_say_so(build, caplog):
    torch.manual_seed(0)
    network, inputs = build(), torch.randn(5, 4)
    with caplog.at_level(logging.WARNING):
        clipper = choose_clipper(network, torch.randn(4, 4))
    assert clipper.name == "opacus"
    assert "Opacus" in caplog.text
    found = flat(clipper.clipped_sum(inputs, losses, 0.2))
    assert torch.allclose(found, row_by_row(network, inputs, 0.2), atol=1e-5)


@pytest.mark.parametrize(
    "alter",
    [
        lambda network: network[0].bias.requires_grad_(False),
        lambda network: network[1].register_forward_hook(lambda _, __, output: 3 * output),
        lambda network: network[2].register_forward_pre_hook(lambda _, rows: rows[0].tanh()),
        lambda network: network.append(nn.ReLU()),
        lambda network: network.extend([nn.ReLU(), *[nn.Linear(3, 3), nn.ReLU()] * 2][:-1]),
    ],
)
def test_a_stack_that_is_not_quite_plain_goes_through_autograd(alter):
    torch.manual_seed(0)
    network, inputs = stack(nn.Linear(4, 6), nn.Linear(6, 3)), torch.randn(5, 4)
    alter(network)
    clipper = choose_clipper(network, torch.randn(4, 4))
    assert isinstance(clipper, BookkeepingClipper)
    found = flat(clipper.clipped_sum(inputs, losses, 0.2))
    assert torch.allclose(found, row_by_row(network, inputs, 0.2), atol=1e-5)


def parametrized(network):
    parametrize.register_parametrization(network[0], "weight", nn.Tanh())


def with_its_own_forward(network):
    network[1].forward = torch.tanh


def with_a_frozen_layer(network):
    network[0].requires_grad_(False)


@pytest.mark.parametrize("alter", [parametrized, with_its_own_forward, with_a_frozen_layer])
def test_a_network_that_only_looks_like_a_plain_stack_is_not_taken_for_one(alter):
    network, rows = stack(nn.Linear(4, 6), nn.Linear(6, 3)), torch.zeros(4, 4)
    assert is_dense_stack(network, rows)
    alter(network)
    assert not is_dense_stack(network, rows)


@contextmanager
def older_switch(device):
    torch.set_float32_matmul_precision("medium")
    yield
    assert torch.get_float32_matmul_precision() == "medium"


@contextmanager
def newer_switch(device):
    backend = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    backend.fp32_precision = "tf32"
    yield
    assert backend.fp32_precision == "tf32"


@pytest.fixture
def restoring_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.usefixtures("restoring_precision")
@pytest.mark.parametrize("kind", [DenseClipper, BookkeepingClipper, OpacusClipper])
@pytest.mark.parametrize("coarse", [older_switch, newer_switch, torch.autocast])
def test_a_callers_reduced_precision_never_reaches_the_clipping(kind, coarse, device):
    torch.manual_seed(0)
    clipper = kind(build_network("mlp", (128,), 16).to(device))
    inputs, precisions = torch.randn(64, 128, device=device), set()

    def watching(logits):
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        precisions.update([logits.dtype, *(backend.fp32_precision for backend in backends)])
        return losses(logits)

    expected = flat(clipper.clipped_sum(inputs, losses, 0.1))
    with coarse(device):
        found = flat(clipper.clipped_sum(inputs, watching, 0.1))
    assert precisions == {torch.float32, "ieee"}  # few CPUs have the coarse products
    assert (found - expected).norm() <= 1e-6 * expected.norm()


def test_checking_a_network_leaves_its_weights_as_they_were():
    network = build_network("mlp", (5,), 2)
    before = flat(network.parameters()).clone()
    assert choose_clipper(network, torch.randn(4, 5)).name == "book-keeping"
    assert torch.equal(flat(network.parameters()), before)


class Around(nn.Module):
    """Two dense layers, with something done before and after the first."""

    def __init__(self, before, after):
        super().__init__()
        self.before, self.after = before, after
        self.first, self.head = nn.Linear(3, 5), nn.Linear(20, 2)

    def forward(self, rows):
        return self.head(self.after(self.first(self.before(rows)).tanh()).flatten(1))


def made_up_rows():
    torch.manual_seed(0)
    return torch.randn(4, 4, 3)


@pytest.mark.parametrize(
    ("move", "engine"),
    [
        (lambda x: x.transpose(0, 1), "book-keeping"),
        (lambda x: x.flip(0), "vmap"),
        (lambda x: x.roll(1, 0) if x.shape[2] == 3 else x.roll(-1, 0), "vmap"),
    ],
)
def test_rows_out_of_place_are_never_clipped_by_another_rows_norm(move, engine):
    """The unclipped gradient would be right even so."""
    probe, network = made_up_rows(), Around(move, move)
    with pytest.raises(InputError, match="first axis"):
        choose_clipper(network, probe, force_opacus=True)
    clipper, inputs = choose_clipper(network, probe), torch.randn(4, 4, 3)
    assert clipper.name == engine
    found = flat(clipper.clipped_sum(inputs, losses, 0.2))
    assert torch.allclose(found, row_by_row(network, inputs, 0.2), atol=1e-5)


def test_nan_on_the_made_up_rows_does_not_hide_that_rows_are_mixed():
    probe = made_up_rows()
    with pytest.raises(InputError, match="other rows"):
        choose_clipper(Around(torch.log, lambda x: x - x.mean(0)), probe)
    assert choose_clipper(Around(torch.log, torch.relu), probe).name == "book-keeping"


def test_a_network_that_gives_only_nan_cannot_be_checked():
    probe = made_up_rows()
    with pytest.raises(InputError, match="cannot be checked"):
        choose_clipper(Around(lambda x: (x - 100).log(), torch.relu), probe)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e38])
def test_one_bad_image_leaves_the_other_rows_alone(bad, device):
    torch.manual_seed(0)
    network = build_network("cnn", (3, 8, 8), 4).to(device)
    clipper, inputs = BookkeepingClipper(network), torch.rand(4, 3, 8, 8).to(device)
    others = flat(clipper.clipped_sum(inputs[1:], losses, 0.5))
    inputs[0, 0, 0, 0] = bad
    assert (flat(clipper.clipped_sum(inputs, losses, 0.5)) - others).norm() <= 0.501


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_a_layer_on_which_opacus_fails_gets_a_clear_error():
    network = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 5)), nn.Linear(5, 2))
    with pytest.raises(InputError, match="Opacus cannot clip"):
        choose_clipper(network, made_up_rows()[0], force_opacus=True)
