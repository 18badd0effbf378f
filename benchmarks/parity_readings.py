"""Which reading of the paper's parity variance (Eq. 11) gives the figures in its Table II?

python benchmarks/parity_readings.py --data DATA

A row is either the true labels, as a perfect classifier would give them, or the mean of FedAvg's
predictions over the seeds. It shares its runs with `paper_table.py --reduced`.
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
from paper_table import BACKBONE, OUT, PAPER, finished, frozen

from secure_dbfed.store.folder import RunFolder

AGE_CUTS = {  # the last year of each bin
    "2 in the second bin": [1, 9, 19, 29, 39, 49, 59, 69],
    "round ages in the lower bin": [2, 10, 20, 30, 40, 50, 60, 70],
    "decades": [9, 19, 29, 39, 49, 59, 69, 79],
}


def variance(counts, given, ddof):
    """Over the groups of counts[group, class], for each class."""
    return (counts / counts.sum(1 if given == "group" else 0, keepdims=True)).var(0, ddof=ddof)


READINGS = {
    "P(ŷ given g), n − 1, as printed": lambda counts: variance(counts, "group", 1).mean(),
    "The same with n": lambda counts: variance(counts, "group", 0).mean(),
    "Summed over classes, n − 1": lambda counts: variance(counts, "group", 1).sum(),
    "P(g given ŷ), n − 1": lambda counts: variance(counts, "class", 1).mean(),
    "P(g given ŷ), n": lambda counts: variance(counts, "class", 0).mean(),
}


def show(name, what, frames, column):
    tables = [pd.crosstab(frame["group"], frame[column]).to_numpy() for frame in frames]
    cells = [np.mean([read(table) for table in tables]) for read in READINGS.values()]
    figures = " | ".join(f"{cell:.4f}" for cell in (PAPER[name][-1][0], *cells))
    print(f"| {name}, {what} | {figures} |", flush=True)


def celeba_test_rows(folder):
    def read(name, **options):
        return pd.read_csv(next(folder.glob(f"{name}.txt*")), sep=r"\s+", **options)

    attributes = read("list_attr_celeba", skiprows=1)
    part = read("list_eval_partition", header=None, index_col=0)[1]
    return attributes[part == 2].rename(columns={"Male": "group", "Smiling": "label"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=OUT)
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)

    def predictions(name, *variant, **settings):
        settings |= frozen(BACKBONE) | {"dataset": name, "data": arguments.data / name}
        for seed in range(arguments.seeds):
            own, names = {"method": "fedavg", "seed": seed}, (BACKBONE, name, "fedavg", seed)
            run = finished(settings | own, arguments.out, *names, *variant)
            yield pd.read_csv(RunFolder(run.path).predictions)

    print(f"| Test rows | The paper | {' | '.join(READINGS)} |\n{'|---' * (len(READINGS) + 2)}|")
    show("celeba", "true labels", [celeba_test_rows(arguments.data / "celeba")], "label")
    for name in "fairface", "utkface":
        frames = list(predictions(name))
        show(name, "true labels", frames, "label")
        show(name, "predicted", frames, "prediction")
    for what, cuts in AGE_CUTS.items():
        frames = predictions("utkface", *cuts, bins={"age": cuts})
        show("utkface", f"predicted, {what}", frames, "prediction")


if __name__ == "__main__":
    main()
