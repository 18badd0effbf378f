"""What a page says of a validation: which rows it used, and whether their inputs have drifted."""

from collections.abc import Iterator
from dataclasses import replace

from secure_dbfed.errors import listing
from secure_dbfed.fairness.drift import LEAST_DRIFT
from secure_dbfed.report.blocks import (
    Blocks,
    Cell,
    Folded,
    Heading,
    Note,
    PageOnly,
    Table,
    Tone,
    Verdict,
)
from secure_dbfed.report.sites import MOST_LISTED
from secure_dbfed.report.wording import figure, interval_text
from secure_dbfed.store.report import RunReport, TestedOn

_OF_ONE_PART = " A person with rows on both sides is trained on, and their other rows are left out."
_ROWS_ARE = {
    "outside": "All rows of {}, which took no part in the training.",
    "held-out": "The rows that {} held out in training, on which the model was tested before.",
    "new": "Another file of {}, where the model was trained.",
    "unchecked": "All rows of {}, where the model was trained, perhaps on these very rows.",
    "none": "No rows of {}, since all were trained on.",
}


def validation_verdicts(report: RunReport, *, with_auc: bool = True) -> Iterator[Verdict]:
    if found := report.tested_on:
        rows = _of_rows(report, found)
        yield _with_auc(rows, report) if with_auc else rows
        yield _of_drift(found)


def _of_rows(report: RunReport, found: TestedOn) -> Verdict:
    if found.kind in ("file", "validation"):
        return _of_existing(found)
    if found.kind == "site":
        headline = f"On the site {found.site!r}, which was left out of training"
        detail = "All test figures are that one site's, and say little of other sites."
        if report.federation:
            detail += (
                f" The other sites see its {'noised' if report.withholds else 'exact'} counts, "
                "since it is alone in their sum. Nobody checked whether they hold the same people."
            )
    else:
        headline = f"On later rows, with {found.column} after {found.after}"
        detail = f"The model was trained on the rows up to then. {found.column!r} is no input."
    detail += _OF_ONE_PART * bool(report.data.person and not (report.federation and found.site))
    return Verdict("Validation", "neutral", headline, detail)


def _of_existing(found: TestedOn) -> Verdict:
    by_kind = {kind: [n for n, own in found.rows_are.items() if own == kind] for kind in _ROWS_ARE}
    detail = " ".join(_ROWS_ARE[k].format(listing(own, 20)) for k, own in by_kind.items() if own)
    if not (kinds := {*found.rows_are.values()} - {"none"}):
        detail = "It holds only if the model was not trained on those rows."
        return Verdict("Validation", "neutral", "Of an existing model, on another file", detail)
    if kinds == {"outside"}:
        return Verdict("Validation", "neutral", "External, at sites that did not train it", detail)
    if "unchecked" in kinds:
        return Verdict("Validation", "bad", "Not external, and perhaps on training rows", detail)
    if "outside" in kinds:
        return Verdict("Validation", "caution", "Only partly external", detail)
    return Verdict("Validation", "caution", "Not external, at sites that trained it", detail)


def _with_auc(rows: Verdict, report: RunReport) -> Verdict:
    if not ((scores := report.scores) and isinstance(scores.auc, float)):
        tone: Tone = "bad" if rows.tone == "bad" else "caution"
        return replace(rows, tone=tone, headline=f"{rows.headline}: no AUC can be given")
    ends = scores.interval("auc")
    found = f"{rows.headline}: AUC {figure(scores.auc)}" + f" ({interval_text(ends)})" * bool(ends)
    if not ends or ends[0] > 0.5:
        return replace(rows, headline=found)
    fault = "worse than chance" if ends[1] < 0.5 else "not shown to beat chance"
    return replace(rows, tone="bad", headline=f"{found}, {fault}")


def _of_drift(found: TestedOn) -> Verdict:
    if found.drifted:
        overall = (one for one in found.drift or () if one.drifted)
        each = [f"{one.column} ({one.change}, by {one.shift:.0%} of rows)" for one in overall]
        each += [f"at {site}, {', '.join(own)}" for site, own in found.drift_by_site.items()]
        detail = f"Against the training rows: {'; '.join(each[:MOST_LISTED])}."
        return Verdict("Drift", "bad", f"The inputs differ in {listing(found.drifted)}", detail)
    if not found.drift:
        detail = "The rows are too few to tell a change from noise and chance."
        if not found.has_profile:
            detail = (
                "It takes a table whose training rows were counted as these were, which "
                "--no-proxies, --method local and earlier releases do not do."
            )
        return Verdict("Drift", "caution", "Not measured", detail)
    least = max(LEAST_DRIFT, *(one.detectable for one in found.drift))
    detail = (
        f"A shift of under about {least:.0%} of the rows may go unreported, and so does a change "
        "in how the inputs go together."
    )
    if least > 3 * LEAST_DRIFT:
        return Verdict("Drift", "caution", "None is seen, but only a large one would be", detail)
    return Verdict("Drift", "neutral", "None is seen in any input", detail)


def drift_section(report: RunReport) -> Blocks:
    if not (report.tested_on and (drift := report.tested_on.drift)):
        return
    rows: list[list[str | Cell]] = [
        [
            one.column,
            Cell(
                f"{one.shift:.0%}" if one.shift else "none seen",
                one.change or "",
                bar=one.shift or None,
                tone="bad" if one.drifted else None,
            ),
            f"{one.detectable:.0%}",
        ]
        for one in drift
    ]
    table = Table(["Input", "Shift", "Could be missed below"], rows)
    note = Note(
        "The shift is the share of the test rows that would have to move to another of the "
        "column's few bins to match the training rows. Only what stands out of noise and chance "
        f"counts, so it tends to be low. From {LEAST_DRIFT:.0%} it is reported as drift."
    )
    shown = table if len(rows) <= 3 * MOST_LISTED else Folded("The shift in each input", [table])
    yield PageOnly([Heading("Drift in the inputs"), shown, note])
