"""A client's durable record of what it has released. It only ever grows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD, SCHEMA, Release
from secure_dbfed.errors import BudgetError, InputError, UsedUpError
from secure_dbfed.locks import locked
from secure_dbfed.migrations.ledgers import SITE_LEDGER
from secure_dbfed.storage import Document, checksummed_json, read_checksummed, write_atomically

_REMEDY = (
    "Without its ledger nobody can tell what budget was spent. Restore the newest copy, "
    "or start a new run and count this one as having spent all of its ε."
)


class Charge(Document):
    what: str
    round: int
    count: int
    answer: tuple[int, ...] | None = None  # a histogram as it was sent, noise included
    absent: tuple[str, ...] | None = None  # the sites that were not in its sum, if any


class _Book(Document):
    upgrades = SITE_LEDGER

    format_version: int = 3
    client: str
    plan: PrivacyPlan
    charges: tuple[Charge, ...] = ()

    def used(self, what: str) -> int:
        return (what == SCHEMA) + sum(one.count for one in self.charges if one.what == what)

    def find(self, what: str, round_: int) -> Charge | None:
        return next((c for c in self.charges if (c.what, c.round) == (what, round_)), None)


class Ledger:
    """Each kind of release has its own allowance, so training cannot eat a later release's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last, self._stored = _read(path), b""  # the book, and its bytes once written here
        self.client, self.plan = self._last.client, self._last.plan
        self.is_closed = False  # a finished run's ledger repeats its answers, and gives no new one

    @classmethod
    def create(cls, path: Path, client: str, plan: PrivacyPlan) -> "Ledger":
        path.parent.mkdir(exist_ok=True)
        with _locked(path):
            if path.exists():
                raise InputError(f"{path} exists, and a ledger is never replaced. Use a new --out.")
            _write(path, _Book(client=client, plan=plan))
        return cls(path)

    def charge_training(self, *rounds: int) -> None:
        """Pay for rounds before their first step. A round can be paid for once."""
        with _locked(self._path):
            book = self._read()
            for place, round_ in enumerate(rounds):
                if book.find(DP_SGD, round_) or round_ in rounds[:place]:
                    raise BudgetError(
                        f"{self.client} has already spent the budget of round {round_}. "
                        "A round is never repeated: continue with --resume."
                    )
            count = self.plan.steps_per_round
            self._append(book, *(Charge(what=DP_SGD, round=r, count=count) for r in rounds))

    def charge_histogram(
        self,
        what: str,
        round_: int,
        noised: Callable[[], np.ndarray],
        absent: tuple[str, ...] | None = None,
    ) -> np.ndarray:
        """Pay for a histogram and return it, flat. Asking again gets the same answer, free.

        With `absent`, the answer is only ever for sums of all sites but those.
        """
        with _locked(self._path):
            book = self._read()
            charge = book.find(what, round_)
            if charge is None:
                answer = tuple(noised().ravel().tolist())
                charge = Charge(
                    what=what, round=round_, count=1, answer=answer, absent=absent or None
                )
                self._append(book, charge)
            elif absent is not None and absent != (charge.absent or ()):
                raise BudgetError(
                    f"{self.client} has answered {what!r} for a sum with other sites. Two such "
                    "sums would differ by one site's own answer, so nothing was sent."
                )
        return np.array(charge.answer)

    def charges(self) -> tuple[Charge, ...]:
        return self._read().charges

    def trained_rounds(self) -> list[int]:
        return [charge.round for charge in self.charges() if charge.what == DP_SGD]

    def spent(self) -> list[Release]:
        book = self._read()
        used = [r.model_copy(update={"count": book.used(r.what)}) for r in self.plan.releases]
        return [release for release in used if release.count]

    def _append(self, book: _Book, *charges: Charge) -> None:
        if self.is_closed:
            raise BudgetError(
                f"The run has finished, but its ledger {self._path} lacks one of its answers, so "
                "nothing was sent. Restore the newest copy of the ledger."
            )
        grown, what = book.model_copy(update={"charges": book.charges + charges}), charges[0].what
        if grown.used(what) > self.plan.release(what).count:
            raise UsedUpError(
                f"{self.client} has used up its privacy budget of ε={self.plan.epsilon:g} for "
                f"{what}, so nothing was sent. More training needs a new run, whose ε "
                "adds to this one's."
            )
        self._last, self._stored = grown, _write(self._path, grown)

    def _read(self) -> _Book:
        """Another process may have added to the file since, but none may have taken from it."""
        with suppress(OSError):  # which the full reading below explains
            if self._stored and self._path.read_bytes() == self._stored:
                return self._last
        book, seen = _read(self._path), self._last.charges
        if (book.client, book.plan, book.charges[: len(seen)]) != (self.client, self.plan, seen):
            raise InputError(f"The ledger {self._path} was replaced while in use. {_REMEDY}")
        self._last, self._stored = book, b""
        return book


def _locked(path: Path) -> AbstractContextManager[None]:
    return locked(path.with_suffix(".lock"), "the private folder")


def _read(path: Path) -> _Book:
    return read_checksummed(path, _Book, f"The ledger {path}", _REMEDY)


def _write(path: Path, book: _Book) -> bytes:
    content = checksummed_json(book)
    write_atomically(path, content)
    return content
