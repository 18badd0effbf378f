"""AUC on made-up tables whose signal lies in a far-off code, in values at a limit or in dates.

python benchmarks/values.py                      # generates its tables
python benchmarks/values.py a.csv b.parquet      # or takes files with the columns y and sex
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from federations import header, show
from private_schema import auc


def labelled(draw, log_odds, **columns):
    positive = draw.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))
    sex = draw.choice(["f", "m"], len(log_odds))
    return pd.DataFrame(columns | {"sex": sex, "y": np.where(positive, "yes", "no")})


def far_code(draw, rows=3000):
    days, never = draw.integers(0, 4000, rows), draw.random(rows) < 0.2
    return labelled(draw, ~never * (2000 - days) / 700, employed=np.where(never, 365243, days))


def limits(draw, rows=1500):
    age, level = draw.integers(40, 100, rows), np.exp(draw.normal(0, 1.5, rows)).round(2)
    written = np.select([level < 0.2, level > 15], ["<0.2", ">15"], level.astype(str))
    ages = np.where(age > 89, "> 89", age.astype(str))
    return labelled(draw, (age - 70) / 15 - 0.7 * np.log(level + 0.01), age=ages, level=written)


def dates(draw, rows=1500):
    days = draw.integers(-12_000, 12_000, rows)
    return labelled(draw, -days / 4000, born=pd.to_datetime(days, unit="D").strftime("%d/%m/%Y"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    tables = {
        path.name: pd.read_parquet(path)
        if path.suffix == ".parquet"
        else pd.read_csv(path, dtype=str)
        for path in arguments.files
    } or {make.__name__: make(np.random.default_rng(0)) for make in (far_code, limits, dates)}
    header("AUC", "Without DP", "ε = 8", "Lowest")
    for name, frame in tables.items():
        runs = [{"target": "y", "sensitive": "sex", "seed": n} for n in range(arguments.seeds)]
        exact = np.array([auc(frame, one) for one in runs])
        private = np.array([auc(frame, one | {"dp_epsilon": 8}) for one in runs])
        show(name, exact.mean(), private.mean(), private.min())


if __name__ == "__main__":
    main()
