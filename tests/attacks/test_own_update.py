import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import secure_dbfed
from secure_dbfed.attacks.reconstruction import attack

ROWS = torch.randn(300, 12, generator=torch.Generator().manual_seed(0))
TRUTH = {"inputs": ROWS[:2], "labels": torch.tensor([0, 2]), "decoys": ROWS[2:]}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(attack.DEFAULT_ITERATIONS, attack.Vectors, 150)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 3))


def gradient(model, inputs=TRUTH["inputs"]):
    device = next(model.parameters()).device
    loss = functional.cross_entropy(model(inputs.to(device)), TRUTH["labels"].to(device))
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def test_a_gradient_leaks_and_the_model_is_left_as_it_was(model, device):
    before = copy.deepcopy(model.to(device).state_dict())
    finding = secure_dbfed.audit_update(model, gradient(model), **TRUTH)
    assert finding["verdict"] == "leak" and finding["score"] > 0.9 > finding["null_score"]
    assert sorted(finding["labels"]) == [0, 2]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_change_over_several_steps_leaks(model):
    trained = copy.deepcopy(model)
    for _ in range(3):
        for parameter, step in zip(trained.parameters(), gradient(trained).values(), strict=True):
            parameter.data -= 0.05 * step
    change = {name: w - model.state_dict()[name] for name, w in trained.state_dict().items()}
    finding = secure_dbfed.audit_update(model, change, lr=0.05, steps=3, **TRUTH)
    assert (finding["verdict"], finding["scenario"]) == ("leak", "as-trained")


def test_an_update_of_the_other_sign_leaks_too(model):
    update = {name: -values for name, values in gradient(model).items()}
    assert secure_dbfed.audit_update(model, update, **TRUTH)["verdict"] == "leak"


def test_the_truth_does_not_help_and_only_a_defence_can_earn_no_leak_found(model):
    others = {"inputs": ROWS[-2:], "labels": torch.tensor([1, 1]), "decoys": ROWS[2:-2]}
    wrong = secure_dbfed.audit_update(model, gradient(model), **others)
    assert wrong["verdict"] == "inconclusive" and "defended=True" in wrong["reason"]
    noised = {name: g + 100 * torch.randn_like(g) for name, g in gradient(model).items()}
    finding = secure_dbfed.audit_update(model, noised, **TRUTH, defended=True)
    assert finding["verdict"] == "no-leak-found"


@pytest.mark.slow
def test_at_most_five_of_a_hundred_updates_from_other_rows_are_called_a_leak(model, monkeypatch):
    monkeypatch.setitem(attack.DEFAULT_ITERATIONS, attack.Vectors, 60)
    verdicts = []
    for _ in range(100):
        rows = torch.randn(300, 12)
        truth = TRUTH | {"inputs": rows[:2], "decoys": rows[2:]}
        update = gradient(model, torch.randn(2, 12))
        verdicts.append(secure_dbfed.audit_update(model, update, **truth, defended=True)["verdict"])
    assert verdicts.count("leak") <= 5 and verdicts.count("no-leak-found") >= 80


def test_too_few_decoys_are_inconclusive(model):
    finding = secure_dbfed.audit_update(model, gradient(model), **TRUTH | {"decoys": ROWS[2:9]})
    assert finding["verdict"] == "inconclusive" and "too few decoys" in finding["reason"]


def test_a_model_that_the_attack_cannot_handle_is_inconclusive():
    model = nn.Sequential(nn.Unflatten(1, (12, 1)), nn.Conv1d(12, 3, 1), nn.Flatten())
    finding = secure_dbfed.audit_update(model, gradient(model), **TRUTH)
    assert finding["verdict"] == "inconclusive" and "nn.Linear" in finding["reason"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"update": {}}, "must hold '0.weight'"),
        ({"update": [1, 2]}, "mapping"),
        ({"update": {"0.bias": torch.full((32,), torch.nan)}}, "NaN"),
        ({"steps": 3}, "pass lr"),
        ({"lr": -1.0}, "positive"),
        ({"lr": 0.1, "optimizer": "lion"}, "adam or sgd"),
        ({"labels": torch.tensor([0, 3])}, "one logit for each class"),
        ({"decoys": ROWS[:, :5]}, "shape"),
        ({"inputs": ROWS[:2, :5], "decoys": ROWS[:, :5]}, "into logits"),
    ],
)
def test_a_wrong_call_is_explained(model, changes, message):
    with pytest.raises(secure_dbfed.InputError, match=message):
        secure_dbfed.audit_update(model, **{"update": gradient(model)} | TRUTH | changes)
