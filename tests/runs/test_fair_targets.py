import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.aggregation.plain import PlainSealer
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import CHECKS, TRIALS
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.stages.rule import CHECK, HISTOGRAM
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.sweeps.retarget import retarget
from tests.cli.calling import refusal, succeeds, training, words
from tests.folders import private as private_of
from tests.runs.small_runs import contents
from tests.samples import COLUMNS, patients

SCHEDULE = {"rounds": 3, "local_epochs": 1, "batch_size": 128, "lr": 0.03, "clients": 3}
FAIR = SCHEDULE | {"fair": "demographic-parity", "max_gap": 0.1, "device": "cpu"}
PRIVATE = FAIR | {"dp_epsilon": 8}


def people(rows=3000, seed=0, classes=2):
    """The first input gives the group away, and the label leans on it."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(2, (rows,), generator=generator)
    inputs = torch.randn(rows, 5, generator=generator)
    inputs[:, 0] = inputs[:, 0] / 2 + 2 * groups - 1
    leaning = inputs[:, 1 : classes + 1].clone()
    leaning[:, 1] += inputs[:, 0] / 2
    return inputs, leaning.argmax(1), groups


def train(out, settings=FAIR, classes=2, **supplied):
    rows = {"data": people(classes=classes), "test": people(6000, 1, classes)}
    return secure_dbfed.train(settings, out=out, **rows | supplied)


def rule_of(run):
    return read_arrays(run.path / "model.safetensors", ModelSpec)[1].rule


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fair"))


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A private run, with the exact counts at its sites and what they sent, by topic."""
    exact, sent, release = [], {}, PrivacyGuard.histogram

    def watch_release(guard, what, index, counts, norm, **options):
        exact.append((what, int(guard.ledger.client[-1]), counts))
        return release(guard, what, index, counts, norm, **options)

    def watch_seal(sealer, values, *, topic, client, share=1.0):
        sent.setdefault(topic.partition("@")[0], []).append(values)
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivacyGuard, "histogram", watch_release)
        patch.setattr(PlainSealer, "seal", watch_seal)
        return train(tmp_path_factory.mktemp("private"), PRIVATE), exact, sent


def test_the_report_shows_before_and_after(run):
    target, metric = run.report["fair_target"], "demographic_parity_gap"
    assert target["before"]["fairness"][metric] > 0.2
    assert target["gap"] == run.report["fairness"][metric] < 0.1
    assert target["verdict"] != "missed" and target["one_class"] is None
    assert run.evaluate(people(100_000, 2))["fair_target"]["verdict"] == "met"
    assert target["after"]["accuracy"] == run.report["accuracy"] > 0.8
    assert target["accuracy_paid"] > 0 and "equal_opportunity_gap" in target["worsened"]


@pytest.mark.parametrize(("method", "classes"), [("fedavg", 2), ("fairfed", 2), ("dbfed", 3)])
def test_it_works_on_every_method_and_with_more_classes(tmp_path, method, classes):
    target = train(tmp_path, FAIR | {"method": method}, classes).report["fair_target"]
    assert target["gap"] < 0.1 < target["before"]["fairness"][target["metric"]]


def test_predict_and_evaluate_use_the_saved_rule_without_the_group(run):
    loaded, rows = secure_dbfed.load(run.path), people(6000, 1)
    predicted = loaded.predict(rows[0])
    np.testing.assert_array_equal(
        predicted, pd.read_csv(private_of(run.path) / "predictions.csv").prediction
    )
    np.testing.assert_array_equal(loaded.predict(rows[0][:50].flip(0)), predicted[:50][::-1])
    assert loaded.evaluate(rows)["fair_target"] == run.report["fair_target"]
    assert loaded.evaluate(people(40, 2))["fair_target"]["verdict"] == "inconclusive"


@pytest.mark.parametrize("classes", [2, 3])
def test_test_rows_play_no_part(tmp_path, classes):
    inputs, labels, groups = people(90, 5, classes)
    other = train(tmp_path / "a", classes=classes, test=(inputs * 3, labels.flip(0), 1 - groups))
    assert rule_of(other) == rule_of(train(tmp_path / "b", classes=classes))


def test_every_count_is_noised_and_charged_before_it_is_sent(private):
    run, exact, sent = private
    for client in range(3):
        ledger = Ledger(private_of(run.path) / f"ledger/client-{client}.json")
        trials = [(f"{CHECK}-{n}", "0") for n in range(TRIALS)]
        last = [("fair-confirmation", f"0-{n}") for n in range(TRIALS, CHECKS)]
        for what, parts in ((HISTOGRAM, [(HISTOGRAM, HISTOGRAM)]), (CHECK, trials + last)):
            each = [c.ravel() for *whose, c in exact if whose == [what, client]]
            answers = [charge.answer for charge in ledger.charges() if charge.what == what]
            assert answers == [tuple(sent[t][client][f"part/{n}"].ravel()) for t, n in parts]
            counts, answers = np.concatenate(each), np.concatenate(answers)
            (rows,) = set(map(sum, each))  # a row is in one cell
            assert rows == pytest.approx(1000, abs=100) and counts.min() >= 0
            deviation = ledger.plan.release(what).noise_multiplier
            assert np.std(answers - counts) == pytest.approx(
                deviation, rel=3.5 / len(counts) ** 0.5
            )


def test_the_rule_is_inside_the_same_epsilon(private):
    report = private[0].report
    for client in report["privacy"]["clients"]:
        assert 0.95 * 8 <= client["epsilon"] <= 8
        counts = {release["what"]: release["count"] for release in client["releases"]}
        assert (counts[HISTOGRAM], counts[CHECK]) == (1, CHECKS)
    assert report["fair_target"]["gap"] < 0.15


def test_a_run_stopped_while_fitting_resumes_without_a_second_answer(tmp_path):
    release = PrivacyGuard.histogram

    def stop(guard, what, index, *given, **options):
        answer = release(guard, what, index, *given, **options)
        if (what, index, guard.ledger.client) == (CHECK, 11, "client-1"):
            raise KeyboardInterrupt
        return answer

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PrivacyGuard, "histogram", stop)
        train(tmp_path, PRIVATE)
    paid = Ledger(private_of(tmp_path) / "ledger/client-0.json").charges()
    report = secure_dbfed.resume(tmp_path, data=people(), test=people(6000, 1)).report
    charges = Ledger(private_of(tmp_path) / "ledger/client-0.json").charges()
    assert charges[: len(paid)] == paid and len(charges) == len(paid) + CHECKS - 12
    assert report["privacy"]["epsilon"] <= 8 and report["fair_target"]["gap"] < 0.15


@pytest.mark.slow
def test_under_encryption_no_count_travels_in_clear_and_the_sum_is_exact(tmp_path, monkeypatch):
    monkeypatch.delattr(PlainSealer, "seal")
    run = train(tmp_path, PRIVATE | {"encrypt": True})
    ledgers = [Ledger(path) for path in (private_of(tmp_path) / "ledger").glob("*.json")]
    answers = [c.answer for ledger in ledgers for c in ledger.charges() if c.what == HISTOGRAM]
    by_prediction = np.sum(answers, 0).reshape(-1, 2).sum(0)
    share = run.report["fair_target"]["fit"]["share_without_rule"]
    assert share == pytest.approx(by_prediction[1] / by_prediction.sum(), abs=1e-6)
    assert run.report["encryption"] and run.report["fair_target"]["gap"] < 0.15


def test_another_rule_costs_no_budget_and_leaves_the_run_alone(private, tmp_path):
    run = private[0]
    files, rows = contents(run.path), people(6000, 1)
    with pytest.raises(InputError, match="--fair-also equalized-odds"):  # it was never counted
        retarget(run, tmp_path / "odds", Target("equalized-odds", 0.1))
    plain = retarget(run, tmp_path / "plain", None)
    assert plain.report["privacy"] == run.report["privacy"]
    assert plain.report["derived_from"] == run.path.name and plain.report["fair_target"] is None
    assert plain.report["fairness"] == run.report["fair_target"]["before"]["fairness"]
    assert plain.evaluate(rows)["accuracy"] == pytest.approx(plain.report["accuracy"], abs=0.01)
    assert rule_of(
        retarget(plain, tmp_path / "back", Target("demographic-parity", 0.1))
    ) == rule_of(run)
    assert contents(run.path) == files


@pytest.mark.parametrize("classes", [2, 3])
def test_further_targets_get_rules_and_verdicts_of_their_own(tmp_path, classes):
    also = ["min-ratio:0.8", "min-group-recall:0.9", "demographic-parity:0.9"]
    run = train(tmp_path / "run", FAIR | {"fair_also": also, "positive_label": "1"}, classes)
    ratio, recall, loose = (
        retarget(run, tmp_path / str(n), Target.parse(one)) for n, one in enumerate(also)
    )
    target = ratio.report["fair_target"]
    assert (target["min_ratio"], target["max_gap"]) == (0.8, None) and target["verdict"] != "missed"
    assert target["gap"] == ratio.report["fairness"]["demographic_parity_ratio"] > 0.75
    assert ratio.evaluate(people(6000, 1, classes))["fair_target"] == target
    assert "selection rates of at least 0.8" in (ratio.path / "report.html").read_text("utf-8")
    target, groups = recall.report["fair_target"], recall.report["groups"]
    assert target["gap"] == min(group["true_positive_rate"] for group in groups) > 0.88
    target, inputs = loose.report["fair_target"], people(500, 2, classes)[0]
    assert not target["applied"] and target["verdict"] == "met" and target["accuracy_paid"] == 0
    assert "with no rule applied" in (loose.path / "report.html").read_text("utf-8")
    np.testing.assert_array_equal(loose.predict(inputs), loose.predict_proba(inputs).argmax(1))
    with pytest.raises(InputError, match=r"--fair-also equalized-odds:0\.02"):
        retarget(run, tmp_path / "odds", Target("equalized-odds"))


def test_a_custom_module_gets_the_group_head(tmp_path):
    model = nn.Sequential(nn.Linear(5, 2))
    run = train(tmp_path, model=model)
    assert run.report["fair_target"]["gap"] < 0.1 and model[0].out_features == 2
    assert len(secure_dbfed.load(tmp_path, model=model).predict(people(7)[0])) == 7


def test_a_known_group_is_read_at_prediction(tmp_path):
    rows, test = patients(1500), patients(300, 1)
    for table in (rows, test):  # or the model would treat both sexes alike
        table.loc[table.sex == "Male", "age"] += 15
    settings = FAIR | COLUMNS | {"known_group": True}
    run = secure_dbfed.train(settings, data=rows, test=test, out=tmp_path)
    predicted = run.predict(test.drop(columns="outcome"))
    np.testing.assert_array_equal(
        predicted, pd.read_csv(private_of(tmp_path) / "predictions.csv").prediction
    )
    assert (run.predict(test.assign(sex="Female")) != run.predict(test.assign(sex="Male"))).any()
    with pytest.raises(InputError, match="lacks 'sex'"):
        run.predict(test.drop(columns="sex"))
    assert (run.predict(test.assign(sex=[None, *test.sex[1:]]))[1:] == predicted[1:]).all()
    with pytest.raises(InputError, match="has none for 'Diverse'"):
        run.evaluate(pd.concat([test, test.assign(sex="Diverse")]))


def test_a_rule_that_is_not_applied_needs_no_group(tmp_path):
    run = train(tmp_path, FAIR | {"known_group": True, "max_gap": 0.9, "select_share": 0.2})
    assert run.report["fair_target"]["fit"]["not_applied"] == "already-met"
    assert run.report["cut_off"]["select_share"] == 0.2
    assert run.predict(people(6000, 1)[0]).mean() == pytest.approx(0.2, abs=0.02)


def test_a_known_group_comes_beside_tensors(tmp_path):
    run, (inputs, _, groups) = train(tmp_path, FAIR | {"known_group": True}), people(6000, 1)
    stored = pd.read_csv(private_of(tmp_path) / "predictions.csv").prediction
    np.testing.assert_array_equal(run.predict((inputs, groups)), stored)
    with pytest.raises(InputError, match=r"\(inputs, groups\)"):
        run.predict(inputs)


def test_a_tiny_group_and_a_client_without_it_are_named(tmp_path):
    inputs, labels, groups = people(600)
    sites = [(inputs, labels, torch.where(torch.arange(600) < 4, 2, groups)), people(600, 3)]
    report = train(tmp_path, FAIR | {"clients": 2}, data=sites).report
    assert report["fair_target"]["fit"]["groups_left_out"] == ["2"]
    assert report["fair_target"]["verdict"] != "met"
    warnings = " ".join(report["warnings"])
    assert "groups '2' have too few training rows" in warnings
    assert "Some sites have no training rows of the groups '2'" in warnings


def test_the_command_prints_the_verdict_and_the_price(tmp_path):
    options = "--fair", "equalized-odds", "--max-gap", 0.01, "--out", tmp_path / "run"
    result = succeeds(*training(tmp_path), *options)
    shown = words(result.stdout)
    assert "the target is an equalised odds gap of at most 0.01" in shown
    assert "Without the rule" in shown and "estimate of the group" in shown
    assert "'Female', 'Male' are too small for a gap of 0.01" in words(result.stderr)
    assert json.loads((tmp_path / "run/report.json").read_text())["fair_target"]["verdict"] != "met"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-gap", "0.1"], "Add one, such as --fair"),
        (["--known-group"], "Add one, such as --fair"),
        (["--min-ratio", "0.8", "--max-gap", "0.1"], "Give one"),
        (["--min-ratio", "0.8", "--min-group-recall", "0.8"], "Give one"),
        (["--min-ratio", "80"], "--min-ratio should be less than 1"),
        (["--min-ratio", "0"], "--min-ratio should be greater than 0"),
        (["--fair", "equalized-odds", "--min-ratio", "0.8"], "goes with --fair demographic-parity"),
        (["--min-ratio", "0.8", "--fair-also", "min-ratio"], "between 0 and 1"),
        (["--fair", "equalized-odds", "--max-gap", "5"], "--max-gap should be less than 1"),
        (["--fair", "equalized-odds", "--max-gap", "nan"], "--max-gap should be"),
        (["--fair", "equalized-odds", "--method", "local"], "another --method"),
        (["--fair", "equalized-odds", "--fair-also", "equalised-odds:0.1"], "Did you mean"),
        (["--fair", "equalized-odds", "--fair-also", "equalized-odds:x"], "must be from 0"),
    ],
)
def test_bad_options_are_refused(options, message):
    assert message in refusal("train", *options)


def test_the_default_gap():
    assert TrainConfig(fair="equal-opportunity").targets == [Target("equal-opportunity", 0.02)]
    assert TrainConfig(fair="equalized-odds", max_gap=0).targets[0].bound == 0


@pytest.mark.parametrize("text", ["min-ratio:0.8", "min-group-recall:0.7"])
def test_a_floor_implies_its_criterion(text):
    name, bound = text.replace("-", "_").split(":")
    config = TrainConfig(**{name: bound})
    assert list(map(str, config.targets)) == [text] and config.fair == Target.parse(text).criterion
    assert TrainConfig(**config.settings()) == config
