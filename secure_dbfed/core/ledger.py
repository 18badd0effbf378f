"""A client's durable record of what it has released. It only ever grows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD, SCHEMA, Release
from secure_dbfed.errors import BudgetError, InputError, UsedUpError
from secure_dbfed.locks import locked
from secure_dbfed.migrations.ledgers import SITE_LEDGER
from secure_dbfed.storage import (
    Document,
    canonical_json,
    checksummed_canonical,
    read_checksummed,
    write_together,
)

LOCK = "ledgers.lock"  # of all in its folder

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

    @cached_property
    def text(self) -> bytes:
        return canonical_json(self.model_dump(mode="json", exclude_none=True))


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

    @property
    def text(self) -> bytes:
        """All of it is written for every charge, but each part is turned into JSON only once."""
        charges = b",".join(charge.text for charge in self.charges)
        return checksummed_canonical(b'{"charges":[%b],%b' % (charges, self._heading[1:]))

    @cached_property
    def _heading(self) -> bytes:
        return canonical_json(self.model_dump(mode="json", exclude_none=True, exclude={"charges"}))


class Ledger:
    """Each kind of release has its own allowance, so training cannot eat a later release's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last, self._stored = _read(path), b""  # the book, and its bytes once written here
        self._open: _Book | None = None  # with the charges that `together` has yet to write
        self.client, self.plan = self._last.client, self._last.plan
        self.is_closed = False  # a finished run's ledger repeats its answers, and gives no new one

    @classmethod
    def create(cls, path: Path, client: str, plan: PrivacyPlan) -> "Ledger":
        return cls.create_all({path: (client, plan)})[0]

    @classmethod
    def create_all(cls, ledgers: Mapping[Path, tuple[str, PrivacyPlan]]) -> "list[Ledger]":
        for folder in {path.parent for path in ledgers}:
            folder.mkdir(exist_ok=True)
        with _locked(ledgers):
            for path in filter(Path.exists, ledgers):
                raise InputError(f"{path} exists, and a ledger is never replaced. Use a new --out.")
            write_together(
                {at: _Book(client=c, plan=plan).text for at, (c, plan) in ledgers.items()}
            )
        return [cls(path) for path in ledgers]

    @staticmethod
    @contextmanager
    def together(ledgers: "Iterable[Ledger]") -> Iterator[None]:
        """Charges inside are durable only once it has ended, so no answer may leave before."""
        own = [ledger for ledger in ledgers if ledger._open is None]
        with _locked(ledger._path for ledger in own):
            before = {ledger: ledger._read() for ledger in own}
            for ledger, book in before.items():
                ledger._open = book
            try:
                yield
            finally:
                grown = {one: one._read() for one in before if one._open is not before[one]}
                for ledger in before:
                    ledger._open = None
                write_together(texts := {one._path: book.text for one, book in grown.items()})
                for ledger, book in grown.items():
                    ledger._last, ledger._stored = book, texts[ledger._path]

    def charge_training(self, *rounds: int) -> None:
        """Pay for rounds before their first step. A round can be paid for once."""
        with self.together([self]):
            paid = self.trained_rounds()
            for place, round_ in enumerate(rounds):
                if round_ in paid or round_ in rounds[:place]:
                    raise BudgetError(
                        f"{self.client} has already spent the budget of round {round_}. "
                        "A round is never repeated: continue with --resume."
                    )
            count = self.plan.steps_per_round
            self._append(*(Charge(what=DP_SGD, round=r, count=count) for r in rounds))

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
        with self.together([self]):
            charge = self._read().find(what, round_)
            if charge is None:
                answer = tuple(noised().ravel().tolist())
                charge = Charge(
                    what=what, round=round_, count=1, answer=answer, absent=absent or None
                )
                self._append(charge)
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

    def _append(self, *charges: Charge) -> None:
        if self.is_closed:
            raise BudgetError(
                f"The run has finished, but its ledger {self._path} lacks one of its answers, so "
                "nothing was sent. Restore the newest copy of the ledger."
            )
        book = self._read()
        grown, what = book.model_copy(update={"charges": book.charges + charges}), charges[0].what
        if grown.used(what) > self.plan.release(what).count:
            raise UsedUpError(
                f"{self.client} has used up its privacy budget of ε={self.plan.epsilon:g} for "
                f"{what}, so nothing was sent. More training needs a new run, whose ε "
                "adds to this one's."
            )
        self._open = grown

    def _read(self) -> _Book:
        """Another process may have added to the file since, but none may have taken from it."""
        if self._open is not None:
            return self._open
        with suppress(OSError):  # which the full reading below explains
            if self._stored and self._path.read_bytes() == self._stored:
                return self._last
        book, seen = _read(self._path), self._last.charges
        if (book.client, book.plan, book.charges[: len(seen)]) != (self.client, self.plan, seen):
            raise InputError(f"The ledger {self._path} was replaced while in use. {_REMEDY}")
        self._last, self._stored = book, b""
        return book


@contextmanager
def _locked(paths: Iterable[Path]) -> Iterator[None]:
    with ExitStack() as locks:
        for folder in sorted({path.parent for path in paths}):
            locks.enter_context(locked(folder / LOCK, "the private folder"))
        yield


def _read(path: Path) -> _Book:
    return read_checksummed(path, _Book, f"The ledger {path}", _REMEDY)
