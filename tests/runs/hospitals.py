"""Sites whose base rates differ in a way that no input shows."""

import numpy as np
import pandas as pd

import secure_dbfed
from tests.folders import private
from tests.samples import COLUMNS, patients

SHIFTS = {"high": 2.0, "low": -2.0, "mid": 0.0}
SETTINGS = COLUMNS | {"rounds": 4, "batch_size": 32, "lr": 0.03, "device": "cpu"}


def hospitals(rows=(300, 300, 300), seed=0):
    """One table, in which the column `site` is in no order."""
    generator, table = np.random.default_rng(seed), patients(sum(rows), seed)
    table["site"] = generator.permutation(np.repeat(list(SHIFTS), rows))
    risk = (table.age - 55) / 12 + table.site.map(SHIFTS) + generator.logistic(size=len(table))
    return table.assign(outcome=np.where(risk > 0, "yes", "no"))


def federation(folder, rows=None, test=None, **settings):
    """A run by the column `site`, on files that are written to `folder`."""
    files = {}
    for name, table in {"data": hospitals() if rows is None else rows, "test": test}.items():
        if table is not None:
            files[name] = folder / f"{name}.csv"
            table.to_csv(files[name], index=False)
    config = SETTINGS | files | {"partition": "column:site"} | settings
    return secure_dbfed.train(config, out=folder / "run")


def scores_of(run):
    return pd.read_csv(private(run.path) / "scores.csv", keep_default_na=False)
