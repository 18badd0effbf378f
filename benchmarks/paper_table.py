"""Table II of the DBFed paper, beside the paper's own figures.

Full scale, on a GPU:  python benchmarks/paper_table.py --utkface ROOT --fairface ROOT --celeba ROOT
Reduced, on a CPU:     the same with --reduced (a frozen, pretrained ResNet-18)

Runs are kept under --out, so an interrupted table continues where it stopped.
"""

import argparse
import logging
import tomllib
from pathlib import Path

import numpy as np
import torch

import secure_dbfed

METHODS = {"fedavg": "FedAvg", "local": "Local", "dbfed": "DBFed", "fairfed": "FairFed"}
METRICS = {  # a short name, and the decimals shown
    "accuracy": ("ACC ↑", 3),
    "skewed_error_ratio": ("SER ↓", 2),
    "equal_opportunity_variance": ("EO ↓", 5),
    "bias_amplification": ("BA ↓", 3),
    "demographic_parity_variance": ("DP ↓", 5),
}
PAPER = {  # a row for each metric and a column for each method, in the orders above
    "celeba": [
        [0.9054, 0.8968, 0.9058, 0.9071],
        [1.2673, 1.2265, 1.2565, 1.2607],
        [0.00044, 0.00048, 0.00022, 0.00033],
        [0.1140, 0.1133, 0.1156, 0.1138],
        [0.01863, 0.01855, 0.01748, 0.01832],
    ],
    "fairface": [
        [0.5447, 0.5360, 0.5551, 0.5485],
        [1.1315, 1.1424, 1.1214, 1.1130],
        [0.00461, 0.00483, 0.00515, 0.00460],
        [0.0527, 0.0556, 0.0591, 0.0546],
        [0.00175, 0.00190, 0.00201, 0.00186],
    ],
    "utkface": [
        [0.5670, 0.5675, 0.5727, 0.5783],
        [1.5561, 1.6297, 1.5242, 1.668],
        [0.00640, 0.00830, 0.00997, 0.0089],
        [0.3085, 0.3109, 0.3001, 0.3063],
        [0.0418, 0.0420, 0.0391, 0.0422],
    ],
}
SCALES = {"full": {"preset": "paper"}, "reduced": {"pretrained": True, "freeze_backbone": True}}


def metrics_of(settings, folder):
    if (folder / "run.json").exists():
        run = secure_dbfed.resume(folder, settings, progress=True)
    else:
        run = secure_dbfed.train(settings, out=folder, progress=True)
    values = {"accuracy": run.report["accuracy"], **run.report["fairness"]}
    return np.array([values[name] for name in METRICS], float)


def verdict(metric, dbfed, fedavg):
    """Whether the means differ by more than the larger of the two deviations."""
    gain = (dbfed.mean() - fedavg.mean()) * (1 if metric == "accuracy" else -1)
    spread = max(dbfed.std(ddof=1), fedavg.std(ddof=1))
    return "better" if gain > spread else "worse" if gain < -spread else "within the spread"


def show(name, results):
    print(f"\n| {name} | {' | '.join(METHODS.values())} | DBFed against FedAvg |")
    print("|---" * (len(METHODS) + 2) + "|")
    for row, (metric, (title, digits)) in enumerate(METRICS.items()):
        seeds = {method: values[:, row] for method, values in results.items()}
        cells = [
            f"{values.mean():.{digits}f} ± {values.std(ddof=1):.{digits}f} ({paper:.{digits}f})"
            for values, paper in zip(seeds.values(), PAPER[name][row], strict=True)
        ]
        cells.append(verdict(metric, seeds["dbfed"], seeds["fedavg"]))
        print(f"| {title} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in PAPER:
        parser.add_argument(f"--{name}", type=Path, metavar="ROOT")
    parser.add_argument("--reduced", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--config", type=Path, help="a TOML file of further settings")
    parser.add_argument("--out", type=Path, default=Path("runs/paper-table"))
    arguments = parser.parse_args()
    roots = {name: root for name in PAPER if (root := getattr(arguments, name))}
    if not roots or arguments.seeds < 2:
        parser.error("give at least one data set, and at least two seeds")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)

    scale = "reduced" if arguments.reduced else "full"
    further = tomllib.loads(arguments.config.read_text("utf-8")) if arguments.config else {}
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{scale} scale on {hardware}: mean ± deviation of {arguments.seeds} seeds (the paper)")
    for name, root in roots.items():
        settings = SCALES[scale] | {"dataset": name, "data": root} | further
        results = {
            method: np.array(
                [
                    metrics_of(
                        settings | {"method": method, "seed": seed},
                        arguments.out / f"{scale}-{name}-{method}-{seed}",
                    )
                    for seed in range(arguments.seeds)
                ]
            )
            for method in METHODS
        }
        show(name, results)


if __name__ == "__main__":
    main()
