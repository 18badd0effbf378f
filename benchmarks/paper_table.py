"""Table II of the DBFed paper, beside the paper's own figures.

Full scale, on a GPU:  python benchmarks/paper_table.py --utkface ROOT --fairface ROOT --celeba ROOT
Reduced, on a CPU:     the same with --reduced (a frozen DINOv2, or another --backbone)

Runs are kept under --out, so an interrupted table continues where it stopped.
"""

import argparse
import logging
import sys
import tomllib
from itertools import product
from pathlib import Path

import numpy as np
import torch

import secure_dbfed
from secure_dbfed.store.folder import RunFolder

METHODS = {"fedavg": "FedAvg", "local": "Local", "dbfed": "DBFed", "fairfed": "FairFed"}
METRICS = {  # a short name, and the decimals shown
    "accuracy": ("ACC ↑", 3),
    "skewed_error_ratio": ("SER ↓", 2),
    "equal_opportunity_variance": ("EO ↓", 5),
    "bias_amplification": ("BA ↓", 3),
    "demographic_parity_variance": ("DP ↓", 5),
    "demographic_parity_gap": ("Parity gap ↓", 3),  # the paper has neither gap
    "equal_opportunity_gap": ("Opportunity gap ↓", 3),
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
BACKBONE, OUT = "facebook/dinov2-small", Path("runs/paper-table")


def frozen(backbone):
    return {"model": backbone, "pretrained": True, "freeze_backbone": True}


def finished(settings, out, *names, on_round=None):
    """The run of these settings, which is trained only if `out` lacks it."""
    folder = out / "-".join(map(str, names)).replace("/", "-")
    if RunFolder(folder).manifest.exists():
        return secure_dbfed.resume(folder, settings, progress=True, on_round=on_round)
    return secure_dbfed.train(settings, out=folder, progress=True, on_round=on_round)


def tell(result):
    """A run at full scale is long, and may be cut short by a time limit."""
    accuracy = result.evaluate()["accuracy"]
    print(f"round {result.round} of {result.rounds}: accuracy {accuracy:.3f}", file=sys.stderr)


def metrics_of(run):
    values = {"accuracy": run.report["accuracy"], **run.report["fairness"]}
    return np.array([values[name] for name in METRICS], float)


def verdict(metric, dbfed, fedavg):
    """Whether the means differ by more than the larger of the two deviations."""
    gain = (dbfed.mean() - fedavg.mean()) * (1 if metric == "accuracy" else -1)
    spread = max(dbfed.std(ddof=1), fedavg.std(ddof=1))
    return "better" if gain > spread else "worse" if gain < -spread else "within the spread"


def show(name, results):
    compares = {"dbfed", "fedavg"} <= results.keys() and len(results["dbfed"]) > 1
    columns = [name, *map(METHODS.get, results), *["DBFed against FedAvg"] * compares]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row, (metric, (title, digits)) in enumerate(METRICS.items()):
        seeds = {method: values[:, row] for method, values in results.items()}
        stated = PAPER[name][row] if row < len(PAPER[name]) else ()
        paper = {m: f" ({value:.{digits}f})" for m, value in zip(METHODS, stated, strict=False)}
        cells = []
        for method, values in seeds.items():
            spread = f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
            cells.append(f"{values.mean():.{digits}f}{spread}{paper.get(method, '')}")
        if compares:
            cells.append(verdict(metric, seeds["dbfed"], seeds["fedavg"]))
        print(f"| {title} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in PAPER:
        parser.add_argument(f"--{name}", type=Path, metavar="ROOT")
    parser.add_argument("--reduced", action="store_true")
    parser.add_argument("--backbone", default=BACKBONE, help="with --reduced")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--config", type=Path, help="a TOML file of further settings")
    parser.add_argument("--out", type=Path, default=OUT)
    arguments = parser.parse_args()
    roots = {name: root for name in PAPER if (root := getattr(arguments, name))}
    if not roots or arguments.seeds < 1:
        parser.error("give at least one data set, and at least one seed")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)

    scale, network, on_round = "full scale", {"preset": "paper"}, tell
    if arguments.reduced:
        scale, network, on_round = arguments.backbone, frozen(arguments.backbone), None
    further = tomllib.loads(arguments.config.read_text("utf-8")) if arguments.config else {}
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{scale} on {hardware}: mean ± deviation of {arguments.seeds} seeds (the paper)")
    for name, root in roots.items():
        settings = network | {"dataset": name, "data": root} | further
        results = {
            method: np.zeros((arguments.seeds, len(METRICS))) for method in arguments.methods
        }
        for method, seed in product(results, range(arguments.seeds)):
            own, names = {"method": method, "seed": seed}, (scale.split()[0], name, method, seed)
            run = finished(settings | own, arguments.out, *names, on_round=on_round)
            results[method][seed] = metrics_of(run)
        show(name, results)


if __name__ == "__main__":
    main()
