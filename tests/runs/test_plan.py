import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import secure_dbfed
from secure_dbfed.cli.main import app
from secure_dbfed.data.schema import Column
from secure_dbfed.errors import BudgetError, InputError
from secure_dbfed.planning.groups import Noise, outlooks
from secure_dbfed.planning.made_up import made_up_rows, plain_schema
from secure_dbfed.planning.people import Weight, weights
from tests.deploy.parties import SCHEMA
from tests.samples import patients

GROUPS = Column(name="sex", type="category", categories=("Female", "Male", "<b>X"))
SHARES = {"sex": {"Female": 0.498, "Male": 0.498}, "outcome": {"yes": 0.5}}


@pytest.fixture
def schema(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA.replacing(GROUPS).to_toml())
    return tmp_path / "schema.toml"


def test_a_plan_foretells_the_run_and_charges_nothing(schema, tmp_path):
    ledger, sites = tmp_path / "budget.json", [patients(4000, seed) for seed in range(4)]
    settings = {"schema": schema, "dp_epsilon": 2, "budget": ledger, "lifetime_epsilon": 9}
    secure_dbfed.train(settings, data=sites, out=tmp_path / "first")
    before = ledger.read_bytes()
    report = secure_dbfed.plan(settings, rows=[4000] * 4, shares=SHARES, out=tmp_path / "plan")
    assert ledger.read_bytes() == before
    real = secure_dbfed.train(settings, data=sites, out=tmp_path / "second").report
    (option,) = report["options"]
    assert option["lifetime"]["counted_epsilon"] == real["privacy"]["lifetime"]["counted_epsilon"]
    assert option["test_count_noise"] == pytest.approx(real["test_count_noise"])
    assert option["model"] == real["training"]["model"]
    assert [one["selection_rate"] for one in option["groups"]] == ["yes", "yes", "no"]
    assert [one["selection_rate"] is None for one in real["groups"]] == [False, False, True]
    page = (tmp_path / "plan/report.html").read_text()
    assert "Date and signature" in page and "&lt;b&gt;X" in page and "<b>X" not in page


@pytest.mark.slow
def test_the_command_compares_budgets_and_names_the_limit_that_each_needs(schema, tmp_path):
    words = f"plan --schema {schema} --rows 300 --rows 500 --dp-epsilon 0.1 --dp-epsilon 8 --json"
    result = CliRunner().invoke(app, [*words.split(), "--out", str(tmp_path / "plan")])
    low, high = json.loads(result.stdout)["options"]
    assert low["loss"]["auc"] > high["loss"]["auc"] + 0.03
    assert low["group_rows_needed"]["at_least"] > high["group_rows_needed"]["at_most"]
    assert 8 < high["lifetime"]["counted_epsilon"] <= high["lifetime"]["lifetime_epsilon"] < 11


def test_a_group_of_unknown_size_gets_no_verdict():
    found = outlooks(SCHEMA.replacing(GROUPS), {"sex": {"Female": 0.5}}, 5000, [Noise(4)])
    assert [(one.selection_rate, one.error_rates) for one in found] == [
        ("yes", "unknown"),
        *[("unknown", "unknown")] * 2,
    ]


def test_the_pooled_values_of_a_drafted_schema_leave_the_rest_to_the_last_named_group():
    drafted = Column(name="sex", type="category", categories=("Female", "Male"), pooled=True)

    def rows(shares):
        found = outlooks(SCHEMA.replacing(drafted), {"sex": shares}, 1000, [Noise(4)])
        return [one.test_rows for one in found]

    assert rows({"Female": 0.4}) == [400, 600, 0]
    assert rows({"Female": 0.4, "Male": 0.5}) == [400, 500, 100]
    assert rows({}) == [None] * 3
    with pytest.raises(InputError, match=re.escape("--share 'sex:(other)=SHARE'")):
        rows({"X": 0.005})
    assert rows({"Female": 0.4, "(other)": 0.005}) == [400, 595, 5]


@pytest.mark.slow
def test_a_plan_allows_for_the_several_rows_of_people(schema, tmp_path):
    generator = np.random.default_rng(0)

    def site(seed):
        rows = patients(1000, seed).assign(patient=np.arange(1000) + 1000 * seed)
        rows["sex"] = np.where(rows.index % 7 == 0, "Female", "Male")
        return rows.loc[rows.index.repeat(generator.negative_binomial(0.5, 1 / 3, 1000) + 1)]

    person = Column(name="patient", type="ignore")
    named = {"person": "patient", "columns": (*SCHEMA.columns, person)}
    schema.write_text(SCHEMA.model_copy(update=named).to_toml())
    settings, shares = {"schema": schema, "dp_epsilon": 3, "rounds": 2}, {"sex": {"Female": 1 / 7}}
    real = secure_dbfed.train(settings, data=[*map(site, range(5))], out=tmp_path / "run").report
    plan = secure_dbfed.plan(settings, rows=[1000] * 5, shares=shares, out=tmp_path / "plan")
    (option,) = plan["options"]
    assert 3 * option["test_count_noise"] < real["test_count_noise"]
    assert real["test_count_noise"] < option["test_count_noise_at_most"]
    assert option["groups"][0]["selection_rate"] == "uncertain"
    assert real["groups"][0]["selection_rate"] is None


def test_stated_rows_per_person_narrow_the_range():
    assert weights(10**5, 20, 1) == (Weight(), Weight())
    (least, most), (_, unstated) = weights(4000, 20, 2), weights(4000, 20, None)
    assert least.most == 2 and 8 <= most.most < unstated.most


@pytest.mark.slow
def test_a_plan_counts_the_whole_description_that_made_its_schema(tmp_path):
    sites, roles = [patients(1500, n) for n in range(2)], {"target": "outcome", "sensitive": "sex"}
    paid = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 8}
    secure_dbfed.describe(roles | paid | {"dp_epsilon": 2}, data=sites, out=tmp_path / "described")
    settings = {"schema": tmp_path / "described/schema.toml", "dp_epsilon": 3, "rounds": 2}
    plan = secure_dbfed.plan(
        settings | {"lifetime_epsilon": 8}, rows=[1500] * 2, out=tmp_path / "p"
    )
    real = secure_dbfed.train(settings | paid, data=sites, out=tmp_path / "run").report
    charge = plan["options"][0]["lifetime"]
    assert 0 <= charge["counted_epsilon"] - real["privacy"]["lifetime"]["counted_epsilon"] < 0.03
    assert charge["counted_at_a_site"] > charge["counted_epsilon"]


@pytest.mark.slow
def test_a_site_of_a_few_rows_can_be_planned_for(schema, tmp_path):
    settings = {"schema": schema, "dp_epsilon": 3, "rounds": 2}
    report = secure_dbfed.plan(settings, rows=[9000, 8, 1], out=tmp_path / "plan")
    assert report["test_rows"] == 1802 and report["options"][0]["loss"]["auc_without_noise"] > 0.5


def test_made_up_rows_have_the_stated_mix_of_classes():
    rows = made_up_rows(plain_schema(SCHEMA), 5000, [0.97, 0.03], seed=0)
    assert np.mean(rows.outcome == "yes") == pytest.approx(0.03, abs=0.003)
    assert rows.age.between(20, 90).all()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"rows": [3]}, "at least 20"),
        ({"rows": [500, 0]}, "from 1 up"),
        ({"shares": {"sex": {"Femal": 0.3}}}, "mean 'Female'"),
        ({"shares": {"sex": {"Other": 0.01}}}, "add it to that column's categories"),
        ({"rows_per_person": 2}, "needs --person"),
        ({"shares": {"sex": {"Female": 30}}}, "from 0 to 1"),
        ({"shares": {"ward": {"east": 0.3}}}, "not for 'ward'"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(schema, tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        secure_dbfed.plan({"schema": schema}, **{"rows": [500]} | given, out=tmp_path / "plan")
    assert not (tmp_path / "plan").exists()


@pytest.mark.parametrize("model", ["additive", "mlp"])
def test_a_refusal_over_the_lifetime_budget_names_an_epsilon_that_fits(schema, tmp_path, model):
    def train(epsilon, out):
        settings = {"schema": schema, "model": model, "rounds": 8, "dp_epsilon": epsilon}
        settings |= {"budget": tmp_path / "budget.json", "lifetime_epsilon": 6, "clients": 2}
        return secure_dbfed.train(settings, data=patients(), out=tmp_path / out).report

    train(3, "first")
    with pytest.raises(BudgetError, match="would fit") as refusal:
        train(8, "refused")
    fitting = float(re.search(r"--dp-epsilon of ([\d.]+)", str(refusal.value))[1])
    assert 4.5 < train(fitting, "second")["privacy"]["lifetime"]["counted_epsilon"] <= 6
