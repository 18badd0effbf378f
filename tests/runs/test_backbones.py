"""Runs on a library's backbone: frozen, with its last blocks trained, or with augmentation."""

import json
import shutil
from contextlib import suppress

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.attacks.target import open_target
from secure_dbfed.core import gradients
from secure_dbfed.inference.exporting import export_onnx
from secure_dbfed.runs.sources import Supplied
from tests.cli.calling import succeeds
from tests.privacy.kit import rows_of
from tests.runs.albums import dinov2_weights, timm_weights, train, write_album

FROZEN = {"freeze_backbone": True, "image_size": 32}
SUMMED = {"local_steps": 1, "rounds": 4}


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    return write_album(tmp_path_factory.mktemp("album"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return timm_weights(tmp_path_factory.mktemp("resnet"), "test_resnet")[1] | FROZEN


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return dinov2_weights(tmp_path_factory.mktemp("dinov2"))[1] | FROZEN


def arrays(run):
    return load_file(run.path / "model.safetensors")


@pytest.mark.parametrize("backbone", ["resnet", "dinov2"])
@pytest.mark.slow
def test_a_frozen_run_predicts_without_the_weights_file(album, tmp_path, request, backbone):
    settings = request.getfixturevalue(backbone)
    copy = shutil.copytree(settings["pretrained"], tmp_path / "copy")
    train(album, tmp_path / "run", **settings | {"pretrained": copy, "rounds": None})
    shutil.rmtree(copy)
    run = secure_dbfed.load(tmp_path / "run")
    training = run.report["training"]
    assert (training["feature_depths"], training["schedule"]) == (3, "summed-step")
    assert run.predict(album).tolist() == pd.read_csv(album)["shade"].tolist()


def tensors(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tints = torch.rand(rows, 3, 1, 1, generator=generator) / 2 + seed / 4
    pixels = tints + torch.rand(rows, 3, 32, 32, generator=generator) / 4
    return pixels, torch.arange(rows) % 2, torch.arange(rows) // 2 % 2


def on_tensors(settings, out, sites, **further):
    settings = settings | {"rounds": 1} | further
    return secure_dbfed.train(settings, out=out, data=sites, test=tensors(20, seed=2))


def mean_direction(run, pixels, client=None):
    backbone = run._network(client).cpu().eval()[0]
    with torch.no_grad():
        parts = [part - part.mean(1, keepdim=True) for part in backbone.parts(pixels)]
    rows = torch.cat([part / (part.var(1, False, keepdim=True) + 1e-5).sqrt() for part in parts], 1)
    return (rows / rows.norm(dim=1, keepdim=True)).mean(0).numpy()


def test_features_are_centred_on_all_sites_training_rows_and_spread_alike(resnet, tmp_path):
    sites = [tensors(40), tensors(20, seed=1)]
    run = on_tensors(resnet, tmp_path, sites, encrypt=True)
    pixels = torch.cat([rows for rows, _, _ in sites])
    assert np.allclose(arrays(run)["0.centre"], mean_direction(run, pixels), atol=1e-5)
    backbone, (standardised, _) = run._network(None).cpu().eval()
    with torch.no_grad():
        after = standardised(backbone(pixels)).abs().mean(0)
        before = after / standardised.scale
    assert after.std() / after.mean() < 0.6 * before.std() / before.mean()


def test_a_site_that_trains_alone_centres_on_its_own_rows(resnet, tmp_path):
    sites = [tensors(40), tensors(20, seed=1)]
    run = on_tensors(resnet, tmp_path, sites, method="local")
    for client, (pixels, _, _) in enumerate(sites):
        centre = arrays(run)[f"client-{client}/0.centre"]
        assert np.allclose(centre, mean_direction(run, pixels, client), atol=1e-5)


@pytest.mark.parametrize("noise", ["own", pytest.param("shared", marks=pytest.mark.slow)])
def test_under_dp_the_centre_and_the_spread_are_noised_and_charged(resnet, tmp_path, noise):
    sites = [tensors(200, seed) for seed in range(3)]
    settings = SUMMED | {"dp_epsilon": 8, "noise": noise, "encrypt": noise == "shared"}
    run = on_tensors(resnet, tmp_path, sites, **settings)
    client = run.report["privacy"]["clients"][0]
    releases = {one["what"]: one for one in client["releases"]}
    assert releases["feature-means"]["count"] == releases["feature-spreads"]["count"] == 1
    assert client["epsilon"] <= 8
    centre = arrays(run)["0.centre"]
    exact = mean_direction(run, torch.cat([rows for rows, _, _ in sites]))
    shrinkage = centre @ exact / (exact @ exact)
    # Under shared noise, the multiplier is that of the two honest sites' sum.
    planned = releases["feature-means"]["noise_multiplier"] * (3 if noise == "own" else 1.5) ** 0.5
    assert np.std(centre / shrinkage - exact) == pytest.approx(planned / 600, rel=0.15)


def test_sums_that_are_mostly_noise_leave_the_features_as_they_are(album, resnet, tmp_path):
    stored = arrays(train(album, tmp_path, dp_epsilon=8, **resnet | SUMMED))
    assert np.linalg.norm(stored["0.centre"]) < 1  # the noise alone has a length of about 5
    assert stored["0.scale"].std() < 0.1 * stored["0.scale"].mean()


def test_a_resumed_run_has_the_centre_and_the_head_of_an_unbroken_one(album, resnet, tmp_path):
    def stop(result):
        if result.round == 2:
            raise KeyboardInterrupt

    whole = train(album, tmp_path / "whole", **resnet | SUMMED)
    with suppress(KeyboardInterrupt):
        secure_dbfed.train(whole.path / "config.toml", out=tmp_path / "cut", on_round=stop)
    np.testing.assert_equal(arrays(secure_dbfed.resume(tmp_path / "cut")), arrays(whole))


def test_the_audit_replays_a_round_with_the_runs_own_centre(album, resnet, tmp_path):
    """Centred on itself, a single row would have no gradient, and would seem not to leak."""
    run = train(album, tmp_path, **resnet | SUMMED)
    target = open_target(run.path, Supplied(), None, "cpu")
    replay, row = target.replay(1).single_batch(1), target.rows.select(np.arange(1))
    sent = replay.trainer.train(replay.start, rows_of(row), round_=1)
    assert np.array_equal(replay.start["0.centre"], arrays(run)["0.centre"])
    assert np.allclose(replay.update(0, row)["1.weight"], sent["1.weight"], atol=1e-6)


def moved(run, settings):
    """The backbone's weights that are no longer the pretrained ones."""
    before, after = load_file(settings["pretrained"] / "model.safetensors"), arrays(run)
    after = {name.removeprefix("backbone.body."): values for name, values in after.items()}
    return {n for n in before.keys() & after.keys() if not np.array_equal(before[n], after[n])}


@pytest.mark.parametrize("epsilon", [None, 8])
def test_last_blocks_train_and_batchnorm_stays_frozen(album, resnet, tmp_path, epsilon, device):
    run = train(album, tmp_path, train_last_blocks=2, dp_epsilon=epsilon, device=device, **resnet)
    stored = load_file(resnet["pretrained"] / "model.safetensors")
    last = {n for n, v in stored.items() if v.ndim == 4 and n.startswith(("layer3", "layer4"))}
    assert moved(run, resnet) == last


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_transformers_last_block_trains(album, dinov2, tmp_path, epsilon):
    run = train(album, tmp_path, train_last_blocks=1, dp_epsilon=epsilon, **dinov2)
    changed = {name.partition(".mlp")[0] for name in moved(run, dinov2) if ".mlp" in name}
    assert changed == {"encoder.layer.3"}
    assert all(name.startswith(("encoder.layer.3.", "layernorm.")) for name in moved(run, dinov2))


@pytest.mark.parametrize("epsilon", [None, 8])
def test_only_training_sees_augmented_images(album, resnet, tmp_path, monkeypatch, epsilon):
    seen, real = [], gradients.augmented
    monkeypatch.setattr(
        gradients, "augmented", lambda x, kinds: seen.append(kinds) or real(x, kinds)
    )
    run = train(album, tmp_path, augment=["flip", "crop"], dp_epsilon=epsilon, **resnet)
    assert set(seen) == {("flip", "crop")}
    assert not moved(run, resnet)
    assert np.array_equal(run.predict_proba(album), run.predict_proba(album))


@pytest.mark.parametrize("layout", [{"feature_depths": 2}, {"train_last_blocks": 1}])
def test_init_from_takes_over_the_backbone_and_its_centre(album, resnet, tmp_path, layout):
    first = train(album, tmp_path / "first", **resnet | layout)
    further = {"init_from": first.path, "image_size": None, "seed": 1, "lr": 1e-12}
    second = train(album, tmp_path / "second", **further)
    for name, values in arrays(first).items():
        assert np.allclose(arrays(second)[name], values, atol=1e-8)
    (name,) = layout
    with pytest.raises(InputError, match=f"differs in '?--{name.replace('_', '-')}"):
        train(album, tmp_path / "third", **further | resnet | {name: 3})


def test_init_from_refuses_a_head_that_was_trained_on_other_features(album, resnet, tmp_path):
    first = train(album, tmp_path / "first", **resnet)
    model, other = timm_weights(tmp_path / "other", "test_resnet")
    model.conv1[0].weight.detach().neg_()
    save_file(model.state_dict(), tmp_path / "other/model.safetensors")
    with pytest.raises(InputError, match="not those that the run began with"):
        train(album, tmp_path / "second", init_from=first.path, **resnet | other)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train_last_blocks": 9}, "this backbone has 4"),
        ({"train_last_blocks": 1, "freeze_backbone": False}, "Add --freeze-backbone"),
        ({"model": "someone/model", "pretrained": False, "freeze_backbone": False}, "Add --pre"),
        ({"model": "resnet50"}, "timm/resnet50"),
        ({"augment": "turn"}, "--augment"),
    ],
)
def test_options_that_do_not_fit_are_refused(album, resnet, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(album, tmp_path / "run", **resnet | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "blocks"), [("resnet", None), ("dinov2", None), ("resnet", 1)]
)
def test_an_exported_backbone_scores_as_the_run_does(tmp_path, request, backbone, blocks):
    settings = request.getfixturevalue(backbone)
    run = on_tensors(settings, tmp_path / "run", [tensors(40)], train_last_blocks=blocks, rounds=5)
    pixels = tensors(5, seed=1)[0]
    session = onnxruntime.InferenceSession(export_onnx(run, tmp_path / "model.onnx"))
    scores, _ = session.run(None, {"inputs": pixels.numpy()})
    assert np.allclose(scores, run.predict_proba(pixels), atol=1e-4)
    assert scores[:, 0].std() > 1e-3


@pytest.mark.slow
def test_the_commands_train_audit_and_personalize_a_frozen_run(album, resnet, tmp_path):
    data = ["--data", album, "--target", "shade", "--sensitive", "site", "--clients", 2]
    network = [
        "--model",
        resnet["model"],
        "--pretrained",
        resnet["pretrained"],
        "--freeze-backbone",
    ]
    succeeds(
        "train",
        *data,
        *network,
        "--feature-depths",
        2,
        "--local-steps",
        1,
        "--rounds",
        2,
        "--out",
        tmp_path / "run",
    )
    succeeds("personalize", tmp_path / "run")
    succeeds("attack", tmp_path / "run", "--batch-size", 1)
    findings = json.loads((tmp_path / "run/audit.json").read_text())["findings"]
    verdicts = {one["verdict"] for one in findings if one["attack"] == "reconstruction"}
    assert verdicts & {"leak", "inconclusive"}  # a dozen images at a site may be too few to tell
    options = ["--augment", "flip", "--augment", "crop", "--train-last-blocks", 1, "--rounds", 1]
    succeeds("train", *data, *network, *options, "--out", tmp_path / "other")
    assert secure_dbfed.load(tmp_path / "other").report["training"]["augment"] == ["flip", "crop"]
