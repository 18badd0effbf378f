"""Wall time and peak memory of whole commands, interleaved, as a user would wait for them.

python benchmarks/commands.py [--utkface ROOT]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict


def run(command):
    """Seconds, peak megabytes, and what was printed."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as printed:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *command], cwd=folder, stdout=printed, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"Failed: {' '.join(command)}")
        printed.seek(0)
        return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), printed.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--utkface", type=os.path.abspath, help="also time a run on its features")
    arguments = parser.parse_args()
    train = ["-m", "secure_dbfed", "train", "--json", "--device", "cpu"]
    commands = {
        "train": train,
        "train --encrypt": [*train, "--encrypt"],
        "train --dp-epsilon 8": [*train, "--dp-epsilon", "8"],
        "--help": ["-m", "secure_dbfed", "--help"],
    }
    if arguments.utkface:
        faces = [*train, "--dataset", "utkface", "--data", arguments.utkface, "--pretrained"]
        run([*faces, "--freeze-backbone", "--rounds", "1"])  # fills the caches
        commands["UTKFace, cached features, ε=8"] = [
            *faces,
            "--freeze-backbone",
            "--dp-epsilon",
            "8",
        ]
    results = defaultdict(list)
    for _ in range(arguments.repeats):
        for name, command in commands.items():
            results[name].append(run(command))

    plain = statistics.median(seconds for seconds, _, _ in results["train"])
    print("| Command | Seconds | Against `train` | Peak MB | Accuracy |\n|---|---|---|---|---|")
    for name, runs in results.items():
        times, peaks, outputs = zip(*runs, strict=True)
        seconds = statistics.median(times)
        accuracy = "" if name == "--help" else f"{json.loads(outputs[0])['accuracy']:.4f}"
        print(f"| {name} | {seconds:.2f} | {seconds / plain:.2f} | {max(peaks):.0f} | {accuracy} |")


if __name__ == "__main__":
    main()
