"""Default settings on the test rows of hard federations: many or unequal sites, small groups.

python benchmarks/federations.py sites unequal heart groups scores people --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
from accuracy import bank, diabetes, heart

import secure_dbfed

PARITY = {"fair": "demographic-parity", "max_gap": 0.05}


def reports(settings, seeds, data=None):
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            yield secure_dbfed.train(settings | {"seed": seed}, out=out, data=data).report


def show(*cells):
    texts = (f"{c:.3f}" if isinstance(c, np.floating) else str(c or "none") for c in cells)
    print("|", " | ".join(texts), "|", flush=True)


def header(*titles):
    print()
    show(*titles)
    print("|---" * len(titles) + "|")


def accuracies(settings, seeds, data=None):
    return np.array([report["accuracy"] for report in reports(settings, seeds, data)])


def share(report, rate):
    """Over all groups, of the rows that the rate refers to."""
    groups = [group for group in report["groups"] if group[rate] is not None]
    rows = [g["rows"] * (g["base_rate"] if rate == "true_positive_rate" else 1) for g in groups]
    return np.average([group[rate] for group in groups], weights=rows)


def sites(folder):
    header("Adult", "Sites", "ε", "Accuracy", "Lowest", "Calibration error")
    cases = [("dbfed", 5, None), ("dbfed", 5, 8), ("dbfed", 5, 1), ("dbfed", 5, 0.2)]
    for method, clients, epsilon in [*cases, ("dbfed", 50, 1), ("fedprox", 5, 3), ("pooled", 5, 3)]:
        runs = reports({"method": method, "clients": clients, "dp_epsilon": epsilon}, 3)
        found, error = np.array([(r["accuracy"], r["scores"]["calibration_error"]) for r in runs]).T
        show(method, clients, epsilon, found.mean(), found.min(), error.mean())


def unequal(folder):
    header("Adult, dirichlet:0.3", "ε", "DBFed", "Lowest", "FedAvg", "Most behind FedAvg")
    for title, schedule in ("Default", {}), ("--local-epochs 1", {"local_epochs": 1}):
        for epsilon in None, 8:
            settings = schedule | {"partition": "dirichlet:0.3", "dp_epsilon": epsilon}
            own, plain = (accuracies(settings | {"method": m}, 10) for m in ("dbfed", "fedavg"))
            show(title, epsilon, own.mean(), own.min(), plain.mean(), (plain - own).max())


def hospitals(folder):
    header("Heart, ε", "Accuracy", "Lowest")
    frame, columns = heart(folder)
    for epsilon in None, 8, 1:
        found = accuracies(columns | {"dp_epsilon": epsilon}, 10, frame)
        show(epsilon, found.mean(), found.min())


def groups(folder):
    header("ACS at ε=8, run", "Selected", "Gap before", "Gap after", "Accuracy", "Verdict")
    files = {"data": folder / "acs/income_train.csv", "test": folder / "acs/income_test.csv"}
    settings = files | PARITY | {"target": "high", "sensitive": ["SEX", "RAC1P"], "dp_epsilon": 8}
    for number, report in enumerate(reports(settings, 5), 1):
        target = report["fair_target"]
        gaps = [target["before"]["fairness"][target["metric"]], target["gap"], report["accuracy"]]
        show(number, share(report, "selection_rate"), *np.array(gaps), target["verdict"])


def scores(folder):
    header("Bank at ε=3, run", "AUC", "Mean score", "Base rate", "Recall", "Selected")
    frame, columns = bank(folder)
    rows = [
        [report["scores"]["auc"], report["scores"]["mean_score"]]
        + [share(report, rate) for rate in ("base_rate", "true_positive_rate", "selection_rate")]
        for report in reports(columns | {"dp_epsilon": 3, "min_recall": 0.6}, 5, frame)
    ]
    for title, row in (*enumerate(np.array(rows), 1), ("Mean", np.mean(rows, 0))):
        show(title, *row)


def people(folder):
    header("Diabetes by patient, ε", "AUC", "Lowest", "Calibration error")
    frame, columns = diabetes(folder)
    for epsilon in None, 8:
        runs = reports(columns | {"dp_epsilon": epsilon}, 3, frame)
        auc, error = np.array(
            [[r["scores"][n] for n in ("auc", "calibration_error")] for r in runs]
        ).T
        show(epsilon, auc.mean(), auc.min(), error.mean())


def main():
    tables = {"sites": sites, "unequal": unequal, "heart": hospitals}
    tables |= {"groups": groups, "scores": scores, "people": people}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for name in arguments.tables:
        tables[name](arguments.data)


if __name__ == "__main__":
    main()
