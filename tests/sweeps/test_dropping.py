"""A sweep varies --drop on the same rows, and says what each alternative costs and gains."""

import numpy as np
import pandas as pd
import pytest
import torch

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.sweeps.dropping import require_droppable, without_inputs
from secure_dbfed.sweeps.plan import SweepPlan
from tests.cli.calling import succeeds, words
from tests.samples import COLUMNS, patients

ONE = COLUMNS | {"method": "fedavg", "dp_epsilon": "none", "seeds": 1}


def drops(drop):
    plan = SweepPlan(ONE | {"drop": drop})
    assert not SweepPlan(plan.settings()).differences(plan)  # as a resumed sweep reads it
    return [(list(one.config.drop), one.variant) for one in plan.trainings]


def test_drop_varies_only_with_none_or_with_lists():
    assert drops(["age", "dose, mg"]) == [(["age", "dose, mg"], "")]
    assert drops("none") == [([], "")]
    varied = [([], ""), (["age"], "drop age"), (["age", "ward"], "drop age and ward")]
    assert drops(["age", "none", "age, ward", "Ward,age"]) == varied
    assert drops([["age"], [], ["age", "ward"]]) == varied
    assert drops(["id,none", "age,id"]) == [(["id"], ""), (["id", "age"], "drop age")]
    plan = SweepPlan(ONE | {"drop": [[], ["é" * 300], ["é" * 301]]})
    assert len({one.name for one in plan.trainings if len(one.name.encode()) < 200}) == 3


@pytest.mark.parametrize("knots", [4, 200], ids=["dense", "sparse"])
def test_an_alternative_has_the_rows_and_inputs_that_train_would_give_it(knots):
    numbers = (Column(name=name, knots=knots) for name in ("age", "dose"))
    schema = Schema(columns=(*numbers, *(Column(name=n) for n in ("ward", "sex", "outcome"))))

    def loaded(*drop):
        config = TrainConfig(**COLUMNS, drop=drop, validation=0.1)
        return load_dataset(config, Supplied(patients()), schema)[1]

    found, expected = without_inputs(loaded(), ["Age"]), loaded("age")
    assert found.schema == expected.schema
    for part in ("test", "validation"):
        one, other = (getattr(own, part).inputs for own in (found, expected))
        assert torch.equal(one.take(torch.arange(len(one))), other.take(torch.arange(len(other))))
    for drop, fault in (
        ("sex", "no alternative"),
        ("agee", "no column"),
        ("age,dose,ward", "is left"),
    ):
        with pytest.raises(InputError, match=fault):
            require_droppable(SweepPlan(ONE | {"drop": ["none", drop]}), loaded())


@pytest.mark.slow
def test_the_sweep_tabulates_each_alternative(tmp_path):
    table, out = patients(4000), tmp_path / "sweep"
    table["title"] = np.where(table.sex == "Male", "Mr", "Ms")
    table.to_csv(tmp_path / "t.csv", index=False)
    options = (
        "--target outcome --sensitive sex --method fedavg --dp-epsilon 8 --seeds 2 --rounds 30"
    )
    options += " --model mlp --drop none --drop title --drop age,dose"
    printed = succeeds("sweep", "--data", tmp_path / "t.csv", *options.split(), "--out", out).stdout
    done = secure_dbfed.sweep(resume=out)
    title, others = done.report["alternatives"]
    assert title["demographic_parity_gap"]["mean"] < -0.05 < title["accuracy"]["mean"]
    assert others["accuracy"]["interval"][1] < 0
    means = [row["accuracy"]["mean"] for row in done.report["settings"]]
    assert pd.read_csv(out / "alternatives.csv").accuracy_change.tolist() == pytest.approx(
        [means[1] - means[0], means[2] - means[0]]
    )
    assert done.report["privacy"]["trainings"] == 6
    for text in (words(printed), (out / "report.html").read_text()):
        assert "What dropping inputs costs" in text
    run = done.runs["fedavg-eps-8-drop-title-seed-0"]
    assert len(run.predict(table.drop(columns="title"))) == 4000


@pytest.mark.slow
def test_an_alternative_is_audited_on_its_own_inputs_and_partition(tmp_path):
    settings = ONE | {"seeds": 2, "redraw": True, "rounds": 2, "drop": [[], ["ward"]], "clients": 2}
    patients(200).to_csv(tmp_path / "t.csv", index=False)
    done = secure_dbfed.sweep(settings | {"data": tmp_path / "t.csv"}, out=tmp_path / "sweep")
    assert [run["leakage"]["auc"] is None for run in secure_dbfed.audit(done)["runs"]] == [
        False
    ] * 4
