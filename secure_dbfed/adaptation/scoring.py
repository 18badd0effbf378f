"""The final score, from exact rows. Only scoring reads a target's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.adaptation.method import ADAPTED, PLAIN
from secure_dbfed.adaptation.report.sections import (
    BothModels,
    Comparison,
    OnTarget,
    Parity,
    Selected,
)
from secure_dbfed.data.examples import Domain
from secure_dbfed.data.roles import ABSENT, EVERYONE
from secure_dbfed.fairness.assessment import (
    COLLAPSED_SHARE,
    Vocabulary,
    assess,
    no_better_than_guessing,
)
from secure_dbfed.fairness.bootstrap import RESAMPLES, percentile_interval, proportion_interval
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.stages.evaluation import Evaluated


@dataclass
class Figures:
    """All that a report takes from the rows that the models are judged on."""

    models: dict[str, OnTarget]
    comparison: Comparison | None = None
    rows: int | None = None  # the targets' rows that were scored
    one_class: dict[str, str] = field(default_factory=dict)  # by model, for nearly all those rows
    held_out: dict[str, int] = field(default_factory=dict)  # each domain's rows, if exact
    noise: float | None = None  # in each count by group
    notices: list[Notice] = field(default_factory=list)

    @classmethod
    def withheld(cls) -> "Figures":
        return cls({model: unscored(withholds=True) for model in (PLAIN, ADAPTED)})


def proportion(hits: np.ndarray) -> tuple[float, list[float]]:
    """The share of True, and its 95% interval."""
    ends = proportion_interval(np.asarray(hits.sum()), np.asarray(len(hits)))
    return float(hits.mean()), [float(end) for end in ends]


def unscored(*, withholds: bool = False) -> OnTarget:
    unknown = ["accuracy", "balanced_accuracy", "majority_class_accuracy", "smallest_cell"]
    unknown += ["scores", "fairness", "fairness_among_large_groups", "true_labels"]
    found = OnTarget(
        **dict.fromkeys(unknown), small_groups=[], intervals={"accuracy": None}, groups=[]
    )
    return found.model_copy(update={"withholds": True}) if withholds else found


def adapt_assessment(counts: np.ndarray, names: Vocabulary, scores: ScoreCounts | None) -> OnTarget:
    """As in `train`, but with null for what lacks the labels or the groups.

    The rows without a group may follow the groups in `counts`.
    """
    found = unscored()
    if not (rows := counts.sum()):
        return found
    accuracy, interval = proportion(np.arange(rows) < np.trace(counts.sum(0)))
    sizes, right = counts.sum((0, 2)), counts.sum(0).diagonal()
    if list(names.groups) != [EVERYONE]:
        by_group = CountedRows.of(names, Evaluated(counts[None], 0.0, None)).assessed()
        found = OnTarget(**by_group.content(), notices=by_group.notices)
    else:
        majority = float(sizes.max() / rows)
        found.accuracy, found.majority_class_accuracy = accuracy, majority
        found.notices = [no_better_than_guessing(majority)] * (accuracy <= majority)
    found.intervals = (found.intervals or {}) | {"accuracy": interval}
    found.balanced_accuracy = float(np.mean(right[sizes > 0] / sizes[sizes > 0]))
    # With two classes, the accuracy and the balanced accuracy together give all four cells away.
    cells = counts.sum(0) if len(sizes) == 2 else sizes
    found.smallest_cell = int(cells[cells > 0].min())
    found.scores = scores.overall().model_copy(update={"calibrated": False}) if scores else None
    return found


def _one_row_each(domain: Domain) -> np.ndarray:
    """Marks each person's first row. Intervals need rows that are independent."""
    places = np.arange(len(domain.rows))
    people = places if domain.rows.people is None else domain.rows.people
    return np.asarray(domain.counted & np.isin(places, np.unique(people, return_index=True)[1]))


@dataclass(frozen=True)
class Truth:
    """Every row of some domains, one domain after another."""

    labels: np.ndarray
    groups: np.ndarray
    held_out: np.ndarray
    domains: np.ndarray  # each row's number among the domains
    is_source: np.ndarray
    used: np.ndarray  # marks the rows on which a report's figures may rest

    @classmethod
    def of(cls, domains: Sequence[Domain], *, held_out_only: bool) -> "Truth":
        sizes = [len(one.rows) for one in domains]
        known = [one.truth or (one.rows.labels, one.rows.groups) for one in domains]
        labels, groups = (np.concatenate(codes) for codes in zip(*known, strict=True))
        held_out = np.concatenate([one.held_out for one in domains])
        used = np.concatenate([_one_row_each(one) for one in domains])
        return cls(
            labels,
            groups,
            held_out,
            np.repeat(np.arange(len(domains)), sizes),
            np.repeat([one.is_source for one in domains], sizes),
            used & held_out if held_out_only else used,
        )

    @property
    def targets(self) -> np.ndarray:
        return np.asarray(~self.is_source & self.used)

    @property
    def scored(self) -> np.ndarray:
        """Marks the targets' rows that have a label."""
        return np.asarray(self.targets & (self.labels != ABSENT))

    def assess(self, probabilities: np.ndarray, names: Vocabulary) -> OnTarget:
        groups, labels, own = (v[self.scored] for v in (self.groups, self.labels, probabilities))
        count = len(names.groups) + 1  # the last is for the rows without one
        counts = count_confusion(groups % count, labels, own.argmax(1), (count, len(names.classes)))
        outcomes = labels == names.positive
        scores = ScoreCounts.exact(own[:, names.positive], outcomes, groups % count, count)
        found = adapt_assessment(counts, names, scores)
        found.parity = self.parity(probabilities.argmax(1), names)
        return found

    def parity(self, predicted: np.ndarray, names: Vocabulary) -> Parity | None:
        """The one gap that needs no labels, on every target row that has a group."""
        rows = self.targets & (self.groups != ABSENT)
        if list(names.groups) == [EVERYONE] or not rows.any():
            return None
        own = predicted[rows]
        found = assess(count_confusion(self.groups[rows], own, own, names.shape), names)
        return Parity(
            demographic_parity_gap=found.metric("demographic_parity_gap"),
            interval=found.interval("demographic_parity_gap"),
            groups=[
                Selected(name=group.name, rows=group.rows, selection_rate=group.selection_rate)
                for group in found.groups
            ],
        )

    def compare(self, rows: np.ndarray, adapted: np.ndarray, plain: np.ndarray) -> BothModels:
        """Both models on the marked rows. The gain's interval resamples the rows in pairs."""
        found = BothModels.of_none(int(rows.sum()))
        if not rows.any():
            return found
        after, before = ((own == self.labels)[rows] for own in (adapted, plain))
        found.accuracy, found.accuracy_interval = proportion(after)
        found.source_only_accuracy, found.source_only_accuracy_interval = proportion(before)
        change = after.astype(int) - before
        # Half a row of each outcome, so that two models that always agree are not sure to.
        shares = np.bincount(change + 1, minlength=3) + 0.5
        draws = np.random.default_rng(0).multinomial(len(change), shares / shares.sum(), RESAMPLES)
        ends = percentile_interval((draws[:, 2] - draws[:, 0]) / len(change))
        found.gain, found.gain_interval = float(change.mean()), list(ends or ())
        return found


def exact_figures(
    truth: Truth, domains: Sequence[Domain], scores: Mapping[str, np.ndarray], names: Vocabulary
) -> Figures:
    """`scores` are the probabilities of one model or both, for every row of every domain."""
    rows, scored = int(truth.targets.sum()), int(truth.scored.sum())
    found = Figures(
        {model: truth.assess(own, names) for model, own in scores.items()},
        rows=scored,
        held_out={one.name: int(one.held_out.sum()) for one in domains},
    )
    if 0 < scored < rows:
        some = Exact(f"{rows - scored:,} of {rows:,}", "Some")
        text = " target rows have no label, and are not scored."
        found.notices = [Notice.of(Code.UNSCORED_TARGET_ROWS, some, text)]
    if ADAPTED not in scores:
        return found
    after, before = scores[ADAPTED].argmax(1), scores[PLAIN].argmax(1)
    for model, own in ((ADAPTED, after), (PLAIN, before)) if rows else ():
        if (counts := np.bincount(own[truth.targets])).max() >= COLLAPSED_SHARE * rows:
            found.one_class[model] = names.classes[int(counts.argmax())]

    def on(marked: np.ndarray) -> BothModels:
        return truth.compare(marked, after, before)

    found.comparison = Comparison(
        target=on(truth.scored),
        target_held_out=on(truth.scored & truth.held_out),
        source_held_out=on(truth.is_source & truth.held_out & truth.used),
        by_target=[
            on(truth.scored & (truth.domains == index)).model_copy(update={"name": one.name})
            for index, one in enumerate(domains)
            if not one.is_source
        ],
        agreement=float((after == before)[truth.targets].mean()) if rows else None,
    )
    return found
