"""Failures that are shown as one message, which names the cause and the remedy."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches

import mslex


class SecureDbfedError(Exception):
    """A failure that the user did not cause. The command exits with 1."""


class InputError(SecureDbfedError, ValueError):
    """A wrong call or bad input. The command exits with 2."""


class BudgetError(InputError):
    """A release that a privacy ledger does not allow."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote a few names for a message."""
    quoted = [repr(str(name)[:60]) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def quoted(word: object) -> str:
    """Safe to paste from a message into a shell: a POSIX one, or the Windows command prompt."""
    quote = mslex.quote if sys.platform == "win32" else shlex.quote
    return quote(str(word))


def command(*words: object) -> str:
    return " ".join(["secure-dbfed", *map(quoted, words)])


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {listing(folded.values(), 20)}."
