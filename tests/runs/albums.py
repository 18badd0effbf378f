"""Made-up images, and tiny backbones with made-up weights. Nothing here reaches the hub."""

import json

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import save_file

import secure_dbfed

JOB_SETTINGS = {"target": "shade", "sensitive": "site", "clients": 2, "rounds": 1, "image_size": 16}
MEAN, DEVIATION = [0.2, 0.5, 0.7], [0.3, 0.4, 0.6]
# Under DP, so few rows could not show their classes through the noise.
SCHEMA = """columns = [
  {name = "file"},
  {name = "shade", categories = ["dark", "light"]},
  {name = "site", categories = ["a", "b"]},
]"""


def picture(generator, light):
    return Image.fromarray(generator.integers(0, 100, (20, 20, 3), np.uint8) + 150 * int(light))


def write_album(folder):
    """A table of 30 dark and light images."""
    generator = np.random.default_rng(0)
    (folder / "photos").mkdir()
    rows = [(f"photos/{i:02}.png", ["dark", "light"][i % 2], "ab"[i // 15]) for i in range(30)]
    for path, shade, _ in rows:
        picture(generator, shade == "light").save(folder / path)
    pd.DataFrame(rows, columns=["file", "shade", "site"]).to_csv(folder / "album.csv", index=False)
    (folder / "album.toml").write_text(SCHEMA)
    return folder / "album.csv"


def train(album, out, **settings):
    if settings.get("dp_epsilon") and (schema := album.with_suffix(".toml")).exists():
        settings["schema"] = schema
    return secure_dbfed.train(JOB_SETTINGS | {"data": album} | settings, out=out)


def timm_weights(folder, name):
    """The model, and the settings that choose it."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name)
    for weight in model.parameters():  # some start at zero, which would switch their block off
        weight.detach().add_(torch.randn_like(weight), alpha=0.02)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model.eval(), {"model": f"timm/{name}", "pretrained": folder}


def dinov2_weights(folder):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = Dinov2Model(Dinov2Config(**sizes, patch_size=7, image_size=28))
    model.save_pretrained(folder)
    scaling = {"image_mean": MEAN, "image_std": DEVIATION}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return model.eval(), {"model": "someone/dinov2", "pretrained": folder}
