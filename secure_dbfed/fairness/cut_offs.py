"""The search for a cut-off, by counting the rows on either side of trial ones.

A place on the scale of scores is named by the share or recall that calibration foresees there,
from 0 for nobody to 1 for everybody. Counts then correct that, as tied or crowded scores need.
"""

from collections.abc import Iterator

import numpy as np

from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, Population
from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.fairness.noised import deviations
from secure_dbfed.fairness.overfitting import recall_goal
from secure_dbfed.fairness.sections import Selection
from secure_dbfed.notices import Code, Exact, Notice

LOOKS = 8

_SURE = 2.5  # deviations of noise
_MOST_TRIALS, _FINE = 32, 0.004  # in one look, as long as each is measured that well
_FORESEEN_WITHIN = 0.1
_NOISE_MARGIN = 1.3  # deviations: nine times in ten, the noise then errs towards more recall
_BLIND = 0.15  # with more noise in a recall, the counts cannot guide the search
_CLEARANCE = 1e-3  # in log-odds
_VAGUE = 0.3  # the width of an interval


class Search:
    """If the positive rows are too few, it aims to select as large a share as it should find.

    Any model that is no worse than chance then finds at least that many.
    """

    def __init__(self, aim: Aim, foreseen: Population, deviation: float, effect: float) -> None:
        self._aim, self._deviation, self._effect = aim, deviation, effect
        scores, shares, recalls = foreseen.from_the_top()
        places = shares if aim.figure == "share" else 0.9 * recalls + 0.1 * shares
        beyond, end = 1 + 2 * scores.std(), LARGEST_LOG_ODDS + 1
        self._places = np.array([0, places[0] / 4, *places, (3 + places[-1]) / 4, 1])
        self._scores = np.array([end, scores[0] + beyond, *scores, scores[-1] - beyond, -end])
        self._by_share = aim.figure == "share"
        self._looks: list[tuple[np.ndarray, np.ndarray]] = []  # places, and the counts around them

    def edges(self) -> np.ndarray:
        """The log-odds of the next trial cut-offs, rising."""
        return self._log_odds(self._next())[::-1]

    def learn(self, counts: np.ndarray) -> None:
        """Of the bins around those edges. For a recall, each has the others and the positives."""
        self._looks.append((self._next(), counts[::-1].reshape(len(counts), -1)))
        if self._aim.figure == "recall":
            self._by_share = False
            # Even the lowest score of n positive rows finds only n in n + 1 of new ones.
            are_few = not self._deviation and self._rows / (self._rows + 1) <= self._aim.value
            self._by_share = are_few or self._noise / np.sqrt(LOOKS) > _BLIND

    def found(self) -> float:
        """The log-odds of the cut-off."""
        places, figures, noise = self._measured()
        low, high, near = self._bracket()
        if near.any():  # beyond the trials there may be a tie
            return float(self._log_odds(np.clip(self._guess(near), *places[near][[0, -1]])))
        is_nearer = self._goal - figures[low] < figures[high] - self._goal
        best = low if is_nearer and self._aim.figure == "share" else high
        # Clear of the nearest score, so that rounding on another machine changes no decision.
        alike = np.abs(figures - figures[best]) <= _SURE * np.hypot(noise, noise[best])
        own, furthest = self._log_odds(
            np.array([places[best], places[alike][0 if best == low else -1]])
        )
        return round(float(own + np.clip((furthest - own) / 2, -_CLEARANCE, _CLEARANCE)), 6)

    def _log_odds(self, places: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(places, self._places, self._scores).round(6))

    def _counted(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for places, counts in self._looks:
            yield places, counts.sum(1) if self._by_share else counts[:, 1]

    @property
    def _rows(self) -> float:
        totals, cells = np.array([(counts.sum(), len(counts)) for _, counts in self._counted()]).T
        return max(float(np.average(totals, weights=1 / cells)), 1.0)

    @property
    def _noise(self) -> float:
        """In the figure of a look with one trial."""
        return float(self._deviation * np.hypot(self._aim.value, 1 - self._aim.value) / self._rows)

    @property
    def _goal(self) -> float:
        """A recall that is just reached in these counts is missed on half of all new rows."""
        value = self._aim.value
        if self._by_share:
            return value
        noise = _NOISE_MARGIN * self._noise / np.sqrt(LOOKS)
        # Exact counts are of rows that were held back.
        return recall_goal(value, self._rows / self._effect, noise, is_fitted=self._deviation > 0)

    def _measured(self) -> np.ndarray:
        """Every trial's place in order, its figure and that figure's noise, between both ends."""
        value, rows, trials = self._aim.value, self._rows, [(0.0, 0.0, 0.0), (1.0, 1.0, 0.0)]
        for places, counts in self._counted():
            above, cells = counts.cumsum()[:-1], np.arange(1, len(counts))
            figures = value + (above - value * counts.sum()) / rows
            spread = np.sqrt((1 - value) ** 2 * cells + value**2 * cells[::-1])
            trials += zip(places, figures, self._deviation * spread / rows, strict=True)
        return np.array(sorted(trials)).T

    def _bracket(self) -> tuple[int, int, np.ndarray]:
        """The last trial that surely selects too few, the first that is surely enough, and those
        between them."""
        places, figures, noise = self._measured()
        order, goal = np.arange(len(places)), self._goal
        high = int(order[figures - _SURE * noise >= goal - 1e-12].min(initial=order[-1]))
        low = int(order[(figures + _SURE * noise < goal) & (order < high)].max(initial=0))
        return low, high, (order > low) & (order < high)

    def _guess(self, near: np.ndarray) -> float:
        """Robbins and Monro's: each of these trials says how far off it was."""
        places, figures, noise = self._measured()[:, near]
        weights = np.append(noise.clip(1e-9), _FORESEEN_WITHIN) ** -2.0
        return float(np.average([*(places - figures), 0], weights=weights) + self._goal)

    def _next(self) -> np.ndarray:
        if not self._looks:
            return np.array([self._aim.value])
        (places, figures, _), (low, high, near) = self._measured(), self._bracket()
        first, span = places[low], places[high] - places[low]
        if (trials := int(min((_FINE / max(self._noise, 1e-9)) ** 2, _MOST_TRIALS))) > 1:
            return np.asarray(first + span * np.arange(1, trials + 1) / (trials + 1))
        if near.any():
            part = (self._guess(near) - first) / max(span, 1e-12)
        elif len(self._looks) % 2:
            part = (self._goal - figures[low]) / (figures[high] - figures[low])
        else:  # a straight line alone is slow to find a sudden rise
            part = 0.5
        return np.array([first + span * np.clip(part, 0.02, 0.98)])


def selection_of(counts: np.ndarray, deviation: float, effect: float) -> Selection:
    """From `counts[whether selected, whether positive]`."""
    share, share_ends = _share(counts.sum(1), deviation * np.sqrt(2), effect)
    recall, recall_ends = _share(counts[:, 1], deviation, effect)
    return Selection(
        share=share, share_interval=share_ends, recall=recall, recall_interval=recall_ends
    )


def _share(counts: np.ndarray, deviation: float, effect: float) -> tuple[float | None, list[float]]:
    """Of the second count in both. The interval is Wilson's, widened for noise as Fieller does."""
    (rest, part), rates = counts.clip(0), np.linspace(0, 1, 10_001)
    if not (rows := rest + part):
        return None, [0.0, 1.0]
    variance = effect * rows * rates * (1 - rates) + deviation**2 * (rates**2 + (1 - rates) ** 2)
    possible = np.abs(part - rates * rows) <= deviations() * np.sqrt(variance) + effect / 2
    share = round(float(part / rows), 6)
    ends = np.append(rates[possible].round(4), share)
    return share, [float(ends.min()), float(ends.max())]


def aim_notices(aim: Aim, trained: Selection | None, tested: Selection) -> Iterator[Notice]:
    """`trained` is what the cut-off does to the rows that it was placed on, if that was counted."""
    is_share, slack = aim.figure == "share", min(aim.value, 1 - aim.value) / 10
    slack *= is_share  # a recall is a floor
    wanted = f"{aim.value:.1%} of the {'' if is_share else 'positive '}rows"

    def misses(found: Selection) -> bool:
        if not isinstance(ends := found.interval(aim.figure), list):
            return False
        return ends[1] < aim.value - slack or (is_share and ends[0] > aim.value + slack)

    if trained and misses(trained):
        yield Notice.of(
            Code.AIM_MISSED,
            f"No cut-off was found that selects {wanted}, as happens when many rows have the same "
            "score or the counts are noisy.",
            Exact(f" The nearest selects {getattr(trained, aim.figure):.1%} of those counted."),
        )
    elif misses(tested):
        found = Exact(f", but {getattr(tested, aim.figure):.1%}")
        yield Notice.of(Code.AIM_MISSED, f"Of the test rows, not {wanted} are selected", found, ".")
    elif trained and isinstance(ends := trained.interval(aim.figure), list):
        low, high = ends
        if high - low > _VAGUE:
            yield Notice.of(
                Code.AIM_UNCERTAIN,
                f"The {'' if is_share else 'positive '}rows are too few to place the cut-off well. "
                f"It selects between {low:.0%} and {high:.0%} of them, where the aim was "
                f"{aim.value:.0%}." + " It errs towards selecting more." * (not is_share),
            )
