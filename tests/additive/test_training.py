import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.config.defaults import resolve
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.stages.additive import geometry
from secure_dbfed.stages.additive.prior import recurrence
from secure_dbfed.stages.additive.steps import correlations_of
from secure_dbfed.stages.network.curves import EarlyStopping
from secure_dbfed.store.model import StoredModel
from tests.additive.tables import HOMES, loans, settings_in, trained
from tests.runs.small_runs import train_until
from tests.samples import triple


def weights_of(run):
    return StoredModel.read(run.path / "model.safetensors").arrays["1.weight"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), rounds=16)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("private"), dp_epsilon=3, model=None, rows=8000)


def test_it_is_the_private_default_and_takes_few_sums(private):
    training, new = private.report["training"], loans(seed=1)
    assert training["model"] == "additive" and training["rounds"] < training["sums"] <= 40
    assert roc_auc_score(new.approved == "yes", private.predict_proba(new)[:, 1]) > 0.8
    spent = {one["what"]: one for one in private.report["privacy"]["clients"][0]["releases"]}
    assert {"column-histogram", "column-correlations"} <= spent.keys()
    assert spent["dp-sgd"]["sample_rate"] == 1


@pytest.mark.parametrize(
    ("settings", "facts", "model"),
    [
        ({"dp_epsilon": 1}, {}, "additive"),
        ({"dp_epsilon": 1, "rounds": 50, "method": "fedavg"}, {}, "additive"),
        ({"monotone": {"income": "up"}}, {}, "additive"),
        ({}, {}, "mlp"),
        ({"dp_epsilon": 1, "lr": 0.1}, {}, "mlp"),
        ({"dp_epsilon": 1, "method": "fairfed"}, {}, "mlp"),
        ({"dp_epsilon": 1}, {"table_classes": 0}, "mlp"),
        ({"dp_epsilon": 1}, {"table_classes": 3}, "mlp"),
        ({"dp_epsilon": 1}, {"columns": 2000}, "linear"),
        ({"dp_epsilon": 1}, {"client_rows": [150] * 5}, "linear"),
        ({"dp_epsilon": 8}, {"client_rows": [10**6] * 5}, "mlp"),
    ],
)
def test_the_default_follows_from_public_facts(settings, facts, model):
    facts = {"client_rows": [6000] * 5, "columns": 10, "table_classes": 2} | facts
    config = resolve(TrainConfig(**settings), images=False, **facts)
    assert config.model == model
    assert resolve(config, images=False, **facts) == config


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "additive", "lr": 0.1}, "--lr"),
        ({"model": "additive", "method": "local"}, "--method local"),
        ({"model": "mlp", "monotone": {"income": "up"}}, "--model additive"),
        ({"monotone": {"income": "sideways"}}, "--monotone"),
    ],
)
def test_settings_that_do_not_suit_it_are_refused(settings, named):
    with pytest.raises(InputError, match=named):
        TrainConfig(**settings)


def test_it_needs_a_table_and_a_number_to_hold(tmp_path):
    with pytest.raises(InputError, match="need a table"):
        secure_dbfed.train({"model": "additive"}, data=triple(), out=tmp_path / "run")
    with pytest.raises(InputError, match="'home' is none"):
        trained(tmp_path, monotone={"home": "up"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["plain", "private"])
def test_effects_lie_near_the_truth_and_their_bands_hold_it(request, name):
    run = request.getfixturevalue(name)
    effects = pd.read_csv(run.path / "effects.csv")
    assert list(effects) == ["column", "value", "effect", "low", "high"]
    debt = effects[effects.column == "debt"].iloc[1:]
    homes = effects[effects.column == "home"].iloc[2:]
    assert homes.value.tolist() == ["own", "rent", "'=other"]
    truth = np.r_[(40 - debt.value.astype(float)) / 20, np.array([*HOMES.values()]) - 0.06]
    both = pd.concat([debt, homes])
    assert ((both.low <= truth) & (truth <= both.high)).mean() >= 0.8
    assert (both.high - both.low).median() < 0.7
    home = run.report["effects"]["columns"][2]
    low, high = home["points"][3]["odds_ratio_interval"]
    assert home["reference"] == "own" and 0.2 < low < np.exp(-1.1) and np.exp(-1.3) < high < 0.45


@pytest.mark.slow
def test_bands_cover_the_noise_that_an_early_stop_leaves_in_one_step(tmp_path, monkeypatch):
    def width(name):
        effects = trained(tmp_path / name, dp_epsilon=1, patience=30).path / "effects.csv"
        debt = pd.read_csv(effects).query("column == 'debt'")
        return (debt.high - debt.low).median()

    def kept(best):
        return property(lambda self: min(best, self.last_round) or None)

    monkeypatch.setattr(EarlyStopping, "best_round", kept(24))
    of_the_mean = width("last")
    monkeypatch.setattr(EarlyStopping, "best_round", kept(16))
    assert width("earlier") > 1.4 * of_the_mean


def test_the_card_plots_each_column(private):
    page = (private.path / "report.html").read_text("utf-8")
    assert all(f'aria-label="{name}"' in page for name in ("income", "debt", "home"))
    assert "the bands do not cover that" in page  # of DBFed's priors


def test_lost_effects_are_written_again(private):
    before = (private.path / "effects.csv").read_bytes()
    (private.path / "effects.csv").unlink()
    secure_dbfed.resume(private.path)
    assert (private.path / "effects.csv").read_bytes() == before


def test_a_resumed_run_ends_in_the_same_weights(plain, tmp_path):
    train_until(20, settings_in(tmp_path) | {"rounds": 16}, tmp_path / "run", data=loans())
    resumed = secure_dbfed.resume(tmp_path / "run", data=loans())
    assert np.array_equal(weights_of(resumed), weights_of(plain))
    assert resumed.report["training"]["sums"] == plain.report["training"]["sums"]


def test_a_private_run_that_forfeits_its_last_round_is_still_held_monotone(tmp_path):
    settings = settings_in(tmp_path) | {"rounds": 8, "dp_epsilon": 8, "monotone": {"income": "up"}}
    train_until(22, settings, tmp_path / "run", data=loans())
    run = secure_dbfed.resume(tmp_path / "run", data=loans())
    assert run.report["training"]["forfeited_rounds"] == [8]
    points = run.report["effects"]["columns"][0]["points"][1:]
    assert (np.diff([point["effect"] for point in points]) > 0).all()


def test_other_eigenvectors_give_the_very_same_weights(plain, tmp_path, monkeypatch):
    """Another processor may flip them, and rounds differently. The masks need the same bits."""
    usual = np.linalg.eigh

    def other(matrix):
        values, vectors = usual(matrix[::-1, ::-1])
        return values, -vectors[::-1]

    monkeypatch.setattr(geometry.np.linalg, "eigh", other)
    assert np.array_equal(weights_of(trained(tmp_path, rounds=16)), weights_of(plain))


def test_columns_that_repeat_each_other_do_not_upset_the_steps(tmp_path):
    """They also go missing together, which their trends do not show."""
    generator = np.random.default_rng(0)
    common = generator.normal(size=(4000, 1))
    frame = pd.DataFrame(common + 0.1 * generator.normal(size=(4000, 20))).add_prefix("x")
    frame = frame.mask(np.repeat(is_blank := generator.random((4000, 1)) < 0.3, 20, 1))
    risk = np.where(is_blank, -1, common + 0.5 * common**2 - 0.5)[:, 0]
    frame["y"], frame["g"] = generator.logistic(size=4000) < risk, ["a", "b"] * 2000
    settings = {"model": "additive", "target": "y", "sensitive": "g", "calibrate": False}
    run = secure_dbfed.train(settings | {"rounds": 22}, data=frame, out=tmp_path / "run")
    assert np.abs(run.predict_proba(frame)[:, 1] - 1 / (1 + np.exp(-risk))).mean() < 0.04


def test_correlations_that_are_mere_noise_are_left_out():
    noise = np.random.default_rng(0).normal(size=(12, 12))
    assert correlations_of(np.eye(12) + noise, 1.0) == pytest.approx(np.eye(12), abs=0.02)
    strong = 0.6 + 0.4 * np.eye(12)
    assert correlations_of(strong + noise / 100, 0.01) == pytest.approx(strong, abs=0.04)


def test_dbfed_narrows_the_gap_that_fedavg_leaves(plain, tmp_path):
    new = loans(20_000, seed=1)

    def gap(run):
        return np.ptp(pd.Series(run.predict_proba(new)[:, 1]).groupby(new.sex).mean())

    assert gap(plain) < gap(trained(tmp_path, rounds=16, method="fedavg")) - 0.003


@pytest.mark.parametrize(
    "settings",
    [
        {"dp_epsilon": 3, "fair": "demographic-parity", "max_gap": 0.005},
        pytest.param({"classes": 3, "fair": "equalized-odds"}, marks=pytest.mark.slow),
        pytest.param({"select_share": 0.3, "patience": 2}, marks=pytest.mark.slow),
    ],
    ids=["rule", "three classes", "early stop"],
)
def test_a_monotone_column_never_moves_a_score_or_a_decision_back(plain, tmp_path, settings):
    run = trained(tmp_path, monotone={"Income": "up", "debt": "down"}, **settings)
    rows = loans(seed=1)
    for better in (rows.assign(income=1.1 * rows.income), rows.assign(debt=0.9 * rows.debt)):
        assert (run.predict_proba(better)[:, 1] >= run.predict_proba(rows)[:, 1]).all()
        assert ((run.predict(better) == "yes") >= (run.predict(rows) == "yes")).all()
    raised = plain.predict_proba(rows.assign(income=1.1 * rows.income))
    assert (raised[:, 1] < plain.predict_proba(rows)[:, 1]).mean() > 0.05  # the dip is real
    assert json.dumps(run.report["effects"]).count('"monotone": "') == 2
    assert "a lower debt" in (run.path / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"encrypt": True},
        {"dp_epsilon": 8, "encrypt": True, "noise": "shared", "clients": 12},
        {"dp_epsilon": 8, "classes": 3, "partition": "dirichlet:0.2", "clients": 12},
        {"dp_epsilon": 8, "method": "pooled"},
    ],
    ids=["encrypted", "shared noise", "three classes at unequal sites", "pooled"],
)
def test_it_learns_in_every_kind_of_federation(tmp_path, settings):
    run, new = trained(tmp_path, **settings), loans(seed=1)
    assert roc_auc_score(new.approved == "yes", run.predict_proba(new)[:, 1]) > 0.79


@pytest.mark.cuda
@pytest.mark.parametrize("epsilon", [None, 8])
def test_it_trains_on_a_gpu(tmp_path, epsilon):
    run, new = trained(tmp_path, device="cuda", rounds=8, dp_epsilon=epsilon), loans(seed=1)
    assert run.report["training"]["device"] == "cuda"
    assert roc_auc_score(new.approved == "yes", run.predict_proba(new)[:, 1]) > 0.78


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [None, 1])
def test_the_audit_finds_the_leak_without_noise_and_none_with_it(tmp_path, epsilon):
    run = trained(tmp_path, rows=600, dp_epsilon=epsilon, rounds=8)
    findings = secure_dbfed.audit(run, data=loans(600))["findings"]
    verdicts = {}
    for one in findings:
        verdicts.setdefault(one["attack"], set()).add(one["verdict"])
    if epsilon:
        assert verdicts["layer-canary"] == verdicts["canary"] == {"no-leak-found"}
        assert "leak" not in verdicts["pipeline"] | verdicts["reconstruction"]
    else:
        assert "leak" in verdicts["membership"] and "leak" in verdicts["membership-over-rounds"]


@pytest.mark.parametrize(
    ("deviation", "most", "least"), [(0, 0.1, 0.9), (10, 0.1, 0.9), (500, 0.6, 0.2)]
)
def test_amounts_get_effects_of_their_own_only_as_far_as_they_recur(deviation, most, least):
    generator = np.random.default_rng(0)
    ordinary = generator.normal(300, 50, 3000).astype(int)
    spread, crowded = (
        np.bincount([0] * 30_000 + list(knots), minlength=512) + generator.normal(0, deviation, 512)
        for knots in (ordinary, generator.choice(ordinary[:20], 3000))
    )
    assert recurrence(spread, deviation) < most and recurrence(crowded, deviation) > least


@pytest.mark.slow
def test_noise_does_not_make_it_understate_a_rare_outcome(tmp_path):
    """At the full rate, the mean score is about half of the true one."""
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(generator.normal(size=(8000, 5)).round(1).clip(-4, 4), columns=[*"abcde"])
    rows["y"] = (generator.logistic(size=len(rows)) < 0.7 * rows.a - 0.6 * rows.b - 3.6).astype(int)
    rows["g"] = generator.choice([0, 1], len(rows))
    numbers = (Column(name=name, type="number", min=-4, max=4) for name in "abcde")
    roles = (Column(name=name, type="category", categories=("0", "1")) for name in "yg")
    schema = Schema(public=True, target="y", sensitive=("g",), columns=(*numbers, *roles))
    (tmp_path / "schema.toml").write_text(schema.to_toml())
    settings = {"schema": tmp_path / "schema.toml", "dp_epsilon": 1, "model": "additive"}
    settings |= {"calibrate": False, "proxies": False, "site_checks": False, "method": "fedavg"}
    runs = (secure_dbfed.train(settings, data=rows, out=tmp_path / name) for name in "123")
    means = [run.predict_proba(rows)[:, 1].mean() for run in runs]
    assert np.mean(means) == pytest.approx(rows.y.mean(), rel=0.25)


def test_a_columns_spread_is_that_of_its_rows_within_a_wide_range(tmp_path):
    settings, rows = settings_in(tmp_path), loans()
    settings["schema"].write_text(settings["schema"].read_text().replace("max=80,", "max=640,"))
    run = secure_dbfed.train(settings | {"rounds": 16}, data=rows, out=tmp_path / "run")
    (debt,) = (one for one in run.report["effects"]["columns"] if one["name"] == "debt")
    knots, effects = zip(*((p["value"], p["effect"]) for p in debt["points"][1:]), strict=True)
    assert debt["spread"] == pytest.approx(np.interp(rows.debt, knots, effects).std(), rel=0.25)
