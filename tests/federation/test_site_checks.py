import json

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import CHECKED_BINS, CHECKED_TRENDS, COUNTS
from secure_dbfed.data.bins import ABOVE, BELOW, MISSING, bins_of
from secure_dbfed.data.encoding import read_inputs
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.errors import InputError
from secure_dbfed.federation.site import Upload
from secure_dbfed.stages.checks.profile import Profile
from secure_dbfed.store.folder import RunFolder
from tests.deploy.parties import SCHEMA
from tests.samples import COLUMNS, patients

BRIEF = {"model": "linear", "rounds": 1, "calibrate": False, "proxies": False, "device": "cpu"}
PRIVATE = {"dp_epsilon": 3}
FAULTS = {
    "reversed": lambda rows: rows.assign(outcome=rows.outcome.map({"yes": "no", "no": "yes"})),
    "in grams": lambda rows: rows.assign(dose=rows.dose / 1000),
    "in months": lambda rows: rows.assign(age=rows.age * 12),
    "respelt": lambda rows: rows.assign(ward=rows.ward.str[0]),
    "empty": lambda rows: rows.assign(dose=None),
    "repeated": lambda rows: rows.iloc[[*range(len(rows)), *[3] * 3 * len(rows)]],
    "honest": lambda rows: rows,
}


def sites_with(fault, rows=1500, names=("north", "south", "west")):
    sites = {name: patients(rows, seed) for seed, name in enumerate(names)}
    return sites | {"south": FAULTS[fault](sites["south"])}


@pytest.fixture
def train(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA.to_toml())

    def train(sites, out="run", **settings):
        settings = BRIEF | {"schema": tmp_path / "schema.toml"} | settings
        return secure_dbfed.train(settings, data=sites, out=tmp_path / out)

    return train


def failed(run):
    return [(c["site"], c["check"], c["column"], c["accepted"]) for c in run.report["site_checks"]]


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("fault", "column", "check"),
    [
        ("reversed", "outcome", "outcome"),
        ("in grams", "dose", "values"),
        ("in months", "age", "values"),
        ("respelt", "ward", "values"),
    ],
)
def test_a_gross_fault_stops_the_run_and_names_only_its_site(train, fault, column, check, privacy):
    with pytest.raises(InputError, match=f"'south'.*'{column}'.*--accept south:{check}") as stop:
        train(sites_with(fault), **privacy)
    assert "north" not in str(stop.value) and "west" not in str(stop.value)


@pytest.mark.parametrize(("fault", "check"), [("reversed", "outcome"), ("in grams", "values")])
def test_a_fault_that_noise_hides_is_not_said_to_be_absent(train, fault, check):
    sites = sites_with("honest", 4000) | {"south": FAULTS[fault](patients(40, 7))}
    run = train(sites, **PRIVATE, accept=[f"south:{check}"])
    assert run.report["sites_unchecked"] == {"outcome": ["south"], "values": ["south"]}
    page = (run.path / "report.html").read_text()
    assert (
        "too little to compare to rule out a reversed outcome" in page
        and "No check failed" not in page
    )


def test_a_tiny_site_does_not_hide_the_reversed_outcome_of_a_large_one(train):
    sites = sites_with("reversed", 4000) | {"clinic": patients(40, 7)}
    with pytest.raises(InputError, match="--accept south:outcome"):
        train(sites, **PRIVATE)


def test_sites_that_all_repeat_a_row_are_not_said_to_pass(train):
    sites = {name: FAULTS["repeated"](rows) for name, rows in sites_with("honest", 200).items()}
    assert train(sites).report["sites_unchecked"] == {"outcome": [*sites], "values": [*sites]}


def test_a_mirrored_mix_shows_where_no_column_is_clear(train):
    sites = {
        name: rows.assign(outcome=np.where(np.arange(len(rows)) % 30 == 0, *labels))
        for (name, rows), labels in zip(
            sites_with("honest").items(), (("yes", "no"), ("no", "yes"), ("yes", "no")), strict=True
        )
    }
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="south:outcome"):
        patch.setattr(Profile, "is_clear", property(lambda own: np.zeros(len(own.columns), bool)))
        train(sites, **PRIVATE)


def test_sites_with_enough_rows_pass(train):
    run = train(sites_with("honest"))
    assert not run.report["sites_unchecked"]
    assert "No check failed" in (run.path / "report.html").read_text()


def test_a_faulty_site_with_most_rows_does_not_make_the_others_look_faulty(train):
    sites = sites_with("honest", 300) | {"south": FAULTS["reversed"](patients(4000, 7))}
    with pytest.raises(InputError, match=r"^At the site 'south', [^.]*\. Nothing"):
        train(sites)


def test_a_reversed_rare_outcome_shows_in_its_mix(train):
    generator = np.random.default_rng(0)
    sites = {
        name: rows.assign(outcome=np.where(generator.random(len(rows)) < rate, "yes", "no"))
        for (name, rows), rate in zip(sites_with("honest").items(), (0.02, 0.98, 0.03), strict=True)
    }
    with pytest.raises(InputError, match="--accept south:outcome --resume"):
        train(sites, **PRIVATE)


def test_values_beyond_the_range_stop_a_run_even_if_all_sites_agree(train):
    sites = {name: FAULTS["in months"](rows) for name, rows in sites_with("honest", 200).items()}
    with pytest.raises(InputError, match="most values of 'age' are outside"):
        train(sites)


def test_a_stopped_run_pays_for_the_schema_that_it_has_drafted(train, tmp_path):
    budget = {"dp_epsilon": 8, "lifetime_epsilon": 30, "budget": tmp_path / "budget.json"}
    with pytest.raises(InputError, match="Nothing was trained"):
        train(sites_with("reversed"), schema=None, **COLUMNS, **budget)
    (paid,) = json.loads(budget["budget"].read_text())["entries"]
    released = {COUNTS, "schema", CHECKED_BINS, CHECKED_TRENDS}
    assert {one["what"] for one in paid["releases"]} == released
    assert sum(one.get("threshold_delta", 0) for one in paid["releases"]) > 0


def test_a_stopped_run_pays_for_its_checks_alone_and_goes_on_without_paying_again(train, tmp_path):
    budget = PRIVATE | {"lifetime_epsilon": 20}
    sites, ledger = sites_with("reversed"), tmp_path / "budget.json"
    with pytest.raises(InputError):
        train(sites, budget=ledger, **budget)
    (paid,) = json.loads(ledger.read_text())["entries"]
    assert {one["what"] for one in paid["releases"]} == {COUNTS, CHECKED_BINS, CHECKED_TRENDS}
    first = Ledger(RunFolder(tmp_path / "run").ledger(1)).charges()
    assert [one.what for one in first] == [CHECKED_BINS, CHECKED_TRENDS]

    with pytest.raises(InputError, match="south"):
        secure_dbfed.resume(tmp_path / "run", data=sites)
    run = secure_dbfed.resume(tmp_path / "run", {"accept": "south:outcome"}, data=sites)
    assert Ledger(RunFolder(run.path).ledger(1)).charges()[:2] == first
    assert failed(run) == [("south", "outcome", "outcome", True)]
    assert "accepted with --accept" in (run.path / "report.html").read_text()
    assert "south:outcome" in (run.path / "config.toml").read_text()

    train(sites, "at once", budget=tmp_path / "other.json", accept="south:outcome", **budget)
    (whole,) = json.loads(ledger.read_text())["entries"]
    (at_once,) = json.loads((tmp_path / "other.json").read_text())["entries"]
    assert whole["cost"] == at_once["cost"] > 5 * paid["cost"]


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("honest", []),
        ("empty", [("south", "missing", "dose", False)]),
        ("repeated", [("south", "size", None, False)]),
    ],
)
def test_lesser_faults_are_reported_and_do_not_stop_the_run(train, fault, found, caplog):
    assert failed(train(sites_with(fault), **PRIVATE)) == found
    assert ("row 4 occurs 4,501 times" in caplog.text) == (fault == "repeated")


def test_a_site_that_dwarfs_the_others_is_named(train):
    run = train(sites_with("honest", 100) | {"south": patients(4800, 7)})
    assert failed(run) == [("south", "size", None, False)]
    assert "'south', there are 96% of all rows" in run.report["warnings"][0]


def test_a_column_that_describes_each_site_is_no_fault(train):
    sites = sites_with("honest", 200, ("north", "south", "west", "east"))
    each = zip(sites.items(), (0.1, 0.2, 0.2, 4.9), strict=True)
    assert failed(train({name: rows.assign(dose=dose) for (name, rows), dose in each})) == []


def test_with_two_sites_both_are_named_and_either_may_be_accepted(train):
    sites = sites_with("in grams", 300, ("north", "south"))
    with pytest.raises(InputError, match=r"'north'.*'south'.*nobody can tell"):
        train(sites)
    assert len(failed(train(sites, "again", accept="south:values"))) == 2


def test_people_with_many_like_rows_raise_no_alarm(train):
    def site(seed):
        people = patients(12, seed).assign(id=range(100 * seed, 100 * seed + 12))
        people["outcome"] = np.random.default_rng(seed).permutation(["yes", "no"] * 6)
        return pd.concat([people] * 60)

    run = train([site(seed) for seed in range(1, 9)], person="id")
    assert not [one for one in failed(run) if one[1] == "outcome"]


def test_under_shared_noise_a_site_adds_all_the_noise_to_what_it_reads(train):
    shared = PRIVATE | {"encrypt": True, "noise": "shared", "accept": "south:outcome"}
    run = train(sites_with("reversed"), **shared)
    releases = run.report["privacy"]["clients"][0]["releases"]
    own = {one["what"] for one in releases if "colluding_sites" not in one}
    assert own == {CHECKED_BINS, CHECKED_TRENDS}
    assert failed(run) == [("south", "outcome", "outcome", True)]


def test_a_site_sends_rounded_shares_whose_sum_cannot_be_taken_apart(train, monkeypatch):
    sent, summary = [], Profile.summary
    monkeypatch.setattr(Profile, "summary", lambda self: sent.append(summary(self)) or sent[-1])
    train(sites_with("honest"))
    arrays = Upload.of(sent[0].arrays()).arrays
    assert all(one.dtype == np.int64 for one in arrays.values())
    assert arrays["part/shares"].max() <= 256


@pytest.mark.parametrize(
    ("accept", "cause"), [("south", "as in north:values"), ("suoth:values", "mean 'south'")]
)
def test_a_mistyped_acceptance_is_refused(train, accept, cause):
    with pytest.raises(InputError, match=cause):
        train(sites_with("honest", 100), accept=accept)


def test_a_sweep_stops_at_a_failed_check(tmp_path):
    settings = {"target": "outcome", "sensitive": "sex", "rounds": 1, "dp_epsilon": [8, 3]}
    with pytest.raises(InputError, match="--accept south:outcome"):
        secure_dbfed.sweep(settings, data=sites_with("reversed"), out=tmp_path / "sweep")


def test_bins_tell_a_value_at_a_bound_from_one_beyond_it():
    rows = patients(5).assign(age=[19, 20, 90, 91, None])
    read = read_inputs([read_table(rows, ReadOptions())], SCHEMA, [])
    bins = bins_of(read.columns, read.cells, *np.zeros((2, 5), int))
    assert bins[:, 0].tolist() == [BELOW, BELOW + 1, ABOVE - 1, ABOVE, MISSING]


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["exact", "private"])
def test_a_description_names_a_faulty_site_and_is_still_written(tmp_path, privacy):
    sites = sites_with("reversed", 2500)
    report = secure_dbfed.describe(COLUMNS | privacy, data=sites, out=tmp_path / "run").report
    assert [(c["site"], c["check"], c["accepted"]) for c in report["site_checks"]] == [
        ("south", "outcome", False)
    ]
    assert "Training would stop here" in (tmp_path / "run/report.html").read_text()
    assert report["cohort"][0]["size"]["value"] == pytest.approx(7500, abs=200)


@pytest.mark.parametrize("others", [(), (12, 15)], ids=["alone", "beside tiny sites"])
def test_a_site_with_nobody_to_compare_with_is_not_stopped(train, others):
    sites = [patients(rows, seed) for seed, rows in enumerate((2000, *others))]
    assert {check for _, check, *_ in failed(train(sites, **PRIVATE))} <= {"size"}
