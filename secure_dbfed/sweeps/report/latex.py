"""A sweep's summary as a table for a paper. It needs the LaTeX package booktabs."""

import re

from secure_dbfed.fairness.criteria import metric_of
from secure_dbfed.report.wording import METRICS, Report
from secure_dbfed.sweeps.report import words
from secure_dbfed.sweeps.report.summary import Setting

_ESCAPES = {symbol: f"\\{symbol}" for symbol in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "≥": r"$\geq$",
}


def summary_table(report: Report) -> str:
    """The figures of each setting, and then any differences between methods."""
    shown = ["accuracy", *map(metric_of, report["criteria"])]
    header = ["Budget", "Model", *(METRICS[name].title for name in shown), "AUC"]
    rows = [
        [Setting.of_row(row).budget, Setting.of_row(row).model]
        + [words.mean_text(row[name]) for name in (*shown, "auc")]
        for row in report["settings"]
    ]
    tables = [(f"{words.setting(report)} {words.spread_meaning(report)}", header, rows)]
    tables += filter(None, [words.comparison_table(report)])
    return "\n".join(_table(*table) for table in tables)


def _table(caption: str, header: list[str], rows: list[list[str]]) -> str:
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
