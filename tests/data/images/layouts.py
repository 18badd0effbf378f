"""Generated images, laid out as the makers of each face set lay out theirs."""

import gzip
from itertools import cycle

import numpy as np
import torch
from PIL import Image

from secure_dbfed.data.images.fairface import RACES
from secure_dbfed.data.images.named import AGE_BINS

ATTRIBUTES = ["5_o_Clock_Shadow", "Eyeglasses", "Male", "Smiling", "Young"]


def picture(path, seed, shade=128, size=(12, 12)):
    """Noise of its own around a shade, by which a test can tell the image's label."""
    noise = np.random.default_rng(seed).integers(-25, 26, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((shade + noise).astype(np.uint8)).save(path)
    return path


def shade_of(label):
    return 30 + 24 * label


def pixels(inputs):
    return inputs.take(torch.arange(len(inputs)))


def drawn_labels(examples):
    """The labels that `shade_of` put into the images."""
    return np.rint((pixels(examples.inputs).mean((1, 2, 3)).numpy() * 255 - 30) / 24).astype(int)


def contents(examples):
    return [image.numpy().tobytes() for image in pixels(examples.inputs)]


def training_rows(dataset):
    return sum(map(len, dataset.clients.values()))


def utkface(root, rows=90):
    """Row i has race i % 5, and an age at an edge of bin i % 9."""
    edges = [(0, 2), (3, 9), (10, 19), (20, 29), (30, 39), (40, 49), (50, 59), (60, 69), (70, 116)]
    for i in range(rows):
        name = f"{edges[i % 9][i // 9 % 2]}_{i % 2}_{i % 5}_2017{i:013}.jpg.chip.jpg"
        picture(root / "UTKFace" / name, i, shade_of(i % 9))
    return root


def fairface(root, training=63, validation=18, images=""):
    root.mkdir(parents=True, exist_ok=True)
    for part, rows, offset in (("train", training, 0), ("val", validation, 10_000)):
        lines = ["file,age,gender,race,service_test"]
        for i, race in zip(range(rows), cycle(RACES)):
            picture(root / images / part / f"{i + 1}.jpg", offset + i, shade_of(i % 9))
            gender = ("Male", "Female")[i % 2]
            lines.append(f"{part}/{i + 1}.jpg,{AGE_BINS[i % 9]},{gender},{race},True")
        (root / f"fairface_label_{part}.csv").write_text("\n".join(lines) + "\n")
    return root


def celeba(root, training=40, validation=8, test=16, nested=False, zipped=False):
    """Attribute k of row i is bit k of i. A smile is a brighter image."""
    images, labels, splits = ("Img", "Anno", "Eval") if nested else ("", "", "")
    codes = [0] * training + [1] * validation + [2] * test
    attributes, partition = [str(len(codes)), " ".join(ATTRIBUTES) + " "], []
    for i, code in enumerate(codes):
        name, bits = f"{i + 1:06}.jpg", [i >> k & 1 for k in range(len(ATTRIBUTES))]
        smiling = bits[ATTRIBUTES.index("Smiling")]
        picture(root / images / "img_align_celeba" / name, i, shade_of(smiling), (18, 22))
        attributes.append(" ".join([name, *(f"{2 * bit - 1:2}" for bit in bits)]))
        partition.append(f"{name} {code}")
    for path, lines in (
        (root / labels / "list_attr_celeba.txt", attributes),
        (root / splits / "list_eval_partition.txt", partition),
    ):
        path.parent.mkdir(exist_ok=True)
        content = "".join(f"{line}\r\n" for line in lines).encode()
        if zipped:
            path, content = path.with_suffix(".txt.gz"), gzip.compress(content)
        path.write_bytes(content)
    return root


def own_table(folder, rows=40, seed=0, name="labels.csv", contrast=1):
    lines = ["photo,finding,sex,ward,weight"]
    for i in range(rows):
        picture(folder / "scans" / f"{seed + i}.png", seed + i, shade_of(i % 2 * contrast))
        finding, sex = ("clear", "lesion")[i % 2], "FM"[i // 2 % 2]
        lines.append(f"scans/{seed + i}.png,{finding},{sex},{'ABC'[i % 3]},{50 + i}")
    (folder / name).write_text("\n".join(lines) + "\n")
    return folder / name
