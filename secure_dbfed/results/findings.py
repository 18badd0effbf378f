"""The one place where a report is built: for a finished run, for new rows, or for another rule."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np

from secure_dbfed.fairness.assessment import Vocabulary, assess, number
from secure_dbfed.fairness.bootstrap import proportion_interval, resample
from secure_dbfed.fairness.confusion import Margins, parts_and_bases, ratio
from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.fairness.cut_offs import aim_notices
from secure_dbfed.fairness.findings import FittedRules
from secure_dbfed.fairness.noised import Totals, count_or_none
from secure_dbfed.fairness.person_bootstrap import as_independent
from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.fairness.sections import (
    CellSizes,
    CutOff,
    Findings,
    RuleFit,
    Scores,
    Selection,
)
from secure_dbfed.fairness.verdict import judge, verdict_notices
from secure_dbfed.fairness.withholding import NoisedTable, assess_noised, judge_noised
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code, Notice, gravest_first
from secure_dbfed.parts import NO_GROUP, SMALLEST_SHOWN, shown
from secure_dbfed.results.rare_outcome import advise_a_cut_off
from secure_dbfed.results.ungrouped import add_ungrouped, count_everyone
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.report import Provenance, Report

_log = logging.getLogger(__name__)

_OPTIONS = {"share": "select_share", "recall": "min_recall"}

R = TypeVar("R", bound=Report)
FitSection = tuple[RuleFit | None, list[Notice]]  # `fair_target.fit`, and its notices


@dataclass(frozen=True)
class CountedRows:
    """All that a report needs of the rows that a model is judged on."""

    names: Vocabulary
    confusion: np.ndarray  # as `confusion_tables` gives them
    scores: ScoreCounts | None
    noise: float = 0.0  # the deviation in each cell of `confusion`
    by_person: Margins | None = None  # resamples of people, where one may have several rows
    cell_sizes: CellSizes | None = None
    totals: Sequence[Totals] = ()  # with noise, for each table, if they were counted apart
    all_scores: ScoreCounts | None = None  # likewise
    # If some rows have no group: the same counts with those as a last one, for overall figures.
    whole: "CountedRows | None" = None

    @classmethod
    def of(cls, names: Vocabulary, sums: Evaluated) -> "CountedRows":
        counted = cls(
            names,
            sums.confusion,
            sums.scores,
            sums.noise,
            totals=sums.totals,
            all_scores=sums.all_scores,
        )
        if not sums.noise and (people := sums.people).most > 1:
            # Other machines hold the people, so a person's rows are taken to be alike.
            counted = replace(
                counted,
                by_person=resample(sums.confusion[0], people.design_effect),
                cell_sizes=CellSizes(rows_of_ten_people=(SMALLEST_SHOWN - 1) * people.most + 1),
            )
        return counted._apart()

    def noised(self, table: int = 0) -> NoisedTable:
        counts = self.confusion[table]
        totals = self.totals[table] if self.totals else Totals.summed(counts, self.noise)
        return NoisedTable(counts, self.noise, totals, self.names)

    def assessed(
        self, small_groups: Collection[str] = (), cause: str | None = None, auc: float | None = None
    ) -> Findings:
        """The gaps are between the groups, and the overall figures are of all rows."""
        options: dict[str, Any] = {
            "small_groups": small_groups,
            "collapse_cause": cause,
            "auc": auc,
        }
        if self.noise:
            found = assess_noised(self.noised(), **options)
        else:
            found = assess(self.confusion[0], self.names, by_person=self.by_person, **options)
        if self.whole:
            add_ungrouped(found, self.whole.assessed((), cause, auc), self.names)
        return found

    def overall(self) -> Scores | None:
        scores = self.all_scores or self.scores
        return scores.overall() if scores else None

    @classmethod
    def exact(cls, spec: ModelSpec, rows: Scored, groups: Sequence[str] = ()) -> "CountedRows":
        """New rows may have more `groups` than the model knows."""
        names = Vocabulary(spec.classes, groups or spec.groups, spec.positive)
        count = len(names.groups)
        if (rows.groups < 0).any():
            rows, count = rows.as_last_group(count), count + 1
        return cls(
            names,
            rows.counts(spec, count),
            rows.by_score(spec, count),
            by_person=rows.by_person(spec, count),
            cell_sizes=rows.cell_sizes(spec, count),
        )._apart()

    def _apart(self) -> "CountedRows":
        """Any counts beyond the named groups are of rows without one, or are only noise."""
        count, people = len(self.names.groups), self.by_person
        if people:
            actual, predicted, correct = people.actual, people.predicted, people.correct
            people = Margins(actual[:, :count], predicted[:, :count], correct[:, :count])
        named = replace(self, confusion=self.confusion[:, :count], by_person=people)
        noise = self.noise * len(self.names.classes)
        if not count_or_none(self.confusion[0, count:].sum(), noise):
            return named
        names = replace(self.names, groups=[*self.names.groups, NO_GROUP])
        return replace(named, whole=replace(self, names=names))


def report_of(
    kind: type[R], made: Provenance, spec: ModelSpec, findings: Findings, notices: Iterable[Notice]
) -> R:
    """The findings' own notices join the given ones. The caller adds any further sections.

    This is the only way into a report for a notice. One from exact rows goes to the log instead.
    """
    shared = []
    for notice in gravest_first([*notices, *findings.notices]):
        if notice.may_be_shared:
            shared.append(notice)
        else:
            _log.warning("%s", notice)
    return kind(
        **dict(made),
        **{"fair_target": None} | findings.content(),
        format_version=1,
        classes=list(spec.classes),
        positive_label=spec.classes[spec.positive],
        warnings=list(map(str, shared)),
        notices=shared,
    )


def fit_section(spec: ModelSpec, rules: FittedRules) -> FitSection | None:
    if spec.rule is None:
        return None
    fit = rules.fits.get(str(spec.rule.target))
    return (fit.section, fit.notices) if fit else (None, [])


def findings_of(
    spec: ModelSpec,
    counts: CountedRows,
    fit: FitSection | None = None,
    *,
    small_groups: Collection[str] = (),
    collapse_cause: str | None = None,
    aim: Aim | None = None,
    placed: Selection | None = None,
) -> Findings:
    """Accuracy, fairness, the quality of the scores, and the verdict on any target.

    `placed` is what a cut-off was counted to do to the training rows.
    """
    names, tables, scores = counts.names, counts.confusion, counts.overall()
    noised = counts.noised() if counts.noise else None
    findings = counts.assessed(small_groups, collapse_cause, _auc_above_chance(scores))
    findings.scores = scores
    if scores:
        scores.calibrated = spec.calibration is not None
    if counts.cell_sizes:
        findings.cell_sizes = counts.cell_sizes
    by_group = counts.scores.by_group() if counts.scores else []
    for group, own in zip(findings.parts_of_rows(), chain(by_group, repeat(None)), strict=False):
        group.scores = own
    findings.cut_off, placed = None, None if spec.applied_rule else placed
    everyone = counts.whole or counts
    selected = everyone.noised().selection() if noised else None
    advise_a_cut_off(findings, spec, everyone.confusion[0].sum(0), selected)
    if spec.cut_off:
        findings.selection = selected or _selection(everyone)
        if not spec.applied_rule:
            stated = spec.cut_off.model_dump(exclude={"log_odds"}) | dict(placed or {})
            stated |= {_OPTIONS[aim.figure]: aim.value} if aim else {}
            findings.cut_off = _spanning(CutOff(**stated), findings.selection)
        if _auc_above_chance(scores):  # a cut-off gives up accuracy on purpose
            usual = Code.NO_BETTER_THAN_GUESSING
            findings.notices = [one for one in findings.notices if one.code != usual]
        if aim:
            findings.notices += aim_notices(aim, placed, findings.selection)
    if spec.rule and fit:
        if noised:
            target = judge_noised(spec.rule.target, counts.noised(1), noised)
        else:
            target = judge(spec.rule.target, tables[1], tables[0], names, counts.by_person)
        if counts.whole and not noised:  # noised totals count every row already
            count_everyone(target, counts.whole.confusion, findings)
        target.known_group, target.fit = spec.known_group, fit[0]
        target.applied = spec.rule.is_applied
        if not target.applied:  # only noise sets the two tables apart
            target.before, target.accuracy_paid, target.worsened = target.after, 0.0, []
        findings.fair_target = target
        findings.notices += [*fit[1], *verdict_notices(target)]
    return findings


def _spanning(cut_off: CutOff, tested: Selection) -> CutOff:
    """A model may fit its training rows better than new ones, so the test rows widen these."""
    for name in ("share", "recall"):
        own, other = cut_off.interval(name), tested.interval(name)
        if isinstance(own, list) and isinstance(other, list):
            setattr(cut_off, f"{name}_interval", [min(own[0], other[0]), max(own[1], other[1])])
    return cut_off


def _selection(counts: CountedRows) -> Selection:
    def of_all_groups(margins: Margins) -> list[np.ndarray]:
        return [part[:2, ..., counts.names.positive].sum(-1) for part in parts_and_bases(margins)]

    hits, rows = of_all_groups(Margins.of(counts.confusion[0]))
    share, recall = map(number, ratio(hits, rows))
    if counts.by_person:
        hits, rows = as_independent(hits, rows, *(one.T for one in of_all_groups(counts.by_person)))
    of_share, of_recall = np.transpose(proportion_interval(hits, rows)).tolist()
    return Selection(share=share, recall=recall, share_interval=of_share, recall_interval=of_recall)


def _auc_above_chance(scores: Scores | None) -> float | None:
    """The AUC, if the scores surely rank better than chance."""
    if scores and (interval := scores.interval("auc")) and interval[0] > 0.55:
        return shown(scores.auc)
    return None
