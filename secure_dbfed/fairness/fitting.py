"""Fitting a rule to one target. A fitter sees sums over all sites, never a row.

It starts from what the model predicts without a rule. It then proposes trial rules, and learns
from counts of what they predict. Last, fresh counts of the best decide whether that is applied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.ascent import Ascent
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.calibration import Calibration, CutOff, even_odds, own_log_odds
from secure_dbfed.fairness.confusion import Axis, Margins, parts_and_bases
from secure_dbfed.fairness.criteria import SELECTION, TRUE_POSITIVE, Aim, Target
from secure_dbfed.fairness.groups import small_groups
from secure_dbfed.fairness.overfitting import WHEN_FITTED, Overfitting, recall_goal
from secure_dbfed.fairness.rules import ShiftRule
from secure_dbfed.fairness.sections import NotApplied

TRIALS, CONFIRMATIONS = 24, 8
CHECKS = TRIALS + CONFIRMATIONS
TABLE: Sequence[Axis] = "group-or-none", "label", "prediction"

_AVERAGED = 14  # the last steps, whose mean is the last trial
_PATIENCE = 12  # the trials within which bends must show their worth
_FEWEST_ROWS, _FEWEST_DEVIATIONS = 10, 4
_LEEWAY = 0.1  # of a share, or of the rest if that is smaller
_PRICE = 2.0  # the most accuracy that a rule pays for a gap that stays open, point for point
_SHARE_PRICE = 2.0
_LEAST_GAIN = 0.2  # of the way to the target
_CHANCE = 0.05  # how often equal groups may be taken to differ
_UNKNOWN_SPREAD = 3.0


@dataclass(frozen=True)
class Counts:
    """`table[group, label, prediction]`, whose last group is the rows without one.

    If no labels were counted, their axis has one cell, and only selection rates mean anything.
    """

    table: np.ndarray
    deviation: float  # of the noise in each cell

    @property
    def margins(self) -> Margins:
        return _margins(self.table[:-1])

    @property
    def everyone(self) -> Margins:
        return _margins(self.table.sum(0, keepdims=True))


def _margins(table: np.ndarray) -> Margins:
    return (
        Margins.of(table) if table.shape[1] > 1 else Margins(table[:, 0], table[:, 0], table[:, 0])
    )


@dataclass(frozen=True)
class Start:
    """The model without a rule, and what all of its targets have in common."""

    names: Vocabulary
    counts: Counts
    check_deviation: float
    min_group_size: int  # smaller groups do not steer a rule
    calibration: Calibration | None = None
    cut_off: CutOff | None = None
    aim: Aim | None = None  # of that cut-off
    effect: float = 1.0  # so many rows say as much as an independent one
    overfitting: Overfitting | None = None

    def in_training(self, target: Target) -> Target:
        """What the training rows must meet, so that new rows meet the target."""
        if target.setting != "min_group_recall" or not self.overfitting:
            return target
        return target._replace(bound=self.overfitting.needed_in_training(target.bound, self.effect))

    @property
    def small_groups(self) -> list[str]:
        return small_groups(self.counts.margins.rows, self.names.groups, self.min_group_size)

    def rule(self, target: Target) -> ShiftRule:
        """With shifts of 0, it would decide as the model does, or for a floor select a few more."""
        names, cut_off, calibration = self.names, self.cut_off and self.cut_off.log_odds, None
        if len(names.classes) > 2:
            calibration = self.calibration and self.calibration.model_copy(update={"quantiles": ()})
        if cut_off is None and (len(names.classes) == 2 or target.setting == "min_group_recall"):
            cut_off = even_odds(self.calibration, names.positive, len(names.classes))
        return ShiftRule(
            **target._asdict(), positive=names.positive, cut_off=cut_off, calibration=calibration
        )

    def least_shift(self, target: Target) -> float:
        """For a floor on recall: what all groups together need, however little each one shows."""
        if target.setting != "min_group_recall" or (self.aim and self.aim.figure == "share"):
            return 0.0
        if self.overfitting:
            needed = self.overfitting.cut_off(target.bound, self.effect)
        elif self.calibration:
            positives = max(self.counts.everyone.actual[0, self.names.positive], 1)
            noise = self.counts.deviation / positives
            goal = recall_goal(target.bound, positives / self.effect, noise, is_fitted=True)
            scores = np.clip(self.calibration.quantiles, 1e-30, 1 - 1e-6)
            score = np.interp(1 - goal, scores.cumsum() / scores.sum(), scores)
            needed = own_log_odds(self.calibration, self.names.positive, float(score))
        else:
            return 0.0
        return max((self.rule(target).cut_off or 0.0) - needed, 0.0)

    @property
    def spread(self) -> float:
        """The scale of the log-odds that a rule shifts. Its steps are measured in that."""
        if not self.calibration:
            return _UNKNOWN_SPREAD
        ends = np.quantile(self.calibration.quantiles, [0.1, 0.9]).clip(1e-30, 1 - 1e-6)
        ends = np.log(ends / (1 - ends))
        if len(self.names.classes) == 2:
            ends = self.calibration.curves[0].inverse(ends)
        return max(float(np.ptp(ends)) / 4.4, 0.05)


@dataclass(frozen=True)
class Reading:
    """What counts say of a rule on the training rows, each figure with its noise."""

    rates: np.ndarray  # [rate, group, judged class]; NaN for a rate that is left out
    noise: np.ndarray
    shares: np.ndarray  # [class]; with an aim for recall, the positive label's is that
    share_noise: float
    selected: float  # the positive label's share of the rows
    selected_noise: float
    accuracy: float

    def figure(self, target: Target) -> float:
        """The target's metric, or NaN if too few groups are left."""
        return float(metrics.of_target(target, self.rates))

    def doubt(self, target: Target) -> float:
        """The noise in that figure, from the groups that may lie furthest out."""
        with metrics.allowing_empty_cells():
            moved = self.noise * np.sign(self.rates - np.nanmean(self.rates, 1, keepdims=True))
            if target.setting == "min_group_recall":
                moved = -self.noise * np.sqrt(2)  # one rate, where a gap has two
            worse = metrics.of_target(target, (self.rates + moved / np.sqrt(2)).clip(0, 1))
        return float(np.nan_to_num(abs(worse - self.figure(target))))


@dataclass(frozen=True)
class Fit:
    rule: ShiftRule
    not_applied: NotApplied | None
    aimed: float
    before: Reading
    tried: Reading  # of the best rule, whether or not it is applied
    errors: np.ndarray  # the rates' standard errors, from sampling and from noise
    usual_rates: np.ndarray  # of all groups together, without a rule

    @property
    def after(self) -> Reading:
        return self.before if self.not_applied else self.tried


class Fitter:
    proposal: ShiftRule  # the next trial, and after the last the rule to be confirmed

    def __init__(self, target: Target, start: Start) -> None:
        self.target, self._start, names = target, start, start.names
        self._goal, self._least = start.in_training(target), start.least_shift(target)
        self._judged = target.judged(len(names.classes), names.positive)
        self._deviation = start.check_deviation / np.sqrt(_AVERAGED)  # in the mean of the steps
        bases = self._of_target(parts_and_bases(start.counts.margins)[1])
        noise = max(self._deviation, start.counts.deviation)
        enough = bases >= max(_FEWEST_ROWS, _FEWEST_DEVIATIONS * noise)
        enough &= ~np.isin(list(names.groups), start.small_groups)[:, None]
        self._bases = np.where(enough, bases, np.nan)
        self._before = self._read(start.counts)
        self._trials: list[tuple[np.ndarray, Reading]] = []
        self._begin(may_bend=len(target.rates) == len(names.classes) == 2)

    def _begin(self, *, may_bend: bool) -> None:
        bases, spread = np.nan_to_num(self._bases), self._start.spread
        self._ascent = Ascent(self.target, bases, spread, self._least)
        self._may_bend = may_bend
        self._steps: list[np.ndarray] = []  # each holds the shifts and then the bends
        if self._least:
            self._propose()
        else:
            self._tilt(self._before)

    @property
    def axes(self) -> Sequence[Axis]:
        """Of a trial's counts. Parity needs no labels, and fewer cells hold less noise."""
        if self.target.rates == [SELECTION] and not self._holds_recall:
            return "group-or-none", "prediction"
        return TABLE

    def learn(self, counts: np.ndarray) -> None:
        table = counts.reshape(len(counts), -1, counts.shape[-1])
        reading = self._read(Counts(table, self._start.check_deviation))
        self._trials.append((self._proposed(), reading))
        low, high = (ends[self._judged] for ends in self._limits)
        self._ascent.level(reading.shares[self._judged], low, high)
        self._tilt(reading)
        # Bends cost much accuracy, so the fit starts again without them if they do little.
        if len(self._trials) == _PATIENCE and self._ascent.bends_in_vain(self.target.bound / 2):
            self._begin(may_bend=False)

    def confirm(self, counts: Counts) -> Fit:
        """The trials were steered by their own noise, so only fresh `counts` can judge the rule."""
        reason = self._objection(tried := self._read(counts))
        rule, aimed = self._start.rule(self.target) if reason else self.proposal, self._aim.max()
        return Fit(rule, reason, float(aimed), self._before, tried, self._errors, self._usual_rates)

    def _tilt(self, reading: Reading) -> None:
        ascent, rates = self._ascent, np.nan_to_num(reading.rates)
        ascent.tilt(rates, np.nan_to_num(reading.noise), self._aim)
        if self._may_bend:
            ascent.bend(rates, self._errors, self._aim)
        self._propose()

    def _propose(self) -> None:
        self._steps.append(np.stack([self._ascent.shifts, self._ascent.bends]))
        terms = np.zeros((2, *self._start.names.shape))
        terms[..., self._judged] = self._proposed().round(6)
        shifts, bends = (tuple(map(tuple, one)) for one in terms.tolist())
        fitted = {"shifts": shifts, "bends": bends if terms[1].any() else ()}
        self.proposal = self._start.rule(self.target).model_copy(update=fitted)

    def _proposed(self) -> np.ndarray:
        if len(self._trials) < TRIALS - 1:
            return self._steps[-1]
        if len(self._trials) < TRIALS:
            return np.asarray(np.mean(self._steps[-(len(self._steps) * _AVERAGED // TRIALS) :], 0))

        # Where scores are tied, the mean of two good rules can be a bad one.
        def fault(trial: tuple[np.ndarray, Reading], deviations: float) -> float:
            shifts, found = trial
            excess = self._goal.excess(found.figure(self.target))
            if self.target.setting == "min_group_recall":  # more than the aim selects too many
                excess = abs(found.figure(self.target) - self._aim.min())
            excess = np.fmax(excess + deviations * found.doubt(self.target), 0)
            beyond = self._beyond(found) + deviations * found.share_noise
            return float(excess + _SHARE_PRICE * max(beyond, 0) + 1e-6 * np.abs(shifts).sum())

        *steps, mean = self._trials[1 - len(self._steps) :]  # since the ascent began
        best = min(steps, key=lambda trial: fault(trial, 2))
        return best[0] if fault(best, 2) < fault(mean, -2) - 1e-3 else mean[0]

    def _objection(self, tried: Reading) -> NotApplied | None:
        if self._least:  # all groups together need a rule, whatever each one's counts show
            return None
        target, before = self._goal, self._before
        was, now = (target.excess(one.figure(target)) for one in (before, tried))
        if np.isnan(was):
            return "not-measured"
        if was <= 0:
            return "already-met"
        if target.setting != "min_group_recall" and self._may_be_equal():
            return "chance"
        doubt = np.hypot(before.doubt(target), tried.doubt(target))
        if not was - now > max(doubt, _LEAST_GAIN * was):
            return "no-gain"
        if (
            self._beyond(tried)
            > 3 * tried.share_noise + _LEEWAY * _smaller_part(before.shares).max()
        ):
            return "share"
        if target.setting == "min_group_recall":
            return None
        gap = Target(target.criterion)
        narrowed = before.figure(gap) - tried.figure(gap) + before.doubt(gap) + tried.doubt(gap)
        paid = before.accuracy - tried.accuracy - 3 * tried.selected_noise
        return "too-costly" if now > 2 * doubt and paid > _PRICE * narrowed else None

    def _may_be_equal(self) -> bool:
        """By a chi-squared test. A rule that is fitted to chance opens a gap on new rows."""
        from scipy.special import chdtrc  # slow to import

        before, groups = self._before, np.isfinite(self._bases).sum(1)
        variances = self._sampling + before.noise**2
        mean = np.nansum(before.rates / variances, 1) / np.nansum(1 / variances, 1).clip(1e-9)
        spread = np.nansum((before.rates - mean[:, None]) ** 2 / variances, 1)[groups > 1]
        return bool(chdtrc(groups[groups > 1] - 1, spread).min() * len(spread) > _CHANCE)

    def _of_target(self, by_rate: np.ndarray) -> np.ndarray:
        return by_rate[self.target.rates][..., self._judged]

    @property
    def _holds_recall(self) -> bool:
        return bool(self._start.aim and self._start.aim.figure == "recall")

    def _read(self, counts: Counts) -> Reading:
        start, positive = self._start.counts, self._start.names.positive
        rates, noise = map(self._of_target, _rates(counts, counts.margins, start.margins))
        everyone = counts.everyone
        shares, share_noise = (one[:, 0] for one in _rates(counts, everyone, start.everyone))
        share_noise = share_noise[:, positive] * np.sqrt(len(counts.table))
        held = TRUE_POSITIVE if self._holds_recall else SELECTION
        is_positive = np.arange(shares.shape[1]) == positive
        return Reading(
            rates=np.where(np.isnan(self._bases), np.nan, rates),
            noise=np.where(np.isnan(self._bases), np.nan, noise),
            shares=np.where(is_positive, shares[held], shares[SELECTION]),
            share_noise=float(share_noise[held]),
            selected=float(shares[SELECTION, positive]),
            selected_noise=float(share_noise[SELECTION]),
            accuracy=float(everyone.correct.sum() / max(everyone.rows.sum(), 1)),
        )

    @cached_property
    def _usual_rates(self) -> np.ndarray:
        hits, rows = (
            np.nansum(a, 1, keepdims=True) for a in (self._before.rates * self._bases, self._bases)
        )
        return np.asarray((hits / rows.clip(1)).clip(0.002, 0.998))

    @cached_property
    def _sampling(self) -> np.ndarray:
        """The variance of each rate from one sample of so many rows to the next."""
        rate = self._usual_rates
        return np.asarray(self._start.effect * rate * (1 - rate) / self._bases)

    @cached_property
    def _errors(self) -> np.ndarray:
        return np.asarray(np.sqrt(self._sampling + (self._deviation / self._bases) ** 2))

    @cached_property
    def _aim(self) -> np.ndarray:
        """A rule that just meets the target on its training rows misses it half the time."""
        bound, errors = self._goal.bound, np.nan_to_num(self._errors)
        if self.target.setting == "min_group_recall":
            margin = errors * (1 if self._start.overfitting else WHEN_FITTED)
            return np.asarray(bound + np.minimum(margin, (1 - bound) / 2))
        if self.target.setting == "min_ratio":
            relative = (errors / self._usual_rates).max((0, 1))
            return np.asarray(bound + np.minimum(3 * relative, (1 - bound) * 3 / 4))
        return np.array(max(bound - 3 * errors.max(), 2 / 3 * bound))

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each class's share, since selecting nobody or everybody would close any gap.

        They lie around the model's own shares. Noise and unequal sites can shift all its scores,
        so they also reach the classes' true shares.
        """
        start, before, positive = self._start, self._before, self._start.names.positive
        actual = start.counts.everyone.actual[0].clip(0)
        low, high = np.sort([before.shares, actual / max(actual.sum(), 1)], 0)
        low, high = low - _LEEWAY * _smaller_part(low), high + _LEEWAY * _smaller_part(high)
        if start.aim:
            # Tied scores can keep the cut-off itself from its aim.
            own, noise, wanted = before.shares[positive], 3 * before.share_noise, start.aim.value
            if self._holds_recall:
                # Without DP the cut-off's own recall already allows for the fit to these rows.
                rows, is_private = max(actual[positive], 1) / start.effect, noise > 0
                wanted = recall_goal(wanted, rows, before.share_noise, is_fitted=is_private)
            wanted = np.clip(wanted, own - noise, 1 if self._holds_recall else own + noise)
            low[positive] = high[positive] = wanted
        if self.target.setting == "min_group_recall" and (self._holds_recall or not start.aim):
            high[positive] = 1
        return low, high

    def _beyond(self, reading: Reading) -> float:
        low, high = self._limits
        return float(np.maximum(low - reading.shares, reading.shares - high)[self._judged].max())


def _rates(counts: Counts, margins: Margins, first: Margins) -> tuple[np.ndarray, np.ndarray]:
    """Each of `margins.rates`, and its noise. The `first` counts tell the groups' sizes best."""
    (parts, bases), sizes = parts_and_bases(margins), parts_and_bases(first)[1].clip(1)
    usual = (parts.sum(1, keepdims=True) / bases.sum(1, keepdims=True).clip(1)).clip(0, 1)
    _, labels, classes = counts.table.shape
    cells = np.array([labels, 1, classes - 1])[:, None, None]  # that add up to each rate's hits
    noise = counts.deviation * np.sqrt(cells * ((1 - usual) ** 2 + (classes - 1) * usual**2))
    # Dividing by a count with this much noise would be biased, so only the surplus is scaled.
    return usual + (parts - usual * bases) / sizes, noise / sizes


def _smaller_part(share: np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(share, 1 - share))
