import numpy as np
import pytest
import torch

from secure_dbfed import load, personalize, train
from secure_dbfed.fairness.confusion import count_cells
from secure_dbfed.methods.dbfed import group_priors
from secure_dbfed.models.objective import Objective
from secure_dbfed.store.model import StoredModel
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


@pytest.mark.parametrize(
    ("rule", "score"),
    [("mean-probability", 0.75 * 0.9 + 0.05 * 0.1), ("summed-logits", 1 / (1 + 19**0.1 / 3**0.9))],
)
def test_slices_count_by_their_weights(rule, score):
    logits = torch.tensor([[1.0, 3, 1, 1000, 19, 1]]).log()
    found = Objective(2, 3, rule, weights=(0.9, 0, 0.1)).scores(logits)
    assert found[0, 1] == pytest.approx(score)


def unequal(rows, seed=0):
    """The smaller group is positive less often, and yet has higher inputs."""
    generator = torch.Generator().manual_seed(seed)
    groups = (torch.rand(rows, generator=generator) < 0.45).long()
    labels = torch.bernoulli(0.6 - 0.25 * groups, generator=generator).long()
    return (
        torch.randn(rows, 6, generator=generator) + (labels + 0.7 * groups)[:, None] * 0.7,
        labels,
        groups,
    )


def test_priors_are_added_in_training_and_the_slices_count_by_size(tmp_path):
    rows = inputs, labels, groups = unequal(400)
    priors = (
        0.5
        * torch.tensor(group_priors(count_cells((2, 2), groups.numpy(), labels.numpy()), 0)).float()
    )

    def with_priors(logits, labels, groups):
        own = logits.view(-1, 2, 2)[torch.arange(400), groups]
        return torch.nn.functional.cross_entropy(own + priors[groups], labels)

    run = federated(tmp_path, [rows], network(4), rounds=4, group_priors=0.5, calibrate=False)
    model = central(network(4), rows, 4, with_priors)
    assert_close(weights(run), weights(model))
    expected = torch.bincount(groups) / 400 @ model(inputs).view(-1, 2, 2).softmax(-1)
    np.testing.assert_allclose(
        load(run.path, model=network(4)).predict_proba(inputs), expected.detach(), atol=1e-5
    )


@pytest.mark.slow
def test_retraining_and_personalizing_keep_the_priors_and_the_weights(tmp_path):
    rows, settings = {"data": unequal(600), "test": unequal(600, 1)}, {"rounds": 5, "clients": 2}
    first = train(settings | {"group_priors": 1}, out=tmp_path / "first", **rows)
    judged = personalize(first, **rows)["overall"]["federation"]
    assert judged["brier"] == pytest.approx(first.report["scores"]["brier"])
    settings["init_from"] = first.path
    runs = [
        train(settings | own, out=tmp_path / str(len(own)), **rows)
        for own in ({}, {"group_priors": 0})
    ]
    before, kept, plain = (
        StoredModel.read(run.path / "model.safetensors").spec.slice_weights
        for run in (first, *runs)
    )
    assert before == kept and before[0] > before[1] and not plain


def test_priors_leave_the_correction_of_a_skewed_site_in_place(tmp_path):
    inputs, labels, groups = triple(600)
    sites = [(inputs[own], labels[own], groups[own]) for own in (labels == 0, labels == 1)]
    plain, with_priors = (
        weights(federated(tmp_path / str(n), sites, network(4), rounds=2, group_priors=n))
        for n in (0, 1e-6)
    )
    assert_close(with_priors, plain)


@pytest.mark.parametrize(
    ("settings", "is_told"),
    [
        ({}, True),
        ({"dp_epsilon": 8}, True),
        pytest.param({"method": "fedavg"}, False, marks=pytest.mark.slow),
        pytest.param({"fair": "demographic-parity"}, False, marks=pytest.mark.slow),
    ],
)
def test_the_card_says_which_gap_was_widened(tmp_path, settings, is_told):
    settings = {"model": "linear", "rounds": 40, "lr": 0.2, "clients": 1} | settings
    run = train(settings, out=tmp_path / "run", data=unequal(8000), test=unequal(8000, 1))
    told = [one["text"] for one in run.report["notices"] if one["code"] == "dbfed-widened-gap"]
    assert len(told) == is_told
    for text in told:
        narrowed, widened = text.split("but widened")
        assert "demographic parity" in narrowed and "equal opportunity" in widened
        assert "but widened" in (run.path / "report.html").read_text("utf-8")
