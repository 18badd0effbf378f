"""What sharing the noise gains, on test rows and with default settings.

python benchmarks/shared_noise.py sites heart headline --data FOLDER
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
from accuracy import heart
from federations import accuracies, header, reports, show

SHARED = {"encrypt": True, "noise": "shared"}
TITLES = "Sites", "ε", "Own noise", "Shared noise", "Lowest", "Pooled", "ε alone"


def compare(title, sites, settings, seeds, data=None):
    runs = list(reports(settings | SHARED, seeds, data))
    shared = np.array([run["accuracy"] for run in runs])
    own = accuracies(settings, seeds, data).mean()
    pooled = accuracies(settings | {"method": "pooled"}, seeds, data).mean()
    alone = f"{max(run['privacy']['epsilon_alone'] for run in runs):.1f}"
    show(title, sites, settings["dp_epsilon"], own, shared.mean(), shared.min(), pooled, alone)


def sites(folder):
    header("Data", *TITLES)
    for clients, epsilon in (50, 1), (20, 0.2):
        compare("Adult", clients, {"clients": clients, "dp_epsilon": epsilon}, 3)


def hospitals(folder):
    header("Data", *TITLES)
    frame, columns = heart(folder)
    compare("Heart", 4, columns | {"dp_epsilon": 1}, 10, frame)


def headline(folder):
    header("Adult at ε=8, parity target 0.01, run", "Accuracy", "Parity gap")
    settings = SHARED | {"dp_epsilon": 8, "fair": "demographic-parity", "max_gap": 0.01}
    rows = [[run["accuracy"], run["fair_target"]["gap"]] for run in reports(settings, 5)]
    for title, row in (*enumerate(np.array(rows), 1), ("Mean", np.mean(rows, 0))):
        show(title, *row)


if __name__ == "__main__":
    tables = {"sites": sites, "heart": hospitals, "headline": headline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for name in arguments.tables:
        tables[name](arguments.data)
