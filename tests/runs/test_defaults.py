"""What is chosen from public facts, and that it holds up where sites are many or unequal."""

import numpy as np
import pandas as pd
import pytest
import torch

import secure_dbfed
from secure_dbfed import TrainConfig
from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.stated import settings_of
from secure_dbfed.data.examples import Dataset, Examples, TensorInputs
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.methods.dbfed import skew_correction
from secure_dbfed.runs import simulation
from tests.cli.calling import document
from tests.methods.reference import assert_close, weights
from tests.samples import COLUMNS, patients, triple


def resolved(rows=(5000,) * 5, columns=10, **settings):
    return resolve(TrainConfig(**settings), rows, images=False, columns=columns)


@pytest.mark.parametrize("epsilon", [None, 1])
@pytest.mark.parametrize("named", [{"local_epochs": 1}, {"preset": "paper"}], ids=str)
def test_naming_the_schedule_keeps_local_epochs_and_their_defaults(named, epsilon):
    config = resolved(dp_epsilon=epsilon, **named)
    assert (config.local_steps, config.model, config.fine_inputs) == (None, "mlp", False)
    assert config.local_epochs and config.dp_clip_norm == (epsilon and 4)


@pytest.mark.parametrize("epsilon", [None, 1])
@pytest.mark.parametrize(
    "named", [{"rounds": 30}, {"batch_size": 512}, {"lr": 0.5}, {"optimizer": "sgd"}], ids=str
)
def test_any_other_option_changes_nothing_but_itself(named, epsilon):
    assert resolved(dp_epsilon=epsilon, **named) == resolved(dp_epsilon=epsilon).changed(**named)


@pytest.mark.parametrize(
    ("settings", "has_begun_earlier", "priors"),
    [
        ({}, False, 1.4),
        ({}, True, None),
        ({"preset": "paper"}, False, None),
        ({"method": "fedavg"}, False, None),
    ],
)
def test_only_a_new_dbfed_run_on_frozen_features_gets_priors(settings, has_begun_earlier, priors):
    images = Examples(TensorInputs(torch.zeros(9, 3, 8, 8)), *np.zeros((2, 9), np.int64))
    survey = Survey(by_position=has_begun_earlier)
    rows = Dataset("faces", {"a": images}, images, "ab", "cd", 1, None, None, survey=survey)
    stated = TrainConfig(pretrained=True, freeze_backbone=True, **settings)
    assert simulation.resolved(stated, rows).group_priors == priors
    assert resolved().group_priors is None


def test_rounds_alone_take_summed_steps(tmp_path):
    patients().to_csv(tmp_path / "rows.csv", index=False)
    data = "--data", tmp_path / "rows.csv", "--target", "outcome", "--sensitive", "sex"
    report = document("train", *data, "--rounds", "50", "--out", tmp_path / "run")
    assert (report["training"]["rounds"], report["training"]["local_steps"]) == (50, 1)
    assert settings_of(tmp_path / "run/config.toml")["fine_inputs"] and report["accuracy"] > 0.7


@pytest.mark.parametrize("method", ["dbfed", "fedavg", "pooled", "fedprox", "fairfed", "local"])
def test_a_summed_step_is_the_default_for_methods_that_only_average(method):
    summed = method in ("dbfed", "fedavg", "pooled")
    assert resolved(method=method, dp_epsilon=8).local_steps == (1 if summed else None)


def test_the_network_is_linear_where_noise_or_columns_outweigh_the_rows():
    assert resolved(dp_epsilon=8).model == resolved(rows=[50] * 4).model == "mlp"
    for poor in {"dp_epsilon": 0.2}, {"rows": [250] * 100, "dp_epsilon": 1}, {"columns": 60}:
        assert resolved(**{"dp_epsilon": 8} | poor).model == "linear"


@pytest.mark.parametrize("epsilon", [None, 8])
def test_only_columns_of_very_many_categories_raise_the_decay(tmp_path, epsilon):
    def decay(kinds):
        table = patients(4000).assign(code=[f"c{row % kinds}" for row in range(4000)])
        settings = COLUMNS | {"dp_epsilon": epsilon, "model": "mlp", "rounds": 1}
        listed = Column(name="code", categories=tuple(table.code.unique()))
        columns = *(Column(name=name) for name in table.columns[:-1]), listed
        (schema := tmp_path / "schema.toml").write_text(Schema(columns=columns).to_toml())
        run = secure_dbfed.train(
            settings | {"schema": schema}, out=tmp_path / str(kinds), data=table
        )
        return run.report["training"]["weight_decay"]

    few, many = decay(100), decay(640)
    assert few == pytest.approx(resolved([640] * 5, dp_epsilon=epsilon).weight_decay, rel=0.1)
    assert few < many == pytest.approx(0.006, rel=0.1)


def test_the_private_default_learns_what_columns_do_only_together(tmp_path):
    inputs = 2 * torch.rand(12_000, 4, generator=torch.Generator().manual_seed(0)) - 1
    data = inputs, (inputs[:, 0] * inputs[:, 1] > 0).long(), torch.arange(12_000) % 2
    assert secure_dbfed.train({"dp_epsilon": 8}, out=tmp_path, data=data).report["accuracy"] > 0.9


@pytest.mark.slow
def test_exact_amounts_are_resolved_and_a_runs_config_repeats_it(tmp_path):
    generator = np.random.default_rng(0)
    amounts = np.geomspace(1, 10**5, 90).round()
    kinds = generator.integers(90, size=12_000)
    table = pd.DataFrame(
        {"amount": amounts[kinds], "outcome": kinds % 2, "sex": np.arange(12_000) % 2}
    )
    (schema := tmp_path / "schema.toml").write_text(
        'columns = [{name = "amount", type = "number", min = 0, max = 100000, scale = "log"},'
        '{name = "outcome"}, {name = "sex"}]'
    )
    settings = COLUMNS | {"schema": schema, "method": "fairfed"}
    fine = secure_dbfed.train(settings, out=tmp_path / "fine", data=table)
    coarse = secure_dbfed.train(settings | {"fine_inputs": False}, out=tmp_path / "c", data=table)
    assert fine.report["accuracy"] > 0.85 > 0.7 > coarse.report["accuracy"]
    assert Schema.read(fine.path / "schema.toml").column("amount").fine_knots == 375
    again = secure_dbfed.train(fine.path / "config.toml", out=tmp_path / "again", data=table)
    assert_close(weights(again), weights(fine), 0)


def skewed_sites():
    """The largest site sees only women who are ill, and a small one all the other women."""
    table = patients(6000)
    woman, ill = table.sex == "Female", table.outcome == "yes"
    table = table[~ill | (table.index % 4 == 0)]
    site = np.where(
        (woman & ~ill)[table.index], 1, np.where(~woman[table.index] & (table.index % 5 == 0), 2, 0)
    )
    sites = [table[site == number] for number in range(3)]
    return [pd.concat([sites[0]] * 3), sites[1], sites[2]], table


def test_a_site_that_sees_a_group_with_one_class_does_not_ruin_its_slice(tmp_path):
    sites, test = skewed_sites()
    settings = COLUMNS | {"local_epochs": 1, "rounds": 10, "calibrate": False}
    report = secure_dbfed.train(settings, out=tmp_path, data=sites, test=test).report
    assert report["accuracy"] > 0.88


def test_a_mix_that_could_be_chance_is_not_corrected():
    total = np.array([[8000, 2000], [5000, 5000]])
    assert skew_correction(np.array([[790, 210], [520, 480]]), total, 0.0) == (None, 1.0)
    assert skew_correction(np.array([[-9, 40], [50, 50]]), total, 30.0) == (None, 1.0)
    offsets, trust = skew_correction(np.array([[0, 600], [0, 0]]), total, 0.0)
    assert offsets[0, 1] > 0 > offsets[0, 0] and not offsets[1].any() and trust == 0.05


@pytest.mark.parametrize(("least", "voting"), [(None, False), (5, True)])
def test_a_slice_that_few_rows_trained_has_no_vote(tmp_path, least, voting):
    inputs, labels, groups = triple(900)
    groups[:8] = 2
    settings = {"min_group_size": least, "rounds": 1}
    report = secure_dbfed.train(
        settings, out=tmp_path, data=(inputs, labels, groups), test=triple(groups=3)
    ).report
    assert any(one["code"] == "groups-not-debiased" for one in report["notices"]) != voting
    assert ("2" in report["small_groups"]) != voting


def test_a_collapse_is_the_first_warning_and_names_its_likely_cause(tmp_path):
    inputs, _, groups = triple(3000)
    labels = (torch.arange(3000) % 4 == 0).long()
    report = secure_dbfed.train(
        {"rounds": 3, "local_epochs": 1}, out=tmp_path, data=(inputs, labels, groups)
    ).report
    assert report["warnings"][0].startswith("The model has collapsed")
    assert report["warnings"][0].endswith("Try --local-steps 1.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"clients": 50, "dp_epsilon": 1}, 0.825),
        ({"partition": "dirichlet:0.3", "seed": 1, "local_epochs": 1, "calibrate": False}, 0.81),
    ],
)
def test_adult_is_learnt_by_hard_federations(tmp_path, settings, least):
    assert secure_dbfed.train(settings, out=tmp_path).report["accuracy"] > least
