import pytest
import torch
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


@pytest.mark.parametrize(("slices", "group_outputs"), [(3, 0), (3, 3), (1, 3)])
def test_the_attacker_matches_the_gradient_that_training_takes(slices, group_outputs):
    torch.manual_seed(0)
    objective = Objective(2, slices, group_outputs=group_outputs)
    network = build_network("mlp", (5,), objective.outputs)
    inputs, labels, groups = torch.randn(4, 5), torch.tensor([0, 1, 1, 0]), torch.arange(4) % 3
    objective.losses(network(inputs), labels, groups).mean().backward()
    change = {name: -weight.grad.numpy() for name, weight in network.named_parameters()}
    seen = Observation(
        network=network,
        objective=objective,
        start=get_weights(network),
        change=change,
        rows=4,
        rates=(1.0,),
        optimizer="sgd",
    )
    cells = functional.one_hot(labels + 2 * groups, 6).float()
    expected = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    found = Replica(seen, read_evidence(seen)).gradient(inputs, cells)
    assert torch.allclose(found, expected, atol=1e-6)


def test_a_full_gpu_is_not_taken_for_a_model_that_cannot_be_attacked():
    with pytest.raises(SecureDbfedError, match="out of memory") as caught, explaining_failure():
        raise torch.OutOfMemoryError("CUDA out of memory")
    assert not isinstance(caught.value, CannotAttackError)
