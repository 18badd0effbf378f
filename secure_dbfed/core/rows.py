"""The one holder of a site's rows. Under DP, every answer is noised and charged on its way out."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.core.cells import count_by
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.per_row import per_row
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Answer, ClippedSum, Histogram, Query, SharedAnswer, Train
from secure_dbfed.core.release import DP_SGD, TEST_COUNTS, TEST_SCORES
from secure_dbfed.core.units import People
from secure_dbfed.data.examples import Examples
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.scoring import Bins
from secure_dbfed.federation.stage import State
from secure_dbfed.models.inference import rows_at_once
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.predictor import confusion_tables, predictor_of
from secure_dbfed.stages.network.trainer import Trainer


@dataclass
class Mechanism:
    """No method is given this object, or anything from it but an `Answer`."""

    index: int  # the site's place in the federation
    rows: Examples
    test: Examples
    trainer: Trainer
    side_releases: Sequence[SideRelease]  # those that the method has declared
    guard: PrivacyGuard | None = None
    is_simulated: bool = True  # then all test rows are at hand, and exact scores need no sum
    _logits: dict[bool, tuple[int, Tensor]] = field(default_factory=dict, init=False)

    def answer(self, query: Query, state: State, round_: int, share: float) -> Answer:
        """`share` is the site's share of all rows."""
        if isinstance(query, Train):
            return self._train(query, state, round_, share if query.share is None else query.share)
        if not isinstance(query, Histogram | ClippedSum):
            raise InputError(f"A site answers Train, Histogram and ClippedSum, not {query!r}.")
        declared = [release.what for release in self.side_releases]
        if query.name not in declared:  # also without DP, so that the mistake shows early
            raise InputError(
                f"The method asks for {query.name!r}, and its side_releases are "
                f"{listing(declared) or 'empty'}. Declare it there, so that it has a budget."
            )
        index = round_ if query.index is None else query.index
        if isinstance(query, Histogram):
            counts = self._released(query.name, index, self._count(query, state))
            answer = Answer(counts, self.variance(query.name))
            return self._withheld(answer, query.name, index, is_count=True)
        total = self._clipped_sum(query, state)
        if self.guard is None:
            return Answer(total, 0.0)
        noised = self.guard.clipped_sum(query.name, index, total, query.norm)
        answer = Answer(noised, self.variance(query.name) * query.norm**2)
        return self._withheld(answer, query.name, (index, float(query.norm)))

    def test_counts(self, state: State, *, noised: bool) -> Answer:
        """Confusion tables, and counts by score where the test rows lie at several machines.

        This is no query: exact counts of test rows are for the report alone.
        """
        spec, test, logits = state.spec, self.test, self.test_logits(state)
        used = np.arange(len(test))
        if noised:
            used = self._used(test)
        elif test.people is not None and not self.is_simulated:
            # Intervals that are worked out from summed counts need rows that are independent.
            used = People(test.people).one_row_each(np.random.default_rng(0))
        logits, labels, groups = logits[used], test.labels[used], test.groups[used]
        tables = confusion_tables(spec, logits, labels, groups)
        if noised:
            tables = np.stack([self._released(TEST_COUNTS, *t) for t in enumerate(tables)])
        sent = {"confusion": tables}
        if bins := self.score_bins(state, noised=noised):
            scores = predictor_of(spec).predict_proba(logits)[:, spec.positive]
            counts = bins.count(scores, labels == spec.positive, groups, len(spec.groups))
            sent["scores"] = self._released(TEST_SCORES, 0, counts) if noised else counts
        if not noised:
            return Answer(sent, 0.0)
        answer = Answer(sent, self.variance(TEST_COUNTS))
        return self._withheld(answer, TEST_COUNTS, 0, is_count=True)

    def score_bins(self, state: State, *, noised: bool) -> Bins | None:
        """From public sizes and earlier sums only. A run without calibration has no budget here."""
        if not noised:
            return None if self.is_simulated else Bins.fine()
        if state.spec.calibration is None:
            return None
        # The number of test rows is not known in advance, so a usual split stands in for it.
        rows = sum(state.site_rows.values()) / 4 / len(state.spec.groups)
        deviation = math.sqrt(self.variance(TEST_SCORES) * len(state.site_rows))
        return Bins.coarse(state.spec.calibration.quantiles, rows, deviation)

    def test_logits(self, state: State) -> Tensor:
        return self._outputs(state, test=True)

    def variance(self, name: str) -> float:
        """Of the noise that this site adds to each cell of a histogram."""
        return self.guard.deviation(name) ** 2 if self.guard else 0.0

    def _train(self, query: Train, state: State, round_: int, share: float) -> Answer:
        if not 1 <= round_ <= self.trainer.schedule.rounds:
            raise InputError("A method can train only in a round, not before or after them.")
        if (
            self.guard
            and self.guard.shares_noise
            and not (
                self.trainer.schedule.is_summed and query.share is None and query.penalty is None
            )
        ):
            raise InputError(
                "With --noise shared, every site must send one step's gradient at the same scale, "
                "so the method cannot choose a share or a penalty. Use --noise own."
            )
        objective = self.trainer.objective
        if query.loss:
            made_up = torch.zeros(2, objective.classes, device=self.trainer.device)
            objective = replace(objective, loss=per_row(query.loss, *made_up))
        if query.cell_offsets is not None:
            offsets = torch.from_numpy(np.array(query.cell_offsets, np.float32))
            objective = replace(objective, offsets=offsets.to(self.trainer.device))
        if query.terms is not None:
            terms = torch.from_numpy(np.array(query.terms, np.float32))
            objective = replace(objective, terms=terms.to(self.trainer.device))
        change = self.trainer.train(
            state.weights if query.start is None else query.start,
            self.rows,
            round_=round_,
            client=self.index,
            guard=self.guard,
            # A plain copy, since indexing an object of the method's would show it the labels.
            cell_weights=None
            if query.cell_weights is None
            else np.array(query.cell_weights, float),
            objective=objective,
            penalty=query.penalty,
        )
        for values in change.values():
            values *= float(share)
        return self._withheld(Answer(change, None, float(share)), DP_SGD, round_)

    def _withheld(self, answer: Answer, what: str, which: object, is_count: bool = False) -> Answer:
        """Under shared noise, no method may read an answer. `which` tells it from its like."""
        if not (self.guard and self.guard.shares_noise):
            return answer
        plan = self.guard.plan
        release = plan.release(what) if what == DP_SGD else self.guard.side_release(what)
        described = f"{which} of {release.model_dump_json()}, clipped to {plan.clip_norm}"
        return SharedAnswer(answer, described, is_count=is_count)

    def _count(self, query: Histogram, state: State) -> np.ndarray:
        used, predictor = self._used(self.rows), predictor_of(state.spec)
        groups = self.rows.groups[used]
        return count_by(
            query.by,
            state.spec.vocabulary,
            self.rows.labels[used],
            groups,
            lambda: predictor.scores(self._outputs(state)[used], groups),
            predictor.decide,
        )

    def _used(self, rows: Examples) -> np.ndarray:
        """The rows that go into one answer: under DP, only one of each person."""
        if self.guard and rows.people is not None:
            return self.guard.one_row_each(People(rows.people))
        return np.arange(len(rows))

    def _clipped_sum(self, query: ClippedSum, state: State) -> np.ndarray:
        if not 0 < (norm := float(query.norm)) < math.inf:
            raise InputError(f"The norm of {query.name!r} must be positive, not {norm}.")
        rows, (groups, classes) = self.rows, state.spec.vocabulary.shape
        last = self._outputs(state)
        if not query.reads_outputs:
            last = torch.from_numpy(predictor_of(state.spec).predict_proba(last))
        columns = (
            functional.one_hot(torch.from_numpy(rows.labels), classes).float(),
            functional.one_hot(torch.from_numpy(rows.groups), groups).float(),
            last.float(),
        )
        shapes = rows.inputs.shape, (classes,), (groups,), last.shape[1:]
        function, sums = per_row(query.function, *map(torch.zeros, shapes)), []
        for batch in torch.from_numpy(self._used(rows)).split(rows_at_once(rows.inputs)):
            found = function(rows.inputs.take(batch).cpu(), *(one[batch] for one in columns))
            flat = found.detach().float().nan_to_num(0, 0, 0).double().reshape(len(batch), -1)
            factors = norm / flat.norm(dim=1).clamp(min=norm)
            sums.append((factors @ flat).reshape(found.shape[1:]))
        return np.asarray(torch.stack(sums).sum(0).numpy())

    def _released(self, name: str, index: int, counts: np.ndarray) -> np.ndarray:
        return self.guard.histogram(name, index, counts) if self.guard else counts

    def _outputs(self, state: State, *, test: bool = False) -> Tensor:
        """Kept until the weights change, since a fairness rule asks dozens of questions."""
        rows, version = self.test if test else self.rows, 0
        if not len(rows):
            return torch.zeros(0, objective_of(state.spec).outputs)
        for values in state.weights.values():
            version = zlib.crc32(np.ascontiguousarray(values).data, version)
        if test not in self._logits or self._logits[test][0] != version:
            self._logits[test] = version, self.trainer.outputs(state.weights, rows.inputs)
        return self._logits[test][1]
