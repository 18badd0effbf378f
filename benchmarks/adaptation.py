"""`adapt` against its source-only model, with an ablation of each loss. Each run is a command.

python benchmarks/adaptation.py DATA [defaults] [scaled] [ablation] [--validation]

DATA holds the sets that docs/development.md describes. The first three
of every ten target rows, and the seeds from 100, are for choosing defaults: --validation scores
those. Otherwise the other seven are scored, with the seeds from 0.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from accuracy import HEART_COLUMNS
from commands import run


class Task(NamedTuple):
    sources: tuple[str, ...]
    target: str
    label: str
    scaling: str  # the one that suits its kind of data
    reading: tuple[str, ...] = ()


def digits(source, target):
    return Task(
        (f"digits_shift/{source}.csv",), f"digits_shift/{target}.csv", "digit", "unit-length"
    )


def reviews(*domains):
    *sources, target = (f"amazon_reviews/{name}.parquet" for name in domains)
    return Task(tuple(sources), target, "sentiment", "log")


TASKS = {
    "mnist-usps": digits("mnist", "usps"),
    "books-kitchen": reviews("books", "kitchen"),
    "books+electronics-kitchen": reviews("books", "electronics", "kitchen"),
    "usps-mnist": digits("usps", "mnist"),
    # 46% and 74% of these patients are ill, against the method's assumption of one mix.
    "cleveland-va": Task(
        ("heart_disease/processed.cleveland.data",),
        "heart_disease/processed.va.data",
        "num",
        "bounds",
        ("--columns", HEART_COLUMNS.replace(" ", ","), "--bins", "num=0"),
    ),
}
LOSSES = ("invariance", "specificity", "one-class", "reconstruction", "self-training")
SUITES = ("defaults", "scaled", "ablation")


def cases(suite, tasks):
    """Pairs of a task and its options."""
    if suite == "ablation":
        return [(tasks[0], [f"--{loss}-weight", "0"]) for loss in LOSSES]
    if suite == "scaled":
        return [(t, ["--scaling", TASKS[t].scaling]) for t in tasks if TASKS[t].scaling != "bounds"]
    return [(task, []) for task in tasks]


def measure(data, task, options, seed, validation):
    with tempfile.TemporaryDirectory() as folder:
        command = ["adapt", "--json", "--device", "cpu", "--out", folder]
        command += [word for name in task.sources for word in ("--source", str(data / name))]
        command += [
            "--target-domain",
            str(data / task.target),
            "--target",
            task.label,
            *task.reading,
        ]
        before = os.times()
        seconds, megabytes, printed = run([*command, "--seed", str(seed), *options])
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        rows = pd.read_csv(Path(folder, "predictions.csv"))
    report = json.loads(printed)
    rows = rows[((rows["row"] - 1) % 10 < 3) == validation]
    adapted, plain = (
        (rows[c] == rows["label"]).mean() for c in ("prediction", "prediction:source-only")
    )
    found = {"Source-only": plain, "Adapted": adapted, "Gain": adapted - plain}
    if not validation:
        found["Source-only, all rows"] = report["source_only_accuracy"]
        found["Adapted, all rows"] = report["accuracy"]
    recovery = report["input_recovery"][-1]
    return found | {
        "Probe, invariant": report["probes"]["invariant"]["accuracy"],
        "Probe, specific": report["probes"]["specific"]["accuracy"],
        "Reconstructed": report["reconstruction"]["variance_explained"],
        "Inputs rebuilt": recovery["variance_explained"],
        "Singled out": recovery["identified"],
        "Seconds": seconds,
        "CPU seconds": cpu,
        "Peak MB": megabytes,
    }


def summary(name, values):
    """Time and memory are the worst run's, and the rest is the mean."""
    if name in ("Seconds", "CPU seconds", "Peak MB"):
        return f"{max(values):.0f}"
    if name == "Gain":
        return f"{100 * np.mean(values):+.1f} ({', '.join(f'{100 * v:+.1f}' for v in values)})"
    return f"{np.mean(values):.3f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="the first is ablated"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    first = 100 if arguments.validation else 0
    wanted = [case for s in arguments.suites or SUITES for case in cases(s, arguments.tasks)]
    for place, (task, options) in enumerate(wanted):
        runs = [
            measure(arguments.data, TASKS[task], options, seed, arguments.validation)
            for seed in range(first, first + arguments.seeds)
        ]
        if place == 0:
            print(f"| Task | Options | {' | '.join(runs[0])} |\n{'|---' * (len(runs[0]) + 2)}|")
        cells = [summary(name, [one[name] for one in runs]) for name in runs[0]]
        print(f"| {task} | {' '.join(options) or 'none'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
