import pytest
import torch

from secure_dbfed.models.objective import Objective
from tests.methods.reference import assert_close, central, federated, network, weights
from tests.samples import triple


def test_one_client_with_a_full_batch_is_central_training_of_the_slices(tmp_path, device):
    def own_slice(logits, labels, groups):
        rows = zip(logits, labels, groups, strict=True)
        return -sum(z[3 * d : 3 * d + 3].log_softmax(0)[y] for z, y, d in rows) / len(labels)

    rows = triple(60, classes=3, groups=4)
    run = federated(tmp_path, [rows], network(12), method="dbfed", rounds=4, device=device)
    assert_close(weights(run), weights(central(network(12), rows, 4, own_slice)))


def test_with_one_group_it_is_fedavg(tmp_path, device):
    clients = [triple(rows, classes=3, groups=1, seed=rows) for rows in (50, 120)]
    settings = {"optimizer": "adam", "lr": 0.02, "batch_size": 16, "rounds": 3, "device": device}
    ours, plain = (
        federated(tmp_path / method, clients, None, method=method, **settings)
        for method in ("dbfed", "fedavg")
    )
    assert_close(weights(ours), weights(plain), 1e-6)


def test_a_row_gives_no_gradient_to_other_slices():
    logits = torch.arange(6.0)[None].requires_grad_()
    Objective(2, 3).losses(logits, torch.tensor([0]), torch.tensor([1])).backward()
    assert (logits.grad[0] != 0).tolist() == [False, False, True, True, False, False]


def test_the_two_slice_rules_worked_on_paper():
    # Three slices give class 1 the odds 3:1, 3:1 and 1:19.
    # Mean probability: (.75 + .75 + .05) / 3 = .517. Summed logits: odds 9:19, so class 0.
    logits = torch.tensor([[1.0, 3, 1, 3, 19, 1]]).log()
    assert Objective(2, 3).scores(logits)[0, 1] == pytest.approx(1.55 / 3)
    assert Objective(2, 3, "summed-logits").scores(logits).argmax() == 0


@pytest.mark.parametrize("rule", ["mean-probability", "summed-logits"])
def test_the_slice_of_an_absent_group_is_left_out_and_named(tmp_path, rule):
    inputs, labels, groups = triple(groups=2)
    model = network(6)
    with torch.no_grad():  # an untrained slice that would outvote the others
        model[2].bias[2:4] = torch.tensor([50.0, -50.0])
    test = triple(300, groups=3, seed=1)
    run = federated(
        tmp_path,
        [(inputs, labels, 2 * groups)],
        model,
        test,
        rounds=5,
        slice_rule=rule,
        calibrate=False,
    )
    model.load_state_dict({name: torch.tensor(w) for name, w in weights(run).items()})
    kept = model(test[0]).view(-1, 3, 2)[:, [0, 2]]
    expected = (kept.softmax(-1) if rule == "mean-probability" else kept).sum(1).argmax(1)
    assert run.predict(test[0]).tolist() == expected.tolist()
    assert run.report["accuracy"] == pytest.approx((expected == test[1]).double().mean().item())
    assert any("debias for '1'" in text for text in run.report["warnings"])


def test_a_group_that_only_one_client_holds_keeps_its_slice(tmp_path):
    run = federated(tmp_path, [triple(groups=1), triple(groups=2)], None, rounds=1)
    assert not any("debias for" in text for text in run.report["warnings"])
