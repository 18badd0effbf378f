"""Learning curves, early stopping and the sites' mix."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.attacks.rerun import rerun
from secure_dbfed.attacks.target import open_target
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.data.pooling import pooled
from secure_dbfed.parts import Hidden
from secure_dbfed.report.protection import across_runs
from secure_dbfed.report.sites import REST, mix_of
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.stages.evaluation import Evaluation
from secure_dbfed.stages.network import validation
from secure_dbfed.stages.network.curves import NOISED, EarlyStopping
from secure_dbfed.store.report import PrivacyReport
from tests.folders import private
from tests.report.pages import HOSTILE, Page
from tests.report.reports import for_a_page
from tests.runs.small_runs import QUICK, on_file, train_until
from tests.samples import COLUMNS, patients, triple

# Checkpoints, and so the points of the curves, come after every second of these rounds.
SUMMED = {"local_epochs": None, "local_steps": 1, "rounds": 60, "lr_schedule": "constant"}
STOPPING = SUMMED | {"patience": 6, "monitor": "accuracy", "validation": 0.2}
PRIVATE = {"dp_epsilon": 2}


def curves_in(run):
    return pd.read_csv(private(run.path) / "curves.csv")


def results(run):
    paths = (
        run.path / "model.safetensors",
        private(run.path) / "curves.csv",
        run.path / "report.json",
    )
    return {path.name: path.read_bytes() for path in paths}


def test_the_last_point_is_the_uncalibrated_models_figure(tmp_path):
    run = secure_dbfed.train(on_file(tmp_path, calibrate=False), out=tmp_path / "run")
    curves, scores = curves_in(run), pd.read_csv(private(run.path) / "scores.csv")
    assert list(zip(curves["rows"], curves["round"], strict=True)) == [
        (kind, round_) for kind in ("training", "test") for round_ in (1, 2, 3)
    ]
    outcomes = scores["label"] == "yes"
    expected = {
        "round": 3,
        "loss": log_loss(outcomes, scores["score:yes"]),
        "accuracy": run.report["accuracy"],
        "auc": roc_auc_score(outcomes, scores["score:yes"]),
        "demographic_parity_gap": run.report["fairness"]["demographic_parity_gap"],
    }
    assert curves.iloc[-1].drop("rows").to_dict() == pytest.approx(expected, abs=1e-5)
    assert run.report["learning_curves"]["test"]["points"][-1] == pytest.approx(expected, abs=1e-5)


def test_under_dp_nothing_exact_is_said_of_the_training_rows(tmp_path):
    run = secure_dbfed.train(
        on_file(tmp_path, exact_test_counts=True, **PRIVATE), out=tmp_path / "run"
    )
    assert set(curves_in(run)["rows"]) == set(run.report["learning_curves"]) == {"test"}
    assert "training_mix" not in run.report


def test_with_noised_test_counts_the_curves_stay_out_of_the_report(tmp_path):
    settings = on_file(tmp_path, **PRIVATE)
    run = secure_dbfed.train(settings, out=tmp_path / "run")
    assert "learning_curves" not in run.report and len(curves_in(run)) == 3


@pytest.mark.parametrize(("monitor", "best_of"), [("loss", min), ("accuracy", max), ("auc", max)])
def test_the_best_round_on_the_validation_rows_is_kept(tmp_path, monitor, best_of):
    seen, settings = {}, on_file(tmp_path, **STOPPING | {"monitor": monitor, "lr": 0.1})
    run = secure_dbfed.train(
        settings, out=tmp_path / "run", on_round=lambda now: seen.update({now.round: now.weights})
    )
    stop, curves = run.report["early_stopping"], run.report["learning_curves"]
    best = best_of(curves["validation"]["points"], key=lambda point: point[monitor])["round"]
    assert stop["best_round"] == best and stop["last_round"] == max(seen) == best + 6 < 60
    saved = load_file(run.path / "model.safetensors")
    for name, values in seen[best].items():
        np.testing.assert_array_equal(saved[name], values)
    assert "test" not in curves and curves["validation"]["rows"] == pytest.approx(64, abs=20)
    data = run.report["data"]
    assert data["training_rows"] + curves["validation"]["rows"] + data["test_rows"] == 400
    assert f"stopped after round {best + 6}" in Page(run.path / "report.html").text


@pytest.mark.parametrize(
    "settings",
    [STOPPING, {"method": "fairfed", "rounds": 20, "patience": 1, "monitor": "accuracy"}],
)
def test_a_private_run_that_stops_early_reports_its_whole_plan(tmp_path, monkeypatch, settings):
    stated = on_file(tmp_path, **settings, **PRIVATE)
    worse = iter(np.linspace(0.9, 0, 30))
    monkeypatch.setattr(validation, "_share", lambda *_: (next(worse), 0.01))
    run = secure_dbfed.train(stated, out=tmp_path / "run")
    privacy, ledger = run.report["privacy"], Ledger(private(run.path) / "ledger/client-0.json")
    assert run.report["early_stopping"]["last_round"] < settings["rounds"]
    planned = [release.model_dump(mode="json") for release in ledger.plan.releases]
    assert [(r["what"], r["count"]) for r in privacy["clients"][0]["releases"]] == [
        (r["what"], r["count"]) for r in planned
    ]
    assert 1.95 < privacy["epsilon"] <= 2
    assert len(privacy["not_covered"]) == 5 and not run.report["training"]["forfeited_rounds"]

    before = results(run)
    (run.path / "model.safetensors").unlink()
    (run.path / "report.json").unlink()
    assert results(secure_dbfed.resume(run.path)) == before


@pytest.mark.parametrize(
    ("values", "best"), [([0.8, 0.795, 0.7], 2), ([0.8, 0.7, 0.7], 1), ([0.8, 0.7, np.nan], 3)]
)
def test_only_a_noised_point_that_is_clearly_worse_counts_against_patience(values, best):
    series = {(NOISED, "auc"): (np.arange(1, 4), np.array(values))}
    curves = SimpleNamespace(noised=True, series=lambda *key: series[key], noise=lambda _: 0.01)
    assert EarlyStopping(curves, "auc", 2, {}).best_round == best


def test_a_resumed_run_stops_where_an_unbroken_one_does(tmp_path, monkeypatch):
    settings = on_file(tmp_path, **STOPPING)
    unbroken = secure_dbfed.train(settings, out=tmp_path / "unbroken")
    last = unbroken.report["early_stopping"]["last_round"]
    for turn in (3, 2 * last - 1):  # before the best round, and in the last
        folder = train_until(turn, settings, tmp_path / f"stopped-{turn}")
        assert results(secure_dbfed.resume(folder)) == results(unbroken), turn

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluation, "_count", interrupt)
        secure_dbfed.train(settings, out=tmp_path / "closing")
    assert results(secure_dbfed.resume(tmp_path / "closing")) == results(unbroken)


def test_a_later_run_says_that_held_out_rows_chose_its_first_weights(tmp_path):
    first = secure_dbfed.train(on_file(tmp_path, patience=1, **PRIVATE), out=tmp_path / "first")
    assert any("validation rows" in warning for warning in first.report["warnings"])
    run = secure_dbfed.train(on_file(tmp_path, init_from=first.path, **PRIVATE), out=tmp_path / "b")
    assert any("validated on" in item for item in run.report["privacy"]["not_covered"])
    assert "or validation rows" in across_runs(PrivacyReport(**run.report["privacy"]))[0]


def test_a_person_at_several_sites_is_set_aside_at_all_of_them():
    rows = patients(900).assign(pid=np.arange(900) % 300)
    config = TrainConfig(**COLUMNS, person="pid", partition="column:ward", validation=0.2)
    _, dataset = load_dataset(config, Supplied(rows))
    trained, held = pooled(*dataset.clients.values()).people, dataset.validation.people
    assert not set(trained) & set(held) and 30 <= len(set(held)) <= 65


def test_the_auc_of_several_classes_is_the_mean_over_them(tmp_path):
    run = secure_dbfed.train(QUICK | {"calibrate": False}, data=triple(400, 3), out=tmp_path / "a")
    scores = pd.read_csv(private(run.path) / "scores.csv")
    expected = roc_auc_score(scores["label"], scores.filter(like="score:"), multi_class="ovr")
    assert curves_in(run)["auc"].iloc[-1] == pytest.approx(expected)


def test_the_audit_repeats_only_the_rounds_that_ran(tmp_path):
    run = secure_dbfed.train(on_file(tmp_path, **STOPPING), out=tmp_path / "run")
    last, heard = run.report["early_stopping"]["last_round"], {}
    target = open_target(run.path, Supplied(), None, "cpu")

    def hear(round_, start, *_):
        heard[round_] = {name: values.copy() for name, values in start.items()}

    rerun(target, target.sites, defended=True, listener=hear)
    assert sorted(target.starts) == [1, last] and max(heard) == last
    for name, values in target.starts[last].items():
        np.testing.assert_allclose(heard[last][name], values, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"monitor": "auc"}, "--monitor needs --patience"),
        ({"patience": 3, "validation": 0}, "needs validation rows"),
        ({"patience": 3, "method": "local"}, "no shared model"),
        ({"patience": 3, "method": "adapt"}, "no setting of adapt"),
        ({"validation": 0.6}, "--validation should be less"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, advice):
    with pytest.raises(InputError, match=advice):
        TrainConfig(**settings)


def test_validation_rows_of_one_outcome_give_no_auc_to_stop_by(tmp_path):
    settings = on_file(tmp_path, patience=2, monitor="auc", validation=0.02, clients=1)
    rows = patients().assign(outcome=["yes"] * 8 + ["no"] * 392)
    rows.to_csv(settings["data"], index=False)
    with pytest.raises(InputError, match="only one outcome"):
        secure_dbfed.train(settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_mix_is_that_of_the_training_rows_without_small_cells(tmp_path):
    sites = {name: patients(300, seed) for seed, name in enumerate(HOSTILE)}
    sites[HOSTILE[0]]["sex"] = ["Female"] * 3 + ["Male"] * 297
    run = secure_dbfed.train(
        QUICK | COLUMNS | {"clients": None}, data=sites, test=patients(), out=tmp_path / "run"
    )
    drawn = mix_of(for_a_page(run.report))
    assert [part.shares for part in drawn.panels["Classes"]] == [
        pytest.approx([np.mean(rows["outcome"] == label) for rows in sites.values()])
        for label in ("no", "yes")
    ]
    assert (rest := drawn.panels["Groups"][-1]).name == REST and rest.shares[0] == 1
    page = Page(run.path / "report.html")
    assert page.is_inert and f"{HOSTILE[0]} (300)" in page.text


def test_a_page_draws_no_curve_of_a_small_group_or_class(tmp_path):
    rows = patients(3000)  # with enough errors in every group that the page hides no figure
    rows.loc[::4, "outcome"] = rows["outcome"].map({"yes": "no", "no": "yes"})
    report = secure_dbfed.train(QUICK | COLUMNS, data=rows, out=tmp_path / "run").report
    assert "Learning curves" in Page(tmp_path / "run/report.html").headings
    curve, gap = report["learning_curves"]["test"], "demographic_parity_gap"

    def shown():
        return for_a_page(report).learning_curves

    assert [vars(point) for point in shown()["test"].points] == curve["points"]
    curve["smallest_group"] = 29
    assert {getattr(point, gap) for point in shown()["test"].points} == {Hidden()}
    curve["smallest_class"] = 9
    assert list(shown()) == ["training"]


@pytest.mark.slow
def test_a_sweep_stops_early_and_draws_the_curves_and_the_sites(tmp_path):
    axes = {"method": ["dbfed", "pooled", "local"], "dp_epsilon": [None], "seeds": 2}
    settings = QUICK | COLUMNS | axes | {"patience": 1, "partition": "dirichlet:5"}
    sweep = secure_dbfed.sweep(settings, data=patients(1500), out=tmp_path / "sweep")
    stopping = {run["method"] for run in sweep.report["runs"] if "early_stopping" in run}
    assert stopping == {"dbfed", "pooled"} and sweep.report["data"][
        "validation_rows"
    ] == pytest.approx(120, abs=30)
    assert {"Learning curves", "The sites"} <= set(Page(sweep.path / "report.html").headings)
    assert "Pooled" in (sweep.path / "plots/learning-curves.svg").read_text("utf-8")
    assert "client-1" in (sweep.path / "plots/sites.svg").read_text("utf-8")
