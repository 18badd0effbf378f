"""How often the cohort table's 95% intervals hold the exact figures of the files.

python benchmarks/cohort.py --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import heart
from federations import header, show
from private_schema import adult

import secure_dbfed
from secure_dbfed.data.schema import POOLED, Schema

KINDS = "count", "share", "mean", "sd", "median"


def ward(people, generator, name, most_visits=1):
    """With a long tail, a column of mostly zeros, missing cells and rare groups."""
    visits = np.minimum(generator.geometric(0.45, people), most_visits)
    visits[:: max(people // 3, 1)] = most_visits
    whose = np.repeat(np.arange(people), visits)
    rows, frailty = len(whose), generator.normal(size=people)[whose] + 0.2 * visits[whose]
    bill = generator.lognormal(7, 1, rows).round() * (generator.random(rows) < 0.3)
    table = pd.DataFrame(
        {
            "patient": [f"{name}-{n}" for n in whose],
            "age": (60 + 10 * frailty + generator.normal(0, 6, rows)).clip(18, 104).round(),
            "lactate": generator.lognormal(0.4 + 0.3 * frailty, 0.5).round(2),
            "bill": bill,
            "ward": generator.choice(["a", "b", "c", "d"], rows, p=[0.6, 0.3, 0.09, 0.01]),
            "sex": generator.choice(["F", "M"], people)[whose],
            "died": np.where(frailty + generator.logistic(size=rows) > 1.7, "yes", "no"),
        }
    )
    table.loc[generator.random(rows) < 0.15, "lactate"] = np.nan
    return table if most_visits > 1 else table.drop(columns="patient")


def wards(*sizes, visits=1):
    def make(folder, generator):
        sites = {f"site-{n}": ward(size, generator, n, visits) for n, size in enumerate(sizes)}
        person = {"person": "patient"} if visits > 1 else {}
        return sites, {"target": "died", "sensitive": "sex", "positive_label": "yes", **person}

    return make


def heart_by_site(folder, generator):
    frame, columns = heart(folder)
    sites = {name: rows.drop(columns="hospital") for name, rows in frame.groupby("hospital")}
    return sites, {name: columns[name] for name in ("target", "sensitive")}


def adult_in_five(folder, generator):
    frame, columns = adult(folder)
    frame = frame.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
    return {f"site-{n}": frame[n::5] for n in range(5)}, columns


CASES = {
    "equal": ("Three sites of 2,500", wards(2500, 2500, 2500)),
    "unequal": ("Sites of 3,000, 300, 100 and 40", wards(3000, 300, 100, 40)),
    "people": ("2,000, 600 and 150 people, up to 40 rows each", wards(2000, 600, 150, visits=40)),
    "heart": ("Heart by hospital", heart_by_site),
    "adult": ("Adult at five sites", adult_in_five),
}


def text(cell):
    return f"{cell:g}" if isinstance(cell, float) else str(cell)


def exact_and_reported(sites, schema, cohorts):
    """For each figure: its kind, its value by pandas, and what the report has."""
    rows = pd.concat(sites.values(), ignore_index=True)
    each = rows.groupby(schema.person)[schema.target].transform("size") if schema.person else 1
    rows = rows.assign(weight=1 / each)
    for cohort in cohorts:
        own = rows
        if cohort["outcome"] is not None:
            own = rows[rows[schema.target].map(text) == cohort["outcome"]]
        yield "count", (size := own["weight"].sum()), cohort["size"]
        for summary in cohort["columns"]:
            column, weights = schema.column(summary["name"]), own["weight"].to_numpy()
            texts = own[column.name].map(text, na_action="ignore")
            is_missing = (texts.isna() | texts.isin([*schema.missing, *column.missing])).to_numpy()
            texts = texts.where(texts.isin(column.categories or ()), POOLED)
            for level in (summary["missing"], *summary["levels"]):
                is_level = (texts == level["value"]) & ~is_missing
                count = weights[is_missing if level["value"] is None else is_level].sum()
                yield "count", count, level["count"]
                yield "share", count / size, level["share"]
            if not summary["levels"]:
                values = own[column.name][~is_missing].to_numpy(float)
                for kind, value in moments(values, weights[~is_missing]).items():
                    yield kind, value, summary[kind]


def moments(values, weights):
    mean, total, order = np.average(values, weights=weights), weights.sum(), values.argsort()
    middles = np.searchsorted(weights[order].cumsum(), total / 2 + np.array([-1e-9, 1e-9]))
    sd = np.sqrt(weights @ (values - mean) ** 2 / (total - 1))
    return {"mean": mean, "sd": sd, "median": values[order][middles].mean()}


def measure(make, folder, epsilon, runs):
    found = Counter()
    for seed in range(runs):
        sites, columns = make(folder, np.random.default_rng(seed))
        with tempfile.TemporaryDirectory() as scratch:
            settings = columns | {"dp_epsilon": epsilon}
            result = secure_dbfed.describe(settings, data=sites, out=Path(scratch, "run"))
            schema = Schema.read(result.schema)
        for kind, exact, estimate in exact_and_reported(sites, schema, result.report["cohort"]):
            found["figures"] += 1
            if estimate:
                low, high = estimate["interval"]
                found[kind] += 1
                found[f"{kind} held"] += bool(low - 1e-9 <= exact <= high + 1e-9)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Default: {', '.join(CASES)}.")
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3, 8])
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    header("Files", "ε", "Shown", "All", *KINDS)
    for title, make in map(CASES.get, arguments.cases or CASES):
        for epsilon in arguments.epsilon:
            found = measure(make, arguments.data, epsilon, arguments.runs)
            shown = sum(found[kind] for kind in KINDS)
            shares = [(shown, found["figures"]), (sum(found[f"{k} held"] for k in KINDS), shown)]
            shares += [(found[f"{kind} held"], found[kind]) for kind in KINDS]
            cells = (f"{part / whole:.0%}" if whole else "none" for part, whole in shares)
            show(title, f"{epsilon:g}", *cells)


if __name__ == "__main__":
    main()
