"""How often the site checks name a faulty site, and how often they stop honest ones.

python benchmarks/site_checks.py faults random honest small
python benchmarks/site_checks.py real --data FOLDER
"""

import argparse
import logging
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import acs, heart

import secure_dbfed

# The checks come first and have a fixed share of the budget, so the rest may be short.
BRIEF = {"model": "linear", "rounds": 1, "calibrate": False, "proxies": False}
WARDS = {"target": "death", "positive_label": "1", "sensitive": "sex", "dp_epsilon": 3}
FAULTS = {
    "reversed outcome": ("death", lambda table: 1 - table.death),
    "other unit": ("crea", lambda table: (table.crea / 88.4).round(2)),
}


def ward(generator, rows, *, further=0, base=0.8, varied=False):
    """If `varied`, its patients, its rate of deaths and its risk factors are its own."""
    shift, weights = generator.normal(0, 0.6 * varied, 3), 1 + generator.normal(0, 0.4 * varied, 2)
    age, crea = generator.normal(size=(2, rows)) + shift[:2, None]
    risk = base + 2 * shift[2] + weights @ [0.8 * age, 0.6 * crea]
    table = {
        "age": (63 + 14 * age).clip(18, 100).round(),
        "crea": np.exp(4.7 + 0.6 * crea).round(),
        "sex": generator.choice(["F", "M"], rows),
        "death": (generator.random(rows) < 1 / (1 + np.exp(-risk))).astype(int),
    }
    for place in range(further):
        mix = generator.dirichlet([2] * 4) if varied else None
        each = generator.normal(size=rows).round(2), generator.choice([*"abcd"], rows, p=mix)
        table[f"extra{chr(97 + place)}"] = each[place % 2]
    return pd.DataFrame(table)


def stopped_at(sites, settings, unchecked=None):
    """The site and the column of each finding that stops the run. It fills in `unchecked`."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = secure_dbfed.train(BRIEF | settings, data=sites, out=Path(folder, "run"))
            if unchecked is not None:
                unchecked |= run.report["sites_unchecked"]
        except secure_dbfed.InputError as error:
            if not (found := re.findall(r"At the site '(.*?)', .*?'(.*?)'", str(error))):
                raise
            return found
    return []


def faults(runs, folder):
    tables = {"2 inputs": {}, "20 inputs": {"further": 18}, "a rare outcome": {"base": -4}}
    for kind, (column, spoil) in FAULTS.items():
        for name, shape in tables.items():
            named = alone = 0
            for seed in range(runs):
                generator = np.random.default_rng(seed)
                sites = {
                    site: ward(generator, 2500, **shape) for site in ("north", "south", "west")
                }
                sites["south"][column] = spoil(sites["south"])
                found = stopped_at(sites, WARDS)
                named, alone = named + (("south", column) in found), alone + (len(found) == 1)
            print(f"{kind}, {name}: named in {named} of {runs} runs, and alone in {alone}")


def random(runs, folder):
    stops = 0
    for seed in range(5 * runs):
        generator = np.random.default_rng(seed)
        shape = {"further": generator.choice([0, 6]), "base": generator.choice([-3, -1, 0.8])}
        stops += bool(stopped_at([ward(generator, 2500, **shape) for _ in range(3)], WARDS))
    print(f"three sites of 2,500 rows of one population: {stops} of {5 * runs} runs stopped")


def honest(runs, folder):
    stops = 0
    for seed in range(5 * runs):
        generator = np.random.default_rng(seed)
        shape = {"further": generator.choice([0, 6]), "base": generator.choice([-3, -1, 0.8])}
        sizes = generator.choice([150, 600, 2500], generator.choice([2, 3, 3, 5, 12]))
        sizes[0] = 2500
        sites = [ward(generator, rows, **shape, varied=True) for rows in sizes]
        found = stopped_at(sites, WARDS | {"dp_epsilon": [3, 3, 8, None][seed % 4]})
        stops += bool(found)
        print(f"  seed {seed}: {found}\n" * bool(found), end="")
    print(f"honest sites of 150 to 2,500 rows that differ: {stops} of {5 * runs} runs stopped")


def small(runs, folder):
    """Whether a faulty site that is too small to be named is at least not said to have passed."""
    for (kind, (column, spoil)), check in zip(FAULTS.items(), ("outcome", "values"), strict=True):
        named = hidden = 0
        for seed, rows in enumerate(np.geomspace(60, 1500, 2 * runs).astype(int)):
            generator, base = np.random.default_rng(seed), [0.8, -3][seed % 2]
            sizes = {"north": 2500, "south": rows, "west": 2500}
            sites = {name: ward(generator, size, base=base) for name, size in sizes.items()}
            sites["south"][column] = spoil(sites["south"])
            named += ("south", column) in stopped_at(sites, WARDS, unchecked := {})
            hidden += "south" in unchecked.get(check, ())
        print(f"{kind}, 60 to 1,500 rows: of {2 * runs}, {named} named and {hidden} not ruled out")


def real(runs, folder):
    sets = {"Adult, dirichlet:0.3": (None, {"partition": "dirichlet:0.3"})}
    sets |= {"ACS by area": acs(folder), "Heart": heart(folder, as_published=True)}
    for name, (frame, settings) in sets.items():
        for epsilon in (None, 3, 8):
            each = (settings | {"dp_epsilon": epsilon, "seed": seed} for seed in range(3))
            print(f"{name}, ε = {epsilon}:", [stopped_at(frame, one) or "trains" for one in each])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faults, random, honest, small, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for part in arguments.parts:
        parts[part](arguments.runs, arguments.data)
