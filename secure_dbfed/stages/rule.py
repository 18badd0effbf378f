"""A fairness target: closing sums that end in a decision rule.

Trial rules come from the final model and earlier sums only. So a resumed run asks the same
questions, and the ledgers repeat their answers. All targets are asked about in the same sums.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from secure_dbfed.core.answers import Answer, SharedAnswer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.errors import UsedUpError
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.criteria import Aim, Target
from secure_dbfed.fairness.findings import FittedRules, described, uncounted
from secure_dbfed.fairness.fitting import CHECKS, TABLE, TRIALS, Counts, Fitter, Start
from secure_dbfed.fairness.groups import default_min_group_size
from secure_dbfed.fairness.overfitting import Overfitting
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State

HISTOGRAM, CHECK = "fair-histogram", "fair-checks"

_LACKING, _USED_UP = "lacking", "used-up"


class FittingRule(Stage[FittedRules]):
    """The model gets the rule of the first target. The others are kept for `retarget`."""

    def __init__(
        self,
        targets: Sequence[Target],
        *,
        min_group_size: int | None,
        aim: Aim | None,
        by_person: bool = False,
        positives: Sequence[Stage[np.ndarray]] = (),
    ) -> None:
        """Any `positives` have counted the training rows and the held-back rows beforehand."""
        self._positives = positives
        self._targets, self._min_group_size, self._aim = targets, min_group_size, aim
        more = 1.5 if by_person else 1  # a person's several rows multiply the noise
        self.side_releases = (
            SideRelease(HISTOGRAM, count=1, share=0.04 * more),
            SideRelease(CHECK, count=CHECKS * len(targets), share=0.08 * more),
        )
        self._deviations: dict[str, float] = {}  # in the sums
        self._fitters: list[Fitter] = []
        self._reads_own_counts = False

    def closing(self) -> Sequence[Exchange]:
        trials = (
            Exchange(f"{CHECK}-{n}", partial(self._try, n), self._learn) for n in range(TRIALS)
        )
        return (
            Exchange(HISTOGRAM, self._count_without_rule, self._begin),
            *trials,
            Exchange("fair-confirmation", self._confirm, self._finish),
        )

    def rule_for(self, target: Target) -> Rule:
        """Once all the sums have come back."""
        return self.result.fits[str(target)].rule

    def _count_without_rule(self, site: SiteView) -> dict[str, Answer | np.ndarray]:
        site.memory["fair.sizes"] = np.zeros((2, len(site.state.spec.groups)))
        for name in (HISTOGRAM, CHECK):
            self._deviations[name] = round(site.planned_variance(name), 6) ** 0.5
        sent: dict[str, Answer | np.ndarray] = {_USED_UP: np.zeros(1, np.int64)}
        try:
            return sent | {HISTOGRAM: _ask(site, None, Histogram(HISTOGRAM, TABLE, index=0))}
        except UsedUpError:  # by an earlier release's questions, whose answers fit no rule now
            groups, classes = site.state.spec.vocabulary.shape
            empty = np.zeros((groups + 1, classes, classes), np.int64)
            return {_USED_UP: np.ones(1, np.int64), HISTOGRAM: empty}

    def _begin(self, state: State, total: Total) -> None:
        spec, least = state.spec, self._min_group_size
        if least is None:
            least = default_min_group_size(state.counted_rows, len(spec.groups))
        counted = [one.result for one in self._positives]
        self._start = Start(
            spec.vocabulary,
            Counts(total.values[HISTOGRAM], self._deviations[HISTOGRAM]),
            self._deviations[CHECK],
            least,
            spec.calibration,
            spec.cut_off,
            self._aim,
            state.people.design_effect,
            Overfitting(*counted) if counted and counted[1].any() else None,
        )
        if not total.values[_USED_UP].any():
            self._fitters = [Fitter(target, self._start) for target in self._targets]

    def _check(self, site: SiteView, place: int, number: int, axes: Sequence[Axis]) -> Answer:
        query = Histogram(CHECK, axes, index=place * CHECKS + number)
        answer = _ask(site, self._fitters[place].proposal, query)
        if not isinstance(answer, SharedAnswer):  # which has too little noise to be used here
            self._reads_own_counts = True
            by_group = answer.values.reshape(len(answer.values), -1)[:-1]
            site.memory["fair.sizes"][0] += by_group.sum(1)
            site.memory["fair.sizes"][1] += (answer.variance or 0) * by_group.shape[1]
        return answer

    def _try(self, number: int, site: SiteView) -> dict[str, Answer] | np.ndarray:
        each = enumerate(self._fitters)
        return {str(n): self._check(site, n, number, one.axes) for n, one in each} or np.zeros(1)

    def _learn(self, state: State, total: Total) -> None:
        for place, fitter in enumerate(self._fitters):
            fitter.learn(total.values[str(place)])

    def _confirm(self, site: SiteView) -> dict[str, Answer | np.ndarray]:
        sent: dict[str, Answer | np.ndarray] = {
            f"{place}-{number}": self._check(site, place, number, TABLE)
            for place in range(len(self._fitters))
            for number in range(TRIALS, CHECKS)
        }
        # From the counts that the site has already released, so this costs nothing more.
        sizes, variances = site.memory.pop("fair.sizes")
        lacks = (sizes <= 2 * np.sqrt(variances)) & self._reads_own_counts
        return sent | {_LACKING: lacks.astype(np.int64)}

    def _finish(self, state: State, total: Total) -> None:
        start, numbers = self._start, range(TRIALS, CHECKS)
        fits = {str(target): uncounted(start.rule(target)) for target in self._targets}
        for place, fitter in enumerate(self._fitters):
            table = np.mean([total.values[f"{place}-{number}"] for number in numbers], 0)
            fit = fitter.confirm(Counts(table, start.check_deviation / len(numbers) ** 0.5))
            lacking, known = total.values[_LACKING], state.spec.known_group
            fits[str(fitter.target)] = described(fit, start, lacking, known_group=known)
        self.result = FittedRules(fits=fits, small_groups=start.small_groups * bool(self._fitters))
        state.spec = state.spec.with_rule(self.rule_for(self._targets[0]))


class KeepingRule(Stage[None]):
    """For a finished run whose results are rebuilt, and whose rule is no longer fitted that way."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self.result = rule, None

    def closing(self) -> Sequence[Exchange]:
        return (Exchange(HISTOGRAM, lambda site: np.zeros(1), self._adopt),)

    def _adopt(self, state: State, total: Total) -> None:
        state.spec = state.spec.with_rule(self._rule)


def _ask(site: SiteView, rule: Rule | None, query: Histogram) -> Answer:
    spec = site.state.spec
    site.state.spec = spec.with_rule(rule)
    try:
        return site.ask(query)
    finally:
        site.state.spec = spec
