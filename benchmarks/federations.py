"""Default settings on the test rows of hard federations: many or unequal sites, small groups.

python benchmarks/federations.py sites unequal heart groups people --data FOLDER
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
from accuracy import diabetes, exact_report, heart

PARITY = {"fair": "demographic-parity", "max_gap": 0.05}


def reports(settings, seeds, data=None):
    return (exact_report(settings | {"seed": seed}, data=data) for seed in range(seeds))


def show(*cells):
    texts = (f"{c:.3f}" if isinstance(c, np.floating) else str(c or "none") for c in cells)
    print("|", " | ".join(texts), "|", flush=True)


def header(*titles):
    print()
    show(*titles)
    print("|---" * len(titles) + "|")


def accuracies(settings, seeds, data=None):
    return np.array([report["accuracy"] for report in reports(settings, seeds, data)])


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
        rates = [(g["selection_rate"], g["rows"]) for g in report["groups"] if g["rows"]]
        selected = np.average([rate for rate, _ in rates], weights=[rows for _, rows in rates])
        show(number, selected, *np.array(gaps), target["verdict"])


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
    tables |= {"groups": groups, "people": people}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for name in arguments.tables:
        tables[name](arguments.data)


if __name__ == "__main__":
    main()
