"""Test rows and validation rows have the whole ε, and nothing exact of them reaches a report."""

import json

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.core import guard, lifetime
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.stages.evaluation import PrivateEvaluation
from tests.folders import private
from tests.privacy.kit import gaussian_epsilon, slow
from tests.report.pages import Page
from tests.runs.small_runs import QUICK
from tests.samples import COLUMNS, patients, triple

SETTINGS = QUICK | COLUMNS | {"dp_epsilon": 4, "validation": 0.2, "device": "cpu"}
ROWS = patients(1500)


def neighbour(part, settings, rows=ROWS, copies=1):
    """The rows, and before them one more unit that falls in this part."""
    config = TrainConfig(**settings | {"dp_epsilon": None, "exact_test_counts": None})

    def size(table):
        return len(getattr(load_dataset(config, Supplied(table))[1], part))

    for seed in range(1, 100):
        extra = patients(copies, seed).assign(**{"pid": -seed} if "pid" in rows else {})
        if size(table := pd.concat([extra, rows], ignore_index=True)) == size(rows) + copies:
            return table
    raise AssertionError(f"No row fell among the {part} rows.")


def watched(monkeypatch, settings, rows, out, earlier=None):
    """A run with fixed noise, and its side releases. It repeats any `earlier` answers."""
    releases = {}

    def watch(name):
        noised = getattr(PrivacyGuard, name)

        def release(self, what, index, exact, *norm, **options):
            key = self.ledger.client, what, index
            answer = noised(self, what, index, exact, *norm, **options)
            releases[key] = exact / (norm or [1])[0], answer
            return earlier[key][1] if earlier else answer

        return release

    with monkeypatch.context() as patch:
        patch.setattr(guard, "secure_generator", lambda: np.random.default_rng(0))
        for name in ("histogram", "clipped_sum"):
            patch.setattr(PrivacyGuard, name, watch(name))
        report = secure_dbfed.train(settings, data=rows, out=out).report
    return releases, report | {"privacy": report["privacy"] | {"id": None}}


@pytest.mark.parametrize(
    ("part", "settings"),
    [
        ("test", {"fair": "equalized-odds", "partition": "column:ward", "clients": None}),
        ("validation", {"patience": 2}),
        slow("test", {"method": "local"}),
        slow("test", {"method": "pooled", "calibrate": False}),
    ],
)
def test_one_more_row_moves_each_release_by_its_sensitivity_and_the_report_only_through_them(
    tmp_path, monkeypatch, part, settings
):
    settings = SETTINGS | settings
    before, report = watched(monkeypatch, settings, ROWS, tmp_path / "a")
    after, other = watched(monkeypatch, settings, neighbour(part, settings), tmp_path / "b", before)
    moved = {key: np.linalg.norm(after[key][0] - exact) for key, (exact, _) in before.items()}
    assert after.keys() == before.keys() and max(moved.values()) <= 1 + 1e-4
    changed = {(site, what) for (site, what, _), distance in moved.items() if distance > 1e-3}
    assert len({site for site, _ in changed}) == 1
    assert {what for _, what in changed} == {w for _, w, _ in before if w.startswith(f"{part}-")}
    assert other == report
    assert Page(tmp_path / "a/report.html").text == Page(tmp_path / "b/report.html").text


def test_exact_test_counts_would_show_the_row(tmp_path, monkeypatch):
    settings = SETTINGS | {"exact_test_counts": True}
    before, report = watched(monkeypatch, settings, ROWS, tmp_path / "a")
    _, other = watched(monkeypatch, settings, neighbour("test", settings), tmp_path / "b", before)
    assert other["data"]["test_rows"] == report["data"]["test_rows"] + 1
    assert "the test rows" in report["privacy"]["not_covered"][0]
    assert not any(site["test_releases"] for site in report["privacy"]["clients"])


def test_a_tested_person_with_many_rows_counts_once(tmp_path, monkeypatch):
    settings, rows = SETTINGS | {"person": "pid"}, ROWS.assign(pid=np.arange(len(ROWS)))
    before, report = watched(monkeypatch, settings, rows, tmp_path / "a")
    more = neighbour("test", settings, rows, copies=50)
    after, other = watched(monkeypatch, settings, more, tmp_path / "b", before)
    assert max(np.abs(after[key][0] - exact).sum() for key, (exact, _) in before.items()) < 1.01
    assert other == report


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    settings = SETTINGS | {"budget": folder / "budget.json", "lifetime_epsilon": 20}
    metrics = {"right": lambda labels, predictions: np.mean(labels == predictions)}
    return secure_dbfed.train(settings, data=ROWS, out=folder / "run", metrics=metrics)


def test_each_part_has_the_whole_budget_by_an_exact_accountant(run):
    privacy = run.report["privacy"]
    delta, extra = privacy["delta"] - privacy["extra_delta"], privacy["extra_epsilon"]
    for site in privacy["clients"]:
        for releases in (site["test_releases"], site["validation_releases"]):
            precision = sum(one["count"] / one["noise_multiplier"] ** 2 for one in releases)
            assert 3.9 < gaussian_epsilon(precision**-0.5, 1, delta) + extra <= site["epsilon"] <= 4
    assert len(privacy["not_covered"]) == 5 and run.report["data"]["rows_left_out"] is None


def test_a_budget_file_pays_for_the_costliest_part(tmp_path, monkeypatch):
    def cost(releases, order):
        return 1e-3 * any(one.what == "test-counts" for one in releases)

    monkeypatch.setattr(lifetime, "renyi_cost", cost)
    settings = SETTINGS | {"budget": tmp_path / "budget.json", "lifetime_epsilon": 20}
    secure_dbfed.train(settings, data=ROWS, out=tmp_path / "run")
    assert "test-counts" in (tmp_path / "budget.json").read_text()


def test_own_metrics_go_to_the_caller_and_to_no_shared_file(run):
    rows = pd.read_csv(private(run.path) / "predictions.csv")
    assert run.report["metrics"] == {"right": np.mean(rows["label"] == rows["prediction"])}
    assert "metrics" not in json.loads((run.path / "report.json").read_text())
    assert "Your metrics" not in Page(run.path / "report.html").headings


def test_the_reported_curve_is_noised_and_the_exact_one_stays_private(run):
    exact = pd.read_csv(private(run.path) / "curves.csv")["accuracy"].to_numpy()
    curve = run.report["learning_curves"]["validation"]
    noised = np.array([point["accuracy"] for point in curve["points"]], float)
    assert np.nanmax(np.abs(noised - exact)) < 5 * curve["noise"]["accuracy"]
    assert (noised != exact).any()


def test_an_empty_group_of_other_values_is_named_and_alarms_nobody(run):
    other = run.report["groups"][-1]
    assert (other["name"], other["accuracy"], other["selection_rate"]) == ("(other)", None, None)
    assert run.report["unmeasured_groups"]["demographic_parity_gap"] == ["(other)"]
    assert not any("(other)" in warning for warning in run.report["warnings"])
    assert "too few test rows: '(other)'" in Page(run.path / "report.html").text


def test_an_interrupted_evaluation_repeats_its_answers(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def answers():
        return json.loads((private(tmp_path / "run") / "ledger/test-0.json").read_text())["charges"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PrivateEvaluation, "_count_scores", interrupt)
        secure_dbfed.train(SETTINGS, data=ROWS, out=tmp_path / "run")
    first = answers()
    secure_dbfed.resume(tmp_path / "run", data=ROWS)
    assert len(first) == 3 and answers()[:3] == first and len(answers()) == 5


def test_a_lost_test_ledger_is_not_replaced(tmp_path):
    run = secure_dbfed.train(SETTINGS, data=ROWS, out=tmp_path / "run")
    (private(run.path) / "ledger/test-1.json").unlink()
    (run.path / "report.json").unlink()
    with pytest.raises(InputError, match="test-1"):
        secure_dbfed.resume(run.path, data=ROWS)


@pytest.mark.parametrize("classes", [2, 5])
def test_too_few_test_rows_give_no_figure_and_say_how_many_it_would_take(tmp_path, classes):
    settings = QUICK | {"dp_epsilon": 0.5, "fair": "demographic-parity"}
    data, test = triple(3000, classes), triple(40, classes, seed=1)
    report = secure_dbfed.train(settings, data=data, test=test, out=tmp_path / "run").report
    assert report["accuracy"] is report["scores"]["auc"] is report["one_class"] is None
    assert set(report["fairness"].values()) == {None}
    assert report["fair_target"]["verdict"] == "inconclusive"
    assert len(report["privacy"]["not_covered"]) == 5
    assert "assumed to hold other people" in str(report["privacy"]["not_covered"])
    text = Page(tmp_path / "run/report.html").text
    assert f"about {report['test_rows_needed']:,} test rows" in text


def test_the_two_ways_to_say_it_cannot_disagree():
    assert (
        TrainConfig(dp_epsilon=1, exact_test_counts=True).settings()["noise_test_counts"] is False
    )
    with pytest.raises(InputError, match="not both"):
        TrainConfig(dp_epsilon=1, exact_test_counts=True, noise_test_counts=True)
