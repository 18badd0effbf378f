"""The last sum of a run: the model's errors on the test rows. No method sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.release import TEST_COUNTS, TEST_SCORES
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.scoring import Bins, ScoreCounts
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State


@dataclass(frozen=True)
class Evaluated:
    """Counts of all sites' test rows."""

    confusion: np.ndarray  # [table, group, true, predicted]: with any rule, and then without it
    noise: float  # the deviation in each of its cells
    scores: ScoreCounts | None


class Evaluation(Stage[Evaluated]):
    reads_test_rows = True

    def __init__(self, *, noised: bool, has_rule: bool, by_score: bool) -> None:
        """`by_score` also counts the rows by their scores, from which the AUC follows."""
        self._noised, self._by_score = noised, by_score
        self._decisions: list[Axis] = ["prediction", "unruled"] if has_rule else ["prediction"]
        if noised:  # charged beside the other releases, so that ε covers the test rows too
            tables = len(self._decisions)
            self.side_releases = [
                SideRelease(TEST_COUNTS, tables, share=0.03 * tables),
                *[SideRelease(TEST_SCORES, 1, share=0.03)] * by_score,
            ]
        self._bins, self._deviation = Bins.fine(), 0.0

    def closing(self) -> Sequence[Exchange]:
        return (Exchange("evaluation", self._count, self._keep),)

    def _count(self, site: SiteView) -> dict[str, Answer]:
        spec = site.state.spec
        answers = {
            str(axis): site.ask(Histogram(TEST_COUNTS, ["group", "label", axis], index=index))
            for index, axis in enumerate(self._decisions)
        }
        if not self._by_score:
            return answers
        if self._noised:
            assert spec.calibration is not None
            # The number of test rows is not known in advance, so a usual split stands in for it.
            rows = sum(site.state.site_rows.values()) / 4 / len(spec.groups)
            self._deviation = math.sqrt(site.planned_variance(TEST_SCORES))
            self._bins = Bins.coarse(spec.calibration.quantiles, rows, self._deviation)
        score: Axis = "probability", spec.positive, self._bins.edges
        scores = Histogram(TEST_SCORES, ["group", score, ("label", spec.positive)], index=0)
        return answers | {"scores": site.ask(scores)}

    def _keep(self, state: State, total: Total) -> None:
        confusion, scores = np.stack([total.values[axis] for axis in self._decisions]), None
        if self._by_score:
            scores = ScoreCounts(self._bins.scores, total.values["scores"], self._deviation)
        self.result = Evaluated(confusion, math.sqrt(total.variance or 0), scores)
