"""Inputs that are, or stand in for, protected attributes."""

import numpy as np
import pytest
import torch

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.protected import protected_inputs
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.fairness.proxies import strongest_proxies
from secure_dbfed.models.binning import column_bins
from secure_dbfed.runs.sources import Supplied, load_dataset
from tests.samples import COLUMNS, patients

SIDES = {"a": np.array([True, False]), "b": np.array([False, True])}


def titled(rows):
    """Four in five titles tell the sex, which is recorded for half of the rows."""
    table, generator = patients(rows), np.random.default_rng(1)
    is_told = (table.sex == "Male") == (generator.random(rows) < 0.8)
    table = table.assign(
        title=np.where(is_told, "p", "q"), applicant_race=generator.choice([2, 3], rows)
    )
    return table.assign(sex=table.sex.mask(generator.random(rows) < 0.5))


def test_names_and_categories_show_a_protected_attribute():
    protected = {
        "applicant_race": "race or ethnicity",
        "CoApplicantSex": "sex or gender",
        "ETHNICITY2": "race or ethnicity",
        "native-country": "national origin",
        "sexual_orientation": "sexual orientation",
        "date of birth": "age",
        "v1": "sex or gender",
    }
    plain = "trace", "mortgage", "sussex_branch", "terrace", "platinum", "birth_weight", "country"
    listed = {"v1": ["Female", "MALE"], "paint": ["white", "black", "red"]}
    names = [*protected, *plain, "paint", "gender"]
    columns = [Column(name=name, categories=listed.get(name)) for name in names]
    assert protected_inputs(Schema(columns=columns, sensitive="gender")) == protected


@pytest.mark.parametrize(
    ("rows", "deviation"), [((60, 400), 0), ((3000, 500), 0), ((3000, 1500), 150)]
)
def test_columns_that_tell_nothing_are_seldom_named(rows, deviation):
    generator, named = np.random.default_rng(0), 0
    for _ in range(40):
        mixes = [generator.dirichlet(np.ones(bins)) for bins in (2, 3, 5, 9, 9, 30, 400)]
        tables = {str(n): generator.multinomial(rows, mix).T for n, mix in enumerate(mixes)}
        noised = {n: own + generator.normal(0, deviation, own.shape) for n, own in tables.items()}
        named += len(strongest_proxies(noised, SIDES, deviation**2, 1))
    assert named <= 1


def test_a_proxy_is_named_only_where_it_stands_out():
    table = np.array([[800, 200], [200, 800]])
    tables = {"weak": np.array([[550, 450], [450, 550]]), "strong": table}
    (found,) = strongest_proxies(tables, SIDES, 0, 1)
    assert (found.column, found.balanced_accuracy) == ("strong", 0.8)
    assert strongest_proxies(tables, SIDES, 120**2, 1)[0].balanced_accuracy < 0.8
    assert strongest_proxies({"weak": np.array([[650, 350], [350, 650]])}, SIDES, 85**2, 1) == []
    assert strongest_proxies(tables, SIDES, 1000**2, 1) is None
    assert strongest_proxies(tables, SIDES, 0, effect=30) is None


def test_many_small_postcodes_add_up_to_a_proxy():
    generator = np.random.default_rng(0)
    first = generator.binomial(8, generator.choice([0.1, 0.9], 500))
    (found,) = strongest_proxies({"postcode": np.stack([first, 8 - first], 1)}, SIDES, 0, 1)
    assert 0.7 < found.balanced_accuracy < 0.9


def test_a_row_weighs_one_in_each_column_and_attributes_are_taken_alone():
    table = titled(3000)
    table.loc[:9, ["dose", "title"]] = None
    dataset = load_dataset(
        TrainConfig(target="outcome", sensitive=["sex", "ward"]), Supplied(table)
    )[1]
    bins, inputs = column_bins(dataset.schema), dataset.test.inputs
    weights = inputs.take(torch.arange(len(inputs))).numpy() @ bins.matrix
    for place in bins.places.values():
        np.testing.assert_allclose(weights[:, place].sum(1), 1, 1e-5)
    assert weights.min() >= 0
    assert [dataset.groups[n] for n in np.flatnonzero(bins.sides["ward: north"])] == [
        "Female & north",
        "Male & north",
    ]


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"dp_epsilon": 8, "encrypt": True, "noise": "shared"}, marks=pytest.mark.slow),
    ],
)
def test_the_card_names_both(tmp_path, more):
    run = secure_dbfed.train(
        COLUMNS | {"rounds": 3} | more, data=titled(8000), out=tmp_path / "run"
    )
    (proxy,) = run.report["proxies"]
    assert (proxy["column"], proxy["balanced_accuracy"]) == ("title", pytest.approx(0.8, abs=0.08))
    (warning,) = [one["text"] for one in run.report["notices"] if one["code"] == "protected-inputs"]
    assert "'applicant_race' (race or ethnicity)." in warning and "'age'" not in warning
    page = (run.path / "report.html").read_text()
    assert "--drop none --drop title" in page and "(age)" in page
    if more:
        assert "proxy-counts" in [
            one["what"] for one in run.report["privacy"]["clients"][0]["releases"]
        ]
