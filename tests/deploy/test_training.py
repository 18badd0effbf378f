"""A federation trains what the simulation trains, and leaves ordinary run folders."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed.core.accounting import epsilon_of
from secure_dbfed.core.release import Release
from secure_dbfed.data.schema import Column
from secure_dbfed.deploy.messages import FinalMetrics
from tests.cli.calling import succeeds, words
from tests.deploy.parties import (
    PRIVATE,
    QUICK,
    SCHEMA,
    SITES,
    attempt,
    offer_in,
    set_policy,
    simulated,
    write_sites,
)
from tests.folders import private as private_of
from tests.runs.albums import timm_weights
from tests.runs.small_runs import assert_same_groups
from tests.samples import patients


def weights_in(run):
    return load_file(run / "model.safetensors")


@pytest.mark.parametrize(
    "settings",
    [
        {"rounds": 3},
        QUICK | {"method": "fedavg", "seed": 7},
        QUICK | {"method": "fairfed"},
        QUICK | {"fair": "demographic-parity", "max_gap": 0.05},
        QUICK | {"encrypt": True},
    ],
    ids=["defaults", "fedavg", "fairfed", "fair", "encrypted"],
)
def test_sites_end_with_the_simulations_model_and_metrics(tmp_path, settings):
    folder = write_sites(tmp_path, rows=(200, 900, 400))
    attempt(folder).run(offer_in(folder, settings))
    expected = secure_dbfed.train(simulated(folder, settings), out=folder / "simulated")
    for site in SITES:
        run = secure_dbfed.load(folder / f"run-{site}")
        for name, values in weights_in(expected.path).items():
            np.testing.assert_allclose(weights_in(run.path)[name], values, atol=1e-6)
        for field in ("accuracy", "fairness", "intervals", "fair_target", "training"):
            assert run.report[field] == expected.report[field]
        assert_same_groups(run.report, expected.report, 0.003)
        assert run.report["data"]["clients"] == expected.report["data"]["clients"]
        own = pd.read_csv(private_of(run.path) / "predictions.csv")
        assert own["prediction"].tolist() == run.predict(folder / f"{site}-test.csv").tolist()


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = write_sites(tmp_path_factory.mktemp("private"))
    line = attempt(folder)
    result = line.run(offer_in(folder, PRIVATE | {"encrypt": True, "fair": "demographic-parity"}))
    return folder, line, result


def test_the_report_states_every_sites_spending_with_the_test_counts_in_it(private):
    folder, _, result = private
    report = secure_dbfed.load(folder / "run-south").report
    privacy = report["privacy"]
    assert [client["name"] for client in privacy["clients"]] == list(SITES)
    for client, told in zip(privacy["clients"], result["sites"], strict=True):
        releases = {one["what"]: Release(**one) for one in client["test_releases"]}
        assert releases["test-counts"].count == 2
        trained = [Release(**one) for one in client["releases"]]
        extra = privacy["extra_epsilon"]
        each = (epsilon_of(one, 1e-5, budget=8 - extra) for one in (trained, releases.values()))
        assert client["epsilon"] == told["epsilon"] == max(each) + extra
    assert 7.85 < privacy["epsilon"] <= 8
    noise = releases["test-counts"].noise_multiplier
    assert report["test_count_noise"] == pytest.approx(noise * 3**0.5)


def test_the_metrics_are_the_sum_of_the_noised_counts_that_the_ledgers_hold(private):
    folder, _, _ = private
    sent, exact = 0, 0
    for site in SITES:
        charges = json.loads(
            (private_of(folder / f"run-{site}") / "ledger/test-0.json").read_text()
        )["charges"]
        (answer,) = [c["answer"] for c in charges if (c["what"], c["round"]) == ("test-counts", 0)]
        sent += np.reshape(answer, (3, 2, 2))[:2]  # the last is for rows without a group
        rows = pd.read_csv(private_of(folder / f"run-{site}") / "predictions.csv")
        exact += rows.groupby(["group", "label", "prediction"]).size()
    report = secure_dbfed.load(folder / "run-west").report
    assert [group["rows"] for group in report["groups"]] == sent.sum((1, 2)).tolist()
    assert sent.ravel().tolist() != exact.tolist()


def test_under_encryption_the_coordinator_is_sent_no_metric_and_no_number_in_clear(private):
    _, line, result = private
    assert result["metrics"] is None
    assert FinalMetrics(metrics=None) in [reply.content() for reply in line.replies]
    parts = [part for reply in line.replies for part in reply.payload().items()]
    assert [array.tolist() for name, array in parts if name == "dealer"] == [[0]]  # a site's place
    arrays = [array for name, array in parts if name != "dealer"]
    assert arrays and {array.dtype for array in arrays} == {np.dtype("uint8")}


def test_a_sites_learning_curve_is_of_its_own_test_rows_and_in_no_report(private):
    west, north = (
        pd.read_csv(private_of(private[0] / f"run-{site}") / "curves.csv")
        for site in ("west", "north")
    )
    assert set(west["rows"]) == {"test"} and west["loss"].tolist() != north["loss"].tolist()
    assert "learning_curves" not in secure_dbfed.load(private[0] / "run-west").report


def test_early_stopping_is_refused_across_machines(sites):
    with pytest.raises(secure_dbfed.InputError, match="only in a simulation"):
        offer_in(sites, {"patience": 2})


def test_a_sites_folder_serves_predict_evaluate_and_report(private, tmp_path):
    run, rows = private[0] / "run-west", private[0] / "north-test.csv"
    succeeds("predict", run, "--data", rows, "--out", tmp_path / "predicted.csv")
    assert len(pd.read_csv(tmp_path / "predicted.csv")) == 100
    assert "100 test rows" in words(succeeds("evaluate", run, "--data", rows).stdout)
    shown = words(succeeds("report", run).stdout)
    assert f"3 sites, about {secure_dbfed.load(run).report['data']['training_rows']} " in shown
    assert "as the site 'west'" in shown and "noise" in shown


@pytest.mark.slow
def test_a_sites_folder_can_be_audited(private):
    audit = secure_dbfed.audit(private[0] / "run-south")
    assert (audit["client"], audit["encrypted"]) == ("south", True)
    (canary,) = [finding for finding in audit["findings"] if finding["attack"] == "canary"]
    assert canary["epsilon_lower_bound"] < audit["epsilon"] <= 8


def test_a_finished_site_has_nothing_to_resume(private):
    assert "already finished" in succeeds("train", "--resume", private[0] / "run-west").stderr


def test_a_site_may_hold_one_group_and_hold_out_its_own_test_rows(sites):
    rows = patients(300).query("sex == 'Female'").head(100)
    rows.to_csv(sites / "west.csv", index=False)
    result = attempt(sites, west={"test": None}).run(offer_in(sites, QUICK))
    report = secure_dbfed.load(sites / "run-west").report
    held = report["federation"]["own_test_rows"]
    assert [site["rows"] for site in result["sites"]] == [300, 300, 100 - held] and 10 < held < 30
    assert report["data"]["test_rows"] == 200 + held
    assert result["metrics"]["accuracy"] == report["accuracy"] > 0.7


def write_photos(sites):
    generator = np.random.default_rng(0)
    for site in SITES:
        rows = patients(30, len(site))[["sex", "outcome"]]
        rows[f"{site} photo"] = [f"{site}-{number}.png" for number in range(len(rows))]
        for name, outcome in zip(rows[f"{site} photo"], rows["outcome"], strict=True):
            colour = [150, 0, 0] if outcome == "yes" else [0, 0, 150]
            pixels = generator.integers(0, 100, (8, 8, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(sites / name)
        rows.to_csv(sites / f"{site}.csv", index=False)
    roles = (*SCHEMA.columns[-2:], Column(name="note", type="ignore"))
    (sites / "schema.toml").write_text(SCHEMA.model_copy(update={"columns": roles}).to_toml())


def test_sites_train_on_images_whose_column_each_names_as_it_likes(sites):
    write_photos(sites)
    held_out = {site: {"test": None} for site in SITES}
    settings = {"rounds": 8, "image_size": 8, "model": "linear", "lr": 0.03}
    result = attempt(sites, **held_out).run(offer_in(sites, settings))
    assert result["metrics"]["accuracy"] == 1
    assert len(secure_dbfed.load(sites / "run-north").predict(sites / "north.csv")) == 30


@pytest.mark.slow
def test_sites_with_their_own_copies_of_a_backbone_end_with_one_model(sites):
    write_photos(sites)
    own = {}
    for site in SITES:
        timm_weights(sites / f"{site}-weights", "test_resnet")
        set_policy(sites, site, models=["timm/test_resnet"])
        own[site] = {"test": None, "pretrained": sites / f"{site}-weights"}
    settings = {"model": "timm/test_resnet", "pretrained": True, "freeze_backbone": True}
    settings |= {"image_size": 32, "local_steps": 1, "rounds": 5, "encrypt": True}
    other, refused = settings | {"model": "timm/test_vit"}, attempt(sites, "refused", **own)
    with pytest.raises(secure_dbfed.SecureDbfedError, match="policy allows the models"):
        refused.run(offer_in(sites, other))
    attempt(sites, **own).run(offer_in(sites, settings))
    assert secure_dbfed.load(sites / "run-north").report["accuracy"] == 1
    models = [load_file(sites / f"run-{site}/model.safetensors") for site in SITES]
    assert np.linalg.norm(models[0]["0.centre"]) > 0.5
    for model in models[1:]:
        np.testing.assert_equal(model, models[0])
