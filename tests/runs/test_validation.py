"""Testing on a site that is left out, or on later rows."""

import numpy as np
import pandas as pd
import pytest
import torch

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Ownership
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.drift import Profile, drift_between
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.results.below_chance import below_chance
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.store.fit import Scored
from tests.report.pages import Page
from tests.samples import COLUMNS, patients, triple

SITES = {name: patients(600, seed) for seed, name in enumerate(("north", "south", "west"))}
DAYS = pd.date_range("2020-01-01 09:00", periods=600)


def rows_of(data, **settings):
    return load_dataset(TrainConfig(**COLUMNS | settings), Supplied(data))[1]


def sizes(dataset):
    return {name: len(rows) for name, rows in dataset.clients.items()}, len(dataset.test)


@pytest.mark.parametrize("privacy", [{}, {"dp_epsilon": 8}], ids=["exact", "private"])
@pytest.mark.parametrize("in_one_table", [False, True])
def test_the_other_sites_train_on_all_their_rows(privacy, in_one_table):
    data, settings = SITES, privacy | {"test_site": "South"}
    if in_one_table:
        data = pd.concat(rows.assign(site=name) for name, rows in SITES.items())
        settings["partition"] = "column:site"
    dataset = rows_of(data, **settings)
    assert sizes(dataset) == ({"north": 600, "west": 600}, 600)
    assert (dataset.test.labels == (SITES["south"].outcome == "yes")).all()
    assert not dataset.notices.private


def test_a_simulated_site_and_a_site_of_tensors_can_be_left_out():
    clients, tested = sizes(rows_of(SITES["west"], clients=3, test_site="client-1"))
    assert list(clients) == ["client-0", "client-2"] and sum(clients.values()) + tested == 600
    tensors = Supplied({"a": triple(50), "b": triple(70, seed=1)})
    assert sizes(load_dataset(TrainConfig(test_site="a"), tensors)[1]) == ({"b": 70}, 50)


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        (DAYS, "2020-04-09"),
        (DAYS.strftime("%d/%m/%Y"), "2020-04-09"),
        (DAYS.strftime("%m/%d/%Y"), "9 April 2020"),
        (np.arange(600) / 2, "49.5"),
    ],
)
def test_rows_after_the_value_are_tested_and_its_column_is_no_input(cells, value):
    dataset = rows_of(SITES["west"].assign(seen=cells), clients=1, test_after=f"Seen={value}")
    assert sizes(dataset) == ({"client-0": 100}, 500)
    assert [column.name for column in dataset.schema.inputs] == ["age", "dose", "ward"]


def test_a_person_on_both_sides_is_trained_on_their_earlier_rows_alone():
    steps = np.arange(600)
    table = SITES["west"].assign(year=np.where(steps < 590, steps, np.nan), who=steps % 500)
    dataset = rows_of(table, clients=1, person="who", test_after="year=299")
    assert sizes(dataset) == ({"client-0": 300}, 200)
    assert dataset.rows_left_out == 100 and "100 rows are neither" in dataset.notices.private[-1]


def test_a_person_at_both_sites_brings_no_row_of_the_test_site_into_training():
    data = {n: SITES[n].assign(who=np.arange(600) + 400 * i) for i, n in enumerate(SITES)}
    dataset = rows_of(data, person="who", test_site="west")
    clients, tested = sizes(dataset)
    assert (sum(clients.values()), tested) == (1200, 400)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_site": "nrth"}, "north"),
        ({"test_site": "north", "test_after": "age=50"}, "Give one"),
        ({"test_after": "age"}, "seen=2023-12-31"),
        ({"test_after": "age=01/02/2020"}, "not plainly one"),
        ({"test_after": "ward=3"}, "holds no number"),
        ({"test_after": "age=200"}, "No row is left to test on"),
        ({"test_after": "age=2"}, "Move --test-after later"),
        ({"test_after": "outcome=0"}, "the target"),
    ],
)
def test_what_cannot_be_validated_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        rows_of(SITES, **settings)


def noised_profile(generator, shares, rows, deviation):
    counts = np.concatenate([generator.multinomial(rows, own) for own in shares])
    places = {str(n): slice(5 * n, 5 * n + 5) for n in range(len(shares))}
    return Profile.of(places, counts + generator.normal(0, deviation, len(counts)), deviation**2)


@pytest.mark.parametrize(("rows", "deviation"), [(60, 0), (400, 15), (3000, 100)])
def test_noise_and_chance_are_not_taken_for_drift(rows, deviation):
    generator, ordered, alarms = np.random.default_rng(0), dict.fromkeys("012345", True), 0
    for _ in range(200):
        shares = generator.dirichlet(np.ones(5), 6)
        both = (noised_profile(generator, shares, n, deviation) for n in (3 * rows, rows))
        alarms += any(one.shift for one in drift_between(*both, ordered))
    assert alarms <= 4


def test_a_shift_is_named_with_its_size_and_direction():
    generator, usual = np.random.default_rng(0), [0, 0.4, 0.3, 0.2, 0.1]
    moved = [usual, [0, 0.1, 0.2, 0.3, 0.4], [0.3, 0.28, 0.21, 0.14, 0.07], [0, 0.8, 0.2, 0, 0]]
    both = (noised_profile(generator, own, 5000, 20) for own in ([usual] * 4, moved))
    found = {one.column: one for one in drift_between(*both, dict.fromkeys("0123", True))}
    assert [found[name].change for name in "0123"] == [None, "higher", "more missing", "lower"]
    assert found["1"].shift == pytest.approx(0.4, abs=0.04)
    few = noised_profile(generator, moved, 30, 20)
    assert drift_between(few, few, dict.fromkeys("0123", True)) is None


def test_only_a_site_that_is_surely_below_chance_is_told():
    names = {"classes": ("no", "yes"), "groups": ("a",), "positive": 1, "slices": 1}
    spec = ModelSpec(network="linear", input_shape=(1,), slice_rule="mean-probability", **names)
    sites, labels = np.repeat([0, 1, 2, 3], [200, 200, 6, 200]), np.resize([0, 1], 606)
    scores = np.where(sites == 0, labels, 1 - labels) + np.random.default_rng(0).random(606)
    people = np.where(sites == 3, -1 - labels, np.arange(606))  # two people, with many rows
    logits = torch.tensor(np.c_[0 * scores, scores]).float()
    test = Scored(logits, labels, 0 * labels, people=people)
    (told,) = below_chance(spec, test, Ownership(["a", "reversed", "tiny", "two"], sites, True))
    assert "'reversed'" in told.text and not told.may_be_shared


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{}, {"dp_epsilon": 3, "encrypt": True}], ids=["exact", "dp"])
def test_the_page_shows_a_reversed_outcome_and_another_unit(tmp_path, caplog, privacy):
    data = {name: patients(2000, seed) for seed, name in enumerate(SITES)}
    west, other = data["west"], {"yes": "no", "no": "yes"}
    data["west"] = west.assign(outcome=west.outcome.map(other), dose=west.dose / 5)
    settings = COLUMNS | privacy | {"test_site": "west", "fair": "demographic-parity"}
    run = secure_dbfed.train(settings, data=data, out=tmp_path / "run")
    report, page = run.report, Page(run.path / "report.html")
    assert report["scores"]["auc"] < 0.3 and [one["name"] for one in report["sites"]] == ["west"]
    drifted = [(d["column"], d["change"]) for d in report["tested_on"]["drift"] if d["drifted"]]
    assert drifted == [("dose", "lower")]
    assert "left out of training" in page.text and "worse than chance" in page.text
    assert "The site 'west' did not train, and was not checked" in page.text
    assert page.headings[-1] == "Appendix: the DBFed paper's metrics"
    assert "At 'west' the model is worse than chance" in caplog.text
    assert "This figure is exact" not in page.text + (run.path / "report.json").read_text()
    if privacy:
        paid = {one["name"]: bool(one["test_releases"]) for one in report["privacy"]["clients"]}
        assert paid == {"north": False, "south": False, "west": True}
        (run.path / "report.json").unlink()
        assert secure_dbfed.resume(run.path, data=data).report["tested_on"] == report["tested_on"]


def test_a_private_validation_says_what_it_cannot_show_or_cover(tmp_path):
    run = secure_dbfed.train(COLUMNS | {"rounds": 1}, data=patients(), out=tmp_path / "run")
    patients(100, 1).to_csv(new := tmp_path / "new.csv", index=False)
    secure_dbfed.validate(run.path, {"dp_epsilon": 0.1, "data": new}, out=tmp_path / "few")
    verdict = Page(tmp_path / "few/report.html").text.split("Warnings")[0]
    assert "on another file: no AUC can be given" in verdict
    assert "No ε covers the rows that the model was trained on" in verdict


@pytest.mark.slow
def test_every_run_of_a_sweep_is_tested_on_the_later_rows(tmp_path):
    table = patients(3000).assign(year=np.repeat([2019, 2020, 2021], 1000))
    varied = {"dp_epsilon": [8], "seed": [0], "method": ["fedavg"], "fair": ["demographic-parity"]}
    settings = COLUMNS | varied | {"test_after": "year=2020", "rounds": 3}
    done = secure_dbfed.sweep(settings, data=table, out=tmp_path / "sweep")
    assert len(done.report["runs"]) == 2
    for run in done.report["runs"]:
        assert run["data"]["test_rows"] == pytest.approx(1000, abs=60)
        assert not any(one["drifted"] for one in run["tested_on"]["drift"])
    assert "On later rows, with year after 2020" in Page(done.path / "report.html").text


@pytest.mark.slow
def test_an_existing_model_is_validated_with_and_without_an_epsilon(tmp_path, caplog):
    patients(3000).to_csv(trained := tmp_path / "old.csv", index=False)
    patients(2000, 1).eval("age = age / 2").to_csv(new := tmp_path / "new.csv", index=False)
    settings = COLUMNS | {"data": trained, "dp_epsilon": 8, "fair": "demographic-parity"}
    run = secure_dbfed.train(settings, out=tmp_path / "run")
    budget = {"dp_epsilon": 2, "budget": tmp_path / "budget.json", "lifetime_epsilon": 3}
    noised = secure_dbfed.validate(run.path, budget | {"data": new}, out=tmp_path / "private")
    exact = run.evaluate(new)
    assert noised["scores"]["auc"] == pytest.approx(exact["scores"]["auc"], abs=0.05)
    for report in (noised, exact):
        assert [one["column"] for one in report["tested_on"]["drift"] if one["drifted"]] == ["age"]
        assert report["fair_target"]["verdict"]
        assert report["card"]["model_sha256"] == run.report["card"]["model_sha256"]
    assert 1.9 < noised["privacy"]["epsilon"] <= 2 < noised["tested_on"]["model_epsilon"]
    text = Page(tmp_path / "private/report.html").text
    assert "The inputs differ in 'age'" in text and "This validation has ε = " in text
    with pytest.raises(secure_dbfed.BudgetError):
        secure_dbfed.validate(run.path, budget | {"data": new}, out=tmp_path / "again")
    with pytest.raises(InputError, match="was trained on"):
        secure_dbfed.validate(run.path, {"dp_epsilon": 2, "data": trained}, out=tmp_path / "same")
    with pytest.raises(InputError, match="holds no model"):
        secure_dbfed.validate(tmp_path / "private", {"dp_epsilon": 2, "data": new})
