"""Reports for tests that train nothing."""

import numpy as np

from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.report.shareable import shareable
from secure_dbfed.store.report import RunReport


def report_of(cells):
    """From each group's true negatives, false positives, false negatives and true positives."""
    names = Vocabulary(["no", "yes"], [f"g{i}" for i in range(len(cells))], 1)
    data = {"name": "rows", "target": "outcome", "sensitive": ["group"], "clients": []}
    data |= {"training_rows": 0, "test_rows": int(np.sum(cells)), "rows_left_out": 0}
    made = {"method": "fedavg", "privacy": None, "encryption": None, "data": data}
    task = {"format_version": 1, "classes": ["no", "yes"], "positive_label": "yes", "warnings": []}
    findings = assess(np.reshape(cells, (-1, 2, 2)), names)
    return findings.content() | {"notices": findings.notices} | made | task


def for_a_page(content):
    return shareable(RunReport.model_validate(content))


def shows_every_rate(content):
    rates = [
        "rows",
        "accuracy",
        "base_rate",
        "selection_rate",
        "true_positive_rate",
        "false_positive_rate",
    ]
    pairs = zip(for_a_page(content).groups, content["groups"], strict=True)
    return all(getattr(shown, rate) == exact[rate] for shown, exact in pairs for rate in rates)
