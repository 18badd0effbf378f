"""Whether a model's scores tell that one patient was in the file, at ε = 1.

python benchmarks/neighbours.py [--runs 100]

One file has the patient as its first row. The other lacks that row and has a further last one.
The attacker knows both files and the seed, and so which rows each file puts into training.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from federations import header, show
from scipy import special, stats

import secure_dbfed
from secure_dbfed.data.hashing import row_hashes
from secure_dbfed.data.partitions import TRAINING, Split
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.migrations.splits import held_out

ROWS, LETTERS = 10_000, tuple("abcdefghij")


def chance_of(rows):
    return np.where(rows["c0"] < "f", 0.65, 0.35)


def population():
    generator = np.random.default_rng(1)
    rows = pd.DataFrame({f"c{n}": generator.choice(LETTERS, ROWS + 1) for n in range(20)})
    rows["sex"] = generator.choice(["F", "M"], len(rows))
    rows["y"] = np.where(generator.random(len(rows)) < chance_of(rows), "yes", "no")
    values = {name: tuple(sorted(set(rows[name]))) for name in rows}
    columns = tuple(Column(name=n, type="category", categories=own) for n, own in values.items())
    return rows, Schema(public=True, target="y", sensitive=("sex",), columns=columns)


def fits(run, rows):
    """How far the model leans towards each row's own label, beyond what is true of everybody."""
    logits = pd.Series(special.logit(np.asarray(run.predict_proba(rows))[:, 1]))
    logits -= logits.groupby(chance_of(rows)).transform("mean")
    return (((rows["y"] == "yes") - chance_of(rows)) * logits / logits.std()).to_numpy()


def trained_on(rows, first):
    """Marks among all `rows`, for the file that begins at row `first`."""
    keys = row_hashes(read_table(rows[first : first + ROWS], ReadOptions()))
    parts = Split(clients=1, alpha=None, seed=0).parts(keys, holds_out=True)
    return np.pad(1.0 * (parts == TRAINING), (first, 1 - first))


def least_epsilon(hits, alarms, runs, risk=0.025):
    """With 95% confidence, by Clopper and Pearson's intervals."""
    fewest = np.nan_to_num(stats.beta.ppf(risk, hits, runs - hits + 1))
    most = np.nan_to_num(stats.beta.isf(risk, alarms + 1, runs - alarms), nan=1.0)
    return np.log(max(1.0, fewest / most, (1 - most) / (1 - fewest)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="on each file")
    runs = parser.parse_args().runs
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    rows, schema = population()
    found = [[], []]
    for first in (0, 1):
        for _ in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                (declared := Path(folder, "schema.toml")).write_text(schema.to_toml())
                settings, own = {"schema": declared, "dp_epsilon": 1}, rows[first : first + ROWS]
                run = secure_dbfed.train(settings, data=own, out=Path(folder, "run"))
                found[first].append(fits(run, rows))
    by_position = 1.0 - held_out(np.zeros(ROWS, int), np.random.default_rng(0), None, None)
    attacks = {
        "Rows that the split moves": trained_on(rows, 0) - trained_on(rows, 1),
        "Rows that a split by position would move": np.diff(by_position, prepend=0, append=0),
    }
    header("The attacker looks at", "Rows", "Found with the patient", "False alarms", "ε at least")
    for title, signs in attacks.items():
        evidence = np.array(found) @ signs
        hits, alarms = (evidence > np.median(evidence)).sum(1)
        said = f"{hits} of {runs}", f"{alarms} of {runs}", least_epsilon(hits, alarms, runs)
        show(title, str(np.count_nonzero(signs)), *said)


if __name__ == "__main__":
    main()
