"""Small made-up domains."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.config.stated import adapt_settings
from secure_dbfed.federation import session
from secure_dbfed.runs.kinds import kind_of
from secure_dbfed.runs.sources import Supplied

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
    config = TrainConfig(**adapt_settings(BRIEF | settings))
    return kind_of(config).load(config, Supplied(source, target))[1]


def adapting(folder, source=None, target=None):
    """A quick adapt command, on files that are written to `folder`."""
    (clinic() if source is None else source).to_csv(folder / "old.csv", index=False)
    (elsewhere() if target is None else target).to_csv(folder / "new.csv", index=False)
    files = ["--source", folder / "old.csv", "--target-domain", folder / "new.csv"]
    return ["adapt", *files, "--target", "outcome", "--rounds", 8, "--out", folder / "run"]


class Sent(NamedTuple):
    site: str
    exchange: str
    round: int
    payload: dict


@contextmanager
def overheard():
    """Every message that a site sends, as it is before any encryption."""
    messages, upload_of = [], session.Session._upload

    def uploading(self, site, stage, exchange):
        upload = upload_of(self, site, stage, exchange)
        payload = {name: values.copy() for name, values in upload.arrays.items()}
        messages.append(Sent(site.name, exchange.name, self._round, payload))
        return upload

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session.Session, "_upload", uploading)
        yield messages


@contextmanager
def interrupted_in(round_):
    """After the sites have sent that round's update, and before they save it."""
    ask = session.Session.ask

    def stopping(self, turn, payload):
        if (turn.exchange, turn.round, turn.phase) == ("update", round_, "receive"):
            raise KeyboardInterrupt
        return ask(self, turn, payload)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session.Session, "ask", stopping)
        yield
