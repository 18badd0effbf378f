"""`adapt` against a model that the sources train alone, without DP and at ε = 8.

python benchmarks/adaptation.py DATA [--tasks ...] [--privacy none 8] [--seeds 5] [--validation]

DATA holds the sets that docs/development.md describes. The first three of every ten target rows,
and the seeds from 100, are for choosing defaults: --validation scores those. Otherwise the other
seven are scored, with the seeds from 0.
"""

import argparse
import logging
import tempfile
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
        rows, scores = (pd.read_csv(exact / f"{n}.csv") for n in ("predictions", "scores"))
    scored = ((rows["row"] - 1) % 10 < 3) == validation
    rows, scores = rows[scored], scores[scored].filter(like="score:")
    labels = rows["label"].astype(str)
    return {
        "accuracy": (rows["prediction"] == rows["label"]).mean(),
        "balanced": balanced_accuracy_score(rows["label"], rows["prediction"]),
        "auc": np.mean([roc_auc_score(labels == c[len("score:") :], scores[c]) for c in scores]),
        "warned": run.report["recommended"] == "source-only",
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
    print("| Task | ε | Sources alone | Adapted | Gain | Balanced accuracy | AUC | Warned |")
    print("|---" * 8 + "|")
    for epsilon in arguments.privacy:
        private = {} if epsilon == "none" else {"dp_epsilon": float(epsilon)}
        for task in arguments.tasks:
            alone, adapted = (
                pd.DataFrame(
                    measure(
                        arguments.data,
                        task,
                        private | own | {"seed": seed, "scaling": arguments.scaling},
                        arguments.validation,
                    )
                    for seed in range(first, first + arguments.seeds)
                )
                for own in (ALONE, {"encrypt": bool(private)})
            )
            gains = 100 * (adapted["accuracy"] - alone["accuracy"])
            cells = [
                *(f"{one['accuracy'].mean():.3f}" for one in (alone, adapted)),
                f"{gains.mean():+.1f} ± {gains.sem():.1f}",
                *(f"{alone[n].mean():.3f} to {adapted[n].mean():.3f}" for n in ("balanced", "auc")),
                f"{adapted['warned'].sum()} of {len(adapted)}",
            ]
            print(f"| {task} | {epsilon} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
