"""Whether scores and cut-offs do what a report says of them.

python benchmarks/cut_offs.py people recall new-rows --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import bank, diabetes
from federations import header, show

import secure_dbfed

RECALL = 0.8


def people(folder, runs):
    """The exact figures are those of the test rows, from the run's private files."""
    header("Diabetes by patient, ε", "AUC", "Rate", "Mean score", "Selected", "Reported")
    frame, columns = diabetes(folder)
    for epsilon in 1, 8:
        for seed in range(runs or 5):
            settings = columns | {"dp_epsilon": epsilon, "select_share": 0.1, "seed": seed}
            with tempfile.TemporaryDirectory() as place:
                report = secure_dbfed.train(settings, data=frame, out=Path(place, "run")).report
                files = (Path(place, "run.private", n) for n in ("scores.csv", "predictions.csv"))
                scores, labels = map(pd.read_csv, files)
            exact = scores["label"].mean(), scores["score:True"].mean(), labels["prediction"].mean()
            figures = np.array(
                [report["scores"]["auc"], *exact, report["selection"]["share"]], float
            )
            show(epsilon, *figures)


def rare_outcome(rows):
    """About one row in 900 is positive."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(rows, 4)).round(2), columns=list("abcd"))
    frame["sex"] = generator.choice(["F", "M"], rows)
    is_positive = generator.logistic(size=rows) < 1.5 * frame.a + frame.b - 8.4
    return frame.assign(y=np.where(is_positive, "yes", "no")), {"target": "y", "sensitive": "sex"}


def recall(folder, runs):
    """Each run draws its table from a population, whose positive rows give the true recall."""
    titles = "True recall", "Reached the aim", "In selection", "In cut_off"
    header(f"--min-recall {RECALL}", "ε", "Selected", *titles)
    cases = [("Rare", rare_outcome(10**6), 50_000, 8)]
    cases += [("Bank", bank(folder), 4119, epsilon) for epsilon in (3, None)]
    for name, (population, columns), rows, epsilon in cases:
        found = []
        for seed in range(runs or 40):
            settings = columns | {"dp_epsilon": epsilon, "min_recall": RECALL, "seed": seed}
            table = population.sample(rows, replace=True, random_state=seed)
            with tempfile.TemporaryDirectory() as place:
                settings |= {"positive_label": "yes"}
                run = secure_dbfed.train(settings, data=table, out=Path(place, "run"))
                true = np.mean(run.predict(population[population.y == "yes"]) == "yes")
            ends = (run.report[part]["recall_interval"] for part in ("selection", "cut_off"))
            inside = [one[0] <= true <= one[1] if one else np.nan for one in ends]
            found.append([run.report["cut_off"]["share"], true, true >= RECALL, *inside])
        each = np.array(found, float).T
        counts = (f"{np.nansum(one):.0f} of {np.isfinite(one).sum()}" for one in each[2:])
        show(name, epsilon, *each[:2].mean(1), *counts)


def new_rows(folder, runs):
    """On a weak model of Diabetes, with the recall of patients that were in no run's table."""
    header(f"Aim of {RECALL}", "ε", "Rows", "Mean recall", "Lowest run", "Selected")
    frame, _ = diabetes(folder)
    frame = frame[frame.gender.isin(["Female", "Male"])].drop_duplicates("patient_nbr")
    # A small table's diagnoses can all be digits, which an exact draft takes for numbers.
    frame = frame.drop(columns=["patient_nbr", "encounter_id", "diag_1", "diag_2", "diag_3"])
    every_group = {"fair": "equal-opportunity", "min_group_recall": RECALL}
    aims = {"--min-recall": {"min_recall": RECALL}, "--min-group-recall": every_group}
    for name, epsilon, rows in product(aims, (None, 8), (4000, 16_000)):
        found = []
        for seed in range(runs or 10):
            settings = {"target": "readmitted", "sensitive": "gender", "dp_epsilon": epsilon}
            table = frame.sample(rows, random_state=seed)
            with tempfile.TemporaryDirectory() as place:
                settings |= aims[name] | {"seed": seed}
                run = secure_dbfed.train(settings, data=table, out=Path(place, "run"))
                new = frame.drop(table.index)
                new["selected"] = run.predict(new).astype(str) == "True"
            ill = new[new.readmitted]
            by_group = ill.groupby("gender" if aims[name] is every_group else "readmitted")
            found.append([by_group.selected.mean().min(), new.selected.mean()])
        recalls, shares = np.array(found).T
        show(name, epsilon, f"{rows:,}", recalls.mean(), recalls.min(), shares.mean())


def main():
    tables = {"people": people, "recall": recall, "new-rows": new_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--runs", type=int, help="by default 5, 40 and 10")
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for name in arguments.tables:
        tables[name](arguments.data, arguments.runs)


if __name__ == "__main__":
    main()
