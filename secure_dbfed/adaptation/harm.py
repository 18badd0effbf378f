"""The signs that an adaptation has done harm. None of them reads a target's label."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.adaptation.scoring import ADAPTED, PLAIN, Figures
from secure_dbfed.parts import shown

_LARGEST_MIX_SHIFT = 0.15  # in the share of any one class
_LARGEST_SOURCE_LOSS = 0.1  # of accuracy


def signs_of_harm(
    classes: Sequence[str], mix_shift: np.ndarray | None, figures: Figures
) -> list[str]:
    """`mix_shift` is the estimated change in each class's share, unless the user rules one out."""
    assert figures.comparison is not None
    on_sources = figures.comparison.source_held_out
    signs = []
    if mix_shift is not None and np.abs(mix_shift).max() > _LARGEST_MIX_SHIFT:
        signs.append(
            f"By the estimate, the share of {classes[np.abs(mix_shift).argmax()]!r} in the target "
            "is over 15 points from that in the sources. Adaptation pulls towards the sources' mix "
            "of classes, and the correction undoes only a part of that. Shifted inputs can look "
            "the same: if you know that the mix does not differ, give --same-class-mix."
        )
    lost, ends = -(shown(on_sources.gain) or 0), on_sources.gain_interval
    if lost > _LARGEST_SOURCE_LOSS and ends and ends[1] < 0:
        signs.append(
            "The adversarial training may have diverged: on the sources' held-out rows it lost "
            "over ten points of accuracy. Lower --invariance-weight or --lr."
        )
    if ADAPTED in figures.one_class and PLAIN not in figures.one_class:
        signs.append(
            "The adapted model gives nearly every target row one class, and the source-only "
            "model does not."
        )
    return signs
