"""Training on images, from files to predictions."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from typer.testing import CliRunner

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.cli.main import app
from secure_dbfed.core.gradients import GradientSum
from secure_dbfed.models import pretrained
from secure_dbfed.models.vision import resnet_backbone
from secure_dbfed.stages.network import features
from secure_dbfed.stages.network.optimizer import Optimizer
from tests.runs.albums import JOB_SETTINGS, picture, train, write_album

METHODS = ["dbfed", "fedavg", "fairfed", "local"]


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    return write_album(tmp_path_factory.mktemp("album"))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    backbone = resnet_backbone("resnet18", "batch")
    with torch.no_grad():
        for _ in range(5):
            backbone(torch.rand(8, 3, 16, 16))
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(backbone.state_dict(), path)
    return path


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", ["cnn", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_every_method_trains_on_images(album, tmp_path, model, method, epsilon, device):
    run = train(album, tmp_path, model=model, method=method, dp_epsilon=epsilon, device=device)
    assert (run.report["privacy"] is None) == (epsilon is None)
    assert run.report["training"]["device"] == device
    labels = run.predict(album, client=0 if method == "local" else None)
    assert len(labels) == 30
    assert set(labels) <= {"dark", "light"}


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.slow
def test_resnet34_completes_a_round(album, tmp_path, epsilon, device):
    run = train(album, tmp_path, preset="paper", local_epochs=1, dp_epsilon=epsilon, device=device)
    training, stored = run.report["training"], load_file(tmp_path / "model.safetensors")
    assert (training["model"], training["lr"], training["batch_size"]) == ("resnet34", 1e-4, 128)
    assert ("backbone.bn1.running_mean" in stored) == (epsilon is None)  # GroupNorm under DP
    assert all(np.isfinite(values).all() for values in stored.values())


def test_a_cnn_learns_and_predicts_from_a_table_or_a_folder(album, tmp_path, device):
    run = train(album, tmp_path, rounds=15, device=device)
    truth = pd.read_csv(album)["shade"].tolist()
    assert run.predict(album).tolist() == truth
    assert run.predict(album.parent / "photos").tolist() == truth
    assert run.evaluate(album)["accuracy"] == 1


def test_an_unreadable_image_keeps_its_row_and_gets_no_label(album, tmp_path):
    run = train(album, tmp_path / "run")
    paths = [
        album.parent / "photos/00.png",
        tmp_path / "absent.png",
        album.parent / "photos/01.png",
    ]
    labels = run.predict(pd.DataFrame({"file": map(str, paths)}))
    assert [label is None for label in labels] == [False, True, False]


def test_batchnorm_statistics_are_averaged_by_rows(tmp_path):
    torch.manual_seed(0)
    inputs = [torch.randn(30, 3) + 5, torch.randn(10, 3) * 3]
    sites = [(rows, torch.arange(len(rows)) % 2, torch.zeros(len(rows))) for rows in inputs]
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=1.0), torch.nn.Linear(3, 2))
    settings = {"rounds": 1, "batch_size": 30}
    secure_dbfed.train(settings, out=tmp_path, data=sites, test=sites[0], model=model)
    stored = load_file(tmp_path / "model.safetensors")
    for name, statistic in ("0.running_mean", torch.mean), ("0.running_var", torch.var):
        expected = 0.75 * statistic(inputs[0], 0) + 0.25 * statistic(inputs[1], 0)
        assert np.allclose(stored[name], expected, atol=1e-5)


@pytest.mark.slow
def test_pretrained_batchnorm_stays_locked_under_dp(album, weights, tmp_path, device):
    train(album, tmp_path, pretrained=weights, dp_epsilon=8, device=device)
    before, after = load_file(weights), load_file(tmp_path / "model.safetensors")
    moved = {name for name in before if not np.array_equal(before[name], after[f"backbone.{name}"])}
    assert moved == {name for name, values in before.items() if values.ndim == 4}


def test_frozen_features_are_cached_and_the_run_stands_alone(
    album, weights, tmp_path, monkeypatch, device
):
    copy = tmp_path / "copy.safetensors"
    copy.write_bytes(weights.read_bytes())
    frozen = {"pretrained": copy, "freeze_backbone": True, "rounds": 20, "device": device}
    first = train(album, tmp_path / "first", **frozen)
    with monkeypatch.context() as patch:
        patch.setattr(features, "outputs_of", lambda *_: pytest.fail("computed again"))
        train(album, tmp_path / "second", seed=1, method="local", **frozen)
    copy.unlink()
    assert first.predict(album).tolist() == pd.read_csv(album)["shade"].tolist()


def test_other_weights_never_get_cached_features(album, weights, tmp_path):
    torch.manual_seed(1)
    save_file(resnet_backbone("resnet18", "batch").state_dict(), tmp_path / "other.safetensors")
    heads = []
    for name, source in ("a", weights), ("b", tmp_path / "other.safetensors"):
        train(album, tmp_path / name, pretrained=source, freeze_backbone=True)
        heads.append(load_file(tmp_path / name / "model.safetensors")["1.weight"])
    assert not np.allclose(*heads)


@pytest.mark.slow
def test_pretrained_stands_alone_or_takes_a_source(album, weights, tmp_path, monkeypatch):
    fetched = []

    def download(name, file):
        if file != pretrained.WEIGHTS:
            return weights.with_name(file)
        fetched.append(name)
        return weights

    monkeypatch.setattr(pretrained, "_download", download)
    command = (
        f"train --target shade --sensitive site --image-size 16 --rounds 1 --json --data {album}"
    )
    for i, words in enumerate([["--pretrained"], ["--pretrained", "some/name"]]):
        options = ["--out", str(tmp_path / str(i)), *words, "--freeze-backbone"]
        result = CliRunner().invoke(app, [*command.split(), *options])
        assert result.exit_code == 0, result.stderr
        assert json.loads(result.stdout)["training"]["model"] == "resnet18"
    assert fetched == ["timm/resnet18.a1_in1k", "some/name"]


def test_micro_batches_add_up_to_the_whole_batch(album, tmp_path, monkeypatch, device):
    sums, real = [], GradientSum.of

    def both_ways(query, rows):
        def clipped_sum(*step):
            sums.extend(real(replace(query, micro_batch_size=n), rows)(*step) for n in (5, 100))
            return sums[-1].clone()

        return clipped_sum

    monkeypatch.setattr(GradientSum, "of", both_ways)
    train(album, tmp_path, dp_epsilon=8, device=device)
    assert (sums[0] - sums[1]).norm() < 1e-3 * sums[1].norm()


@pytest.mark.parametrize(("epsilon", "option"), [(None, "--batch-size"), (8, "--micro-batch-size")])
def test_running_out_of_memory_names_the_option(album, tmp_path, monkeypatch, epsilon, option):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Optimizer, "step", exhausted)
    with pytest.raises(SecureDbfedError, match=option):
        train(album, tmp_path, dp_epsilon=epsilon)


def test_celeba_trains_in_its_official_layout(tmp_path):
    root, generator = tmp_path / "celeba", np.random.default_rng(0)
    (root / "img_align_celeba").mkdir(parents=True)
    attributes, partition = ["40", "Male Smiling "], []
    for i in range(40):
        picture(generator, i % 2).save(root / f"img_align_celeba/{i:06}.jpg")
        attributes.append(f"{i:06}.jpg {[-1, 1][i // 2 % 2]:2} {[-1, 1][i % 2]:2}")
        partition.append(f"{i:06}.jpg {0 if i < 28 else 1 if i < 32 else 2}")
    (root / "list_attr_celeba.txt").write_text("\r\n".join(attributes))
    (root / "list_eval_partition.txt").write_text("\r\n".join(partition))
    settings = {"dataset": "celeba", "data": root, "clients": 2, "rounds": 15, "image_size": 16}
    report = secure_dbfed.train(settings, out=tmp_path / "run").report
    assert (report["data"]["training_rows"], report["data"]["test_rows"]) == (28, 8)
    assert (report["data"]["target"], report["data"]["sensitive"]) == ("Smiling", ["Male"])
    assert report["accuracy"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "cnn"}, "takes colour images"),
        ({"dataset": "digits", "freeze_backbone": True}, "Add --pretrained"),
        ({"dataset": "digits", "model": "cnn", "pretrained": True}, "needs --model resnet18"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        secure_dbfed.train(settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_predictions_for_a_folder_name_their_files(album, tmp_path):
    run = train(album, tmp_path / "run")
    words = ["predict", str(run.path), "--data", str(album.parent / "photos")]
    CliRunner().invoke(app, [*words, "--out", str(tmp_path / "labels.csv")])
    written = pd.read_csv(tmp_path / "labels.csv")
    assert [name[-6:] for name in written["file"]] == [f"{i:02}.png" for i in range(30)]
    assert written["prediction"].tolist() == run.predict(album).tolist()


def test_a_channels_last_network_gets_each_gradient_on_its_own_weight(album, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "secure_dbfed.core.guard.secure_generator", lambda: np.random.default_rng(0)
    )
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4 * 14 * 14, 2)
    kernels = []
    for layout in torch.contiguous_format, torch.channels_last:
        model, out = torch.nn.Sequential(*layers).to(memory_format=layout), tmp_path / str(layout)
        secure_dbfed.train(JOB_SETTINGS | {"data": album, "dp_epsilon": 8}, out=out, model=model)
        (kernel,) = (w for w in load_file(out / "model.safetensors").values() if w.ndim == 4)
        kernels.append(kernel - layers[0].weight.detach().numpy())
    assert np.linalg.norm(kernels[0] - kernels[1]) < 0.01 * np.linalg.norm(kernels[0])
