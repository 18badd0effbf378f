"""Warnings for people: the gravest first, and those of one subject together."""

import re
from collections.abc import Iterable

from secure_dbfed.errors import listing

# Reports store warnings as sentences, so they are known by their words. None stands for the rest.
_SUBJECTS = (
    "The model has collapsed|one class is predicted|The outcome is rare|no more accurate than",
    "The fairness target (is|was) missed",
    "is above 1/rows|both trained and tested on|may hold only two sites|rows were pooled",
    "give away the attribute",
    "evaluated rows|Empty cells|skewed error ratio is infinite|noise in the test counts is large",
    "too few training rows|have no training rows|are too small for a gap",
    None,
)
_SEPARATE = (2, 6)  # these are ranks, not subjects
_OF_A_CLIENT = re.compile(r"(.+?): ((?:The (?:model|outcome|skewed)) .*)", re.DOTALL)
_CELLS = (
    (r"((?:Empty cells|Cells) \(group / class\)[^:]*): .*", r"\1."),
    (r", and these have none: .*", ", and others have none."),
    (r" The gap is [\d.]+, between the groups .*", ""),
    (r"to only [\d.]+% of the rows", "to few of the rows"),
    (r"for [\d.]+% of the (target )?rows", r"for nearly all of the \1rows"),
    (r" The majority class alone has accuracy \d\.\d+\.", ""),
    (r"(the majority class) \([\d.]+\)", r"\1"),
)


def without_cells(warning: str) -> str:
    """Without the names and shares that could point to a few people."""
    for pattern, plain in _CELLS:
        warning = re.sub(pattern, plain, warning, flags=re.DOTALL)
    return warning


def ranked(warnings: Iterable[str]) -> list[str]:
    by_rank: dict[int, list[str]] = {}
    for warning in _once_for_clients(dict.fromkeys(warnings)):
        rank = next(i for i, own in enumerate(_SUBJECTS) if not own or re.search(own, warning))
        by_rank.setdefault(rank, []).append(warning)
    return [
        warning
        for rank, own in sorted(by_rank.items())
        for warning in (own if rank in _SEPARATE else [" ".join(own)])
    ]


def _once_for_clients(warnings: Iterable[str]) -> list[str]:
    """Many clients of a local run may have the same warning, with other figures."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for warning in warnings:
        match = _OF_A_CLIENT.fullmatch(warning)
        key = re.sub(r"\d[\d.]*", "0", match[2]) if match else f"\0{warning}"
        alike.setdefault(key, []).append((match[1] if match else "", warning))
    return [
        f"{first} Likewise {listing(name for name, _ in rest)}." if rest else first
        for (_, first), *rest in alike.values()
    ]
