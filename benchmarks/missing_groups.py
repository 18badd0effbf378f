"""Adult with the group erased in a random 90% of the training rows.

The test rows keep theirs, so that a gap is that of everyone.

python benchmarks/missing_groups.py
"""

import argparse
import logging

import numpy as np
import pandas as pd
from accuracy import exact_report

from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema

MISSING = 0.9
CASES = {
    "epsilon-1": {"dp_epsilon": 1},
    "parity": {"dp_epsilon": 8, "fair": "demographic-parity", "max_gap": 0.01},
    "no-dp": {},
}
ROWS = "all groups", "90% without a group", "those 90% left out"


def training_rows(kind, seed):
    names = Schema.read(adult.SCHEMA).names
    frame = pd.read_csv(adult.TRAIN, names=names, skipinitialspace=True)
    erased = np.random.default_rng(seed).random(len(frame)) < MISSING
    each = frame, frame.assign(sex=frame.sex.mask(erased)), frame[~erased]
    return each[ROWS.index(kind)]


def measure(settings, kind, seed):
    settings = settings | {"schema": adult.SCHEMA, "seed": seed}
    report = exact_report(settings, data=training_rows(kind, seed), test=adult.TEST)
    return report["accuracy"], report["fairness"]["demographic_parity_gap"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    print("| Case | Training rows | Accuracy | Parity gap | Largest gap |\n" + "|---" * 5 + "|")
    for name in arguments.cases or CASES:
        for kind in ROWS:
            found = np.array([measure(CASES[name], kind, seed) for seed in range(arguments.seeds)])
            (accuracy, gap), largest = found.mean(0), found[:, 1].max()
            print(f"| {name} | {kind} | {accuracy:.4f} | {gap:.4f} | {largest:.4f} |", flush=True)


if __name__ == "__main__":
    main()
