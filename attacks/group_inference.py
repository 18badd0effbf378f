"""The sensitive groups behind an update, read from DBFed's head and learnt from shadow updates.

The attacker has the model, the message, and rows of its own from the same population.
"""

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from secure_dbfed.data.examples import Examples
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights

_MOST_SAMPLED = 2048
_PENALTIES = np.logspace(-1, 5, 7)
_PROXY_PENALTY = 10.0


class Sketcher:
    """Shrinks an update to its head and a sample of the rest. Sketches add up as updates do.

    Those of several rounds are joined end to end, and `heads` then reads the first.
    """

    def __init__(self, network: nn.Module, objective: Objective, start: Weights) -> None:
        self.objective, self._outputs = objective, objective.slices * objective.classes
        heads = [
            [name for name in (f"{path}.weight", f"{path}.bias") if name.lstrip(".") in start]
            for path, layer in network.named_modules()
            if isinstance(layer, nn.Linear) and layer.out_features >= objective.outputs
        ]
        self._head = [name.lstrip(".") for name in heads[-1]] if heads else []
        self._all_outputs = objective.outputs  # with the group head that --fair adds
        self._width = sum(start[name][0].size for name in self._head)
        generator, each = np.random.default_rng(0), max(1, _MOST_SAMPLED // len(start))
        self._sampled = {
            name: generator.choice(values.size, min(values.size, each), replace=False)
            for name, values in start.items()
        }
        self.length = len(self(start))
        self.proxies: np.ndarray | None = None  # [inputs, groups]

    def learn_proxies(self, rows: Examples, groups: int) -> None:
        """For a head that reads the inputs themselves: how far each input speaks for a group."""
        inputs = rows.inputs.take(torch.arange(len(rows))).cpu().flatten(1).numpy()
        fit = Ridge(_PROXY_PENALTY, solver="lsqr").fit(inputs, np.eye(groups)[rows.groups])
        self.proxies = fit.coef_.reshape(groups, -1).T

    def __call__(self, update: Weights) -> np.ndarray:
        outputs = self._all_outputs
        head = [update[name][:outputs].reshape(outputs, -1) for name in self._head]
        rest = [update[name].flat[places] for name, places in self._sampled.items()]
        return np.concatenate([np.hstack(head).ravel() if head else [], *rest])

    def heads(self, sketches: np.ndarray, *, whole: bool = False) -> np.ndarray:
        """[updates, outputs, weights], with the bias last. It is empty if no head was found."""
        outputs = self._all_outputs if whole else self._outputs
        return sketches[:, : outputs * self._width].reshape(len(sketches), outputs, self._width)


def moved_slices(sketcher: Sketcher, sketches: np.ndarray, idle: np.ndarray) -> np.ndarray:
    """A slice that no row trained moves by weight decay alone, exactly as in `idle`."""
    same = np.isclose(sketcher.heads(sketches), sketcher.heads(idle[None]), rtol=1e-4, atol=0)
    return np.asarray(~same.reshape(len(sketches), sketcher.objective.slices, -1).all(2))


def single_labels(sketcher: Sketcher, sketches: np.ndarray) -> np.ndarray | None:
    """One row raises the bias of its own class, and of no other."""
    heads = sketcher.heads(sketches)
    return heads[..., -1].argmax(1) % sketcher.objective.classes if heads.size else None


def infer_counts(
    sketcher: Sketcher,
    sketches: np.ndarray,
    *,
    shadows: np.ndarray,
    shadow_counts: np.ndarray,
    idle: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """[updates, groups]: how many rows of each group lie behind each sketch, and their shares
    before those are rounded to whole rows.
    """
    rows = int(shadow_counts[0].sum())
    shares = _regress(sketcher, sketches, shadows, shadow_counts / rows).clip(1e-9)
    known = np.zeros(shares.shape, bool)
    # Noise moves every slice. The attacker sees on its own updates whether the rule holds.
    if sketcher.objective.slices == shares.shape[1] and (
        (moved_slices(sketcher, shadows, idle) == (shadow_counts > 0)).mean() > 0.98
    ):
        known = moved_slices(sketcher, sketches, idle)
        known[known.sum(1) > rows] = False
        shares[~known & known.any(1, keepdims=True)] = 0
    counts = np.stack([_apportion(rows, *pair) for pair in zip(shares, known, strict=True)])
    return counts, shares / shares.sum(1, keepdims=True)


def _regress(
    sketcher: Sketcher, sketches: np.ndarray, shadows: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Ridge regression on the head's sizes or on the raw values, whichever suits the shadows.

    Early rounds say the most and many rounds average the noise away, so the shadows also choose
    how many rounds to average.
    """
    both = np.concatenate([shadows, sketches]).astype(np.float64)
    rounds = both.reshape(len(both), -1, sketcher.length)
    kinds, heads = [rounds], sketcher.heads(rounds.reshape(-1, sketcher.length), whole=True)
    if heads.size:
        norms = np.linalg.norm(heads, axis=2)
        relative = norms / norms.sum(1, keepdims=True).clip(1e-30)
        sizes = np.hstack([heads[..., -1], heads.sum(2), norms, relative])
        kinds.append(sizes.reshape(*rounds.shape[:2], -1))
        if (proxies := sketcher.proxies) is not None:
            # The errors of a batch cancel by their signs, so its cells also count by their sizes.
            cells = heads[..., : len(proxies)]
            told = np.hstack([one @ proxies for one in (cells, abs(cells), np.sqrt(abs(cells)))])
            told = np.hstack([told.reshape(len(heads), -1), sizes])
            kinds.append(told.reshape(*rounds.shape[:2], -1))
    lengths = np.unique(np.geomspace(1, rounds.shape[1], 4).round().astype(int))
    choices = [kind[:, :length].mean(1) for kind in kinds for length in lengths]
    fits = [
        (make_pipeline(StandardScaler(), RidgeCV(_PENALTIES)).fit(f[: len(shadows)], shares), f)
        for f in choices
    ]
    model, features = max(fits, key=lambda fit: fit[0][-1].best_score_)
    return np.asarray(model.predict(features[len(shadows) :])).reshape(len(sketches), -1)


def _apportion(rows: int, shares: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Whole counts by the largest remainder, with a row for each group known to be present."""
    spare = rows - int(present.sum())
    wanted = np.where(shares > 0, (shares / shares.sum() * rows - present).clip(1e-12), 0)
    wanted *= spare / wanted.sum()
    counts = np.floor(wanted).astype(np.int64)
    counts[np.argsort(counts - wanted)[: spare - counts.sum()]] += 1
    return np.asarray(counts + present)
