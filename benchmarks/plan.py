"""What `plan` foretells of real runs: the groups that are measured, and the lifetime count.

python benchmarks/plan.py --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
from accuracy import bank, heart

import secure_dbfed
from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema

LIFETIME = {"lifetime_epsilon": 20}


def tables(folder, scratch):
    """Each with a declared schema, its sites' rows, and its test file if it has one."""
    schema = Schema.read(adult.SCHEMA).model_copy(update={"sensitive": ("race", "sex")})
    read = {"names": schema.names, "skipinitialspace": True}
    frame, test = pd.read_csv(adult.TRAIN, **read), pd.read_csv(adult.TEST, skiprows=1, **read)
    test["income"] = test["income"].str.removesuffix(".")
    yield "Adult", schema, [frame[first::5] for first in range(5)], test
    for name, (frame, settings) in {"Bank": bank(folder), "Heart": heart(folder)}.items():
        places = frame.pop("hospital") if name == "Heart" else frame.index % 5
        sites = [own for _, own in frame.groupby(pd.Series(places).to_numpy())]
        roles = {"target": settings["target"], "sensitive": settings["sensitive"]}
        brief = roles | {"rounds": 1, "site_checks": False}
        run = secure_dbfed.train(brief, data=sites, out=scratch / name)
        schema = Schema.read(run.path / "schema.toml").model_copy(update={"public": True})
        yield name, schema, sites, None


def compare(name, schema, sites, test, scratch, runs):
    (path := scratch / f"{name}.toml").write_text(schema.to_toml())
    everyone = pd.concat(sites)
    shares = {
        column: everyone[column].astype(str).value_counts(normalize=True).round(3).to_dict()
        for column in schema.roles
    }
    planned = secure_dbfed.plan(
        {"schema": path} | LIFETIME,
        rows=[len(own) for own in sites],
        test_rows=None if test is None else len(test),
        shares=shares,
        out=scratch / f"{name}-plan",
    )
    for option in planned["options"]:
        verdicts, counts = Counter(), []
        for seed in range(runs):
            out = scratch / f"{name}-{option['epsilon']}-{seed}"
            settings = {"schema": path, "dp_epsilon": option["epsilon"], "seed": seed}
            settings |= LIFETIME | {"budget": f"{out}.json"}
            report = secure_dbfed.train(settings, data=sites, test=test, out=out).report
            counts.append(report["privacy"]["lifetime"]["counted_epsilon"])
            for told, real in zip(option["groups"], report["groups"], strict=True):
                errors = real["true_positive_rate"], real["false_positive_rate"]
                shown = real["selection_rate"] is not None, None not in errors
                for word, is_shown in zip(("selection_rate", "error_rates"), shown, strict=True):
                    is_right = (told[word] == "yes") == is_shown
                    is_open = told[word] == "uncertain"
                    verdicts["uncertain" if is_open else "right" if is_right else "wrong"] += 1
        print(
            f"{name}, ε = {option['epsilon']:g}: {dict(verdicts)}. Lifetime count "
            f"{option['lifetime']['counted_epsilon']:.4f}, really {min(counts):.4f} to "
            f"{max(counts):.4f}. Expected loss of AUC {option['loss']['auc']:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for table in tables(arguments.data, Path(scratch)):
            compare(*table, Path(scratch), arguments.runs)
