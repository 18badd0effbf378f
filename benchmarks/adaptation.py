"""`adapt` against a model that the sources train alone, without DP and at ε = 8.

python benchmarks/adaptation.py DATA [--tasks ...] [--privacy none 8] [--seeds 5] [--validation]

DATA holds the sets that docs/development.md describes. The first three of every ten target rows,
and the seeds from 100, are for choosing defaults: --validation scores those. Otherwise the other
seven are scored, with the seeds from 0.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import HEART_COLUMNS
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import secure_dbfed

TASKS = {
    "mnist-usps": ("digits_shift/{}.csv", {"target": "digit"}),
    "books-kitchen": ("amazon_reviews/{}.parquet", {"target": "sentiment"}),
    # 46% and 74% of these patients are ill.
    "cleveland-va": (
        "heart_disease/processed.{}.data",
        {"target": "num", "columns": HEART_COLUMNS.split(), "bins": {"num": [0]}},
    ),
}
# The targets then add neither gradients nor noise, and the sources have all rounds and the budget.
ALONE = {"invariance_weight": 0, "self_training_weight": 0}


def measure(data, task, settings, validation):
    pattern, columns = TASKS[task]
    source, target = (data / pattern.format(name) for name in task.split("-"))
    with tempfile.TemporaryDirectory() as folder:
        settings = columns | settings | {"device": "cpu"}
        out = Path(folder, "run")
        run = secure_dbfed.adapt(settings, source=source, target_domain=target, out=out)
        exact = Path(folder, "run.private") if run.report["privacy"] else out
        rows, scores = (pd.read_csv(exact / n) for n in ("predictions.csv", "adapted/scores.csv"))
    scored = ((rows["row"] - 1) % 10 < 3) == validation
    rows, scores = rows[scored], scores[scored].filter(like="score:")
    labels = rows["label"].astype(str)
    adapted, kept = (rows[f"prediction:{name}"] for name in ("adapted", "source-only"))
    warned = bool(run.report["signs_of_harm"])
    return {
        "accuracy": (adapted == rows["label"]).mean(),
        "kept": (kept == rows["label"]).mean(),
        # As for a target without labels, since these labels must not choose the model.
        "served": ((kept if warned else adapted) == rows["label"]).mean(),
        "balanced": balanced_accuracy_score(rows["label"], adapted),
        "auc": np.mean([roc_auc_score(labels == c[len("score:") :], scores[c]) for c in scores]),
        "warned": warned,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--privacy", nargs="+", default=["none", "8"], help="each ε, or none")
    parser.add_argument("--scaling")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    first = 100 if arguments.validation else 0
    titles = "Task, ε, Sources alone, Adapted, Gain, Source-only, Served, Warned, Balanced, AUC"
    print(f"| {titles.replace(', ', ' | ')} |\n{'|---' * 10}|")
    for epsilon in arguments.privacy:
        private = {} if epsilon == "none" else {"dp_epsilon": float(epsilon)}
        for task in arguments.tasks:
            seeds = range(first, first + arguments.seeds)
            settings = [private | {"seed": seed, "scaling": arguments.scaling} for seed in seeds]
            runs = partial(measure, arguments.data, task, validation=arguments.validation)
            adapted = pd.DataFrame(runs(one | {"encrypt": bool(private)}) for one in settings)
            # Without DP, a run's source-only model is the one that the sources would train alone.
            alone = adapted["kept"]
            if private:
                alone = pd.Series(runs(one | ALONE)["accuracy"] for one in settings)
            gains = 100 * (adapted["accuracy"] - alone)
            cells = [
                *(f"{one.mean():.3f}" for one in (alone, adapted["accuracy"])),
                f"{gains.mean():+.1f} ± {gains.sem():.1f}",
                *(f"{adapted[name].mean():.3f}" for name in ("kept", "served")),
                f"{adapted['warned'].sum()} of {len(adapted)}",
                *(f"{adapted[name].mean():.3f}" for name in ("balanced", "auc")),
            ]
            print(f"| {task} | {epsilon} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
