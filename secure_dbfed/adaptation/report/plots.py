"""The three feature parts in two dimensions."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from secure_dbfed.adaptation.report.page import MEANS
from secure_dbfed.parts import SMALLEST_SHOWN
from secure_dbfed.report.blocks import COLOURS
from secure_dbfed.report.drawing import image, styled
from secure_dbfed.report.terminal import plain

_TITLES = {
    "invariant": "Invariant: the domains should overlap",
    "specific": "Specific: the domains should part",
    "random": "Random: what is left over",
}
_MOST_POINTS, _MOST_NAMES = 1500, 24


def feature_plot(domains: Mapping[str, Mapping[str, np.ndarray]]) -> bytes:
    """A PNG of each part's first two principal components. `domains` has the parts by name."""
    each = _MOST_POINTS // len(domains)
    looks = [
        (COLOURS[i % len(COLOURS)], "o^sD"[i // len(COLOURS) % 4]) for i in range(len(domains))
    ]
    with styled():
        figure = Figure(figsize=(10.5, 4))
        for axes, (part, title) in zip(figure.subplots(1, 3), _TITLES.items(), strict=True):
            rows = [parts[part][:each].astype(np.float64) for parts in domains.values()]
            pooled = np.concatenate(rows)
            centre = pooled.mean(0)
            _, spreads, directions = np.linalg.svd(pooled - centre, full_matrices=False)
            for own, (colour, marker) in zip(rows, looks, strict=True):
                x, y = means_of_neighbours((own - centre) @ directions[:2].T).T
                axes.scatter(x, y, s=28, c=colour, marker=marker, alpha=0.55, linewidths=0)
            first, second = spreads[:2] ** 2 / max(np.sum(spreads**2), 1e-30)
            axes.set_title(title)
            axes.set_xlabel(f"First component, {first:.0%} of the variance")
            axes.set_ylabel(f"Second, {second:.0%}")
        keys = [Line2D([], [], color=colour, marker=marker, ls="") for colour, marker in looks]
        names = [plain(name if len(name) < 40 else f"…{name[-38:]}").plain for name in domains]
        figure.legend(keys[:_MOST_NAMES], names[:_MOST_NAMES], loc="outside lower center", ncols=4)
    return image(figure, "png", MEANS)


def means_of_neighbours(points: np.ndarray) -> np.ndarray:
    """Halve the points along their widest direction, for as long as both halves keep ten."""
    if len(points) < SMALLEST_SHOWN:
        return points[:0]
    if len(points) < 2 * SMALLEST_SHOWN:
        return np.asarray(points.mean(0, keepdims=True))
    halves = np.array_split(points[points[:, points.var(0).argmax()].argsort()], 2)
    return np.concatenate([means_of_neighbours(half) for half in halves])
