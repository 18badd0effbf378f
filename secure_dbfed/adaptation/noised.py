"""An adaptation's figures under DP, from noised counts of each domain's held-out rows.

None of these counts is sent, so a site adds all of the noise itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.adaptation.method import ADAPTED, PLAIN
from secure_dbfed.adaptation.report.sections import (
    BothModels,
    Comparison,
    OnTarget,
    Parity,
    Selected,
)
from secure_dbfed.adaptation.scoring import Figures, Truth, unscored
from secure_dbfed.adaptation.settings import TEST_PREDICTIONS
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.queries import Histogram, Train
from secure_dbfed.core.release import TEST_COUNTS, TEST_RANGE, TEST_SCORES, TEST_TOTALS
from secure_dbfed.core.rows import Occasion, PrivateRows, Rows
from secure_dbfed.data.examples import Domain, Examples, Inputs, TensorInputs
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.fairness.assessment import COLLAPSED_SHARE, Vocabulary, number
from secure_dbfed.fairness.calibration import first_edges
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.noised import Rates, Totals, count_or_none, deviations, shares_of
from secure_dbfed.fairness.scoring import Bins, ScoreCounts
from secure_dbfed.fairness.sections import Scores
from secure_dbfed.fairness.withholding import (
    SURELY_MOST,
    interval_of,
    not_shown_better,
)
from secure_dbfed.models.predictor import Predictor, predictor_of
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.stages.evaluation import Evaluated, by_score, located

_MODELS = PLAIN, ADAPTED  # a model's place is the index of its releases


class _Counts(NamedTuple):
    cells: np.ndarray
    deviation: float  # of the noise in each

    def summed(self, axis: int) -> "_Counts":
        return _Counts(self.cells.sum(axis), self.deviation * math.sqrt(self.cells.shape[axis]))

    @property
    def rows(self) -> int | None:
        return count_or_none(self.cells.sum(), self.deviation * math.sqrt(self.cells.size))


def _together(each: Sequence[_Counts]) -> _Counts:
    return _Counts(np.sum([one.cells for one in each], 0), math.hypot(*(d for _, d in each)))


@dataclass(frozen=True)
class _Finished:
    """A model for the core, whose rows are the outputs that the network has given."""

    spec: ModelSpec
    names: Vocabulary
    version: int = 0
    sends_gradients: bool = False

    def outputs(self, inputs: Inputs) -> Any:
        return inputs.take(torch.arange(len(inputs)))

    def predictor(self, *, with_rule: bool = True) -> Predictor:
        return predictor_of(self.spec)

    def update(self, query: Train, rows: Rows, round_: int, site: int) -> Weights:
        raise TypeError("A finished model is not trained.")


class NoisedScoring:
    """Every question is always asked, so that what is spent never depends on the rows."""

    def __init__(
        self,
        spec: ModelSpec,
        domains: Sequence[Domain],
        outputs: Mapping[str, Tensor],
        ledgers: Sequence[Ledger],
    ) -> None:
        """`outputs` are each model's, for every row of every domain."""
        self._spec, self._domains, self._outputs, self._ledgers = spec, domains, outputs, ledgers
        self._truth = Truth.of(domains, held_out_only=True)
        self._targets = [place for place, one in enumerate(domains) if not one.is_source]

    def figures(self) -> Figures:
        truth = self._truth
        plain_is_right = predictor_of(self._spec).predict(self._outputs[PLAIN]) == truth.labels
        # One table has both models' errors: its "group" is whether the source-only one is right.
        paired = Histogram(TEST_TOTALS, ["group", "label", "correct"], index=0)
        pairs = [
            self._ask(place, ADAPTED, paired, plain_is_right.astype(np.int64), 2)
            for place in range(len(self._domains))
        ]
        at_targets = [pairs[place] for place in self._targets]
        at_sources = [own for place, own in enumerate(pairs) if place not in self._targets]
        comparison = Comparison(
            target=_both_models(at_targets),
            target_held_out=_both_models(at_targets),
            source_held_out=_both_models(at_sources),
            by_target=[
                _both_models([own]).model_copy(update={"name": self._domains[place].name})
                for place, own in zip(self._targets, at_targets, strict=True)
            ],
            agreement=None,
        )
        found = replace(Figures.withheld(), comparison=comparison, rows=comparison.target.rows)
        for model, totals in _totals(_together(at_targets)).items() if at_targets else ():
            self._assess(found, model, totals)
        return found

    def _assess(self, found: Figures, model: str, totals: Totals) -> None:
        names, index = self._spec.vocabulary, _MODELS.index(model)
        own, scores = unscored(withholds=True), self._scores(model, totals)
        if len(names.groups) > 1:
            table = self._count(model, TEST_COUNTS, ["group-or-none", "label", "prediction"])
            if totals.rows:
                sums = Evaluated(table.cells[None], table.deviation, None, [totals])
                by_group = CountedRows.of(names, sums).assessed()
                own = OnTarget(**by_group.content(), notices=by_group.notices)
                found.noise = table.deviation
        elif not np.isnan((accuracy := totals.accuracy()).values):
            own.accuracy, own.intervals = (
                float(accuracy.values),
                {"accuracy": interval_of(accuracy)},
            )
            largest = totals.class_shares().values[totals.counts.sum(1).argmax()]
            own.majority_class_accuracy = number(largest)
            own.notices = [not_shown_better()] * bool(own.accuracy <= largest)
        if totals.rows:
            recalls = Rates.of(totals.counts[:, 1], totals.counts.sum(1), totals.deviation, 2)
            own.balanced_accuracy, own.scores = number(recalls.values.mean()), scores

        # These need no labels. The last group is of the rows that lack one.
        query = Histogram(TEST_PREDICTIONS, ["group", "prediction"], index=index)
        groups, count = self._truth.groups % (len(names.groups) + 1), len(names.groups) + 1
        predicted = _together(
            [self._ask(place, model, query, groups, count, every=True) for place in self._targets]
        )
        if len(names.groups) > 1:
            own.parity = _parity(_Counts(predicted.cells[:-1], predicted.deviation), names)
        shares = shares_of(*predicted.summed(0))
        if (tops := (shares.values >= COLLAPSED_SHARE) & (shares.low >= SURELY_MOST)).any():
            found.one_class[model] = names.classes[int(tops.argmax())]
        found.models[model] = own

    def _scores(self, model: str, totals: Totals) -> Scores:
        positive, plans = self._spec.positive, [self._ledgers[n].plan for n in self._targets]
        ranging, noise = (
            math.hypot(*(plan.release(name).noise_multiplier for plan in plans))
            for name in (TEST_RANGE, TEST_SCORES)
        )
        edges = first_edges(sum(plan.rows for plan in plans), ranging)
        quantiles = located(*self._count(model, TEST_RANGE, [("log-odds", positive, edges)]))
        positives = totals.counts[positive].sum()
        bins = Bins.for_noise(quantiles, min(positives, totals.counts.sum() - positives), noise)
        counts, _ = self._count(model, TEST_SCORES, by_score(positive, bins))
        scores = ScoreCounts(bins.scores, counts[None], noise).overall()
        return scores.model_copy(update={"calibrated": False})

    def _count(self, model: str, name: str, by: Sequence[Axis]) -> _Counts:
        """Of all targets' rows that can be scored."""
        query, groups = Histogram(name, by, index=_MODELS.index(model)), self._truth.groups
        count = len(self._spec.groups)
        return _together([self._ask(n, model, query, groups, count) for n in self._targets])

    def _ask(
        self,
        place: int,
        model: str,
        query: Histogram,
        groups: np.ndarray,
        count: int,
        *,
        every: bool = False,
    ) -> _Counts:
        """Of a domain's held-out rows, in `count` `groups`. Only `every` has the unlabelled."""
        truth, domain = self._truth, self._domains[place]
        own = np.flatnonzero(truth.domains == place)
        rows = Examples(
            TensorInputs(self._outputs[model][own]),
            truth.labels[own],
            groups[own],
            domain.rows.people,
        )
        can_be_scored = truth.labels[own] != ABSENT
        asked = np.flatnonzero(domain.held_out & domain.counted & (can_be_scored | every))
        names = replace(self._spec.vocabulary, groups=[""] * count)
        answer = PrivateRows(rows.select(asked), self._ledgers[place]).answer(
            query, Occasion(_Finished(self._spec, names), 1)
        )
        return _Counts(answer.values, math.sqrt(answer.variance or 0))


def _totals(pairs: _Counts) -> dict[str, Totals]:
    plain = pairs.summed(2)
    return {PLAIN: Totals(plain.cells.T, plain.deviation), ADAPTED: Totals(*pairs.summed(0))}


def _both_models(each: Sequence[_Counts]) -> BothModels:
    if not each:
        return BothModels.of_none(0)
    pairs = _together(each)
    found = BothModels.of_none(pairs.rows)
    before, after = (own.accuracy() for own in _totals(pairs).values())
    if not pairs.rows or np.isnan(before.values + after.values):
        return found
    found.accuracy, found.accuracy_interval = float(after.values), interval_of(after)
    found.source_only_accuracy = float(before.values)
    found.source_only_accuracy_interval = interval_of(before)
    cells, noise = pairs.summed(1)
    found.gain = gain = found.accuracy - found.source_only_accuracy
    # From the rows on which the models differ, and half a row of each kind, and from the noise.
    changed = max(cells[0, 1], 0) + max(cells[1, 0], 0) + 1
    variance = max(changed - gain**2 * pairs.rows, 0) + noise**2 * (2 + 4 * gain**2)
    reach = deviations() * math.sqrt(variance) / pairs.rows
    found.gain_interval = [max(gain - reach, -1), min(gain + reach, 1)]
    return found


def _parity(predicted: _Counts, names: Vocabulary) -> Parity:
    """The gap is withheld if a group's rate is, since it might be much wider."""
    shares = [shares_of(own, predicted.deviation) for own in predicted.cells]
    sizes = [_Counts(own, predicted.deviation).rows for own in predicted.cells]
    each = list(zip(names.groups, sizes, shares, strict=True))
    groups = [
        Selected(name=name, rows=rows, selection_rate=number(own.values[names.positive]))
        for name, rows, own in each
    ]
    compared = np.array([own for name, rows, own in each if rows or not is_catch_all(name)])
    if len(compared) < 2 or np.isnan(compared).any():
        return Parity(demographic_parity_gap=None, interval=None, groups=groups)
    values, low, high = compared.swapaxes(0, 1)  # each is [group, class]
    ends = max((low.max(0) - high.min(0)).max(), 0), (high.max(0) - low.min(0)).max()
    gap = float(np.ptp(values, 0).max())
    return Parity(demographic_parity_gap=gap, interval=list(map(float, ends)), groups=groups)
