"""The clip norm holds for any weights, since the coordinator that chooses them is not trusted."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from secure_dbfed.clipping import gram
from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import row_squares
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.whole_rows import OpacusClipper

# A layer and the shape of its row, for each way in which a norm is found.
PATHS = {
    "outer product": (lambda: nn.Linear(16, 16), (16,)),
    "no bias": (lambda: nn.Linear(16, 16, bias=False), (16,)),
    "long rows": (lambda: nn.Linear(2100, 2), (2100,)),
    "gram": (lambda: nn.Linear(16, 16, bias=False), (3, 16)),
    "per row": (lambda: nn.Linear(2, 2), (8, 2)),
    "gram of patches": (lambda: nn.Conv2d(4, 16, 2), (4, 3, 2)),
    "grouped convolution": (lambda: nn.Conv2d(4, 4, 2, groups=2), (4, 3, 3)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (4, 3)),
    "layer norm": (lambda: nn.LayerNorm(4), (3, 4)),
    "sequence convolution": (lambda: nn.Conv1d(4, 16, 2), (4, 3)),
}
ENGINES = [
    (DenseClipper, "outer product"),
    (DenseClipper, "long rows"),
    *((kind, path) for kind in (BookkeepingClipper, OpacusClipper) for path in PATHS),
]


def clipped_norm(kind, layer, row, output_gradient, clip_norm):
    """Whatever the other layers hold, all that reaches this one is its input and this gradient."""
    clipper = kind(nn.Sequential(layer))
    sums = clipper.clipped_sum(
        row, lambda out: (out * output_gradient).flatten(1).sum(1), clip_norm
    )
    return torch.cat([part.flatten() for part in sums]).double().norm().item()


def around(exponent, shape, device):
    return ((0.5 + torch.rand(shape).double()) * 10**exponent).float().to(device)


@pytest.mark.parametrize(("kind", "path"), [*ENGINES, (BookkeepingClipper, "gram in float32")])
def test_no_scale_carries_a_row_over_the_clip_norm(kind, path, device, monkeypatch):
    monkeypatch.setattr(gram, "has_quick_float64", lambda device: "float32" not in path)
    path = path.removesuffix(" in float32")
    build, shape = PATHS[path]
    output_shape = build()(torch.zeros(1, *shape)).shape
    # The whole range of float32, and the ends of the range of its squares.
    exponents = st.floats(-45, 39) | st.floats(-24, -18) | st.floats(17, 20)

    def check(inputs, gradients, clip_norm, flush):
        torch.manual_seed(0)
        row, gradient = around(inputs, (1, *shape), device), around(gradients, output_shape, device)
        torch.set_flush_denormal(flush)  # as some libraries do for the whole process
        try:
            found = clipped_norm(kind, build().to(device), row, gradient, clip_norm)
        finally:
            torch.set_flush_denormal(False)
        assert found <= clip_norm * (1 + 1e-5)

    for small, flush in product([-23, -22.7, -22.4, -21, -19.5], [False, True]):
        check(18.3, small, 1e-3, flush)
        check(small, 18.3, 1e-3, flush)
    anything = given(exponents, exponents, st.sampled_from([1e-3, 1, 1e6]), st.booleans())
    settings(max_examples=30)(anything(check))()


@pytest.mark.parametrize("float64", [True, False])
def test_positions_that_nearly_cancel_stay_within_the_clip_norm(device, float64, monkeypatch):
    """Their gradient is a small difference of long sums, whose equal terms all round one way."""
    monkeypatch.setattr(gram, "has_quick_float64", lambda device: float64)
    torch.manual_seed(0)
    layer = nn.Linear(4608, 64, bias=False).to(device)
    for _ in range(40):
        row = (0.5 + torch.rand(1)) * (1 + 3e-3 * torch.randn(1, 2, 1)).repeat(1, 1, 4608)
        gradient = torch.rand(1) * torch.tensor([[[1.0], [-1.0]]])
        found = clipped_norm(BookkeepingClipper, layer, row.to(device), gradient.to(device), 1e-3)
        assert 0 < found <= 1e-3 * (1 + 1e-4)


@pytest.mark.parametrize("length", [1, 2048, 2049, 4096, 2**21 + 5])
def test_a_long_row_keeps_its_small_terms(length, device):
    rows = torch.full((2, length), 2.4e-4, device=device)
    rows[0, :32] = 1  # beside which each later square is lost to rounding
    assert torch.allclose(row_squares(rows).double(), rows.double().square().sum(1), 1e-5, 0)
