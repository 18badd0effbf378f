"""What it costs to draft the schema within ε, against the exact draft declared as public.

python benchmarks/private_schema.py adult bank heart diabetes --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import bank, diabetes, heart
from federations import header, show

import secure_dbfed
from secure_dbfed.data import adult as bundled
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.preparation import ColumnChoices, draft_schema
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Schema


def adult(folder):
    names = Schema.read(bundled.SCHEMA).names
    frame = pd.read_csv(bundled.SCHEMA.with_name("adult.data.gz"), names=names)
    return frame, {"target": "income", "sensitive": "sex"}


def pooled_heart(folder):
    frame, columns = heart(folder)
    return frame.drop(columns="hospital"), columns


def first_stays(folder):
    frame, columns = diabetes(folder)
    return frame.sort_values("encounter_id").drop_duplicates("patient_nbr"), columns


SETS = {
    "adult": (adult, [1, 8]),
    "bank": (bank, [3]),
    "heart": (pooled_heart, [1, 3]),
    "diabetes": (first_stays, [3]),
}


def auc(frame, settings):
    """On rows that the run never saw, since its own test figures are noised."""
    held = np.random.default_rng(settings["seed"]).random(len(frame)) < 0.2
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        run = secure_dbfed.train(settings, data=frame[~held], test=frame[held], out=out)
        return run.evaluate(frame[held])["scores"]["auc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    header("AUC", "ε", "Exact draft, outside ε", "Private draft", "Lowest")
    for name in arguments.sets:
        load, budgets = SETS[name]
        frame, columns = load(arguments.data)
        target, sensitive = columns["target"], columns["sensitive"]
        choices = ColumnChoices(target, [sensitive])
        exact = draft_schema([read_table(frame, ReadOptions())], choices, Notices())
        with tempfile.TemporaryDirectory() as folder:
            declared = Path(folder, "schema.toml")
            declared.write_text(exact.model_copy(update={"public": True}).to_toml(), "utf-8")
            for epsilon in budgets:
                settings = {"target": target, "sensitive": sensitive, "dp_epsilon": epsilon}
                runs = [settings | {"seed": seed} for seed in range(arguments.seeds)]
                given = np.array([auc(frame, one | {"schema": declared}) for one in runs])
                drafted = np.array([auc(frame, one) for one in runs])
                show(name.title(), epsilon, given.mean(), drafted.mean(), drafted.min())


if __name__ == "__main__":
    main()
