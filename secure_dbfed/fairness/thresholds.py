"""Two classes: the most accurate thresholds whose gap is within a target, by linear programme.

The histogram is [band, score bin, group, label]. It serves every criterion and every gap, and the
checks only sharpen it.
"""

import numpy as np

from secure_dbfed.errors import SecureDbfedError
from secure_dbfed.fairness.confusion import count_cells
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import CHECKS, Fit, Fitter
from secure_dbfed.fairness.rules import Scores, ThresholdRule

# Levels of confidence for each group, and score bins, from coarse to fine.
_GRIDS = ((1, 8), (2, 8), (2, 12), (3, 12), (4, 16))
_MOST_BINS = 200
_CHECKS_OF_A_RULE = CHECKS // 4
_MOST_NODES = 200  # a limit on time would make the rule depend on the machine


class ThresholdFitter(Fitter):
    def histogram(
        self, scores: Scores, labels: np.ndarray, groups: np.ndarray, rows: int, deviation: float
    ) -> np.ndarray:
        count = len(self.names.groups)
        most = min(_MOST_BINS, rows / (2 * count * max(2 * deviation, 5))) / count
        levels, bins = [_GRIDS[0], *(grid for grid in _GRIDS if grid[0] * grid[1] <= most)][-1]
        places = (scores.task(self.names.positive) * bins).astype(int)
        shape = count * levels, bins, count, 2
        return count_cells(shape, scores.bands(levels), places, groups, labels)

    def propose(self, target: Target, check: int) -> ThresholdRule:
        name = f"trial {target} {check // _CHECKS_OF_A_RULE}"
        if name not in self.state:
            self.state[name] = np.array(self.fit(target).rule.thresholds)  # type: ignore[union-attr]
        return self._rule(target, self.state[name])

    def learn(self, target: Target, check: int, counts: np.ndarray) -> None:
        name = f"checks {target} {check // _CHECKS_OF_A_RULE}"
        self.state[name] = self.state.get(name, 0) + counts

    def can_fit(self, target: Target) -> bool:
        return True

    def fit(self, target: Target) -> Fit:
        counts, positive = self._sharpened(), self.names.positive
        bases = self.bases(target, counts.sum((0, 1)))
        by_rate = np.stack([counts.sum(-1), counts[..., positive], counts[..., 1 - positive]])
        # shares[rate, group, band, bin]: what choosing a bin adds to a group's rate.
        shares = np.moveaxis(by_rate[target.rates], -1, 1) / bases[..., None]
        gains = (counts[..., positive] - counts[..., 1 - positive]).sum(-1)
        aim = self.aim(target, bases)
        thresholds = best_thresholds(gains, shares, aim)
        rates = (shares * _chosen(thresholds, counts.shape[1])).sum((-2, -1))
        return Fit(self._rule(target, thresholds), aim, rates[..., None], self.errors(bases))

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
        names = sorted(name for name in self.state if name.startswith("checks "))
        if not names:
            return counts
        bands, bins, groups, _ = counts.shape
        trials = [self.state[name.replace("checks", "trial", 1)] for name in names]
        chosen = np.stack([_chosen(thresholds, bins).ravel() for thresholds in trials])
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


def _chosen(thresholds: np.ndarray, bins: int) -> np.ndarray:
    """[band, bin]: the share of each bin that lies above its band's threshold."""
    return np.asarray((np.arange(1, bins + 1) - bins * thresholds[:, None]).clip(0, 1))


def best_thresholds(gains: np.ndarray, shares: np.ndarray, gap: float) -> np.ndarray:
    """Maximise the chosen gains[band, bin], with each rate's groups within `gap` of each other.

    The variables are the share chosen of each bin, a switch between each two bins, and the lowest
    group's rates. A bin can be entered only if the one above is full. Without those switches the
    optimum mixes distant thresholds, which takes a coin toss for each row.
    """
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    (bands, bins), rates = gains.shape, len(shares)
    switches = bands * (bins - 1)
    lower, upper = (
        sparse.kron(sparse.eye(bands), sparse.eye(bins - 1, bins, k=k)) for k in range(2)
    )
    rate, group = np.nonzero(np.isfinite(shares).all((-2, -1)))
    switch, floors = sparse.eye(switches), np.eye(rates)[rate]
    order = sparse.bmat([[-lower, switch], [upper, -switch]])
    order.resize(2 * switches, gains.size + switches + rates)
    spans = shares[rate, group].reshape(len(rate), gains.size)
    constraints = [
        LinearConstraint(order, 0, np.inf),
        LinearConstraint(np.hstack([spans, np.zeros((len(rate), switches)), -floors]), 0, gap),
    ]
    cost = np.concatenate(
        [-gains.ravel() / max(np.abs(gains).sum(), 1), np.zeros(switches + rates)]
    )
    kinds = np.repeat([0, 1, 0], [gains.size, switches, rates])
    for integrality in (kinds, None):  # the mixture is a last resort, if the search finds nothing
        solution = milp(
            cost,
            constraints=constraints,
            integrality=integrality,
            bounds=Bounds(np.repeat([0, -1], [gains.size + switches, rates]), 1),
            options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-3},
        ).x
        if solution is not None:
            chosen = solution[: gains.size].reshape(bands, bins)
            return np.asarray((1 - chosen.mean(1)).round(6).clip(0, 1))
    raise SecureDbfedError("The solver found no decision rule. Please report this.")
