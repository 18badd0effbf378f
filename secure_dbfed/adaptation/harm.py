"""The signs that an adaptation has done harm.

They follow from the sums over the training rows. So they are the same at every site, and no
held-out row and no target's label has a part in them.
"""

import math

import numpy as np

from secure_dbfed.adaptation.method import (
    ADAPTED,
    PLAIN,
    SOURCE_MIX,
    TARGET_MIX,
    predictions_counted,
)
from secure_dbfed.fairness.assessment import COLLAPSED_SHARE
from secure_dbfed.fairness.noised import deviations, shares_of
from secure_dbfed.fairness.withholding import SURELY_MOST
from secure_dbfed.federation.stage import State

_LARGEST_MIX_SHIFT = 0.15  # in the share of any one class
_LARGEST_SOURCE_LOSS = 0.1  # of accuracy


def signs_of_harm(state: State, *, same_class_mix: bool) -> list[str]:
    signs, shift = [], np.abs(state.sums[TARGET_MIX] - state.sums[SOURCE_MIX])
    if shift.max() > _LARGEST_MIX_SHIFT and not same_class_mix:
        signs.append(
            f"By the estimate, the share of {state.spec.classes[shift.argmax()]!r} in the target "
            "is over 15 points from that in the sources. Adaptation pulls towards the sources' mix "
            "of classes, and the correction undoes only a part of that. Shifted inputs can look "
            "the same: if you know that the mix does not differ, give --same-class-mix."
        )
    adapted, plain = (predictions_counted(state, model) for model in (ADAPTED, PLAIN))
    if not (adapted and plain):
        return signs
    (after, variance), (before, earlier) = adapted, plain
    lost, rows = np.trace(before[:-1] - after[:-1]), (before[:-1] + after[:-1]).sum() / 2
    noise = deviations() * math.sqrt(len(state.spec.classes) * (variance + earlier))
    if lost > max(_LARGEST_SOURCE_LOSS * rows, noise):
        signs.append(
            "The adversarial training may have diverged: on the sources' rows it lost over ten "
            "points of accuracy. Lower --invariance-weight or --lr."
        )
    if _is_one_class(after[-1], variance) and not _is_one_class(before[-1], earlier):
        signs.append(
            "The adapted model gives nearly every target row one class, and the source-only "
            "model does not."
        )
    return signs


def _is_one_class(counts: np.ndarray, variance: float) -> bool:
    shares = shares_of(counts, math.sqrt(variance))
    return bool(((shares.values >= COLLAPSED_SHARE) & (shares.low >= SURELY_MOST)).any())
