"""The single-pass clipper against Opacus' per-row gradients, and both against plain autograd."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from secure_dbfed.errors import InputError
from secure_dbfed.models.networks import build_network
from secure_dbfed.privacy.bookkeeping import BookkeepingClipper
from secure_dbfed.privacy.clipping import OpacusClipper, trainable
from secure_dbfed.privacy.engine import choose_clipper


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


@given(
    widths=st.lists(st.integers(2, 24), min_size=2, max_size=4),
    positions=st.sampled_from([(), (2,), (30,)]),
    rows=st.integers(1, 9),
    bias=st.booleans(),
    freeze_first=st.booleans(),
    clip_norm=st.sampled_from([0.05, 1.0, 100.0]),
)
def test_dense_layers(widths, positions, rows, bias, freeze_first, clip_norm):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += nn.Linear(inputs, outputs, bias=bias), nn.Tanh()
    layers[0].weight.requires_grad_(not freeze_first)
    head = nn.Linear(widths[-1] * (positions[0] if positions else 1), 3)
    network = nn.Sequential(*layers, nn.Flatten(), head)
    assert_engines_agree(network, torch.randn(rows, *positions, widths[0]), clip_norm)


@given(
    channels=st.sampled_from([4, 32]),
    kernel=st.sampled_from([1, 3, (3, 2)]),
    stride=st.sampled_from([1, 2, (1, 3)]),
    padding=st.sampled_from([0, 1, (2, 0)]),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 1, 2]),
    size=st.sampled_from([5, 12]),
    rows=st.integers(1, 5),
    freeze_norm=st.booleans(),
)
def test_convolutions(channels, kernel, stride, padding, dilation, groups, size, rows, freeze_norm):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(channels, 2 * channels, kernel, stride, padding, dilation, groups),
        nn.GroupNorm(2, 2 * channels).requires_grad_(not freeze_norm),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * channels, 3),
    )
    assert_engines_agree(network, torch.randn(rows, channels, size, size + 1), 0.1)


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


def called_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def unknown_layer():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))


@pytest.mark.parametrize("build", [shared_weight, called_twice, unknown_layer])
def test_other_networks_go_to_opacus_and_say_so(build, caplog):
    torch.manual_seed(0)
    network, inputs = build(), torch.randn(5, 4)
    with caplog.at_level(logging.WARNING):
        clipper = choose_clipper(network, torch.randn(4, 4))
    assert clipper.name == "opacus"
    assert "Opacus" in caplog.text
    found = flat(clipper.clipped_sum(inputs, losses, 0.2))
    assert torch.allclose(found, row_by_row(network, inputs, 0.2), atol=1e-5)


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


@pytest.mark.parametrize("force_opacus", [False, True])
@pytest.mark.parametrize("move", [lambda x: x.flip(0), lambda x: x.transpose(0, 1)])
def test_a_layer_that_sees_the_rows_out_of_place_is_refused(move, force_opacus):
    """Its unclipped gradient is right, but one row's part is clipped by another's norm."""
    probe = made_up_rows()
    with pytest.raises(InputError, match="first axis"):
        choose_clipper(Around(move, move), probe, force_opacus=force_opacus)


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
        choose_clipper(network, made_up_rows()[0])
