"""Small sweeps, and made-up run reports for the arithmetic on them."""

import csv
import json

from secure_dbfed.fairness.sections import FairTarget, Group
from secure_dbfed.store.report import PrivacyReport, TrainingReport
from secure_dbfed.sweeps.report.sections import SweptRun, Validation
from tests.cli.calling import training
from tests.folders import private


def command(folder, *options, rows=None):
    """A quick sweep into folder/sweep, on a file that is written to `folder`."""
    return ["sweep", *training(folder, rows)[1:], "--out", folder / "sweep", *options]


def repeated(option, *values):
    return [word for value in values for word in (option, value)]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def ledgers(sweep):
    return {path: path.read_bytes() for path in private(sweep).glob("runs/*/ledger/*.json")}


def made_up_run(name, *, method="dbfed", epsilon=None, max_gap=None, seed=0, **figures):
    """`test` and `validation` are (accuracy, gap), and `groups` are accuracies."""

    def scores(accuracy, gap):
        names = ("demographic_parity_gap", "equal_opportunity_gap", "equalized_odds_gap")
        return {"accuracy": accuracy, "fairness": dict.fromkeys(names, gap)}

    target = {"criterion": "demographic-parity", "max_gap": max_gap, "verdict": "met"}
    return SweptRun.model_construct(
        name=name,
        method=method,
        privacy=epsilon and PrivacyReport.model_construct(requested_epsilon=epsilon),
        fair_target=max_gap
        and FairTarget.model_construct(**target, one_class=figures.get("one_class")),
        one_class=figures.get("one_class"),
        unmeasured_groups={"demographic_parity_gap": figures.get("left_out", [])},
        test_count_noise=figures.get("interval") and 5.0,
        intervals={"accuracy": figures.get("interval")},
        training=TrainingReport.model_construct(seed=seed),
        **scores(*figures.get("test", (0.8, 0.1))),
        groups=[
            Group.model_construct(name=f"group-{i}", rows=0 if own is None else 9, accuracy=own)
            for i, own in enumerate(figures.get("groups", (0.8, 0.8)))
        ],
        validation=Validation(
            **scores(*figures.get("validation", (0.8, 0.1))),
            trivial=figures.get("trivial", False),
            groups_without_rows=figures.get("absent", []),
        ),
    )
