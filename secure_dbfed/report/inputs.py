"""What a model card says of inputs that are, or stand in for, protected attributes."""

from secure_dbfed.errors import quoted
from secure_dbfed.fairness.proxies import LEAST_STRENGTH
from secure_dbfed.report.blocks import Blocks, Column, Heading, Note, Table, Text, word_columns
from secure_dbfed.store.report import RunReport


def inputs_and_groups(report: RunReport) -> Blocks:
    protected = [one for one in report.card.inputs or () if one.resembles]
    if not (protected or report.proxies_sought):
        return
    yield Heading("Inputs and groups")
    if protected:
        named = ", ".join(f"{one.name!r} ({one.resembles})" for one in protected)
        yield Text(f"By their names or categories, these inputs look protected: {named}.")
    if not report.proxies_sought:
        return
    noise = " and noise" * bool(report.privacy)
    if not report.proxies:
        yield Text(
            "No input is seen to tell a group from the others with a balanced accuracy of "
            f"{LEAST_STRENGTH:g}, beyond chance{noise}. Several inputs may do so together."
            if report.proxies is not None
            else f"The rows with a group are too few to tell any proxy from chance{noise}."
        )
        return
    rows = [[one.column, one.group, f"{one.balanced_accuracy:.2f}"] for one in report.proxies]
    yield Table([*word_columns("Proxy", "Tells apart"), Column("Balanced accuracy")], rows)
    yield Note(
        "Each of these inputs alone tells that group from the others on the training rows. "
        f"Guessing gives 0.5. The figures allow for chance{noise}, so they tend to be low, and "
        "weaker proxies may be missing. To see what leaving one out costs, run sweep with: "
        "--drop none --drop " + quoted(report.proxies[0].column)
    )
