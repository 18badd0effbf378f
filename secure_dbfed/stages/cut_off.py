"""A cut-off: closing sums that search for it, and a last one that counts what it does."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.fairness.cut_offs import LOOKS, Search, selection_of
from secure_dbfed.fairness.sections import Selection
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.stages.calibration import Calibrating

SEARCH, CHECK = "cut-off-search", "cut-off-check"


class PlacingCutOff(Stage[Selection]):
    """The search steers by its noise, so the result comes from a count with noise of its own."""

    side_releases = (SideRelease(SEARCH, LOOKS, share=0.09), SideRelease(CHECK, 1, share=0.05))
    reads = "held-back"

    def __init__(self, aim: Aim, calibrating: Calibrating) -> None:
        self._aim, self._calibrating = aim, calibrating
        self._search: Search  # from the first look on

    def closing(self) -> Sequence[Exchange]:
        looks = (
            Exchange(f"{SEARCH}-{n}", partial(self._look, n), self._learn) for n in range(LOOKS)
        )
        return *looks, Exchange(CHECK, self._check, self._keep)

    def _look(self, number: int, site: SiteView) -> Answer:
        if not number:
            deviation, effect = (
                site.planned_variance(SEARCH) ** 0.5,
                site.state.people.design_effect,
            )
            self._search = Search(self._aim, self._calibrating.positive, deviation, effect)
        positive = site.state.spec.positive
        axes: list[Axis] = [("log-odds", positive, self._search.edges()), ("label", positive)]
        return site.ask(Histogram(SEARCH, axes[: 1 + (self._aim.figure == "recall")], index=number))

    def _learn(self, state: State, total: Total) -> None:
        self._search.learn(total.values)

    def _check(self, site: SiteView) -> Answer:
        positive, edge = site.state.spec.positive, np.array([self._search.found()])
        axes: list[Axis] = [("log-odds", positive, edge), ("label", positive)]
        return site.ask(Histogram(CHECK, axes, index=0))

    def _keep(self, state: State, total: Total) -> None:
        deviation, log_odds = round(total.variance or 0, 6) ** 0.5, self._search.found()
        self.result = found = selection_of(total.values, deviation, state.people.design_effect)
        score = self._calibrating.positive.score(log_odds)
        # A figure that could not be counted stays as calibration foresaw it.
        counted = found.model_dump(include={"share", "recall"}, exclude_none=True)
        foreseen = self._calibrating.positive.cut_off(self._aim)
        cut_off = foreseen.model_copy(update={"log_odds": log_odds, "score": score, **counted})
        state.spec = state.spec.model_copy(update={"cut_off": cut_off})
