"""Whether the method does its job, and what happens when it cannot."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.methods.adapt.coordinator import CriticTrainer
from secure_dbfed.models.disentangler import FEATURES, Critics
from secure_dbfed.models.vision import resnet_backbone
from secure_dbfed.privacy.precision import full_precision
from tests.adapt.shifted import adapted, clinic, elsewhere
from tests.data.images import layouts


@pytest.mark.slow
def test_an_offset_that_misleads_the_source_only_model_is_undone(tmp_path, device):
    run = adapted(tmp_path, clinic(300), elsewhere(300), rounds=200, batch_size=64, device=device)
    report, probes = run.report, run.report["probes"]
    assert report["accuracy"] > max(0.85, report["source_only_accuracy"] + 0.1)
    assert report["comparison"]["target"]["gain_interval"][0] > 0
    assert probes["specific"]["accuracy"] > max(0.95, probes["invariant"]["accuracy"])
    assert report["reconstruction"]["variance_explained"] > 0.8
    assert report["training"]["device"] == device


@pytest.mark.slow
def test_without_labels_a_changed_mix_of_classes_gets_a_warning(tmp_path):
    unlabelled = elsewhere(300).drop(columns="outcome")
    run = adapted(tmp_path, clinic(300), unlabelled, rounds=200, batch_size=64)
    assert any("the sources' mix of classes" in warning for warning in run.report["warnings"])


def test_labels_that_show_another_mix_of_classes_get_a_warning(tmp_path):
    def warned(name, target):
        warnings = adapted(tmp_path / name, clinic(300), target).report["warnings"]
        return any("assumes one mix of classes" in warning for warning in warnings)

    rows = elsewhere(400)
    assert warned("rare", rows[(rows["outcome"] == "well") | (rows.index % 4 == 0)])
    assert not warned("alike", rows)


class Answering:
    """Two sites whose rows lie around centres of their own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.centres = self.generator.normal(size=(3, FEATURES))

    def rows(self, centre):
        noise = self.generator.normal(0, 0.3, (100, FEATURES))
        return (self.centres[centre] + noise).astype(np.float32)

    def ask(self, step, payload):
        return iter([{"extracted": self.rows(i), "invariant": self.rows(i)} for i in (0, 1)])


def test_the_critics_learn_the_domains_and_where_their_rows_lie():
    torch.manual_seed(0)
    sites, critics = Answering(), Critics(2)
    trainer = CriticTrainer(sites, critics, seed=0)
    for round_ in range(1, 6):
        trainer.exchange(round_)
    first, second, strange = (torch.from_numpy(sites.rows(centre)) for centre in range(3))
    assert critics.domain(torch.cat([first, second])).argmax(1).tolist() == [0] * 100 + [1] * 100
    assert 0.7 < (critics.familiarity(torch.cat([first, second])) > 0).float().mean() < 1
    assert critics.familiarity(strange).max() < -0.5


def test_a_diverging_adversary_leaves_the_source_only_model(tmp_path, monkeypatch):
    monkeypatch.setattr("secure_dbfed.methods.adapt.coordinator._LR", 1e3)
    with pytest.raises(InputError, match=r"adversarial training diverged in round \d.*is kept"):
        adapted(tmp_path)
    with pytest.raises(InputError, match=r"diverged in round \d.*source-only"):
        secure_dbfed.load(tmp_path)
    kept = secure_dbfed.load(tmp_path / "source-only")
    assert (kept.predict(elsewhere()) == elsewhere()["outcome"]).mean() == kept.report["accuracy"]


def test_an_adversary_that_overwhelms_the_task_is_noticed_without_labels(tmp_path):
    unlabelled = elsewhere().drop(columns="outcome")
    run = adapted(tmp_path, clinic(300), unlabelled, rounds=60, lr=0.01, invariance_weight=1e6)
    assert any("may have diverged" in warning for warning in run.report["warnings"])


def test_a_rate_that_no_model_survives_leaves_the_folder_free(tmp_path):
    with pytest.raises(InputError, match="--lr well below 1e"):
        adapted(tmp_path, lr=1e6)
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == []


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    return layouts.own_table(folder / "old", 60), layouts.own_table(folder / "new", 60, seed=100)


@pytest.mark.slow
def test_images_are_learnt_and_a_bare_folder_is_a_target(tmp_path, scans, device):
    shutil.copytree(scans[1].parent / "scans", tmp_path / "new")
    (tmp_path / "new/broken.png").write_text("no image")
    settings = {"target": "finding", "image_size": 8, "rounds": 60, "device": device}
    with full_precision(torch.device(device)):  # on so few pixels, rounding can decide the game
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
    stored = pd.read_csv(run.path / "predictions.csv")["prediction"]
    assert run.predict(scans[1]).tolist() == stored.tolist()
    assert run.features(scans[1])["random"].shape == (60, FEATURES)


@pytest.mark.slow
def test_mnist_is_adapted_to_usps(tmp_path, real_data):
    source, target = (real_data / "digits_shift" / name for name in ("mnist.csv", "usps.csv"))
    settings = {"target": "digit", "device": "cpu"}
    report = secure_dbfed.adapt(settings, source=source, target_domain=target, out=tmp_path).report
    assert report["accuracy"] >= max(0.72, report["source_only_accuracy"] + 0.05)
    assert report["probes"]["specific"]["accuracy"] >= 0.9
    assert report["reconstruction"]["variance_explained"] >= 0.8
