import pytest
import torch
from torch import nn
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.observation import (
    CannotAttackError,
    Observation,
    read_evidence,
)
from secure_dbfed.attacks.reconstruction.replica import Replica, explaining_failure
from secure_dbfed.errors import SecureDbfedError
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import get_weights


class Recurrent(nn.LSTM):
    def forward(self, inputs):
        assert not torch.backends.cudnn.enabled  # on a GPU, it would refuse the backward pass
        return super().forward(inputs)[0]


def replica_of(network, objective, rows):
    """After a backward pass."""
    seen = Observation(
        network=network,
        objective=objective,
        start=get_weights(network),
        change={name: -weight.grad.numpy() for name, weight in network.named_parameters()},
        rows=rows,
        rates=(1.0,),
        optimizer="sgd",
    )
    return Replica(seen, read_evidence(seen))


@pytest.mark.parametrize(("slices", "group_outputs"), [(3, 0), (3, 3), (1, 3)])
def test_the_attacker_matches_the_gradient_that_training_takes(slices, group_outputs):
    torch.manual_seed(0)
    priors = torch.randn(slices, 2) if slices > 1 else None
    objective = Objective(2, slices, group_outputs=group_outputs, offsets=priors)
    network = build_network("mlp", (5,), objective.outputs)
    inputs, labels, groups = torch.randn(4, 5), torch.tensor([0, 1, 1, 0]), torch.arange(4) % 3
    objective.losses(network(inputs), labels, groups).mean().backward()
    cells = functional.one_hot(labels + 2 * groups, 6).float()
    expected = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    found = replica_of(network, objective, 4).gradient(inputs, cells)
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_a_fused_layers_gradient_can_be_differentiated(kind):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    if kind == "recurrent":
        layer = Recurrent(8, 8, batch_first=True)
    network = nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 2))
    with torch.backends.cudnn.flags(False):
        network(torch.randn(1, 3, 8)).sum().backward()
    replica, cells = replica_of(network, Objective(2, 1), 1), torch.tensor([[1.0, 0.0]])

    def size(inputs):
        return replica.gradient(inputs, cells).square().sum()

    inputs = torch.randn(1, 3, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(size(inputs), inputs)
    step = 1e-3 * slope / slope.norm()
    measured = (size(inputs + step) - size(inputs - step)).item() / 2e-3
    assert measured == pytest.approx(slope.norm().item(), rel=0.02)


def test_a_full_gpu_is_not_taken_for_a_model_that_cannot_be_attacked():
    with pytest.raises(SecureDbfedError, match="out of memory") as caught, explaining_failure():
        raise torch.OutOfMemoryError("CUDA out of memory")
    assert not isinstance(caught.value, CannotAttackError)
