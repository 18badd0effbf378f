"""A site's budget over all its runs, kept by a Rényi filter (Feldman and Zrnic, 2021).

A coordinator may choose each run after it has seen the earlier ones, and the accountant of a single
run does not allow for that. Rényi costs at one order, fixed before the first run, do add up.
So do the δ of thresholds, for which a fixed part of the lifetime δ is kept.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from pydantic import Field

from secure_dbfed.core.release import COUNTS, Release, before_training
from secure_dbfed.core.sharing import colluders_assumed
from secure_dbfed.core.units import ROW
from secure_dbfed.errors import BudgetError, OverLifetimeError
from secure_dbfed.locks import locked, require_trusted_locks
from secure_dbfed.migrations.ledgers import LIFETIME_LEDGER
from secure_dbfed.storage import Document, checksummed_json, read_checksummed, write_atomically

FOR_THRESHOLDS = 0.2  # of δ
_WHAT = "the lifetime ledger"
_REMEDY = "Restore its newest copy: without it nobody can tell what this site has spent."


class _Entry(Document):
    key: str
    run: str
    cost: float = Field(ge=0)
    releases: tuple[Release, ...]  # so that the cost can be worked out again


class _Book(Document):
    upgrades = LIFETIME_LEDGER

    format_version: int = 3
    unit: str = ROW
    order: float = Field(gt=1)
    entries: tuple[_Entry, ...] = ()

    @property
    def runs(self) -> int:
        """A site's count, which is paid for before its run, is none."""
        return sum(any(r.what != COUNTS for r in entry.releases) for entry in self.entries)

    @property
    def releases(self) -> list[Release]:
        return [release for entry in self.entries for release in entry.releases]

    @property
    def spent(self) -> float:
        return math.fsum(entry.cost for entry in self.entries)


class LifetimeLedger:
    """A run's site checks are charged before they begin, and its whole plan once they pass.

    Nothing is ever given back.
    """

    def __init__(self, path: Path, epsilon: float, delta: float, unit: str = ROW) -> None:
        # A write would replace a link, and leave the ledger that it names without the charge.
        self.path, self.epsilon, self.delta, self.unit = path.resolve(), epsilon, delta, unit
        require_trusted_locks(self.path.parent, _WHAT)

    def balance(self) -> dict[str, float]:
        """As a report shows it."""
        book = self._read()
        excess = renyi_to_epsilon(book.order, self._renyi_delta(book.releases))
        counted = book.spent + excess if book.entries else 0.0
        budget = {"epsilon": self.epsilon, "delta": self.delta}
        if colluders := colluders_assumed(book.releases):
            budget["colluding_sites"] = colluders
        return budget | {"runs": book.runs, "counted_epsilon": max(counted, 0.0)}

    def holds(self, key: str) -> bool:
        return any(entry.key == key for entry in self._read().entries)

    def costliest(self, clients: Iterable[Sequence[Release]]) -> Sequence[Release]:
        """A row is at one client, but not at the same one in every run, so the worst counts."""
        order = self._read().order
        return max(dict.fromkeys(map(tuple, clients)), key=lambda one: renyi_cost(one, order))

    def require_room(self, *runs: Iterable[Release]) -> None:
        self._affordable_cost(self._read(), tuple(chain(*runs)), len(runs))

    def charge(self, key: str, run: str, releases: Iterable[Release]) -> None:
        """Charging the same `key` again costs nothing, so a resumed run pays once.

        Only an entry that holds no more than the site checks grows, to the whole plan.
        """
        with locked(self.path.with_suffix(".lock"), _WHAT):
            book, planned = self._read(), tuple(releases)
            if paid := next((entry for entry in book.entries if entry.key == key), None):
                if not paid.releases or before_training(paid.releases) != paid.releases:
                    return
                if renyi_cost(planned, book.order) <= paid.cost:
                    return
                others = tuple(entry for entry in book.entries if entry is not paid)
                book = book.model_copy(update={"entries": others})
            cost = self._affordable_cost(book, planned)
            entry = _Entry(key=key, run=run, cost=cost, releases=planned)
            grown = book.model_copy(update={"entries": (*book.entries, entry)})
            write_atomically(self.path, checksummed_json(grown, indent=2))

    def counted_with(self, *runs: Iterable[Release]) -> float:
        """The ε that the ledger would count with these too. Nothing is charged."""
        return self._counted(self._read(), tuple(chain(*runs)))

    def _affordable_cost(self, book: _Book, releases: tuple[Release, ...], runs: int = 1) -> float:
        if not (total := self._counted(book, releases)) <= self.epsilon:
            raise OverLifetimeError(
                f"With what is planned, the ledger's runs ({book.runs + runs} in all) "
                f"would count as ε={total:.3g}, over its lifetime budget of ε={self.epsilon:g}. "
                "That count is more cautious than a single run's."
            )
        return renyi_cost(releases, book.order)

    def _counted(self, book: _Book, releases: tuple[Release, ...]) -> float:
        if book.unit != self.unit:
            raise BudgetError(
                f"The lifetime ledger counts ε for {book.unit}, and this run's is for {self.unit}. "
                "Those do not add up. Use --person in all of its runs or in none."
            )
        charged = (*releases, *book.releases)
        if sum(one.threshold_delta or 0 for one in charged) > FOR_THRESHOLDS * self.delta:
            raise BudgetError(
                "The lifetime budget has no δ left for finding names and categories in the rows. "
                "Give a complete --schema, such as an earlier run's, or lower --dp-delta."
            )
        cost = renyi_cost(releases, book.order)
        return book.spent + cost + renyi_to_epsilon(book.order, self._renyi_delta(charged))

    def _renyi_delta(self, charged: Iterable[Release]) -> float:
        """Every run begins with a count, but for those of releases that kept no δ aside."""
        is_kept = any(one.what == COUNTS or one.threshold_delta for one in charged)
        return (1 - FOR_THRESHOLDS * is_kept) * self.delta

    def _read(self) -> _Book:
        if not self.path.exists():
            order = best_order(self.epsilon, (1 - FOR_THRESHOLDS) * self.delta)
            return _Book(unit=self.unit, order=order)
        return read_checksummed(self.path, _Book, f"The lifetime ledger {self.path}", _REMEDY)


def renyi_cost(releases: Iterable[Release], order: float) -> float:
    from secure_dbfed.core.accountants import rdp  # slow to import

    return math.fsum(
        rdp.compute_rdp(
            q=r.sample_rate,
            noise_multiplier=r.noise_multiplier,
            steps=r.count,
            orders=float(order),  # Opacus takes anything else for a list of orders
        )
        for r in releases
    )


def best_order(epsilon: float, delta: float) -> float:
    """The order at which the budget buys the most Gaussian releases. No run has a say in it."""
    from scipy.optimize import minimize_scalar  # slow to import

    def loss(log_excess: float) -> float:
        order = 1 + math.exp(log_excess)
        return -_allowance(order, epsilon, delta) / order

    best = minimize_scalar(loss, bounds=(-3, 8), method="bounded").x
    return round(1 + math.exp(best), 2)


def _allowance(order: float, epsilon: float, delta: float) -> float:
    return epsilon - renyi_to_epsilon(order, delta)


def renyi_to_epsilon(order: float, delta: float) -> float:
    """What ε exceeds the Rényi cost by (Balle et al., 2020, Theorem 21)."""
    return math.log((order - 1) / order) - math.log(delta * order) / (order - 1)
