"""A sweep's summary as a table for a paper. It needs the LaTeX package booktabs."""

import re

from secure_dbfed.report.blocks import Table
from secure_dbfed.report.wording import METRICS
from secure_dbfed.sweeps.report.sections import SweepReport
from secure_dbfed.sweeps.report.tables import (
    alternatives_table,
    comparison_table,
    figure_text,
    left_out_meaning,
    setting,
    spread_meaning,
)

_ESCAPES = {symbol: f"\\{symbol}" for symbol in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "≥": r"$\geq$",
}


def summary_table(report: SweepReport) -> str:
    """The figures of each setting, and then any differences between methods."""
    shown = ["accuracy", *report.gaps]
    header = ["Budget", "Model", *(METRICS[name].title for name in shown), "AUC"]
    rows = [
        [
            row.setting.budget,
            row.setting.model,
            *(figure_text(row, n) for n in (*shown, "auc")),
        ]
        for row in report.settings
    ]
    tables = [
        (
            f"{setting(report)} {spread_meaning(report)}{left_out_meaning(report)}",
            Table(header, rows),
        )
    ]
    if report.comparisons:
        tables.append(comparison_table(report))
    if report.alternatives:
        tables.append(alternatives_table(report))
    return "\n".join(_table(*table) for table in tables)


def _table(caption: str, table: Table) -> str:
    header = [column.title for column in table.columns]
    rows = [[cell.text for cell in row] for row in table.cells]
    first, *others = (" & ".join(map(_cell, row)) + r" \\" for row in (header, *rows))
    lines = [r"\begin{table}", r"\centering", r"\small", rf"\caption{{{_text(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}", r"\toprule", first, r"\midrule"]
    return "\n".join([*lines, *others, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _cell(text: str) -> str:
    """A sign is set as one, and not as a hyphen."""
    return re.sub(r"(?<![^ (])([+-])(?=\d)", r"$\1$", _text(text))


def _text(text: str) -> str:
    """A name in it stays text, and cannot become a command."""
    return re.sub(r"\s+", " ", text).translate(str.maketrans(_ESCAPES))
