"""Backbones of timm and transformers give what their own libraries compute."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from secure_dbfed import InputError
from secure_dbfed.models import hub, pretrained
from secure_dbfed.models.augmentation import augmented
from secure_dbfed.models.backbone import Backbone, empty_body
from tests.runs.albums import DEVIATION, MEAN, dinov2_weights, timm_weights


def parts(settings, pixels, depths=3):
    spec, body, _ = hub.fetch(
        settings["model"], str(settings["pretrained"]), pixels.shape[-1], depths=depths
    )
    found = Backbone(spec, body).eval().parts(pixels)
    assert spec.parts == tuple(part.shape[1] for part in found)
    return found


def scaled(pixels, mean, deviation):
    return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(deviation).view(3, 1, 1)


def test_a_convolutional_network_gives_its_last_layer_and_two_stages_on_a_grid(tmp_path):
    model, settings = timm_weights(tmp_path, "test_resnet")
    pixels, own = torch.rand(2, 3, 40, 40), model.pretrained_cfg
    assert own["mean"] == (0.5, 0.5, 0.5)  # not ImageNet's
    last, stages = model.forward_intermediates(scaled(pixels, own["mean"], own["std"]))
    grids = [functional.adaptive_avg_pool2d(s, 2).permute(0, 2, 3, 1).flatten(1) for s in stages]
    torch.testing.assert_close(parts(settings, pixels), [last.mean((2, 3)), *grids[2:4]])
    torch.testing.assert_close(parts(settings, pixels, 1), [last.mean((2, 3))])


def test_a_transformer_gives_its_class_token_and_mean_patches(tmp_path):
    model, settings = dinov2_weights(tmp_path)
    pixels = torch.rand(2, 3, 21, 21)
    found = model(scaled(pixels, MEAN, DEVIATION), output_hidden_states=True)
    layers = found.last_hidden_state, *found.hidden_states[2:4]
    expected = [found.pooler_output, *(layer[:, 1:].mean(1) for layer in layers)]
    torch.testing.assert_close(parts(settings, pixels), expected)


def test_a_transformer_of_timm_takes_the_nearest_size_that_its_patches_fill(tmp_path):
    model, settings = timm_weights(tmp_path, "test_vit")
    assert hub.fetch(settings["model"], str(tmp_path), 60).spec.size == 64
    pixels = torch.rand(1, 3, 160, 160)
    expected = model.forward_head(model.forward_features(2 * pixels - 1), pre_logits=True)
    torch.testing.assert_close(parts(settings, pixels)[0], expected)


@pytest.mark.parametrize(
    ("nested", "processor"),
    [
        (True, {"image_processor_type": "BitImageProcessor", "image_mean": MEAN}),
        (False, {"feature_extractor_type": "MobileViTFeatureExtractor"}),  # it flips by default
        (False, {"image_processor_type": "ViTImageProcessor", "do_rescale": False}),
        (False, {"image_processor_type": "ViTImageProcessor", "image_std": 0.2}),
        (False, {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True}),
    ],
)
def test_pixels_are_prepared_as_the_models_own_processor_does(tmp_path, nested, processor):
    from transformers import AutoImageProcessor

    model, settings = dinov2_weights(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    file = tmp_path / f"{'' if nested else 'pre'}processor_config.json"
    file.write_text(json.dumps({"image_processor": processor} if nested else processor))
    pixels = torch.randint(256, (2, 3, 14, 14), dtype=torch.uint8)
    own = AutoImageProcessor.from_pretrained(tmp_path, do_resize=False, do_center_crop=False)
    expected = model(**own(pixels, return_tensors="pt")).pooler_output
    torch.testing.assert_close(parts(settings, pixels / 255)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["someone/resnet", "timm/test_resnet"])
def test_a_timm_model_is_built_with_its_own_arguments(tmp_path, name):
    import timm

    timm_weights(tmp_path, "test_resnet")
    own = {"mean": MEAN, "std": DEVIATION}
    config = {"architecture": "test_resnet", "pretrained_cfg": own}
    arguments = {"act_layer": "gelu", "num_classes": 1000}  # the weights fit either way
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": arguments}))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    spec, body, _ = hub.fetch(name, str(tmp_path), 32)
    rebuilt, pixels = empty_body(spec), torch.rand(2, 3, 32, 32)
    rebuilt.load_state_dict(body.state_dict())
    expected = model.forward_features(scaled(pixels, MEAN, DEVIATION)).mean((2, 3))
    torch.testing.assert_close(Backbone(spec, rebuilt).eval()(pixels), expected)

    for stray in ({"checkpoint_path": "own.pth"}, {"pretrained": True}, {"no_such": 1}):
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": stray}))
        with pytest.raises(InputError, match=next(iter(stray))):
            hub.fetch(name, str(tmp_path), 32)


@pytest.mark.parametrize("fault", ["missing", "surplus"])
def test_weights_of_another_depth_are_refused(tmp_path, fault):
    _, settings = timm_weights(tmp_path, "test_resnet")
    stored = load_file(tmp_path / "model.safetensors")
    stored["layer1.1.conv1.weight"] = stored["layer1.0.conv1.weight"].clone()
    if fault == "missing":
        del stored["layer1.1.conv1.weight"], stored["layer1.0.conv1.weight"]
    save_file(stored, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="not those of a test_resnet"):
        hub.fetch(settings["model"], str(tmp_path / "other.safetensors"), 32)


def test_a_models_own_code_is_never_run_or_recorded(tmp_path):
    _, settings = dinov2_weights(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "own." not in hub.fetch(settings["model"], str(tmp_path), 14).spec.model_dump_json()
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match="own code is never run"):
        hub.fetch(settings["model"], str(tmp_path), 14)


def test_the_revision_is_noted_but_sites_with_a_copy_still_agree(tmp_path, monkeypatch):
    (tmp_path / "snapshots").mkdir()
    _, settings = timm_weights(tmp_path / "snapshots/0a1b", "test_resnet")
    timm_weights(tmp_path / "copy", "test_resnet")
    monkeypatch.setattr(pretrained, "_download", lambda _, file: settings["pretrained"] / file)
    fetched, copy = (hub.fetch("timm/test_resnet", s, 32) for s in ("a/b", str(tmp_path / "copy")))
    assert (fetched.revision, copy.revision) == ("0a1b", None)
    assert fetched.spec == copy.spec


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean timm/convnext_tiny"):
        hub.fetch("timm/convnext_tin", None, 32)


def test_each_row_is_flipped_and_shifted_by_draws_of_its_own():
    torch.manual_seed(0)
    image = torch.arange(256.0).view(1, 1, 16, 16)
    flipped = augmented(image.expand(200, 3, 16, 16), ["flip"])
    mirrored = (flipped == image.flip(3)).flatten(1).all(1)
    assert 70 < mirrored.sum() < 130
    assert (flipped[~mirrored] == image).all()
    padded = functional.pad(image, [2] * 4, mode="replicate")[0]
    crops = torch.stack([padded[:, y : y + 16, x : x + 16] for y in range(5) for x in range(5)])
    matches = (augmented(image.expand(400, 3, 16, 16), ["crop"])[:, None] == crops).flatten(2)
    assert matches.all(2).any(1).all() and matches.all(2).any(0).all()
