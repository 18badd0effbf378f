"""Why an additive model decided as it did. `predict` and an ONNX file both run this module."""

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from torch import Tensor, nn

from secure_dbfed.errors import InputError
from secure_dbfed.export.scorer import decision_values, doubles, positive_threshold
from secure_dbfed.models.curves import contrast_of
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import ModelSpec

USUAL_REASONS = 4
_LEAST_REASON = 1e-4  # in log-odds, and far above rounding
_SLIGHT = 0.2
_STEEPEST_TILT = 30.0


class RowEffects(nn.Module):
    """From encoded rows to [rows, columns, outputs]. With `baseline` they add up to the logits."""

    def __init__(self, spec: ModelSpec, network: nn.Module) -> None:
        super().__init__()
        if not spec.curves:
            raise InputError(
                "Only an additive model gives effects and reasons, since its score is a sum over "
                f"the columns. This run has {spec.network!r}. Train with --model additive."
            )
        weight, bias = (one.detach().cpu().double() for one in network.parameters())
        self._weights = weight.T.split([curve.width for curve in spec.curves])
        self.shares = [doubles(curve.shares) / sum(curve.shares) for curve in spec.curves]
        points = [weight.T[curve.points] for curve in spec.curves]
        self._means = torch.stack([s @ own for s, own in zip(self.shares, points, strict=True)])
        self.at_points = [own - mean for own, mean in zip(points, self._means, strict=True)]
        self.baseline = bias + self._means.sum(0)

    def forward(self, rows: Tensor) -> Tensor:
        parts = rows.double().split([len(one) for one in self._weights], 1)
        each = [part @ weights for part, weights in zip(parts, self._weights, strict=True)]
        return torch.stack(each, 1) - self._means


class Reasons(nn.Module):
    """From encoded rows to the places in `names` of their strongest reasons.

    A column is a reason as far as the decision would be weaker with an ordinary value in its
    place, in the score and in what a fairness rule makes of the row. With two classes, ordinary is
    what rows at the cut-off have. So a row that misses a high cut-off has a reason too, although it
    may be above the average in everything. The last name is empty, for a row with fewer reasons.
    """

    def __init__(self, spec: ModelSpec, network: nn.Module, count: int, group: str) -> None:
        super().__init__()
        self._spec, self.effects = spec, RowEffects(spec, network)
        self.names = [*(curve.column for curve in spec.curves), *[group] * spec.needs_groups, ""]
        self.count = count
        self._contrast = doubles(contrast_of(len(spec.classes), spec.positive, spec.group_outputs))
        self._ordinary = torch.zeros(len(spec.curves), len(self._contrast), dtype=torch.float64)
        if len(spec.classes) == 2:
            self._ordinary[:, spec.positive] = self._at_the_cut_off()

    def forward(self, rows: Tensor, known: Tensor | None = None) -> Tensor:
        effects = self.effects(rows)
        logits = self.effects.baseline + effects.sum(1)
        values = self._values(logits, known)
        chosen = values.argmax(1, keepdim=True) == torch.arange(values.shape[1])
        columns = effects.shape[1]
        each = None if known is None else known[:, None].expand(-1, columns).flatten()
        altered = (logits[:, None] - effects + self._ordinary).flatten(0, 1)
        without = self._values(altered, each).reshape(-1, columns, values.shape[1])
        if known is not None:
            without = torch.cat([without, self._in_any_group(logits)[:, None]], 1)
        lead = _lead(values, chosen)[:, None]
        strengths = lead - _lead(without, chosen[:, None])
        # Noise gives every column some effect. A slight one is a reason only if it turns the scale.
        most = strengths.amax(1, keepdim=True)
        least = torch.minimum((most / 10).clamp(min=_SLIGHT), torch.minimum(lead, most))
        strengths = strengths * (strengths >= least)
        none = strengths[:, :1].expand(-1, max(0, self.count - strengths.shape[1])) * 0
        strongest, places = torch.cat([strengths, none], 1).topk(self.count, 1)
        return torch.where(strongest > _LEAST_REASON, places, len(self.names) - 1)

    def _values(self, logits: Tensor, known: Tensor | None) -> Tensor:
        """[rows, classes], of which the highest is chosen."""
        spec, objective = self._spec, objective_of(self._spec)
        groups = objective.group_scores(logits) if spec.applied_rule else None
        threshold = positive_threshold(spec, groups, known)
        if len(spec.classes) > 2 or threshold is None:
            return decision_values(spec, objective.scores(logits), groups, known)
        # Calibration is level far out, where it would hide every reason.
        lead = logits @ self._contrast - threshold
        return lead[:, None] * self._contrast[:2] / 2

    def _in_any_group(self, logits: Tensor) -> Tensor:
        none = torch.zeros_like(logits[:, 0], dtype=torch.int64)
        groups = range(len(self._spec.groups))
        return torch.stack([self._values(logits, none + group) for group in groups]).mean(0)

    def _at_the_cut_off(self) -> Tensor:
        """Each column's mean effect, once the training rows are tilted to that score."""
        usual = self.effects.baseline[None]
        values = self._in_any_group(usual) if self._spec.needs_groups else self._values(usual, None)
        lead = float(values[0] @ self._contrast[:2])
        each = zip(self.effects.shares, self.effects.at_points, strict=True)
        curves = [
            (s[s > 0].log().numpy(), (own[s > 0] @ self._contrast).numpy()) for s, own in each
        ]

        def means(tilt: float) -> np.ndarray:
            return np.array([softmax(logs + tilt * own) @ own for logs, own in curves])

        ends = -_STEEPEST_TILT, _STEEPEST_TILT
        wanted = np.clip(-lead, *(means(end).sum() for end in ends))
        return doubles(means(brentq(lambda tilt: means(tilt).sum() - wanted, *ends)))


def _lead(values: Tensor, chosen: Tensor) -> Tensor:
    """Of the chosen class over the best other."""
    return (values * chosen).sum(-1) - torch.where(chosen, doubles(-1e300), values).amax(-1)
