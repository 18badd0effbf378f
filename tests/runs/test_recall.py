"""An aim for recall holds for new people, although a model fits its training rows better."""

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.data.holding_back import with_rows_held_back
from secure_dbfed.runs.sources import Supplied, load_dataset
from tests.deploy.parties import SITES, attempt, offer_in, write_sites

COLUMNS = {"target": "y", "sensitive": "sex", "device": "cpu", "positive_label": "yes"}
EVERY_GROUP = {"fair": "equal-opportunity", "min_group_recall": 0.8}


def patients(rows, seed, strength=0.5):
    """A weak sign of a rare outcome, among many columns that a network can learn by heart."""
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(rows, 30)).round(2)).add_prefix("x")
    table["sex"] = np.where(table.x1 + generator.normal(size=rows) > 0, "m", "f")
    ill = generator.logistic(size=rows) < strength * table.x0 - 2.2
    return table.assign(y=np.where(ill, "yes", "no"))


def recall_by_sex(run, strength=0.5):
    ill = patients(30_000, 99, strength).query("y == 'yes'")
    return pd.Series(run.predict(ill) == "yes").groupby(ill.sex.to_numpy()).mean()


@pytest.mark.parametrize(
    "aim", [{"min_recall": 0.8}, {"min_recall": 0.8, "method": "pooled"}, EVERY_GROUP], ids=str
)
def test_without_dp_the_recall_is_reached_on_new_rows(tmp_path, aim):
    run = secure_dbfed.train(COLUMNS | aim, out=tmp_path, data=patients(6000, 0))
    assert recall_by_sex(run).between(0.78, 0.94).all()
    data = run.report["data"]
    assert data["held_back"] == 0.2
    assert data["training_rows"] == pytest.approx(6000 * 0.8 * 0.8, rel=0.03)
    assert "held back" in (tmp_path / "report.html").read_text()


def test_a_floor_is_reached_where_all_scores_lie_far_below_one_half(tmp_path):
    settings = COLUMNS | EVERY_GROUP | {"dp_epsilon": 8, "drop": [f"x{n}" for n in range(3, 30)]}
    run = secure_dbfed.train(settings, out=tmp_path, data=patients(20_000, 0, strength=0.15))
    assert recall_by_sex(run, strength=0.15).between(0.75, 0.94).all()
    assert "held_back" not in run.report["data"]


def test_a_floor_holds_for_a_network_that_knows_its_rows_by_heart(tmp_path):
    settings = COLUMNS | EVERY_GROUP | {"method": "pooled", "rounds": 60, "local_epochs": 3}
    run = secure_dbfed.train(settings, out=tmp_path, data=patients(3000, 0))
    assert run.report["fair_target"]["applied"] and recall_by_sex(run).between(0.75, 0.97).all()


def test_a_floor_is_reached_for_a_rare_one_of_three_classes(tmp_path):
    rows = patients(12_000, 0)
    rows.loc[(rows.y == "no") & (rows.x2 > 0), "y"] = "perhaps"
    settings = COLUMNS | EVERY_GROUP | {"dp_epsilon": 8, "drop": [f"x{n}" for n in range(3, 30)]}
    run = secure_dbfed.train(settings, out=tmp_path, data=rows)
    assert recall_by_sex(run).between(0.75, 0.95).all()


def test_a_sweep_says_which_runs_held_rows_back(tmp_path):
    settings = COLUMNS | {"min_recall": 0.8, "rounds": 2, "dp_epsilon": ["none"], "seed": [0]}
    settings |= {"method": ["fedavg", "local"], "fair": ["none"]}
    secure_dbfed.sweep(settings, out=tmp_path / "sweep", data=patients(600, 0))
    assert "some runs held back 20%" in (tmp_path / "sweep/report.html").read_text()


def test_other_aims_hold_no_row_back(tmp_path):
    settings = COLUMNS | {"select_share": 0.2, "rounds": 1}
    data = secure_dbfed.train(settings, out=tmp_path, data=patients(500, 0)).report["data"]
    assert data["training_rows"] + data["test_rows"] == 500 and "held_back" not in data


def test_with_too_few_positive_rows_the_share_stands_in_for_the_recall(tmp_path):
    rows = patients(1500, 0).assign(y=["yes"] * 6 + ["no"] * 1494)
    run = secure_dbfed.train(COLUMNS | {"min_recall": 0.8, "rounds": 5}, out=tmp_path, data=rows)
    assert np.mean(run.predict(patients(5000, 1)) == "yes") == pytest.approx(0.8, abs=0.07)


def test_a_person_is_held_back_whole_and_every_site_keeps_somebody():
    rows = patients(900, 0).assign(patient=np.arange(900) // 3, site=np.arange(900) // 3 % 150)
    settings = {"person": "patient", "partition": "column:site"}
    config = secure_dbfed.TrainConfig(**COLUMNS | settings)
    whole = load_dataset(config, Supplied(rows, patients(50, 1).assign(patient=-1, site=0)))[1]
    parted = with_rows_held_back(whole, seed=0)
    for name, fitted in parted.clients.items():
        held = parted.held_back[name]
        assert len(fitted) + len(held) == len(whole.clients[name]) and len(fitted)
        assert not set(fitted.people) & set(held.people)
    assert 100 < sum(map(len, parted.held_back.values())) < 200


def test_sites_on_their_own_machines_hold_rows_back_too(tmp_path):
    sites = write_sites(tmp_path, (1500, 2500, 3000))
    attempt(sites).run(offer_in(sites, {"encrypt": True, "min_recall": 0.8, "rounds": 3}))
    report, *others = (secure_dbfed.load(sites / f"run-{site}").report for site in SITES)
    assert report["data"]["training_rows"] == pytest.approx(7000 * 0.8, rel=0.03)
    assert all(other["cut_off"] == report["cut_off"] for other in others)
    assert 0.78 < report["selection"]["recall"] < 0.9
