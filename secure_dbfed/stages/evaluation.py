"""The last sums of a run: the model's errors on the test rows. No method sees them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from secure_dbfed.core.answers import Answer, SharedAnswer, Total
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.release import (
    TEST_COUNTS,
    TEST_GROUP_SCORES,
    TEST_INPUTS,
    TEST_OWN_SLICES,
    TEST_RANGE,
    TEST_SCORES,
    TEST_TOTALS,
)
from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.drift import Profile
from secure_dbfed.fairness.gap_changes import PairedCounts
from secure_dbfed.fairness.noised import Totals
from secure_dbfed.fairness.proxies import ColumnBins
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.fairness.scoring import Bins, ScoreCounts
from secure_dbfed.federation.stage import Exchange, RowsOfPeople, SiteView, Stage, State
from secure_dbfed.methods.dbfed import PRIORS
from secure_dbfed.stages.people import ROWS_OF_PEOPLE, count_people, unlimited
from secure_dbfed.store.arrays import Arrays, prefixed, under


@dataclass(frozen=True)
class Evaluated:
    """Counts of all sites' test rows. Those without a group may follow the groups as one more."""

    confusion: np.ndarray  # [table, group, true, predicted]: any rule, none, and further rules
    noise: float  # the deviation in each of its cells
    scores: ScoreCounts | None  # by group
    # A sum over the groups would have the noise of each, so these are counted apart.
    totals: Sequence[Totals] = ()  # for each table
    all_scores: ScoreCounts | None = None
    by_site: Mapping[str, "Evaluated"] = field(default_factory=dict)  # with all of their noise
    people: RowsOfPeople = field(default_factory=RowsOfPeople)
    own_slices: PairedCounts | None = None  # DBFed's decisions, against those as it was trained
    inputs: Profile | None = None  # only of rows that were chosen to test on

    def arrays(self) -> Arrays:
        """Of a `PrivateEvaluation`."""
        assert self.scores and self.all_scores
        scores = {"scores": self.scores, "all": self.all_scores}
        noise = self.noise, self.totals[0].deviation, *(one.deviation for one in scores.values())
        arrays = {"confusion": self.confusion, "noise": np.array(noise)}
        arrays["totals"] = np.stack([one.counts for one in self.totals])
        arrays["people"] = np.array(astuple(self.people))
        for name, one in scores.items():
            arrays |= {name: one.counts, f"{name}-bins": one.scores}
        for place, own in enumerate(self.by_site.values()):
            arrays |= prefixed(f"site-{place}", own.arrays())
        return arrays

    @classmethod
    def of(cls, arrays: Arrays, tables: list[int], sites: Sequence[str] = ()) -> "Evaluated":
        """From those arrays, with only these `tables`."""
        noise, in_totals, in_scores, in_all = arrays["noise"].tolist()
        most, mean, effect = arrays["people"].tolist()
        each = ((site, under(f"site-{place}", arrays)) for place, site in enumerate(sites))
        return cls(
            arrays["confusion"][tables],
            noise,
            ScoreCounts(arrays["scores-bins"], arrays["scores"], in_scores, effect=effect),
            [Totals(one, in_totals, effect) for one in arrays["totals"][tables]],
            ScoreCounts(arrays["all-bins"], arrays["all"], in_all, effect=effect),
            {site: cls.of(own, tables) for site, own in each if own},
            RowsOfPeople(int(most), mean, effect),
        )


class Evaluation(Stage[Evaluated]):
    """Exact counts, or noised ones as a run that began with an earlier release planned them."""

    reads = "test"

    def __init__(
        self,
        *,
        noised: bool,
        has_rule: bool,
        by_score: bool,
        by_person: bool,
        own_slices: bool = False,
        inputs: ColumnBins | None = None,
    ) -> None:
        """`by_score` also counts the rows by their scores, from which the AUC follows."""
        self._inputs = inputs
        self._noised, self._by_score, self._own_slices = noised, by_score, own_slices
        self._counts_people = by_person and not noised  # noised counts weigh each person as one
        self._decisions: list[Axis] = ["prediction", "unruled"] if has_rule else ["prediction"]
        if noised:  # charged beside the training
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
        group: Axis = "group" if self._noised else "group-or-none"  # such a run has no other rows
        answers = {
            str(axis): site.ask(Histogram(TEST_COUNTS, [group, "label", axis], index=index))
            for index, axis in enumerate(self._decisions)
        }
        if self._own_slices:
            answers[TEST_OWN_SLICES] = site.ask(_against_own_slices(site.state))
        if self._inputs:
            answers[TEST_INPUTS] = site.ask(by_input(self._inputs, spec.vocabulary.shape))
        if self._counts_people:
            answers[ROWS_OF_PEOPLE] = count_people(site)
        if not self._by_score:
            return answers
        if self._noised:
            assert spec.calibration is not None
            # The number of test rows is not known in advance, so a usual split stands in for it.
            rows = sum(site.state.site_rows.values()) / 4 / len(spec.groups)
            self._deviation = math.sqrt(site.planned_variance(TEST_SCORES))
            self._bins = Bins.coarse(spec.calibration.quantiles, rows, self._deviation)
        scores = Histogram(TEST_SCORES, [group, *by_score(spec.positive, self._bins)], index=0)
        return answers | {"scores": site.ask(scores)}

    def _keep(self, state: State, total: Total) -> None:
        confusion, scores = np.stack([total.values[axis] for axis in self._decisions]), None
        people = unlimited(total.values[ROWS_OF_PEOPLE]) if self._counts_people else RowsOfPeople()
        if self._by_score:
            counts, effect = total.values["scores"], people.design_effect
            scores = ScoreCounts(self._bins.scores, counts, self._deviation, effect=effect)
        noise = math.sqrt(total.variance or 0)
        paired = PairedCounts(total.values[TEST_OWN_SLICES]) if self._own_slices else None
        inputs = self._inputs and Profile.of(self._inputs.places, total.values[TEST_INPUTS], 0.0)
        inputs = inputs and inputs.weighing(people.most, people.design_effect, is_noised=False)
        self.result = Evaluated(
            confusion, noise, scores, people=people, own_slices=paired, inputs=inputs
        )


class PrivateEvaluation(Stage[Evaluated]):
    """Noised counts, for which the test rows have a whole budget of their own.

    The first sum tells how many rows there are, and the second counts their scores in as many
    bins as those rows bear.
    """

    reads = "test"

    def __init__(
        self,
        *,
        has_rule: bool,
        is_calibrated: bool,
        further_rules: Sequence[Callable[[], Rule]] = (),
        own_slices: bool = False,
        inputs: ColumnBins | None = None,
    ) -> None:
        self._inputs = inputs
        self._tables: list[tuple[Axis, Axis]] = [("prediction", "correct")]
        self._tables += [("unruled", "unruled-correct")] * has_rule
        self._further = further_rules
        self._table_count = tables = len(self._tables) + len(further_rules)
        self.side_releases = [
            SideRelease(TEST_COUNTS, tables, share=0.4 * tables),
            SideRelease(TEST_TOTALS, tables, share=0.12 * tables),
            SideRelease(TEST_SCORES, 1, share=0.33),
            SideRelease(TEST_GROUP_SCORES, 1, share=0.15),
            *[SideRelease(TEST_RANGE, 1, share=0.1)] * (not is_calibrated),
            *[SideRelease(TEST_OWN_SLICES, 1, share=0.1)] * own_slices,
            *[SideRelease(TEST_INPUTS, 1, share=0.2)] * bool(inputs),
        ]
        self._deviations: dict[str, float] = {}  # in the sums
        self._sums: dict[str, np.ndarray] = {}
        self._own: dict[str, dict[str, np.ndarray]] = {}  # by site
        self._bins: dict[str, Bins] = {}

    def closing(self) -> Sequence[Exchange]:
        return (
            Exchange("evaluation", self._count, self._choose_bins),
            Exchange("evaluation-scores", self._count_scores, self._keep),
        )

    def _count(self, site: SiteView) -> dict[str, Answer]:
        spec = site.state.spec
        for side in self.side_releases:
            self._deviations[side.what] = math.sqrt(site.planned_variance(side.what))
        queries: list[Histogram | OuterSum] = []
        for index, axes in enumerate(self._tables):
            queries += _table(index, *axes)
        if deviation := self._deviations.get(TEST_RANGE):
            edges = calibration.first_edges(site.state.counted_rows // 4, deviation)
            queries.append(Histogram(TEST_RANGE, [("log-odds", spec.positive, edges)], index=0))
        if TEST_OWN_SLICES in self._deviations:
            queries.append(_against_own_slices(site.state))
        if self._inputs:
            queries.append(by_input(self._inputs, spec.vocabulary.shape))
        answers = self._ask(site, queries)
        try:
            for index, fitted in enumerate(self._further, len(self._tables)):
                site.state.spec = spec.with_rule(fitted())
                answers |= self._ask(site, _table(index, "prediction", "correct"))
        finally:
            site.state.spec = spec
        return answers

    def _choose_bins(self, state: State, total: Total) -> None:
        self._sums |= total.values
        spec, labels = state.spec, self._sums[f"{TEST_TOTALS}-0"].sum(1)
        if spec.calibration:
            quantiles = spec.calibration.quantiles
        else:
            quantiles = located(self._sums[f"{TEST_RANGE}-0"], self._deviations[TEST_RANGE])
        rarer = min(labels[spec.positive], labels.sum() - labels[spec.positive])
        grouped = 1 - np.clip(self._sums[f"{TEST_COUNTS}-0"][-1].sum() / max(labels.sum(), 1), 0, 1)
        for name, share in ((TEST_SCORES, 1), (TEST_GROUP_SCORES, grouped / len(spec.groups))):
            self._bins[name] = Bins.for_noise(quantiles, rarer * share, self._deviations[name])

    def _count_scores(self, site: SiteView) -> dict[str, Answer]:
        everyone, each = (by_score(site.state.spec.positive, one) for one in self._bins.values())
        queries = [
            Histogram(TEST_SCORES, everyone, index=0),
            Histogram(TEST_GROUP_SCORES, ["group", *each], index=0),
        ]
        return self._ask(site, queries)

    def _ask(self, site: SiteView, queries: Sequence[Histogram | OuterSum]) -> dict[str, Answer]:
        answers = {f"{query.name}-{query.index}": site.ask(query) for query in queries}
        for name, answer in answers.items():
            if not (isinstance(answer, SharedAnswer) or site.name in site.state.idle_in_testing):
                self._own.setdefault(site.name, {})[name] = answer.values
        return answers

    def _keep(self, state: State, total: Total) -> None:
        part = 1 / math.sqrt(len(state.site_rows) - len(state.idle_in_testing))
        by_site = {site: self._evaluated(state, own, part, {}) for site, own in self._own.items()}
        self.result = self._evaluated(state, self._sums | total.values, 1, by_site)

    def _evaluated(
        self,
        state: State,
        counts: Mapping[str, np.ndarray],
        part: float,
        by_site: Mapping[str, Evaluated],
    ) -> Evaluated:
        """The counts have `part` of the sums' deviation."""
        noise = {name: part * deviation for name, deviation in self._deviations.items()}
        effect = state.people.design_effect

        def scores(name: str) -> ScoreCounts:
            own = counts[f"{name}-0"]
            return ScoreCounts(
                self._bins[name].scores,
                own.reshape(-1, *own.shape[-2:]),
                noise[name],
                effect=effect,
            )

        inputs, most = None, state.people.most
        if self._inputs:  # a person weighs 1 in these, and has a count in every column
            variance = (noise[TEST_INPUTS] / most) ** 2 * len(self._inputs.places)
            inputs = Profile.of(self._inputs.places, counts[f"{TEST_INPUTS}-0"], variance)
        tables, paired = range(self._table_count), counts.get(f"{TEST_OWN_SLICES}-0")
        return Evaluated(
            confusion=np.stack([counts[f"{TEST_COUNTS}-{n}"] for n in tables]),
            noise=noise[TEST_COUNTS],
            scores=scores(TEST_GROUP_SCORES),
            totals=[
                Totals(counts[f"{TEST_TOTALS}-{n}"], noise[TEST_TOTALS], effect) for n in tables
            ],
            all_scores=scores(TEST_SCORES),
            by_site=by_site,
            people=state.people,
            own_slices=None if paired is None else PairedCounts(paired, noise[TEST_OWN_SLICES]),
            inputs=inputs and inputs.weighing(most, effect, is_noised=True),
        )


def _table(index: int, decision: Axis, correct: Axis) -> list[Histogram]:
    return [
        Histogram(TEST_COUNTS, ["group-or-none", "label", decision], index=index),
        Histogram(TEST_TOTALS, ["label", correct], index=index),
    ]


def _against_own_slices(state: State) -> Histogram:
    own: Axis = "own-slice", state.sums.get(PRIORS)
    return Histogram(TEST_OWN_SLICES, ["group", "label", "prediction", own], index=0)


def by_input(bins: ColumnBins, shape: tuple[int, int]) -> OuterSum:
    """Counts in each column's bins. `shape` is the number of groups and of classes."""
    alike = np.ones((shape[0] + 1, shape[1], 1))
    return OuterSum(TEST_INPUTS, bins.matrix, math.sqrt(len(bins.places)), by_cell=alike, index=0)


def by_score(positive: int, bins: Bins) -> list[Axis]:
    return [("probability", positive, bins.edges), ("label", positive)]


def located(counts: np.ndarray, deviation: float) -> tuple[float, ...]:
    """Quantiles of scores that were never calibrated, from a noised count of their log-odds."""
    return tuple(1 / (1 + np.exp(-calibration.typical_scores(counts, deviation))))
