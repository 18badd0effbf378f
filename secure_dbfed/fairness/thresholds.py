"""Two classes: the most accurate thresholds whose gap is within a target, by linear programme.

The histogram is [band, score bin, group, label]. It serves every criterion and every gap, and the
checks only sharpen it.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import CHECKS, Fit, Fitter
from secure_dbfed.fairness.rules import ThresholdRule
from secure_dbfed.fairness.shares import share_limits
from secure_dbfed.fairness.threshold_problem import PRICE, Candidate, ThresholdProblem, chosen_parts

# Levels of confidence for each group, and score bins, from coarse to fine.
_GRIDS = ((1, 8), (2, 8), (2, 12), (3, 12), (4, 16))
_MOST_BINS = 200
_CHECKS_OF_A_RULE = CHECKS // 4
_OWN_CUT_OFF = 0.5  # the edge of a bin in every grid
_USUAL_SURPRISE = 0.03  # how much worse than foreseen a trial may turn out, apart from noise


class ThresholdFitter(Fitter):
    def histogram_axes(self, rows: int, deviation: float) -> Sequence[Axis]:
        count = len(self.names.groups)
        most = min(_MOST_BINS, rows / (2 * count * max(2 * deviation, 5))) / count
        levels, bins = [_GRIDS[0], *(grid for grid in _GRIDS if grid[0] * grid[1] <= most)][-1]
        return ("band", levels), ("score", bins), "group", "label"

    def propose(self, target: Target, check: int) -> ThresholdRule:
        name = f"trial {target} {check // _CHECKS_OF_A_RULE}"
        if name not in self.state:
            self.state[name] = self._solved(target)[1].thresholds
        return self._rule(target, self.state[name])

    def learn(self, target: Target, check: int, counts: np.ndarray) -> None:
        name = f"checks {target} {check // _CHECKS_OF_A_RULE}"
        self.state[name] = self.state.get(name, 0) + counts

    def can_fit(self, target: Target) -> bool:
        return True

    def fit(self, target: Target) -> Fit:
        problem, best, bases = self._solved(target)
        aim, trials = self.aim(target, bases), self._trials(target, bases)
        own = problem.foresee(np.full(len(best.thresholds), _OWN_CUT_OFF))

        def merit(candidate: Candidate) -> float:
            return candidate.merit(aim, *problem.share)

        # Where scores crowd within a bin, rules turn out far from what the histogram foresees.
        # If the last trial did, another unchecked rule is worth less than the best measured one.
        if trials and np.isfinite(bases).any():
            noise = self.deviation * np.sqrt(len(trials)) / np.nanmin(bases)  # in a trial's rate
            if merit(best) - merit(trials[-1]) > _USUAL_SURPRISE + 3 * PRICE * noise:
                best = max([*trials, own], key=merit)
        positive, shares = np.arange(2) == self.names.positive, [best.share, own.share]
        if self.min_recall:
            sizes = self._sharpened().sum((2, 3))
            chosen = (chosen_parts(one.thresholds, sizes.shape[1]) for one in (best, own))
            shares = [(sizes * part).sum() / max(sizes.sum(), 1) for part in chosen]
        return Fit(
            self._rule(target, best.thresholds),
            aim,
            best.rates[..., None],
            self.errors(bases),
            *(np.where(positive, share, 1 - share).clip(0, 1) for share in shares),
        )

    def group_sizes(self) -> np.ndarray:
        """The histogram and every check count each group. The less noisy weigh more."""
        histogram, (variance, check_variance) = self.state["histogram"], self.state["variances"]
        sizes = histogram.sum((0, 1, 3))
        checks = [self.state[name] for name in self._check_names()]
        if not checks or not variance:
            return np.asarray(sizes)
        count = len(checks) * _CHECKS_OF_A_RULE
        noise = variance * histogram[:, :, 0].size
        check_noise = check_variance * checks[0][0].size / count
        checked = np.sum(checks, (0, 2, 3)) / count
        return np.asarray(sizes + (checked - sizes) * noise / (noise + check_noise))

    def _solved(self, target: Target) -> tuple[ThresholdProblem, Candidate, np.ndarray]:
        """The problem that all counts so far pose, its solution, and the rows behind each rate."""
        counts = self._sharpened()
        bases = self.bases(target, counts.sum((0, 1)))
        problem = self._problem(target, counts, bases)
        thresholds = problem.best_thresholds(self.aim(target, bases))
        return problem, problem.foresee(thresholds), bases

    def _trials(self, target: Target, bases: np.ndarray) -> list[Candidate]:
        """The target's trial rules in order, as their checks measured them."""
        trials = []
        for name in self._check_names():
            if name.startswith(f"checks {target} "):
                wrong, right = self.state[name][:, self.names.positive].T / _CHECKS_OF_A_RULE
                rates = np.stack([right + wrong, right, wrong])[target.rates] / bases[..., 0]
                gain, share = (right - wrong).sum() / self.rows, (right + wrong).sum() / self.rows
                if self.min_recall:
                    missed = self.state[name][:, 1 - self.names.positive, 0].sum()
                    share = right.sum() / max(right.sum() + missed / _CHECKS_OF_A_RULE, 1)
                thresholds = self.state[name.replace("checks", "trial", 1)]
                trials.append(Candidate(thresholds, gain, share, rates))
        return trials

    def _problem(self, target: Target, counts: np.ndarray, bases: np.ndarray) -> ThresholdProblem:
        positives, negatives = (counts[..., self.names.positive ^ side] for side in range(2))
        total, bins = max(counts.sum(), 1), counts.shape[1]
        sizes, gains = counts.sum((2, 3)) / total, (positives - negatives).sum(-1) / total
        by_rate = np.stack([positives + negatives, positives, negatives])[target.rates]
        if self.min_recall:  # the limits then hold the share of the positive rows that is found
            sizes = positives.sum(-1) / max(positives.sum(), 1)
        if (low := self.min_recall or self.select_share) is None:
            most_accurate = np.append(gains.sum(0)[::-1].cumsum()[::-1], 0).argmax() / bins
            own, better = (_share_above(cut, sizes) for cut in (_OWN_CUT_OFF, most_accurate))
            low, high = map(float, share_limits(*np.array([own, better, positives.sum() / total])))
        else:
            if "errs_upward" in self.state:
                found, noise = max(positives.sum(), 1), 2 * self.deviation * len(bases[0]) ** 0.5
                low = min(1.0, low + np.hypot(np.sqrt(low * (1 - low) / found), noise / found))
            high = low
        # One cut-off for everyone is always a solution, whatever the noise did to the counts.
        plain = _cut_off_within(low, high, sizes)
        reached = _share_above(plain, sizes)
        # A group that is left out keeps that cut-off, and is not used to balance the others.
        left_out = np.isnan(bases).all((0, 2)).repeat(len(counts) // len(self.names.groups))
        return ThresholdProblem(
            gains=gains,
            rates=np.moveaxis(by_rate, -1, 1) / bases[..., None],
            sizes=sizes,
            share=(min(low, reached), max(high, reached)),
            fixed=np.where(left_out | ~sizes.any(1), plain, np.nan),
        )

    def _check_names(self) -> list[str]:
        return sorted(name for name in self.state if name.startswith("checks "))

    def _rule(self, target: Target, thresholds: np.ndarray) -> ThresholdRule:
        return ThresholdRule(
            **target._asdict(), positive=self.names.positive, thresholds=thresholds.tolist()
        )

    def _denoised(self) -> tuple[np.ndarray, np.ndarray]:
        """Each count drawn towards a smooth guess, and its variance. Raw noise gets exploited."""
        noisy, variance = self.state["histogram"].astype(float), self.state["variances"][0]
        smooth = _smooth_guess(noisy, variance, self.names.positive)
        spread = (smooth / 5) ** 2 + smooth + variance / 20 + 1e-3
        trust = spread / (spread + variance)
        counts = smooth + trust * (noisy - smooth)
        # Even an exact count does not say where in its bin the rows lie.
        doubt = trust * variance + smooth / 20 + 1e-3
        if self.known_group:  # a band then holds one group only
            bands, _, groups, _ = noisy.shape
            possible = np.repeat(np.eye(groups), bands // groups, 0)[:, None, :, None]
            return counts * possible, doubt * possible
        return counts, doubt

    def _sharpened(self) -> np.ndarray:
        """The least-squares compromise between the histogram and the checks so far."""
        counts, doubt = self._denoised()
        names = self._check_names()
        if not names:
            return counts
        bands, bins, groups, _ = counts.shape
        trials = [self.state[name.replace("checks", "trial", 1)] for name in names]
        chosen = np.stack([chosen_parts(thresholds, bins).ravel() for thresholds in trials])
        masks = np.concatenate([chosen, 1 - chosen])
        checks = np.stack([self.state[name] for name in names]) / _CHECKS_OF_A_RULE
        noise = (self.state["variances"][1] / _CHECKS_OF_A_RULE + 0.5) * np.eye(len(masks))
        for group, label in np.ndindex(groups, 2):
            sides = self.names.positive, 1 - self.names.positive
            seen = np.concatenate([checks[:, group, side, int(side == label)] for side in sides])
            own, weighted = counts[:, :, group, label], masks * doubt[:, :, group, label].ravel()
            surprise = np.linalg.solve(weighted @ masks.T + noise, seen - masks @ own.ravel())
            own += (surprise @ weighted).reshape(bands, bins)
        return counts


def _smooth_guess(noisy: np.ndarray, variance: float, positive: int) -> np.ndarray:
    """Sizes change slowly with the score, and the share of positives rises with the score alone."""
    from scipy.ndimage import gaussian_filter1d  # slow to import, and only --fair needs them
    from scipy.optimize import isotonic_regression

    sizes = gaussian_filter1d(noisy.sum(-1, keepdims=True), 1.0, axis=1).clip(0)
    sizes *= noisy.sum((1, 3), keepdims=True) > 1.5 * np.sqrt(2 * variance * noisy.shape[1])
    weights = sizes / (sizes + np.sqrt(variance) + 1e-9)
    pooled = gaussian_filter1d((weights * noisy).sum((0, 2)), 0.7, axis=0).clip(0) + 1e-3
    rate = isotonic_regression(pooled[:, positive] / pooled.sum(1), weights=pooled.sum(1)).x
    by_label = np.where(np.arange(2) == positive, rate[:, None], 1 - rate[:, None])
    return np.asarray(sizes * by_label[:, None])


def _share_above(cut_off: float, sizes: np.ndarray) -> float:
    return float((sizes * chosen_parts(np.array([cut_off]), sizes.shape[1])).sum())


def _cut_off_within(low: float, high: float, sizes: np.ndarray) -> float:
    """The cut-off nearest to the model's own that selects from `low` to `high`, or close to it."""
    cut_offs = np.linspace(0, 1, 2001)
    shares = chosen_parts(cut_offs, sizes.shape[1]) @ sizes.sum(0)
    misses = np.abs(shares - shares.clip(low, high)).round(4)
    return float(cut_offs[np.lexsort([np.abs(cut_offs - _OWN_CUT_OFF), misses])[0]])
