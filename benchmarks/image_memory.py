"""A process's own memory while it trains on image sets of growing size. Linux only.

python benchmarks/image_memory.py

Pages of the mapped cache are left out: the system drops them when memory is short.
"""

import logging
import os
import re
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from torch import nn

import secure_dbfed

SIZE = 512


def own_megabytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def peak_while_training(folder, images):
    generator = np.random.default_rng(images)
    for i in range(images):  # small files, which are enlarged as they are decoded
        Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{i}.png")
    rows = [(f"{i}.png", i % 2, i // 2 % 2) for i in range(images)]
    pd.DataFrame(rows, columns=["file", "label", "group"]).to_csv(folder / "set.csv", index=False)
    settings = {"data": folder / "set.csv", "target": "label", "sensitive": "group"}
    settings |= {"image_size": SIZE, "rounds": 1, "batch_size": 16, "device": "cpu"}
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.append(own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    secure_dbfed.train(settings, out=folder / "run", model=model)
    done.set()
    return max(samples)


def main():
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    print("| Images | Decoded MB | Peak own MB |\n|---|---|---|")
    for images in (400, 4000):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SECURE_DBFED_CACHE"] = str(Path(folder, "cache"))
            peak = peak_while_training(Path(folder), images)
        print(f"| {images} | {images * 3 * SIZE**2 / 1e6:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
