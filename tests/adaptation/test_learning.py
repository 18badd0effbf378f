"""Whether the method does its job, and what happens when it cannot."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.adaptation import method as adapt
from secure_dbfed.adaptation.method import estimate_mixes
from secure_dbfed.adaptation.networks import FEATURES, fourier
from secure_dbfed.models.vision import resnet_backbone
from secure_dbfed.stages.network.trainer import Trainer
from tests.adaptation.shifted import adapted, clinic, elsewhere, overheard
from tests.data.images import layouts
from tests.folders import private


@pytest.mark.slow
def test_an_offset_that_misleads_the_source_only_model_is_undone(tmp_path, device):
    settings = {"rounds": 200, "batch_size": 64, "device": device, "same_class_mix": True}
    report = adapted(tmp_path, clinic(300), elsewhere(300), **settings).report
    probes = report["probes"]
    assert report["accuracy"] > max(0.85, report["source_only_accuracy"] + 0.1)
    assert report["comparison"]["target"]["gain_interval"][0] > 0
    assert probes["specific"]["accuracy"] > max(0.95, probes["invariant"]["accuracy"])
    assert report["reconstruction"]["variance_explained"] > 0.8
    assert report["recommended"] == "adapted"
    assert report["training"]["device"] == device


@pytest.mark.slow
def test_under_privacy_the_offset_is_undone_too(tmp_path):
    run = adapted(
        tmp_path, clinic(1000), elsewhere(1000), dp_epsilon=8, rounds=None, batch_size=None
    )
    assert run.report["accuracy"] > max(0.85, run.report["source_only_accuracy"])


def mostly_well(rows):
    frame = clinic(rows, seed=5)
    return frame[(frame["outcome"] == "well") | (frame.index % 12 == 0)].drop(columns="outcome")


@pytest.mark.slow
def test_another_mix_of_classes_is_found_without_labels_and_weighs_the_sources(
    tmp_path, monkeypatch
):
    weights, train = [], Trainer.train

    def noting(self, *arguments, **options):
        weights.append(options["cell_weights"])
        return train(self, *arguments, **options)

    monkeypatch.setattr(Trainer, "train", noting)
    quick = {"rounds": 80, "lr": 0.002}
    report = adapted(tmp_path / "rare", clinic(300), mostly_well(300), **quick).report
    source, target = (report["class_mix"][side]["well"] for side in ("source", "target_estimate"))
    assert source < 0.6 and source + 0.15 < target < 0.93
    assert weights[0] is None and weights[-3][0, 1] == pytest.approx(target / source)
    assert report["recommended"] == report["method"] == "source-only"
    assert "adaptation-may-harm" in [notice["code"] for notice in report["notices"]]
    alike = adapted(tmp_path / "alike", clinic(300), clinic(300, seed=5), **quick).report
    assert (alike["recommended"], alike["signs_of_harm"]) == ("adapted", [])
    assert (weights[-3] == 1).all()


def test_the_estimate_allows_for_the_models_errors_and_survives_noise():
    counts = np.array([[60.0, 40], [0, 100], [30, 70]])  # the same mix, and a biased model
    np.testing.assert_allclose(estimate_mixes(counts, 0), 0.5)
    for mix in estimate_mixes(np.array([[-30.0, 5], [0, 100], [-20, -5]]), 100):
        assert mix.min() > 0.01 and mix.sum() == pytest.approx(1, abs=1e-5)


def test_the_one_class_critic_knows_where_the_features_lie(tmp_path):
    with overheard() as messages:
        run = adapted(tmp_path)
    critic = sum(one.payload["values"] for one in messages if one.exchange == "one-class")
    known = torch.from_numpy(run.features(elsewhere())["invariant"])
    familiar, strange = (fourier(rows).numpy() @ critic for rows in (known, known.roll(1, 1)))
    assert familiar.min() > 2 * strange.max()


@pytest.mark.slow
def test_an_adversary_that_overwhelms_the_task_is_noticed_without_labels(tmp_path):
    unlabelled = elsewhere().drop(columns="outcome")
    run = adapted(tmp_path, clinic(300), unlabelled, rounds=60, lr=0.01, invariance_weight=1e6)
    assert any("may have diverged" in sign for sign in run.report["signs_of_harm"])


def test_a_diverging_adversary_leaves_the_source_only_model(tmp_path, monkeypatch):
    monkeypatch.setattr(adapt, "_PLAIN", adapt._PLAIN._replace(critic_rate=1e12))
    with pytest.raises(InputError, match=r"diverged in round \d.*is kept"):
        adapted(tmp_path)
    kept = secure_dbfed.load(tmp_path / "source-only")
    assert (kept.predict(elsewhere()) == elsewhere()["outcome"]).mean() == kept.report["accuracy"]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    # With neighbouring shades, seed and rounding decide whether so few images teach anything.
    old = layouts.own_table(folder / "old", 60, contrast=6)
    return old, layouts.own_table(folder / "new", 60, seed=100, contrast=6)


@pytest.mark.slow
def test_images_are_learnt_and_a_bare_folder_is_a_target(tmp_path, scans, device):
    shutil.copytree(scans[1].parent / "scans", tmp_path / "new")
    (tmp_path / "new/broken.png").write_text("no image")
    settings = {"target": "finding", "image_size": 8, "rounds": 150, "device": device}
    run = secure_dbfed.adapt(
        settings, source=scans[0], target_domain=tmp_path / "new", out=tmp_path / "run"
    )
    assert (run.report["accuracy"], run.report["data"]["rows_left_out"]) == (None, 1)
    assert run.evaluate(scans[1])["accuracy"] > 0.9
    unread = np.isnan(run.features(tmp_path / "new")["specific"]).all(1)
    assert unread.tolist() == [False] * 60 + [True]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_pretrained_resnet_is_an_extractor(tmp_path, scans, device, frozen):
    torch.manual_seed(0)
    save_file(resnet_backbone("resnet18", "batch").state_dict(), tmp_path / "weights.safetensors")
    settings = {"target": "finding", "image_size": 16, "rounds": 2, "batch_size": 8}
    settings |= {"pretrained": tmp_path / "weights.safetensors", "freeze_backbone": frozen}
    run = secure_dbfed.adapt(
        settings | {"device": device}, source=scans[0], target_domain=scans[1], out=tmp_path / "run"
    )
    # So short a training leaves near ties, which a GPU's rounding can turn. The scores agree.
    stored = pd.read_csv(run.path / "scores.csv").filter(like="score:").to_numpy()
    assert np.asarray(run.predict_proba(scans[1])) == pytest.approx(stored, abs=2e-3)
    assert run.features(scans[1])["random"].shape == (60, FEATURES)


@pytest.mark.slow
def test_images_are_adapted_under_privacy(tmp_path, scans):
    settings = {"target": "finding", "image_size": 8, "rounds": 4, "dp_epsilon": 8}
    run = secure_dbfed.adapt(settings, source=scans[0], target_domain=scans[1], out=tmp_path)
    assert run.report["privacy"]["epsilon"] <= 8
    stored = pd.read_csv(private(run.path) / "predictions.csv")["prediction"]
    assert run.predict(scans[1]).tolist() == stored.tolist()


@pytest.mark.slow
def test_mnist_is_adapted_to_usps(tmp_path, real_data):
    source, target = (real_data / "digits_shift" / name for name in ("mnist.csv", "usps.csv"))
    settings = {"target": "digit", "device": "cpu"}
    report = secure_dbfed.adapt(settings, source=source, target_domain=target, out=tmp_path).report
    assert report["accuracy"] >= max(0.72, report["source_only_accuracy"] + 0.05)
    assert report["probes"]["specific"]["accuracy"] >= 0.9
    assert report["reconstruction"]["variance_explained"] >= 0.8
