"""The additive model: its accuracy, its place as a default, its bands, and a raise in income.

python benchmarks/additive.py adult bands raise
python benchmarks/additive.py tables --data FOLDER

`tables` reads no test row: a fifth of each set's training rows stands in for them.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import exact_report
from defaults import SETS, validate
from federations import header, show

import secure_dbfed

ADULT = {
    "ε=8": {"dp_epsilon": 8},
    "ε=1": {"dp_epsilon": 1},
    "ε=0.2": {"dp_epsilon": 0.2},
    "ε=1, 50 sites, shared noise": {
        "dp_epsilon": 1,
        "clients": 50,
        "noise": "shared",
        "encrypt": True,
    },
}
# Any setting of Adam's asks for a network, which then has its own defaults.
NETWORK = {"lr_schedule": "linear"}
CURVES = {
    "slope": lambda z: 0.8 * z,
    "wave": lambda z: 0.7 * np.sin(1.5 * z),
    "bowl": lambda z: 0.25 * z**2,
    "kink": lambda z: -0.9 * z.clip(0),
    "nothing": lambda z: 0 * z,
}
WARDS = {"a": -0.6, "b": 0.0, "c": 0.3, "d": 0.9}


def normals(generator, rows, columns, correlation):
    common, own = generator.normal(size=(rows, 1)), generator.normal(size=(rows, columns))
    return correlation**0.5 * common + (1 - correlation) ** 0.5 * own


def money(folder):
    """A dozen long-tailed amounts that go together."""
    generator = np.random.default_rng(0)
    z = normals(generator, 20_000, 12, 0.5)
    frame = pd.DataFrame(np.exp(7 + 1.3 * z).round()).add_prefix("amount")
    risk = z @ [0.8, -0.6, 0.5, 0.4, -0.3, 0.3, 0.2, 0, 0, -0.2, 0.1, 0.4] + 0.3 * abs(z[:, 7])
    frame["y"] = generator.logistic(size=len(z)) < risk - 1.2
    return frame.assign(g=generator.choice(["a", "b"], len(z))), {"target": "y", "sensitive": "g"}


def mostly_zeros(folder):
    """Two ordinary amounts that few people have. An effect for each exact one would be noise."""
    generator = np.random.default_rng(0)
    z, has = normals(generator, 20_000, 4, 0.3), generator.random((20_000, 4)) < [0.15, 0.15, 1, 1]
    frame = pd.DataFrame(np.exp(7 + 1.3 * z).round() * has).add_prefix("amount")
    frame["y"] = generator.logistic(size=len(z)) < (z + 1) * has @ [1.0, -0.8, 0.4, 0.3] - 1.5
    return frame.assign(g=generator.choice(["a", "b"], len(z))), {"target": "y", "sensitive": "g"}


def adult(arguments):
    header("Adult", "Accuracy", "Lowest", "AUC", "Parity gap", "Sums")
    for name, settings in ADULT.items():
        reports = [exact_report(settings | {"seed": seed}) for seed in range(arguments.runs)]
        accuracy = [report["accuracy"] for report in reports]
        auc = np.mean([report["scores"]["auc"] for report in reports])
        gap = np.mean([report["fairness"]["demographic_parity_gap"] for report in reports])
        figures = (f"{one:.4f}" for one in (np.mean(accuracy), min(accuracy), auc, gap))
        show(name, *figures, str(reports[0]["training"]["sums"]))


def tables(arguments):
    header("AUC", "ε", "Network", "Its AUC", "Default, or additive", "Its AUC")
    sets = {name: load for name, load in SETS.items() if name != "interactions"}
    sets |= {"money": money, "zeros": mostly_zeros}
    for name in arguments.sets or sets:
        frame, columns = sets[name](arguments.data)
        columns.pop("partition", None)
        splits = range(arguments.runs * (1 + (name == "heart")))
        for epsilon in (8, 1, None):
            cells = []
            for model in (NETWORK, {} if epsilon else {"model": "additive"}):
                settings = columns | model | {"dp_epsilon": epsilon}
                each = splits if epsilon or len(frame) < 5000 else [0]
                reports = [validate(name, frame, settings, split) for split in each]
                cells += [reports[0]["training"]["model"]]
                cells.append(f"{np.mean([report['scores']['auc'] for report in reports]):.4f}")
            show(name, str(epsilon or "none"), *cells)


def coverage(rows, correlation, intercept, epsilon, seed):
    """The share of points at which the band holds the true curve, and the band's usual width."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(normals(generator, rows, len(CURVES), correlation), columns=list(CURVES))
    frame["ward"] = generator.choice(list(WARDS), rows, p=[0.5, 0.3, 0.15, 0.05])
    truths = CURVES | {"ward": lambda names: names.map(WARDS)}
    means = {name: truth(frame[name]).mean() for name, truth in truths.items()}
    risk = sum(truth(frame[name]) - means[name] for name, truth in truths.items())
    frame["y"] = generator.logistic(size=rows) < risk + intercept
    frame["g"] = generator.choice(["a", "b"], rows)
    settings = {"target": "y", "sensitive": "g", "model": "additive", "dp_epsilon": epsilon}
    with tempfile.TemporaryDirectory() as folder:
        run = secure_dbfed.train(settings, data=frame, out=Path(folder, "run"))
        effects = pd.read_csv(run.path / "effects.csv").query("value != '(missing)'")
    inside, widths = [], []
    for name, truth in truths.items():
        own = effects[(effects.column == name) & (effects.value != "(other)")]
        true = truth(own.value if name == "ward" else own.value.astype(float)) - means[name]
        inside += [*((own.low <= true) & (true <= own.high))]
        widths += [*(own.high - own.low)]
    return np.mean(inside), np.median(widths)


def bands(arguments):
    header("Rows", "Correlation", "Outcome", "ε", "Points covered", "Median width")
    cases = [(20_000, 0, -0.5), (20_000, 0.7, -0.5), (20_000, 0, -3.5), (2000, 0.3, -0.5)]
    for rows, correlation, intercept in cases:
        for epsilon in (None, 8, 1):
            case = rows, correlation, intercept, epsilon
            covered, width = np.mean([coverage(*case, seed) for seed in range(arguments.runs)], 0)
            facts = f"{rows:,}", str(correlation), "rare" if intercept < -3 else "common"
            show(*facts, str(epsilon or "none"), f"{covered:.3f}", f"{width:.2f}")


def loans(generator, rows):
    income, debt = generator.lognormal(4.4, 0.6, rows).round(), generator.normal(38, 10, rows)
    frame = pd.DataFrame({"income": income, "dti": debt.round()})
    frame["sex"] = generator.choice(["F", "M"], rows)
    frame.loc[frame.sex == "F", "income"] = (0.8 * income[frame.sex == "F"]).round()
    merit = 1.3 + 0.7 * np.log(frame.income / 80) - (frame.dti - 38) / 6
    return frame.assign(approved=(generator.logistic(size=rows) < merit).astype(int))


def a_raise(arguments):
    header("At ε=3, a raise of 10% lowers", "Scores", "Decisions")
    generator, monotone = np.random.default_rng(0), {"monotone": {"income": "up"}}
    rows = pd.read_csv(arguments.loans) if arguments.loans else loans(generator, 15_000)
    variants = {"a network": NETWORK, "default": {}, "--monotone": monotone}
    variants["--monotone --fair"] = monotone | {"fair": "demographic-parity", "max_gap": 0.01}
    for name, settings in variants.items():
        lowered = []
        for seed in range(arguments.runs):
            settings |= {"target": "approved", "sensitive": "sex", "dp_epsilon": 3, "seed": seed}
            with tempfile.TemporaryDirectory() as folder:
                run = secure_dbfed.train(settings, data=rows, out=Path(folder, "run"))
                both = rows, rows.assign(income=1.1 * rows.income)
                before, after = ((run.predict_proba(f)[:, 1], run.predict(f)) for f in both)
            lowered.append((np.array(after) < np.array(before)).mean(1))
        show(name, *(f"{share:.2%}" for share in np.mean(lowered, 0)))


def main():
    parts = {"adult": adult, "tables": tables, "bands": bands, "raise": a_raise}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--sets", nargs="+", help="For tables. Default: all.")
    parser.add_argument("--loans", type=Path, help="For raise. Default: a made-up lender.")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
