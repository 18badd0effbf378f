import pytest
import torch

from secure_dbfed.stages.network.optimizer import Optimizer


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_steps_equal_those_of_pytorchs_classes(kind, device):
    """Also where a gradient is missing, or lies in memory in another order than its weight."""
    torch.manual_seed(0)
    kernel = torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last)
    ours = [kernel.requires_grad_(), torch.randn(5, device=device, requires_grad=True)]
    theirs = [weight.detach().contiguous().clone().requires_grad_() for weight in ours]
    reference = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[kind](theirs, weight_decay=0.1)
    optimizer = Optimizer(kind, ours, weight_decay=0.1)
    for step, lr in enumerate([0.1, 0.05, 0.02, 0.01]):
        theirs[0].grad = torch.randn_like(theirs[0])
        theirs[1].grad = None if step == 1 else torch.randn_like(theirs[1])
        optimizer.step([weight.grad for weight in theirs], lr)
        reference.param_groups[0]["lr"] = lr
        reference.step()
    for mine, true in zip(ours, theirs, strict=True):
        assert torch.allclose(mine, true, atol=1e-6)


def test_a_weight_that_has_moved_in_memory_is_still_updated():
    """On a GPU, `flatten_parameters` does this to an LSTM."""
    weight = torch.nn.Parameter(torch.zeros(3))
    optimizer = Optimizer("sgd", [weight], 0.0)
    weight.data = weight.data.clone()
    optimizer.step([torch.ones(3)], 0.5)
    assert weight.tolist() == [-0.5] * 3


def test_an_optimizer_in_a_spent_ones_memory_starts_afresh(device):
    gradients = torch.randn(3, 5, device=device)

    def trained(spent):
        weight = torch.ones(5, device=device)
        optimizer = Optimizer("adam", [weight], 0.0, spent)
        for gradient in gradients:
            optimizer.step([gradient], 0.1)
        return weight, optimizer

    first, spent = trained(None)
    assert torch.equal(trained(spent)[0], first)
