"""Small made-up domains."""

import numpy as np
import pandas as pd

import secure_dbfed
from secure_dbfed.workflows.adapt.config import adapt_config
from secure_dbfed.workflows.adapt.loading import load_domains

BRIEF = {"target": "outcome", "rounds": 8, "batch_size": 32, "device": "cpu"}


def clinic(rows=120, seed=0, offset=0.0):
    """Four readings tell the outcome. Another clinic's instruments add an offset to each."""
    generator = np.random.default_rng(seed)
    ill = generator.random(rows) < 0.5
    readings = generator.normal(0, 0.7, (rows, 4)) + 2 * ill[:, None] + offset
    frame = pd.DataFrame(readings.round(2), columns=list("abcd"))
    frame["instrument"] = (generator.normal(0, 0.3, rows) + offset).round(2)
    frame["ward"] = generator.choice(["east", "west"], rows)
    frame["sex"] = generator.choice(["F", "M"], rows)
    return frame.assign(outcome=np.where(ill, "ill", "well"))


def elsewhere(rows=120, seed=1):
    return clinic(rows, seed, offset=1.5)


def adapted(out, source=None, target=None, **settings):
    source, target = (
        clinic() if source is None else source,
        elsewhere() if target is None else target,
    )
    return secure_dbfed.adapt(BRIEF | settings, source=source, target_domain=target, out=out)


def prepared(source, target, /, **settings):
    return load_domains(adapt_config(BRIEF | settings), source, target)[1]


def adapting(folder, source=None, target=None):
    """A quick adapt command, on files that are written to `folder`."""
    (clinic() if source is None else source).to_csv(folder / "old.csv", index=False)
    (elsewhere() if target is None else target).to_csv(folder / "new.csv", index=False)
    files = ["--source", folder / "old.csv", "--target-domain", folder / "new.csv"]
    return ["adapt", *files, "--target", "outcome", "--rounds", 8, "--out", folder / "run"]
