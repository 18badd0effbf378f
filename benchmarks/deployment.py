"""What FLARE adds to a round, and the coordinator's memory in an encrypted ResNet-34 round.

A coordinator and three sites run as real processes on loopback.

python benchmarks/deployment.py [overhead] [memory]
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import tomli_w
from PIL import Image

from secure_dbfed.aggregation.keys import Key
from secure_dbfed.data import adult
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.deploy.provisioning import provision

SITES = ("north", "south", "west")
ROUNDS = 30
CASES = {
    "DBFed": {},
    "DBFed, ε=8, encrypted": {"dp_epsilon": 8, "encrypt": True},
    "FairFed, four sums a round": {"method": "fairfed"},
}


def deal_adult(folder):
    schema = Schema.read(adult.SCHEMA)
    (folder / "schema.toml").write_text(schema.to_toml())
    rows = pd.read_csv(adult.TRAIN, names=schema.names, skipinitialspace=True)
    for start, site in enumerate(SITES):
        rows.iloc[start::3].to_csv(folder / f"{site}.csv", index=False)


def deal_images(folder):
    """A round's messages are as large for a few random images as for any others."""
    generator = np.random.default_rng(0)
    columns = [Column(name=name, type="category", categories=("a", "b")) for name in "yg"]
    schema = Schema(public=True, target="y", sensitive=("g",), columns=columns)
    (folder / "schema.toml").write_text(schema.to_toml())
    for site in SITES:
        rows = pd.DataFrame(generator.choice(["a", "b"], (20, 2)), columns=["y", "g"])
        rows["image"] = [f"{site}-{number}.png" for number in rows.index]
        for name in rows["image"]:
            Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / name)
        rows.to_csv(folder / f"{site}.csv", index=False)


def start(folder, *arguments, stderr=subprocess.DEVNULL):
    return subprocess.Popen(
        [sys.executable, "-m", "secure_dbfed", *arguments],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )


def peak_memory(process):
    """Of the command and all its descendants together."""
    parent, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [parent, *parent.children(recursive=True)]
            peak = max(peak, sum(one.memory_info().rss for one in family))
        time.sleep(0.05)
    return peak


def federate(folder, settings):
    """Seconds for a round after the first, and the coordinator's peak bytes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    provision(folder / "kits", "127.0.0.1", port, SITES, 1)
    Key.generate().write(folder / "sites.key")
    (folder / "policy.toml").touch()
    (folder / "config.toml").write_text(tomli_w.dumps(settings | {"schema": "schema.toml"}))
    serve = ["serve", "--kit", "kits/coordinator", "--config", "config.toml"]
    join = ["join", "--schema", "schema.toml", "--policy", "policy.toml", "--key", "sites.key"]
    coordinator = start(folder, *serve, stderr=subprocess.PIPE)
    sites = [start(folder, *join, "--kit", f"kits/{s}", "--data", f"{s}.csv") for s in SITES]
    lines = []
    listener = threading.Thread(
        target=lambda: lines.extend((time.perf_counter(), line) for line in coordinator.stderr)
    )
    listener.start()
    try:
        peak = peak_memory(coordinator)
        listener.join()
        if coordinator.returncode or any(site.wait() for site in sites):
            sys.exit("".join(line for _, line in lines))
    finally:
        for process in (coordinator, *sites):
            process.kill()
    ends = [moment for moment, line in lines if line.startswith("Round ")]
    return (ends[-1] - ends[0]) / (len(ends) - 1), peak


def simulate(folder, settings):
    """Seconds for a round of the same work in one process, on one thread."""
    import torch

    import secure_dbfed

    torch.set_num_threads(1)
    files = {"data": [folder / f"{site}.csv" for site in SITES], "schema": folder / "schema.toml"}
    ends = []
    secure_dbfed.train(
        settings | files | {"device": "cpu"},
        out=folder / "simulated",
        on_round=lambda _: ends.append(time.perf_counter()),
    )
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def overhead():
    print("| Adult, three sites | A round over FLARE | Simulated | Overhead |\n|---|---|---|---|")
    for title, settings in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            deal_adult(Path(scratch))
            real, _ = federate(Path(scratch), settings | {"rounds": ROUNDS})
            alone = simulate(Path(scratch), settings | {"rounds": ROUNDS})
        print(f"| {title} | {real:.2f} s | {alone:.2f} s | {real - alone:.2f} s |", flush=True)


def memory():
    settings = {"model": "resnet34", "image_size": 32, "rounds": 4, "encrypt": True}
    with tempfile.TemporaryDirectory() as scratch:
        deal_images(Path(scratch))
        seconds, peak = federate(Path(scratch), settings)
    print(f"Encrypted ResNet-34: {seconds:.0f} s a round, {peak / 1e9:.2f} GB at the coordinator")


if __name__ == "__main__":
    parts = {"overhead": overhead, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="overhead|memory", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
