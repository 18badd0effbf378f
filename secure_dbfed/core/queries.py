"""What a method may ask of a site's rows, and what it gets back.

A query is a description. Functions in it are given weights, or are traced on a made-up row, so no
code of a method ever sees a real one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from secure_dbfed.errors import InputError
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.models.spec import Weights

Penalty = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class Train:
    """One round of training. The answer is the change in the weights, times `share`.

    With one summed step a round, it is the negative gradient instead. The sites turn the total of
    those into a change in the weights before the method absorbs it.

    `start` defaults to the shared weights, and `share` to the site's share of all rows. The shares
    of a round must add up to 1. `loss(logits, label)` replaces one row's cross-entropy, and takes
    the label as a one-hot vector. `cell_weights[group, label]` scale each row's loss before it is
    clipped, and `cell_offsets[group, class]` are added to its logits. `penalty(weights, start)` is
    added to every step's loss, and costs no privacy. `terms` are for a network that outputs losses
    of its own after the logits: the first weighs a row's usual loss, and the others weigh those.
    """

    start: Weights | None = None
    share: float | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    cell_weights: np.ndarray | None = None
    cell_offsets: np.ndarray | None = None
    penalty: Penalty | None = None
    terms: np.ndarray | None = None


@dataclass(frozen=True)
class Histogram:
    """Counts of training rows, with one axis for each entry of `by`.

    The axes are "group", "label", "prediction" (the shared model's) and "correct". `name` is one
    of the method's `side_releases`. `index` numbers its releases, by default with the round:
    under DP, asking again with the same name and index repeats the first answer at no cost.
    """

    name: str
    by: Sequence[Axis]
    _: KW_ONLY
    index: int | None = None


@dataclass(frozen=True)
class ClippedSum:
    """The sum over training rows of `function(inputs, label, group, probabilities)`.

    The function gets one row, with its label and group as one-hot vectors and the shared model's
    class probabilities. Each row's result is cut to the length `norm`. `name` and `index` are as
    for a `Histogram`. With `reads_outputs`, the network's outputs replace the probabilities.
    """

    name: str
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    norm: float
    _: KW_ONLY
    index: int | None = None
    reads_outputs: bool = False


Query = Train | Histogram | ClippedSum


@dataclass(frozen=True)
class Answer:
    """One site's answer. Under DP it has been noised and charged, so it may be sent or kept."""

    values: Any  # an array, or for `Train` one array for each weight
    variance: float | None  # of the noise in each value; None for `Train`
    share: float | None = None  # for `Train`


class SharedAnswer(Answer):
    """An answer with only a part of the noise. It can go into a masked sum, and nowhere else."""

    _values: Any
    release: str  # sites get a sum only if all of them put in the same release
    is_count: bool  # then the total is rounded to whole numbers

    def __init__(self, answer: Answer, release: str, *, is_count: bool = False) -> None:
        vars(self).update(vars(answer), release=release, is_count=is_count)
        vars(self)["_values"] = vars(self).pop("values")

    @property
    def values(self) -> Any:
        raise InputError(
            "The method reads a site's own answer. With --noise shared that has too little noise, "
            "and can only be returned as it is, to be summed. Use --noise own."
        )

    def __repr__(self) -> str:
        return f"SharedAnswer({self.release!r})"


@dataclass(frozen=True)
class Total:
    """The sum of what the sites sent, in the same form."""

    values: Any
    variance: float | None  # of the noise in each value; None unless the answers stated theirs
    contributors: tuple[str, ...]  # the names of the sites in the sum
