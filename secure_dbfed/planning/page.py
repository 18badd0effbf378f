"""A plan as a page that an ethics board can sign, and as text."""

import math

from secure_dbfed.config.settings import option
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.core.units import PERSON
from secure_dbfed.planning.people import USUAL_MEANS
from secure_dbfed.planning.sections import Option, PlanReport, RowsNeeded
from secure_dbfed.report.blocks import (
    Blanks,
    Blocks,
    Bullets,
    Cell,
    Facts,
    Heading,
    Note,
    PageOnly,
    Table,
    Text,
    Tone,
)
from secure_dbfed.report.html import page
from secure_dbfed.report.protection import in_plain_words, noise_assumption
from secure_dbfed.report.wording import count_text, counted, delta_text, epsilon_text
from secure_dbfed.store.report import Section

_TONES: dict[str, Tone] = {"yes": "good", "no": "bad", "uncertain": "caution", "unknown": "neutral"}
_NOT_COVERED = (
    "the names of the columns, the settings and a declared schema",
    "other runs on the same people, whose ε adds up in the lifetime budget",
    "what many people share, such as a site's mix of groups",
    "a person who is at several sites, and is charged at each",
)


def plan_page(report: PlanReport) -> str:
    return page("Study plan", describe_plan(report.content()))


def describe_plan(content: Section) -> Blocks:
    report = PlanReport.model_validate(content)
    unit, units = ("person", "people") if report.unit == PERSON else ("row", "rows")
    sites = counted(len(report.rows), "site")
    yield Heading(f"Predicting {report.target} from {sum(report.rows):,} {units} at {sites}", 1)
    yield Text("This plan was made from a schema and the sites' sizes. No data was read.")
    yield PageOnly([_study(report, unit, units), Blanks(["Purpose"])])
    yield Heading("What each ε costs and buys")
    yield PageOnly([Text(in_plain_words(unit).replace("run added", "run adds"))])
    yield _by_epsilon(report, [(title, list(map(one, report.options))) for title, one in _ROWS])
    yield from map(Text, noise_assumption(report.options[0].releases[0].colluding_sites))
    yield Note(_of_noise(report))
    yield Note(_of_losses(report))
    yield from _lifetime(report)
    yield from _groups(report, units)
    by_row = ["a person with several rows, who is protected only row by row"] * (unit == "row")
    yield PageOnly([Heading("ε does not cover"), Bullets([*_NOT_COVERED, *by_row])])
    choices = " \u2003 ".join(f"☐ ε = {one.epsilon:g}" for one in report.options)
    approval = [
        Heading("Approval"),
        Text("One run with the schema and the settings above is approved at:"),
        Text(f"{choices} \u2003 ☐ Not approved"),
        Blanks(["Conditions", "Name and role", "Date and signature"]),
    ]
    yield PageOnly(approval, on_one_sheet=True)


def _training(one: Option) -> Cell:
    step = next(release for release in one.releases if release.what == DP_SGD)
    return Cell(f"{step.noise_multiplier:.3g}", f"{step.count:,} steps on {step.sample_rate:.0%}")


_ROWS = (
    ("δ", lambda one: delta_text(one.delta)),
    ("Model", lambda one: one.model),
    ("Noise multiplier in training", _training),
    (
        "Noise in a test count",
        lambda one: f"± {one.test_count_noise:.1f} to {one.test_count_noise_at_most:.1f}",
    ),
    ("Expected loss of AUC", lambda one: f"{one.loss.auc:.3f}"),
    ("Expected loss of accuracy", lambda one: f"{one.loss.accuracy:.3f}"),
)


def _by_epsilon(report: PlanReport, rows: list[tuple[str, list[str | Cell]]]) -> Table:
    header = ["", *(f"ε = {one.epsilon:g}" for one in report.options)]
    return Table(header, [[title, *cells] for title, cells in rows])


def _study(report: PlanReport, unit: str, units: str) -> Facts:
    stated = (option(n) + f" {v}" * (v is not True) for n, v in report.settings.items())
    return Facts(
        {
            "Date (UTC)": report.date,
            "Inputs": ", ".join(report.inputs),
            "Groups compared": " and ".join(report.sensitive),
            "Sizes of the sites": "; ".join(f"{rows:,}" for rows in report.rows),
            "Tested on": f"About {report.test_rows:,} {units}",
            "Protected": f"Each {unit}, whether trained on or tested on",
            "Settings": " ".join(stated) or "The defaults",
            "Schema fingerprint": report.schema_sha256,
        }
    )


def _of_noise(report: PlanReport) -> str:
    apart = "A run across machines has a little more noise than one in a single process."
    if report.unit != PERSON:
        return apart
    mean = f"{USUAL_MEANS[0]:g} to {USUAL_MEANS[-1]:g}, which --rows-per-person would narrow"
    if report.rows_per_person:
        mean = f"{report.rows_per_person:g}"
    return (
        f"{apart} People's several rows multiply it. This plan takes the sizes to count people, "
        f"with an average number of rows of {mean}. It allows for all having about as many, and "
        "for a few having very many."
    )


def _of_losses(report: PlanReport) -> str:
    loss = report.options[-1].loss
    shares = [*report.class_shares.items()][:6]
    mix = ", ".join(f"“{name}” ({100 * share:.3g}%)" for name, share in shares)
    return (
        f"The losses were measured on {loss.rows:,} made-up rows with this schema, against the "
        f"same model without noise, which had an AUC of {loss.auc_without_noise:.2f}. They are a "
        "guide and no promise: real rows with a weaker signal or a rarer outcome lose more. "
        f"The classes were {'given' if report.states_class_shares else 'assumed'} as {mix}."
    )


def _lifetime(report: PlanReport) -> Blocks:
    charges = [one.lifetime for one in report.options]
    rows: list[tuple[str, list[str | Cell]]] = [
        ("Counted after train", [epsilon_text(one.counted_epsilon) for one in charges]),
        ("Counted after join", [epsilon_text(one.counted_at_a_site) for one in charges]),
    ]
    if report.states_lifetime:
        fits = [Cell("yes" if c.fits else "no", tone="good" if c.fits else "bad") for c in charges]
        rows.append((f"Fits a lifetime ε of {charges[0].lifetime_epsilon:g}", [*fits]))
    else:
        rows.append(("Lifetime ε needed", [f"{one.lifetime_epsilon:g}" for one in charges]))
    yield Heading("The lifetime budget")
    yield _by_epsilon(report, rows)
    before, drafted = charges[0].counted_before, report.schema_epsilon
    yield Note(
        "A lifetime ledger allows for runs that are chosen after seeing others, so it counts a run "
        "higher than its own ε. The count also depends on the ledger's limit."
        + (f" The ledger has counted ε = {epsilon_text(before)} so far." if before else "")
        + (
            f" The counts include all that made the schema, at ε = {drafted:.3g}."
            if drafted
            else ""
        )
    )


def _groups(report: PlanReport, units: str) -> Blocks:
    def needed(rows: RowsNeeded) -> Cell:
        share = math.ceil(1000 * rows.at_most / report.test_rows) / 1000
        below = f"{share:.1%} of all" if share <= 1 else "more than all"
        return Cell(f"{rows.at_least:,} to {rows.at_most:,}", below)

    options = report.options
    yield Heading("Which groups can be measured")
    yield _by_epsilon(
        report,
        [
            (f"Test {units} in a group", [needed(one.group_rows_needed) for one in options]),
            ("Of each outcome in it", [needed(one.outcome_rows_needed) for one in options]),
        ],
    )
    yield Note(
        "A report withholds a rate that is not known to within 0.2. A group's selection rate needs "
        "the first number, and its error rates the second. A rate near a half needs the most. A "
        "fairness target can be met only if every group is measured, and a small gap takes many "
        "more."
    )
    groups = list(zip(*(one.groups for one in options), strict=True))
    if any(own[0].test_rows is None for own in groups) or not report.states_class_shares:
        yield Text(
            "A schema does not say how large a group is, or how common an outcome. For a verdict "
            "on each group, state what you expect, as in --share COLUMN:VALUE=0.3."
        )
    for title, rate in (("Selection rate", "selection_rate"), ("Error rates", "error_rates")):
        found = [[getattr(one, rate) for one in own] for own in groups]
        if any(word != "unknown" for words in found for word in words):
            rows: list[list[str | Cell]] = [
                [one.name, count_text(one.test_rows), *(Cell(w, tone=_TONES[w]) for w in words)]
                for one, words in zip(options[0].groups, found, strict=True)
            ]
            each = (f"ε = {one.epsilon:g}" for one in options)
            yield Table([title, f"Expected test {units}", *each], rows)
