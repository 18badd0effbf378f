"""Gaussian values by the ziggurat method (Marsaglia and Tsang, 2000), for whole arrays at once.

Rectangles of equal area cover the density, each on top of the last. A word picks a layer and a
point across it. Nearly every point lies under the layer above, and so under the curve as well.
NumPy's sampler is the same, but asks for its words one at a time, which takes twice as long.
"""

import math

import numpy as np

LAYERS = 2**11  # a word's other 53 bits place the point
TAIL = 4.21637  # rounded down from where the top layer would just reach the peak


def _layers() -> tuple[np.ndarray, np.ndarray]:
    """Each one's half width and floor, under exp(-x²/2). Beyond TAIL, the lowest is the tail."""
    height = math.exp(-(TAIL**2) / 2)
    area = TAIL * height + math.sqrt(math.pi / 2) * math.erfc(TAIL / math.sqrt(2))
    widths, floors = [area / height, TAIL], [0.0, height]
    while len(floors) <= LAYERS:
        floors.append(floors[-1] + area / widths[-1])
        widths.append(math.sqrt(max(0, -2 * math.log(floors[-1]))))
    return np.array(widths), np.array(floors)


WIDTHS, FLOORS = _layers()
_STEPS, _SAFE = WIDTHS[:-1] * 2.0**-63, WIDTHS[1:]


def ziggurat(words: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """One standard Gaussian value in float64 for each random int64. The words are overwritten."""
    layers = words & LAYERS - 1
    values: np.ndarray = _STEPS.take(layers, mode="wrap")
    values *= words
    (unsure,) = (
        np.abs(values, out=words.view(np.float64)) >= _SAFE.take(layers, mode="wrap")
    ).nonzero()
    values[unsure] = _at_the_edge(values[unsure], layers[unsure], generator)
    return values


def _at_the_edge(
    points: np.ndarray, layers: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """A point gets a height in its layer. If that is above the curve, the draw starts again."""
    floors = FLOORS[layers]
    heights = floors + generator.random(len(points)) * (FLOORS[layers + 1] - floors)
    is_under = heights < np.exp(-(points**2) / 2)
    values = np.where(is_under, points, generator.standard_normal(len(points)))
    for place in (layers == 0).nonzero()[0]:
        values[place] = math.copysign(_in_the_tail(generator), points[place])
    return values


def _in_the_tail(generator: np.random.Generator) -> float:
    """As in Marsaglia (1964). It reaches 13 deviations."""
    while True:
        beyond = generator.standard_exponential() / TAIL
        if beyond**2 < 2 * generator.standard_exponential():
            return TAIL + beyond
