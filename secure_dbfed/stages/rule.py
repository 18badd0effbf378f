"""A fairness target: closing sums that end in a decision rule.

Bins and trial rules come from public sizes, the final model and earlier sums only. So a resumed
run asks the same questions, and the ledgers repeat their answers.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.fairness.criteria import Aim, Target
from secure_dbfed.fairness.fitting import CHECKS, Fitter
from secure_dbfed.fairness.offsets import OffsetFitter
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.fairness.thresholds import ThresholdFitter
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.store.arrays import Arrays

HISTOGRAM = "fair-histogram"
CHECK = "fair-checks"
LACKING = "sites lacking"


def fitter_of(spec: ModelSpec, sums: dict[str, np.ndarray]) -> Fitter:
    kind = ThresholdFitter if len(spec.classes) == 2 else OffsetFitter
    return kind(spec.vocabulary, spec.known_group, sums)


class FittingRule(Stage[Arrays]):
    """The model gets the rule of the first target. The others are prepared for `retarget`.

    The result is the sums, from which the rule of any of the targets follows.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        *,
        min_group_size: int | None,
        aim: Aim | None,
        shares_noise: bool,
        by_person: bool = False,
        errs_upward: bool = True,
    ) -> None:
        self._first, self._shares_noise = targets[0], shares_noise
        self._min_group_size, self._aim = min_group_size, aim
        self._errs_upward = errs_upward
        more = 1.5 if by_person else 1  # a person's several rows multiply the noise
        self._checks = [(target, check) for target in targets for check in range(CHECKS)]
        self.side_releases = (
            SideRelease(HISTOGRAM, count=1, share=0.04 * more),
            SideRelease(CHECK, count=len(self._checks), share=0.08 * more),
        )
        self._sums: Arrays = {}
        self._check_variance = 0.0

    def closing(self) -> Sequence[Exchange]:
        checks = (
            Exchange(f"{CHECK}-{n}", partial(self._count_outcomes, n), partial(self._learn, n))
            for n in range(len(self._checks))
        )
        return (
            Exchange(HISTOGRAM, self._count_scores, self._start),
            *checks,
            Exchange("fair-groups", self._name_lacking, self._finish),
        )

    def rule_for(self, target: Target, spec: ModelSpec) -> Rule:
        """Once all the sums have come back."""
        return fitter_of(spec, self._sums).fit(target).rule

    def _fitter(self, state: State) -> Fitter:
        return fitter_of(state.spec, self._sums)

    def _count_scores(self, site: SiteView) -> Answer:
        state = site.state
        site.memory["fair.sizes"] = np.zeros((2, len(state.spec.groups)))
        self._check_variance = site.planned_variance(CHECK)
        deviation = float(np.sqrt(site.planned_variance(HISTOGRAM)))
        axes = self._fitter(state).histogram_axes(state.counted_rows, deviation)
        return site.ask(Histogram(HISTOGRAM, axes))

    def _start(self, state: State, total: Total) -> None:
        fitter = self._fitter(state)
        # Rounded, so that the last bits of an encrypted sum do not reach the rule.
        variances = np.round([total.variance or 0, self._check_variance], 6)
        cut_off, aimed = state.spec.cut_off, dict([self._aim] if self._aim else [])
        fitter.start(
            total.values,
            *variances,
            rows=state.counted_rows,
            min_group_size=self._min_group_size,
            select_share=aimed.get("share", cut_off.share if cut_off else None),
            min_recall=aimed.get("recall"),
            errs_upward=self._errs_upward,
        )
        _adopt(state, fitter.propose(self._first, 0))

    def _count_outcomes(self, number: int, site: SiteView) -> Answer:
        axes = self._fitter(site.state).outcome_axes(self._checks[number][0])
        answer = site.ask(Histogram(CHECK, axes, index=number))
        if self._shares_noise:  # a site's own counts have too little noise to be used
            return answer
        by_group = answer.values.reshape(len(answer.values), -1)
        site.memory["fair.sizes"][0] += by_group.sum(1)
        site.memory["fair.sizes"][1] += (answer.variance or 0) * by_group.shape[1]
        return answer

    def _learn(self, number: int, state: State, total: Total) -> None:
        fitter = self._fitter(state)
        fitter.learn(*self._checks[number], total.values)
        if number + 1 < len(self._checks):
            _adopt(state, fitter.propose(*self._checks[number + 1]))

    def _name_lacking(self, site: SiteView) -> np.ndarray:
        """From the counts that the site has already released, so this costs nothing more."""
        sizes, variances = site.memory.pop("fair.sizes")
        lacks = (sizes <= 2 * np.sqrt(variances)) & (not self._shares_noise)
        return np.asarray(lacks, np.int64)

    def _finish(self, state: State, total: Total) -> None:
        self.result = self._sums
        self._sums[LACKING] = total.values
        _adopt(state, self.rule_for(self._first, state.spec))


def _adopt(state: State, rule: Rule) -> None:
    state.spec = state.spec.model_copy(update={"rule": rule})
