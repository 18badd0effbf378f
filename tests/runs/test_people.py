"""People with several rows: the split, the counts, the intervals and what the report says."""

import numpy as np
import pandas as pd
import pytest
import torch

from secure_dbfed import InputError, load, personalize, sweep, train
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.fairness.cell_sizes import cell_sizes
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.stages.people import limited
from tests.privacy.kit import PLAIN, PRIVATE, ledgers_of
from tests.report.reports import for_a_page, report_of, shows_every_rate
from tests.samples import COLUMNS, patients, triple

BY_PERSON = COLUMNS | {"person": "patient_nbr", "clients": 2}


def visits(people=200, rows_each=10):
    frame = patients(people).assign(patient_nbr=10_000 + 7 * np.arange(people))
    return frame.loc[frame.index.repeat(rows_each)].sample(frac=1, random_state=0)


def prepared(data, **settings):
    return load_dataset(TrainConfig(**BY_PERSON, **settings), Supplied(data))[1]


def test_copies_with_random_labels_are_at_chance_only_by_person(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(400, 20))).add_prefix("x")
    frame[["outcome", "sex"]] = generator.choice(["a", "b"], (400, 2))
    frame = pd.concat([frame.assign(patient_nbr=1000 + frame.index)] * 10)
    by_person = train(BY_PERSON, out=tmp_path / "people", data=frame).report
    by_row = train(COLUMNS | {"clients": 2}, out=tmp_path / "rows", data=frame).report
    low, high = by_person["intervals"]["accuracy"]
    assert low < 0.5 < high and by_person["accuracy"] < 0.6 < 0.9 < by_row["accuracy"]
    assert high - low > 0.17  # of 80 people; 800 independent rows would give 0.07


@pytest.mark.parametrize("partition", ["iid", "dirichlet:0.5"])
def test_nobody_is_in_two_parts(partition):
    dataset = prepared(visits(), partition=partition)
    parts = [set(rows.people) for rows in (*dataset.clients.values(), dataset.test)]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 200
    assert "patient_nbr" not in [column.name for column in dataset.schema.inputs]


def test_a_private_run_counts_and_charges_people(tmp_path):
    report = train(PRIVATE | BY_PERSON, out=tmp_path / "run", data=visits(1000)).report
    planned = [ledger.plan.rows for ledger in ledgers_of(tmp_path / "run")]
    assert planned == pytest.approx([400, 400], abs=100)
    assert report["privacy"]["unit"] == "one person, added or removed"
    assert report["data"]["training_rows"] == sum(planned) and report["data"]["counted"] == "people"
    assert report["data"]["test_rows"] == pytest.approx(2000, abs=600)
    assert "for a person" in (tmp_path / "run/report.html").read_text("utf-8")
    assert len(load(tmp_path / "run").predict(patients(5))) == 5  # new rows need no person


def readmissions(people, seed):
    """Those who return often are readmitted more, and their inputs show only a part of that."""
    generator = np.random.default_rng(seed)
    stays = generator.choice([1, 2, 6], people, p=[0.7, 0.2, 0.1])
    frame = pd.DataFrame({"patient_nbr": seed * 10**6 + np.arange(people).repeat(stays)})
    frail = stays.repeat(stays) / 6
    frame["sign"] = (frail + generator.normal(0, 0.4, len(frame))).round(2)
    frame["sex"] = generator.choice(["F", "M"], people).repeat(stays)
    return frame.assign(outcome=np.where(generator.random(len(frame)) < frail / 2, "yes", "no"))


def test_private_scores_cut_offs_and_test_figures_are_right_for_rows(tmp_path):
    test, settings = readmissions(6000, 1), {"dp_epsilon": 8, "select_share": 0.1, "rounds": 20}
    run = train(BY_PERSON | settings, out=tmp_path, data=readmissions(12_000, 0), test=test)
    rate, selected = np.mean(test.outcome == "yes"), run.predict(test) == "yes"
    assert rate > 1.4 * np.mean(test.drop_duplicates("patient_nbr").outcome == "yes")
    assert run.predict_proba(test)[:, 1].mean() == pytest.approx(rate, abs=0.015)
    assert selected.mean() == pytest.approx(0.1, abs=0.015)
    report, exact = run.report, run.evaluate(test)
    assert report["data"]["most_rows_of_a_person"] == 6
    assert report["data"]["test_rows"] == pytest.approx(len(test), rel=0.02)
    assert report["accuracy"] == pytest.approx(exact["accuracy"], abs=0.01)
    assert report["selection"]["share"] == pytest.approx(selected.mean(), abs=0.01)
    assert np.ptp(report["intervals"]["accuracy"]) > np.ptp(exact["intervals"]["accuracy"])


@pytest.mark.parametrize(
    ("people", "most"),
    [([5000], 1), ([5000, 900, 300, 100, 60], 6), ([0] * 8 + [400], 24), ([], 1)],
)
def test_a_person_weighs_as_many_rows_as_people_are_seen_to_have(people, most):
    noise = np.random.default_rng(0).normal(0, 10, 14)
    assert limited(np.pad(people, (0, 14 - len(people))) + noise, 10).most == most


def test_without_the_option_the_column_is_left_out_and_named(tmp_path, caplog):
    run = train(PLAIN | COLUMNS | {"clients": 2}, out=tmp_path / "run", data=visits(100, 3))
    assert "patient_nbr" not in str(run.report)
    (warning,) = [text for text in caplog.messages if "patient_nbr" in text]
    assert "has 3 rows" in warning and "--person patient_nbr" in warning
    assert "patient_nbr" not in [column["name"] for column in run.report["card"]["inputs"]]


@pytest.mark.parametrize("blank", [None, "", "NA"])
def test_a_row_of_nobody_is_refused(tmp_path, blank):
    frame = visits(50, 2).astype({"patient_nbr": object})
    frame.iloc[3, frame.columns.get_loc("patient_nbr")] = blank
    frame.to_csv(tmp_path / "visits.csv", index=False)
    with pytest.raises(InputError, match=r"5.* names no person"):
        train(PLAIN | BY_PERSON | {"data": tmp_path / "visits.csv"}, out=tmp_path / "run")


def test_one_number_written_in_two_ways_is_one_person(tmp_path):
    frame = visits(50, 2).astype({"patient_nbr": str}).reset_index(drop=True)
    frame.loc[::2, "patient_nbr"] = " " + frame["patient_nbr"][::2] + ".0"
    frame.to_csv(tmp_path / "visits.csv", index=False)
    dataset = prepared(tmp_path / "visits.csv")
    assert sum(len(set(rows.people)) for rows in (*dataset.clients.values(), dataset.test)) == 50


def test_tensors_name_their_people_in_a_fourth_part(tmp_path):
    def site(seed):
        return *triple(180, seed=seed), 100 * seed + torch.arange(180) // 3

    run = train(PRIVATE, out=tmp_path / "run", data=[site(1), site(2)], test=site(3))
    assert all(client["rows"] < 120 for client in run.report["data"]["clients"])
    assert run.report["data"]["counted"] == "people"
    with pytest.raises(InputError, match="people"):
        train(PRIVATE, out=tmp_path / "mixed", data=[site(1), triple(60)], test=site(3))


@pytest.mark.slow
def test_a_sweep_goes_by_person(tmp_path):
    settings = PRIVATE | BY_PERSON | {"method": ["fedavg"], "seed": [0]}
    report = sweep(settings, out=tmp_path / "sweep", data=visits(200, 4)).report
    assert report["privacy"]["unit"] == "one person, added or removed"
    people = report["data"]["training_rows"]
    assert report["data"]["validation_rows"] == pytest.approx(people / 9, abs=1) and people < 400
    assert f"{people} people in training" in (tmp_path / "sweep/report.html").read_text("utf-8")


@pytest.mark.parametrize("method", ["fedavg", "local"])
def test_a_page_hides_the_many_rows_of_a_few_people(tmp_path, method):
    def shown(rows_each, **settings):
        test = patients(12, seed=1).assign(patient_nbr=np.arange(12))
        test = test.loc[test.index.repeat(rows_each)]
        out, settings = tmp_path / str(len(settings)), PLAIN | {"method": method} | settings
        page = for_a_page(train(COLUMNS | settings, out=out, data=visits(), test=test).report)
        figures = [group.base_rate for group in page.groups]
        return [isinstance(one, float) for one in (*figures, page.majority_class_accuracy)]

    assert all(shown(50)) and not any(shown(50, person="patient_nbr"))


def test_a_page_shows_cells_of_ten_people_beside_one_with_many_rows():
    people = np.repeat(np.arange(81), [500] + [1] * 80)
    cells = people % 8
    rows = cells // 4, cells // 2 % 2, cells % 2
    report = report_of(np.bincount(cells).reshape(2, 4))
    report["cell_sizes"] = cell_sizes(people, *rows, group_count=2, positive=1)
    assert shows_every_rate(report)


def test_the_gain_of_a_site_is_as_uncertain_as_its_people(tmp_path):
    def width(name, **settings):
        rows = {"data": visits(100, 1), "test": visits(60, 25)}
        run = train(PLAIN | COLUMNS | {"clients": 2} | settings, out=tmp_path / name, **rows)
        return np.ptp(personalize(run, **rows)["overall"]["gain_interval"])

    assert width("people", person="patient_nbr") > 3 * width("rows")
