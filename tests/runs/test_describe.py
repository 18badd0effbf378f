"""`describe` in one process, and the run that follows it."""

import pandas as pd
import pytest

import secure_dbfed
from tests.report.pages import HOSTILE, Page
from tests.samples import COLUMNS, patients


def column(cohort, name):
    return next(one for one in cohort["columns"] if one["name"] == name)


def test_exact_figures_are_those_of_pandas(tmp_path):
    sites = [patients(rows, seed) for seed, rows in enumerate([301, 120, 14])]
    sites[0]["age"] = sites[0].age.mask(sites[0].index % 7 == 0)
    report = secure_dbfed.describe(COLUMNS, data=sites, out=tmp_path / "run").report
    table = pd.concat(sites)
    assert [one["outcome"] for one in report["cohort"]] == [None, "no", "yes"]
    for cohort in report["cohort"]:
        rows = table[table.outcome == cohort["outcome"]] if cohort["outcome"] else table
        age, wards = column(cohort, "age"), column(cohort, "ward")["levels"]
        assert cohort["size"] == {"value": len(rows), "interval": None}
        assert age["missing"]["count"]["value"] == rows.age.isna().sum()
        found = [age[name]["value"] for name in ("mean", "sd", "median")]
        assert found == pytest.approx([rows.age.mean(), rows.age.std(), rows.age.median()], 1e-5)
        counts = {one["value"]: one["count"]["value"] for one in wards}
        assert counts == {"(other)": 0} | rows.ward.value_counts().to_dict()


def test_no_small_count_can_be_worked_out_from_an_exact_page(tmp_path):
    counts = {"rare": (2, 6), "small": (23, 21), "safe": (94, 6), HOSTILE[0]: (111, 89)}
    cells = [
        (ward, outcome)
        for ward, own in counts.items()
        for outcome, count in zip(("no", "yes"), own, strict=True)
        for _ in range(count)
    ]
    table = patients(len(cells))
    table[["ward", "outcome"]] = cells
    secure_dbfed.describe(COLUMNS, data=table, out=tmp_path / "run")
    page = Page(tmp_path / "run/report.html")
    assert page.is_inert and f"{HOSTILE[0]} 200 (56.8%) 111 (48.3%) 89 (73.0%)" in page.text
    assert "rare hidden hidden hidden" in page.text
    assert "safe 100 (28.4%) hidden hidden" in page.text
    # Its two outcomes would give its total, and so the rare ward's.
    assert "small hidden hidden hidden" in page.text


def test_the_run_that_follows_adds_the_description_to_its_total(tmp_path):
    sites = [patients(1500, seed) for seed in range(2)]
    ledger = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 12, "dp_epsilon": 2}
    described = secure_dbfed.describe(COLUMNS | ledger, data=sites, out=tmp_path / "described")
    settings = ledger | {"schema": described.schema, "rounds": 2, "dp_delta": 1e-5}
    run = secure_dbfed.train(settings, data=sites, out=tmp_path / "run")
    section = Page(run.path / "report.html").text.split("In plain words")[1]
    assert run.report["privacy"]["total"]["epsilon"] == pytest.approx(4, abs=0.1)
    assert "δ = 1.1e-05" in section and "trainings" not in section
    assert section.count("If a run gave exact figures") == 1
