"""Time and peak memory of whole commands, interleaved, as a user would wait for them.

python benchmarks/commands.py [--utkface ROOT] [--clock cpu]
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema

TRAIN = ["train", "--json", "--device", "cpu"]
TORCH = ["-c", "import torch"]
PRIVATE = "train --dp-epsilon 8"
AGAINST = {f"{PRIVATE} --clients 100": PRIVATE, "predict": "import torch"}  # else against train


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def run(words, clock="wall"):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as printed:
        program = [] if words == TORCH else ["-m", "secure_dbfed"]
        command, start = [sys.executable, *program, *words], time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, stdout=printed, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = {"wall": time.perf_counter() - start, "cpu": usage.ru_utime + usage.ru_stime}
        if os.waitstatus_to_exitcode(status):
            sys.exit(f"Failed: secure-dbfed {' '.join(map(str, words))}")
        printed.seek(0)
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return Measured(seconds[clock], megabytes, printed.read())


def interleaved(commands, options):
    """For each command: the median time, the highest peak, and what it first printed."""
    results = defaultdict(list)
    for _ in range(options.repeats):
        for name, words in commands.items():
            results[name].append(run(words, options.clock))
    return {
        name: Measured(
            statistics.median(one.seconds for one in runs),
            max(one.megabytes for one in runs),
            runs[0].printed,
        )
        for name, runs in results.items()
    }


def short_commands(folder):
    table, finished = folder / "adult.csv", folder / "run"
    header = ",".join(Schema.read(adult.SCHEMA).names)
    table.write_bytes(f"{header}\n".encode() + gzip.decompress(adult.TRAIN.read_bytes()))
    run([*TRAIN, "--out", finished])
    return {
        "import torch": TORCH,
        "predict": ["predict", finished, "--data", table, "--device", "cpu"],
        "schema": ["schema", table],
        "--help": ["--help"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--utkface", type=os.path.abspath, help="also time a run on its features")
    options = parser.parse_args()
    private = ["--dp-epsilon", "8"]
    trainings = {
        "train": TRAIN,
        "train --encrypt": [*TRAIN, "--encrypt"],
        PRIVATE: [*TRAIN, *private],
        f"{PRIVATE} --encrypt": [*TRAIN, *private, "--encrypt"],
        f"{PRIVATE} --clients 100": [*TRAIN, *private, "--clients", "100"],
    }
    if options.utkface:
        faces = [*TRAIN, "--dataset", "utkface", "--data", options.utkface]
        faces += ["--pretrained", "--freeze-backbone"]
        cache = tempfile.TemporaryDirectory()  # removed when the program ends
        os.environ["SECURE_DBFED_CACHE"] = cache.name
        run([*faces, "--rounds", "1"])  # fills the caches
        trainings["UTKFace, cached features, ε=8"] = [*faces, *private]
    with tempfile.TemporaryDirectory() as folder:
        results = interleaved(trainings | short_commands(Path(folder)), options)

    print("| Command | Seconds | Ratio | Against | Peak MB | Accuracy |\n|---|---|---|---|---|---|")
    for name, (seconds, megabytes, printed) in results.items():
        accuracy = f"{json.loads(printed)['accuracy']:.4f}" if name in trainings else ""
        other = AGAINST.get(name, "train")
        ratio = f"{seconds / results[other].seconds:.2f} | {other}"
        print(f"| {name} | {seconds:.2f} | {ratio} | {megabytes:.0f} | {accuracy} |")


if __name__ == "__main__":
    main()
