"""Fairness targets on the test rows, with five sites and no sensitive column at prediction.

python benchmarks/fair_targets.py
python benchmarks/fair_targets.py acs utkface --data FOLDER
python benchmarks/fair_targets.py varied
"""

import argparse
import logging
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import exact_report
from scipy.special import softmax

PARITY = {"fair": "demographic-parity", "max_gap": 0.01}
FACES = {"dataset": "utkface", "pretrained": True, "freeze_backbone": True}
CENSUS = {"target": "high", "sensitive": ["SEX", "RAC1P"]}
ADULT = {
    "parity-shared": PARITY | {"dp_epsilon": 8, "encrypt": True, "noise": "shared"},
    "parity-epsilon-1": PARITY | {"dp_epsilon": 1},
    "known-group": PARITY | {"dp_epsilon": 8, "known_group": True},
    "ratio": {"min_ratio": 0.8, "dp_epsilon": 3},
    "group-recall": {"min_group_recall": 0.8, "dp_epsilon": 3},
    "equalized-odds": {"fair": "equalized-odds", "dp_epsilon": 8},
    "odds-known-group": {"fair": "equalized-odds", "dp_epsilon": 8, "known_group": True},
}
OTHERS = {
    "acs": CENSUS | PARITY | {"max_gap": 0.05, "dp_epsilon": 8},
    "utkface": FACES | PARITY | {"max_gap": 0.05, "dp_epsilon": 8},
}
TARGETS = [
    {"fair": "demographic-parity", "max_gap": 0.02},
    {"fair": "equal-opportunity", "max_gap": 0.03},
    {"fair": "equalized-odds", "max_gap": 0.05},
    {"min_ratio": 0.8},
    {"min_group_recall": 0.8},
]
VARIED_RUNS, VARIED_TEST_ROWS = 30, 30_000


def figures(target):
    """The accuracy and the target's metric, without the rule and with it."""
    stages = target["before"], target["after"]
    found = [x for one in stages for x in (one["accuracy"], one["fairness"][target["metric"]])]
    return np.array([*found, target["perfectly_fair"]], float)


def real(name, folder, seeds):
    settings = (ADULT | OTHERS)[name]
    if name == "utkface":
        settings = settings | {"data": folder / name}
    elif name == "acs":
        settings = settings | {"data": folder / "acs/income_train.csv"}
        settings["test"] = folder / "acs/income_test.csv"
    runs = [exact_report(settings | {"seed": seed})["fair_target"] for seed in range(seeds)]
    each = np.array([figures(target) for target in runs])
    mean, verdicts = each.mean(0), Counter(target["verdict"] for target in runs)
    print(
        f"| {name} | {mean[0]:.4f} / {mean[1]:.4f} | {mean[2]:.4f} / {mean[3]:.4f} "
        f"| {each[:, 2].min():.4f} | {each[:, 3].min():.4f} to {each[:, 3].max():.4f} "
        f"| {mean[4]:.3f} | {', '.join(f'{n} {one}' for one, n in verdicts.items())} |",
        flush=True,
    )


def made_up(seed):
    """Tables whose groups differ much or not at all, and show in the inputs or do not."""
    generator = np.random.default_rng(seed)
    pick = lambda *options: options[generator.integers(len(options))]  # noqa: E731
    rows, classes, count = pick(1500, 4000, 12_000), pick(2, 2, 3), pick(2, 2, 3, 5)
    hint, lean, rarity = pick(0, 0.4, 1.5), pick(0, 0.5, 1.5), pick(0, 0, 3)
    size = rows + VARIED_TEST_ROWS
    groups = generator.choice(count, size, p=generator.dirichlet(np.full(count, 3)))
    inputs = generator.normal(size=(size, 5))
    inputs[:, :2] += hint * generator.normal(size=(count, 2))[groups]
    inputs[:, 2] += lean / 2 * generator.normal(size=count)[groups]
    logits = 0.7 * inputs @ generator.normal(size=(5, classes)) - rarity * np.eye(classes)[1]
    logits += lean / 2 * generator.normal(size=(count, classes))[groups]
    labels = (softmax(logits, 1).cumsum(1) < generator.random((size, 1))).sum(1)
    table = pd.DataFrame(inputs.round(pick(0, 2, 2)), columns=list("abcde"))
    table = table.assign(label=labels, group=[f"g{group}" for group in groups])
    settings = TARGETS[seed % len(TARGETS)] | pick({}, {"dp_epsilon": 8}, {"dp_epsilon": 2})
    settings |= {"clients": pick(2, 5), "partition": pick("iid", "dirichlet:1")}
    settings |= {"known_group": pick(False, False, False, True), "seed": seed}
    settings |= {"target": "label", "sensitive": "group", "positive_label": "1"}
    if rarity and "min_group_recall" not in settings:
        settings["select_share"] = 0.1
    return settings, {"data": table[:rows], "test": table[rows:]}


def varied():
    """A rule has done harm if its metric got worse by more than half of its interval's width."""
    print("| Run | Rows | ε | Metric | Without the rule | With it | Rule |\n" + "|---" * 7 + "|")
    outcomes = Counter()
    for seed in range(VARIED_RUNS):
        settings, rows = made_up(seed)
        target = exact_report(settings, **rows)["fair_target"]
        found, (low, high) = figures(target), target["interval"]
        worse = (found[3] - found[1]) * (-1 if target["max_gap"] is None else 1)
        outcome = target["fit"]["not_applied"] or "better"
        if target["applied"] and not worse < 0:
            outcome = "worse within the noise" if worse <= (high - low) / 2 else "WORSE"
        outcomes[outcome] += 1
        print(
            f"| {seed} | {len(rows['data']):,} | {settings.get('dp_epsilon', 'none')} "
            f"| {target['metric']} | {found[0]:.3f} / {found[1]:.3f} "
            f"| {found[2]:.3f} / {found[3]:.3f} | {outcome} |",
            flush=True,
        )
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*ADULT, *OTHERS, "varied"]
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}; default: those on Adult")
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    names = arguments.cases or list(ADULT)
    if unknown := set(names) - set(known):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if set(names) & set(OTHERS) and arguments.data is None:
        parser.error("acs and utkface need --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    if cases := [name for name in names if name != "varied"]:
        print("| Case | Before | After | Lowest accuracy | Range | If fair | Verdicts |")
        print("|---" * 7 + "|")
    for name in cases:
        real(name, arguments.data, arguments.seeds)
    if "varied" in names:
        varied()


if __name__ == "__main__":
    main()
