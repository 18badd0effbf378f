"""The words and number formats that every kind of report shares."""

import math
from typing import Any, NamedTuple

Report = dict[str, Any]

METHODS = {"dbfed": "DBFed", "fedavg": "FedAvg", "fairfed": "FairFed", "local": "Local"}


class Metric(NamedTuple):
    title: str
    digits: int = 3
    best: str = "lower, 0"


METRICS = {
    "accuracy": Metric("Accuracy", best="higher, 1"),
    "demographic_parity_gap": Metric("Demographic parity gap"),
    "equal_opportunity_gap": Metric("Equal opportunity gap"),
    "equalized_odds_gap": Metric("Equalised odds gap"),
    "skewed_error_ratio": Metric("Skewed error ratio", 2, "lower, 1"),
    "equal_opportunity_variance": Metric("Equal opportunity variance", 4),
    "demographic_parity_variance": Metric("Demographic parity variance", 4),
    "bias_amplification": Metric("Bias amplification"),
}


def figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def metric_value(report: Report, name: str) -> float | None:
    value: float | None = report["accuracy"] if name == "accuracy" else report["fairness"][name]
    return value


def uncertainty(report: Report, name: str) -> str:
    digits = METRICS[name].digits
    if report.get("spread"):
        return "± " + figure(report["spread"][name], digits)
    ends = report["intervals"][name]
    return " to ".join(figure(end, digits) for end in ends) if ends else "n/a"


def uncertainty_title(report: Report) -> str:
    return "Spread of clients" if report.get("spread") else "95% interval"


def epsilon_text(epsilon: float) -> str:
    """Rounded up, since a smaller ε would be a stronger claim than was earned."""
    digits = 2 if epsilon >= 0.1 else 4
    return f"{math.ceil(round(epsilon * 10**digits, 9)) / 10**digits:.{digits}f}"


def setting(report: Report) -> str:
    data = report["data"]
    task = f": {data['target']} by {' and '.join(data['sensitive'])}" if data["target"] else ""
    return (
        f"{METHODS[report['method']]} on {data['name']}{task}. {len(data['clients'])} client(s), "
        f"{data['training_rows']:,} training rows, {data['test_rows']:,} test rows."
    )


def gap_meaning(report: Report) -> str:
    if len(report["classes"]) == 2:
        subject = f"{report['positive_label']!r}"
    else:
        subject = "a class (the worst class is shown)"
    return (
        f"A gap is the highest group's rate minus the lowest's. Parity compares how often {subject} "
        "is predicted, opportunity how often it is found where true, and odds also how often it "
        "is predicted wrongly. 'True labels' is what a perfect predictor would score."
    )


def privacy_meaning(privacy: Report | None) -> str:
    if privacy is None:
        return (
            "No differential privacy: the model and the clients' updates can reveal training rows. "
            "Add --dp-epsilon 8 to bound that."
        )
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    caught = min(1.0, math.exp(epsilon) * 0.01 + delta, 1 - math.exp(-epsilon) * (0.99 - delta))
    example = (
        f"A test for one record that wrongly accuses 1% of outsiders catches at most "
        f"{math.ceil(caught * 100)}% of members."
        if caught < 0.95
        else "At this size that is a loose worst-case bound; near ε = 1 it is a strong one."
    )
    return (
        f"ε = {epsilon_text(epsilon)}, δ = {delta:.2g} for each client over the whole run (lower is "
        "more private). Adding or removing one training record changes the chance of anything "
        f"that a client sends by a factor of at most e^ε ≈ {math.exp(epsilon):,.5g}, plus δ. {example}"
    )
