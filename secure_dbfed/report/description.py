"""The report of `describe`: the cohort table, and the schema that goes with it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from secure_dbfed.data import roles
from secure_dbfed.data.calendars import date_of
from secure_dbfed.data.schema import POOLED, Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.parts import SMALLEST_SHOWN, only_shared
from secure_dbfed.report import protection, sites
from secure_dbfed.report.blocks import (
    Blocks,
    Bullets,
    Cell,
    Heading,
    Note,
    Table,
    Text,
    Verdict,
    Warnings,
    word_columns,
)
from secure_dbfed.report.html import page
from secure_dbfed.report.wording import budget_text, counted, with_unit
from secure_dbfed.storage import to_json
from secure_dbfed.store.description import Cohort, DescriptionReport, Estimate, Level, Summary
from secure_dbfed.store.report import Section

_MOST_BLANKS = 12  # an input with more categories gets none to fill in
_MOST_LEVELS, _MOST_OUTCOMES = 20, 6  # on a page
_WITHHELD, _HIDDEN = Cell("withheld"), Cell("hidden")
_NOISED = (
    "Small print gives 95% intervals for the noise, and so for the exact figure in these files. "
    "They say nothing of other people. With the noise, parts need not add up, and a count whose "
    "interval starts at 0 may be nobody. A figure is withheld where the noise would outweigh it. "
    "Means and deviations count a value far beyond its column's range as a nearer one."
)
_EXACT = (
    "The figures are exact. The page hides those that could give away a count of under ten "
    "people, and report.json has them all."
)


def description_files(schema: Schema, content: Section | None) -> dict[str, str]:
    """By name. The report comes last, since a folder with one is finished."""
    files = {"schema.toml": _with_blanks(schema).to_toml()}
    if content:
        files |= {"report.html": description_page(content, schema), "report.json": to_json(content)}
    return files


def describe_cohort(content: Section) -> Blocks:
    """For the terminal, where nothing is hidden."""
    report = DescriptionReport.model_validate(content)
    yield Heading(title_of(report), 1)
    yield from verdicts(report)
    yield from _cohort_table(report, None, hides=False)


def description_page(content: Section, schema: Schema | None) -> str:
    report = only_shared(DescriptionReport.model_validate(content))
    blocks = [Heading(title_of(report), 1), Heading("Verdict"), *verdicts(report)]
    if report.notices:
        blocks += [Heading("Warnings", 3), Warnings(report.notices)]
    blocks += _cohort_table(report, schema, hides=report.privacy is None)
    blocks += sites.checks(report)
    if schema:
        blocks += _schema_section(schema)
    if privacy := report.privacy:
        blocks += [Heading("Privacy"), Heading("ε does not cover", 3), Bullets(privacy.not_covered)]
    if report.federation and report.federation.lifetime:
        blocks.append(Text(protection.lifetime_text(report.federation.lifetime)))
    return page("Description", blocks)


def title_of(report: DescriptionReport) -> str:
    size, data = report.cohort[0].size, report.data
    whom = "people" if data.person else "rows"
    found = f"{'about ' * bool(size.interval)}{size.value:,.0f}" if size else "too few to count of"
    return f"The cohort by {data.target}: {found} {whom} at {counted(len(data.clients), 'site')}."


def verdicts(report: DescriptionReport) -> Iterator[Verdict]:
    figures = [one for cohort in report.cohort for c in cohort.columns for one in _figures(c)]
    if withheld := figures.count(None):
        headline = f"{withheld:,} of {len(figures):,} figures are withheld"
        detail = f"The rows are too few for them{' at this ε' * bool(report.privacy)}."
        yield Verdict("Cohort table", "caution", headline, detail)
    if not (privacy := report.privacy):
        detail = "The schema and the figures come from exact rows. Add --dp-epsilon to share them."
        yield Verdict("Privacy", "bad", "No differential privacy", detail)
        return
    headline = f"{budget_text(privacy.epsilon, privacy.delta)} for a {protection.unit_of(privacy)}"
    sentences = [
        "It covers this page and the schema, at each site. A training that follows has its own ε, "
        "which adds to this one, and does not pay for the schema again.",
        *protection.across_runs(privacy),
    ]
    if report.encryption:
        sentences.append("The sites' counts were summed under encryption.")
    yield protection.guarantee_verdict(privacy, headline, sentences)


def _figures(summary: Summary) -> list[Estimate | None]:
    numbers = [] if summary.levels else [summary.mean, summary.sd, summary.median]
    return [*numbers, *(level.share for level in (summary.missing, *summary.levels))]


def _cohort_table(report: DescriptionReport, schema: Schema | None, *, hides: bool) -> Blocks:
    columns = {name_key(column.name): column for column in schema.columns} if schema else {}

    def column_of(name: str) -> Column:
        return columns.get(name_key(name)) or Column(name=name)

    target, is_short = column_of(report.data.target or "?"), len(report.cohort) > _MOST_OUTCOMES + 1
    cohorts = report.cohort[: 1 if is_short else None]
    # With one small class shown by subtraction, every row would give its figures away.
    few = [hides and any(_is_few(one.size) for one in own) for own in (cohorts[:1], cohorts)]
    is_hidden = [few[bool(place)] for place in range(len(cohorts))]
    sizes = [_size(one) for one in cohorts]
    rows = [["People" if report.data.person else "Rows", *_without(sizes, is_hidden)]]
    marked = []
    for summaries in zip(*(one.columns for one in cohorts), strict=True):
        column = column_of(summaries[0].name)
        marked.append(len(rows))
        rows.append([with_unit(column.name, column.unit), *[""] * len(cohorts)])
        for label, cells, small in _rows(summaries, cohorts, column):
            hidden = [a or (hides and small[bool(n)]) for n, a in enumerate(is_hidden)]
            rows.append([f"\u2003{label}", *_without(cells, hidden)])
    titles = [f"{target.name}: {_label(target, one.outcome or '')}" for one in cohorts[1:]]
    yield Heading("Cohort table")
    yield Table(["", "All", *titles], rows, dense=True, marked=marked)
    notes = ["Rows without a known outcome are left out, and percentages include missing cells."]
    notes += ["A person counts once, and their rows share that weight."] * bool(report.data.person)
    notes += ["The outcomes are too many for a table, and are in report.json."] * is_short
    yield Note(" ".join([*notes, *[_NOISED] * bool(report.privacy), *[_EXACT] * hides]))


def _without(cells: Sequence[Cell], hidden: Sequence[bool]) -> list[str | Cell]:
    return [_HIDDEN if is_hidden else cell for cell, is_hidden in zip(cells, hidden, strict=True)]


def _rows(
    summaries: Sequence[Summary], cohorts: Sequence[Cohort], column: Column
) -> Iterator[tuple[str, list[Cell], list[bool]]]:
    """Each with whether it rests on few people: among all, and in any one outcome."""
    first = summaries[0]
    levels = list(zip(*([*one.levels, one.missing] for one in summaries), strict=True))
    counts = [[level.count.value if level.count else 0 for level in own] for own in levels]
    if not first.levels:
        sizes = [one.size.value if one.size else 0 for one in cohorts]
        counts.append([size - missing for size, missing in zip(sizes, counts[0], strict=True)])
    overall = _small([own[:1] for own in counts])
    small = overall, overall | _small(counts)  # or the outcomes would add up to a hidden count
    if not first.levels:
        few = [any(0 < n < SMALLEST_SHOWN for n in own) for own in (counts[1][:1], counts[1])]
        number = partial(_number, digits=_digits(first))
        amount = _date if first.type == "date" else number
        yield "Mean", [_cell(one.mean, amount) for one in summaries], few
        spread = "SD, in days" if first.type == "date" else "SD"
        yield spread, [_cell(one.sd, number) for one in summaries], few
        yield "Median", [_cell(one.median, amount) for one in summaries], few
    common = sorted(range(len(first.levels)), key=lambda place: -counts[place][0])[:_MOST_LEVELS]
    for place, own in enumerate(levels):
        value, is_empty = own[0].value, own[0].count and own[0].count.interval is None
        if value is not None and (place not in common or (is_empty and not counts[place][0])):
            continue
        label = "Missing" if value is None else _label(column, value)
        yield label, list(map(_level, own)), [place in hidden for hidden in small]
    if (rest := len(first.levels) - len(common)) > 0:
        yield f"{rest:,} more in report.json", [Cell("")] * len(summaries), [False, False]


def _small(counts: Sequence[Sequence[float]]) -> set[int]:
    """The rows with a small count, and more until no subtraction gives a small one back."""
    found = {n for n, own in enumerate(counts) if any(0 < one < SMALLEST_SHOWN for one in own)}
    for place in sorted(range(len(counts)), key=lambda n: counts[n][0]) if found else ():
        if not any(0 < sum(own) < SMALLEST_SHOWN for own in zip(*(counts[n] for n in found))):  # noqa: B905
            break
        found |= {place} if counts[place][0] else set()
    return found


def _is_few(count: Estimate | None) -> bool:
    return bool(count and 0 < count.value < SMALLEST_SHOWN)


def _label(column: Column, value: str) -> str:
    return with_unit(value, column.meaning_of(value))


def _size(cohort: Cohort) -> Cell:
    return _cell(cohort.size, "{:,.0f}".format)


def _level(level: Level) -> Cell:
    if not (level.count and level.share):
        return _WITHHELD
    share = _cell(level.share, "{:.1%}".format)
    return Cell(f"{level.count.value:,.0f} ({share.text})", share.below)


def _cell(estimate: Estimate | None, text: Callable[[float], str]) -> Cell:
    if estimate is None:
        return _WITHHELD
    return Cell(text(estimate.value), " to ".join(map(text, estimate.interval or ())))


def _digits(summary: Summary) -> int:
    """Enough to tell a hundredth of the deviation."""
    sizes = (abs(one.value) for one in (summary.sd, summary.mean, summary.median) if one)
    return min(max(2 - math.floor(math.log10(next(filter(None, sizes), 100))), 0), 12)


def _number(value: float, digits: int) -> str:
    return f"{value:z,.{digits}f}"


def _date(days: float) -> str:
    return str(date_of(round(days)))


def _schema_section(schema: Schema) -> Blocks:
    def values(column: Column) -> str:
        if column.type == "ignore":
            return f"Left out: {column.reason or 'as stated'}"
        if column.is_quantity and column.name not in schema.roles:
            return column.written_range + ", on a log scale" * (column.scale == "log")
        names = [_label(column, name) for name in _levels(column, schema)]
        return ", ".join(names[:_MOST_LEVELS]) + " and more" * (len(names) > _MOST_LEVELS)

    used = dict.fromkeys(schema.sensitive, "group") | {schema.target or "": "target"}
    rows = [
        [with_unit(c.name, c.unit), used.get(c.name, c.type or ""), values(c)]
        for c in schema.columns
    ]
    yield Heading("The agreed schema")
    yield Table(word_columns("Column", "Kind", "Values"), rows, dense=True)
    if any(column.is_quantity and column.unit == "" for column in _with_blanks(schema).inputs):
        yield Note(
            "Fill in each number's unit and what the labels mean in schema.toml, and have every "
            "site confirm them. That costs no budget."
        )


def _levels(column: Column, schema: Schema) -> list[str]:
    return roles.levels(column) if column.name in schema.roles else [*(column.categories or ())]


def _with_blanks(schema: Schema) -> Schema:
    def blank(column: Column) -> Column:
        if column.type == "number" and column.name not in schema.roles:
            return column.model_copy(update={"unit": column.unit or ""})
        names = [name for name in _levels(column, schema) if name != POOLED]
        if column.meanings or not names or (len(names) > _MOST_BLANKS and column in schema.inputs):
            return column
        return column.model_copy(update={"meanings": dict.fromkeys(names, "")})

    return schema.replacing(*(blank(c) for c in schema.columns if c.type != "ignore"))
