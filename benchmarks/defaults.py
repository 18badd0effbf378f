"""The default settings against local epochs, on validation rows, from 4 to 100 sites.

python benchmarks/defaults.py adult heart bank acs diabetes interactions --data FOLDER

No test row is read: a fifth of each set's training rows stands in for them.
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import acs, bank, diabetes, exact_report, heart
from sklearn.model_selection import train_test_split

from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema

# Sites and ε. The heart set has its four hospitals, and ACS its twenty areas.
GRID = {
    "adult": [(5, None), (5, 8), (5, 1), (5, 0.2), (20, 3), (50, 1), (100, None), (100, 0.2)],
    "heart": [(4, None), (4, 8), (4, 3), (4, 1), (4, 0.2)],
    "bank": [(5, None), (5, 8), (5, 1), (20, 3)],
    "acs": [(20, None), (20, 8), (20, 1)],
    "diabetes": [(5, None), (5, 8), (50, 1)],
    "interactions": [(5, None), (5, 8), (5, 1), (50, 1)],
}
SPLITS = {"heart": 5, "bank": 3}  # small sets need several
SCHEDULES = {"default": {}, "local epochs": {"local_epochs": 1}}


def census(folder):
    names = Schema.read(adult.SCHEMA).names
    frame = pd.read_csv(adult.TRAIN, names=names, skipinitialspace=True)
    return frame, {"schema": adult.SCHEMA}


def first_visits(folder):
    frame, columns = diabetes(folder)
    return frame.drop_duplicates("patient_nbr"), columns


def interactions(folder):
    """Made up, since no real set here needs a hidden layer: two columns matter only together."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.uniform(-1, 1, (40_000, 10))).add_prefix("x")
    frame["y"] = generator.logistic(size=len(frame)) < 12 * frame.x0 * frame.x1 + frame.x2
    frame["group"] = generator.choice(["a", "b"], len(frame))
    return frame, {"target": "y", "sensitive": "group"}


SETS = {"adult": census, "heart": heart, "bank": bank, "acs": acs}
SETS |= {"diabetes": first_visits, "interactions": interactions}


def validate(name, frame, settings, split):
    if name != "adult":  # whose file holds training rows only
        frame = train_test_split(frame, test_size=0.2, random_state=split)[0]
    rows, validation = train_test_split(frame, test_size=0.2, random_state=1000 + split)
    return exact_report(settings | {"seed": split}, data=rows, test=validation)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=GRID)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    print("| Data | Sites | ε | Network | Default | Local epochs |\n|---|---|---|---|---|---|")
    for name in arguments.sets:
        frame, columns = SETS[name](arguments.data)
        for sites, epsilon in GRID[name]:
            settings, cells = columns | {"clients": sites, "dp_epsilon": epsilon}, []
            for schedule in SCHEDULES.values():
                splits = range(SPLITS.get(name, 1))
                reports = [validate(name, frame, settings | schedule, split) for split in splits]
                found = np.mean([(r["accuracy"], r["scores"]["auc"]) for r in reports], 0)
                cells += [reports[0]["training"]["model"]] * (not schedule)
                cells.append("{:.3f} / {:.3f}".format(*found))
            print(
                "|", " | ".join([name, str(sites), f"{epsilon or 'none'}", *cells]), "|", flush=True
            )


if __name__ == "__main__":
    main()
