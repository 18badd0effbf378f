"""What the model card says of the model itself."""

from secure_dbfed.registry import title_of
from secure_dbfed.report.wording import Report

MOST_SITES_LISTED = 10

_NETWORKS = {
    "linear": "a linear model, which cannot learn what inputs do only together",
    "mlp": "a neural network with hidden layers",
    "cnn": "a small convolutional network",
    "custom": "a network that was passed in Python",
}


def kind(report: Report) -> str:
    name = (report.get("training") or {}).get("model")
    network = f", on {_NETWORKS.get(name, f'the network {name}')}" if name else ""
    return f"{title_of(report['method'])}{network}."


def decision(report: Report) -> str:
    if report.get("fair_target"):
        return "A fairness rule chooses the label, which need not be the likeliest class."
    if report.get("cut_off"):
        return "A cut-off on the score decides who gets the positive label."
    return "The label is the likeliest class."


def sites(report: Report) -> str:
    clients = report["data"]["clients"]
    names = [client["name"] for client in clients]
    numbered = names == [f"client-{number}" for number in range(len(names))]
    listed = ", ".join(names)
    if numbered and len(names) > MOST_SITES_LISTED:
        listed = f"{names[0]} to {names[-1]}"
    if report.get("federation"):
        return f"{listed}. Each ran on its own."
    return f"{listed}. They were simulated on one machine, which held all rows."


def group_title(report: Report) -> str:
    """Codes such as 0 and 1 mean nothing without their column."""
    columns = " and ".join(report["data"]["sensitive"])
    return f"Group by {columns}" if columns else "Group"
