"""Failures that are shown as one message, which names the cause and the remedy."""

import errno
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


class OverLifetimeError(BudgetError):
    """Runs that a lifetime ledger has no room for."""


class UsedUpError(BudgetError):
    """A ledger has paid for all the releases of one kind that its plan allows."""


class NewerFormatError(InputError):
    """A file that a later release wrote. It is not damaged."""


class WriteError(SecureDbfedError, OSError):
    """A file that could not be written. `then` says how to go on, once the cause is removed."""

    size = 0  # the bytes that were needed, if known
    then = ""

    @classmethod
    def of(cls, cause: OSError, path: object, size: int = 0) -> "WriteError":
        error = cls(cause.errno, cause.strerror or str(cause), str(path))
        error.size = size
        return error

    def __str__(self) -> str:
        megabytes = f" {max(self.size / 1e6, 0.1):,.1f} MB or more" if self.size else " some space"
        remedy = {
            errno.ENOSPC: f"Free{megabytes} on that disk.",
            errno.EDQUOT: f"Free{megabytes} of your quota, or have it raised.",
            errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk.",
        }.get(self.errno or 0, "Check that its folder exists and can be written to.")
        return f"Cannot write {self.filename}: {self.strerror}. {remedy} {self.then}".rstrip()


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
