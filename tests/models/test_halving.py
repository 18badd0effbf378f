import pytest
import torch
from torch import nn

from secure_dbfed.models.halving import Halve


@pytest.mark.parametrize("size", [(6, 4), (5, 4), (4, 7)])
def test_it_gives_the_values_and_gradients_of_pytorchs_pooling(size):
    images = torch.randn(3, 2, *size, requires_grad=True)
    ours, theirs = Halve()(images), nn.AvgPool2d(2)(images)
    weights = torch.randn_like(theirs)
    assert torch.allclose(ours, theirs, atol=1e-6)
    assert torch.equal(*(torch.autograd.grad(one, images, weights)[0] for one in (ours, theirs)))
