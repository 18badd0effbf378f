"""What a validation on a left-out hospital finds, and how often it finds what is not there.

Three made-up hospitals of equal size, of which the third may have a fault.

python benchmarks/validation.py
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import secure_dbfed

FAULTS = {
    "none": lambda rows: rows,
    "reversed outcome": lambda rows: rows.assign(death=1 - rows.death),
    "another unit": lambda rows: rows.assign(creatinine=(rows.creatinine / 88.4).round(2)),
    "eight years older": lambda rows: rows.assign(age=rows.age + 8),
}


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = []

    def emit(self, record):
        self.texts.append(record.getMessage())


def hospital(generator, rows):
    age = generator.normal(60, 15, rows).clip(18, 100).round()
    creatinine = generator.lognormal(4.6, 0.55, rows).round()
    risk = (age - 60) / 18 + np.log(creatinine / 100) + generator.logistic(size=rows)
    columns = {
        "ward": generator.choice(list("ABCDE"), rows, p=[0.4, 0.3, 0.2, 0.08, 0.02]),
        "pulse": np.where(generator.random(rows) < 0.2, np.nan, generator.integers(50, 130, rows)),
        "sex": generator.choice(["F", "M"], rows),
    }
    return pd.DataFrame({"age": age, "creatinine": creatinine, **columns, "death": 1 * (risk > 0)})


def measure(fault, rows, epsilon, seed, told):
    generator = np.random.default_rng(seed)
    data = {name: hospital(generator, rows) for name in ("north", "south", "west")}
    data["west"] = FAULTS[fault](data["west"])
    settings = {"target": "death", "sensitive": "sex", "test_site": "west", "dp_epsilon": epsilon}
    told.texts.clear()
    with tempfile.TemporaryDirectory() as folder:
        report = secure_dbfed.train(settings, data=data, out=Path(folder, "run")).report
    drift = report["tested_on"]["drift"] or ()
    return (
        report["scores"]["auc"] or np.nan,
        any(one["drifted"] for one in drift),
        any(one["shift"] for one in drift),
        any("worse than chance" in text for text in told.texts),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2500, help="of each hospital")
    parser.add_argument("--epsilon", type=float, default=3, help="0 for none")
    parser.add_argument("--runs", type=int, default=20, help="and five times as many without fault")
    asked, told, log = parser.parse_args(), Warnings(), logging.getLogger("secure_dbfed")
    log.addHandler(told)
    log.propagate = False
    print("| Fault | Runs | Mean AUC | Drift reported | Any shift seen | Told below chance |")
    for fault in FAULTS:
        runs = asked.runs * (5 if fault == "none" else 1)
        each = (measure(fault, asked.rows, asked.epsilon or None, n, told) for n in range(runs))
        auc, *found = np.transpose(list(each))
        counts = " | ".join(f"{own.sum():.0f}" for own in found)
        print(f"| {fault} | {runs} | {np.nanmean(auc):.3f} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
