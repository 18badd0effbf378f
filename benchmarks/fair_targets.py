"""Fairness targets on the test rows, with five clients and no sensitive column at prediction.

python benchmarks/fair_targets.py
python benchmarks/fair_targets.py utkface --data FOLDER
"""

import argparse
import logging
import os
import time
from pathlib import Path

import numpy as np
from accuracy import exact_report

PARITY = {"fair": "demographic-parity", "max_gap": 0.01}
FACES = {"dataset": "utkface", "pretrained": True, "freeze_backbone": True}
CASES = {
    "parity-encrypted": PARITY | {"dp_epsilon": 8, "encrypt": True},
    "parity-epsilon-1": PARITY | {"dp_epsilon": 1},
    "equalized-odds": {"fair": "equalized-odds", "dp_epsilon": 8},
    "dirichlet": PARITY | {"dp_epsilon": 8, "partition": "dirichlet:0.5"},
    "known-group": PARITY | {"dp_epsilon": 8, "known_group": True},
    "utkface": FACES | PARITY | {"max_gap": 0.05, "dp_epsilon": 8},
}


def measure(settings):
    """Accuracy and gap before and after the rule, ε and CPU seconds; and the verdict."""
    start = time.process_time()
    report = exact_report(settings)
    target = report["fair_target"]
    stages = target["before"], target["after"]
    figures = [x for one in stages for x in (one["accuracy"], one["fairness"][target["metric"]])]
    return [*figures, report["privacy"]["epsilon"], time.process_time() - start], target["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: those on Adult")
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.cases or [name for name in CASES if name != "utkface"]
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if "utkface" in names and arguments.data is None:
        parser.error("utkface needs --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    print("| Case | Before | After | Lowest accuracy | Largest gap | ε | CPU s | Verdicts |")
    print("|---" * 8 + "|")
    for name in names:
        data = {"data": arguments.data / "utkface"} if name == "utkface" else {}
        runs = [measure(CASES[name] | data | {"seed": seed}) for seed in range(arguments.seeds)]
        figures = np.array([figures for figures, _ in runs])
        mean = figures.mean(0)
        print(
            f"| {name} | {mean[0]:.4f} / {mean[1]:.4f} | {mean[2]:.4f} / {mean[3]:.4f} "
            f"| {figures[:, 2].min():.4f} | {figures[:, 3].max():.4f} | {figures[:, 4].max():.2f} "
            f"| {mean[5]:.0f} | {', '.join(verdict for _, verdict in runs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
