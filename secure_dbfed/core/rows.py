"""A site's rows, and the only way to an answer from them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from secure_dbfed.core.answers import Answer, SharedAnswer
from secure_dbfed.core.column_sums import CellCounts, CellMoments
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.queries import ClippedSum, Histogram, Model, Query, Sample, Sum, Train
from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.core.sharing import ALONE, Cohort
from secure_dbfed.core.units import People, row_weights
from secure_dbfed.data.examples import Examples
from secure_dbfed.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from secure_dbfed.core.gradients import GradientSum


@dataclass(frozen=True)
class Occasion:
    """When a query is asked, and of which model."""

    model: Model
    round: int
    site: int = 0  # its place in the federation
    share: float = 1.0  # the site's, of all rows


class Rows(ABC):
    """No method is given this object, or anything from it but an `Answer`."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._cached: tuple[int, Any] | None = None

    def answer(self, query: Query, at: Occasion) -> Answer:
        # By exact type: a subclass would be shown the rows, and could misstate its sensitivity.
        if type(query) is Train:
            return self._train(query, at)
        if type(query) in (Histogram, ClippedSum, OuterSum, CellCounts, CellMoments):
            return self._sum(cast("Sum", query), at)
        raise InputError(f"A site answers Train, Histogram and ClippedSum, not {query!r}.")

    @abstractmethod
    def variance(self, name: str, round_: int) -> float:
        """Of the noise that this site adds to each cell of a histogram, or to a step's sum."""

    @abstractmethod
    def _sum(self, query: Sum, at: Occasion) -> Answer: ...

    def _train(self, query: Train, at: Occasion) -> Answer:
        share = float(at.share if query.share is None else query.share)
        change = at.model.update(query, self, at.round, at.site)
        for values in change.values():
            values *= share
        return Answer(change, None, share)

    def _total(self, query: Sum, weights: np.ndarray | None, model: Model) -> np.ndarray:
        return query.total(Sample(self._examples, weights, lambda: self._outputs(model)), model)

    def _outputs(self, model: Model) -> Any:
        """Kept until the weights change, since a fairness rule asks dozens of questions."""
        version = model.version
        if self._cached is None or self._cached[0] != version:
            self._cached = version, model.outputs(self._examples.inputs)
        return self._cached[1]


class ExactRows(Rows):
    """Rows that no ε covers. Their answers are exact, and whoever holds them may look."""

    @property
    def examples(self) -> Examples:
        return self._examples

    def outputs(self, model: Model) -> Any:
        return self._outputs(model)

    def variance(self, name: str, round_: int) -> float:
        return 0.0

    def _sum(self, query: Sum, at: Occasion) -> Answer:
        return Answer(self._total(query, None, at.model), 0.0)


class PrivateRows(Rows):
    """Rows under ε. Whatever comes out has been charged to the ledger first, and noised."""

    def __init__(self, examples: Examples, ledger: Ledger, cohort: Cohort = ALONE) -> None:
        from secure_dbfed.core.guard import PrivacyGuard  # its noise needs torch

        super().__init__(examples)
        self.plan, self._guard = ledger.plan, PrivacyGuard(ledger, cohort)
        self._units = len(examples) if examples.people is None else People(examples.people)
        self._ahead: dict[int, Tensor] = {}  # a clipped sum without its noise, by its round

    @staticmethod
    def prepay(sites: Iterable[PrivateRows], rounds: Sequence[int]) -> None:
        """Charge for several rounds at once. Each can then be trained once, by these objects."""
        if guards := [rows._guard for rows in sites]:
            guards[0].prepay_all(guards, rounds)

    @staticmethod
    def clip_together(sites: Sequence[PrivateRows], query: GradientSum, round_: int) -> None:
        """A paid round's one step, in one pass over all their rows. Each site keeps its own sum."""
        (clip_norm,) = {rows.plan.clip_norm for rows in sites}
        samples = [(one._examples, one._guard.sample_ahead(round_, one._units)) for one in sites]
        for rows, total in zip(sites, query.of_each(samples, clip_norm), strict=True):
            rows._ahead = {round_: total}

    def gradients(self, query: GradientSum | None, round_: int) -> Iterator[Tensor]:
        """The noisy mean gradient of each step of a round, as one flat tensor.

        Without a query, it is that of `clip_together`.
        """
        clipped = query.of(self._examples) if query else self._ahead.pop(round_)
        return self._guard.gradients(round_, self._units, clipped)

    def variance(self, name: str, round_: int) -> float:
        if name == DP_SGD:
            return self._guard.step_deviation**2
        return self._guard.deviation(self._release(name, round_).what) ** 2

    def _sum(self, query: Sum, at: Occasion) -> Answer:
        release, norm = self._release(query.name, at.round), query.sensitivity
        index = at.round if query.index is None else query.index
        is_count, people = type(query) is Histogram, self._examples.people
        weights = None if people is None else row_weights(people, int(norm) if is_count else 1)
        total = self._total(query, weights, at.model)
        # In the rounds, an answer with all of its noise may be used at the site alone, many times.
        once = at.round > self.plan.rounds
        noising = self._guard.histogram if is_count else self._guard.clipped_sum
        noised = noising(release.what, index, total, norm, once=once)
        answer = Answer(noised, self.variance(query.name, at.round) * norm**2)
        return self._withheld(answer, release, (index, norm), is_count=is_count)

    def _train(self, query: Train, at: Occasion) -> Answer:
        is_plain_step = at.model.sends_gradients and query.share is None and query.penalty is None
        if self.plan.colluding_sites and not is_plain_step:
            raise InputError(
                "With --noise shared, every site must send one step's gradient at the same scale, "
                "so the method cannot choose a share or a penalty. Use --noise own."
            )
        return self._withheld(super()._train(query, at), self.plan.release(DP_SGD), at.round)

    def _release(self, name: str, round_: int) -> Release:
        return self._guard.side_release(name, closing=round_ > self.plan.rounds)

    def _withheld(
        self, answer: Answer, release: Release, which: object, *, is_count: bool = False
    ) -> Answer:
        """Under shared noise, no method may read an answer. `which` tells it from its like."""
        if not release.colluding_sites:
            return answer
        described = f"{which} of {release.model_dump_json()}, clipped to {self.plan.clip_norm}"
        return SharedAnswer(answer, described, is_count=is_count)
