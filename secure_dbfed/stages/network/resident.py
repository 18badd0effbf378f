"""On a GPU, the weights and Adam's moments of summed steps stay there from round to round."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.models.devices import downloaded, uploaded
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.optimizer import FILLED, MOMENTS, shared_step
from secure_dbfed.stages.network.schedule import Schedule


class Resident:
    """The host's weights stay current, since methods and masks read them. Its moments do not.

    Each is one flat tensor here, so that a step takes a few kernels whatever the number of layers.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._device = next(iter(parameters.values())).device
        self._settled: Weights = {}  # the host's arrays, which nothing changes until `settle`
        self._weights: Tensor | None = None  # the same, once they have been needed
        self._stepped: Tensor | None = None  # after the last step, if it is taken as it is
        self._moments: list[tuple[Weights, dict[str, Tensor]]] = []  # for each trained model
        self._has_new_moments = False

    def settle(self, weights: Weights, *, by_last_step: bool) -> None:
        """After anything that may have changed the shared weights."""
        self._settled = {name: weights[name] for name in self._shapes}
        self._weights, self._stepped = self._stepped if by_last_step else None, None

    def weights(self, start: Weights) -> dict[str, Tensor]:
        return self._parts(self._flat_weights(start))

    def step(
        self, schedule: Schedule, descent: Weights, weights: Weights, moments: Weights, round_: int
    ) -> tuple[Weights, float]:
        """What `shared_step` gives, and the size of its largest value."""
        start, held = self._flat_weights(weights), {}
        if schedule.optimizer == "adam":
            held = self._flat_moments(moments, weights) | {FILLED: moments[FILLED]}
        (change,) = shared_step(
            schedule, {"": self._flat(descent)}, {"": start}, held, round_
        ).values()
        self._stepped, self._has_new_moments = start + change, True
        both = torch.cat([change, change.abs().max()[None]]).cpu()  # for one wait
        parts = self._parts(both[:-1])
        return {name: part.numpy() for name, part in parts.items()}, float(both[-1])

    def save_moments(self) -> None:
        """Bring the host's up to date."""
        for arrays, tensors in self._moments if self._has_new_moments else ():
            for kind, flat in zip(tensors, downloaded([*tensors.values()]), strict=True):
                for name, part in self._parts(torch.from_numpy(flat)).items():
                    arrays[kind + name][...] = part.numpy()
        self._has_new_moments = False

    def _flat_weights(self, weights: Weights) -> Tensor:
        if any(weights[name] is not self._settled.get(name) for name in self._shapes):
            return self._flat(weights)
        if self._weights is None:
            self._weights = self._flat(weights)
        return self._weights

    def _flat_moments(self, moments: Weights, weights: Weights) -> dict[str, Any]:
        filled = moments.setdefault(FILLED, np.zeros(2))
        for arrays, tensors in self._moments:
            if arrays[FILLED] is filled:
                return tensors
        for kind, name in product(MOMENTS, self._shapes):
            moments.setdefault(kind + name, np.zeros_like(weights[name]))
        tensors = {kind: self._flat(moments, kind) for kind in MOMENTS}
        self._moments.append((moments, tensors))
        return tensors

    def _flat(self, arrays: Weights, prefix: str = "") -> Tensor:
        parts = uploaded([arrays[prefix + name] for name in self._shapes], self._device)
        return torch.cat([part.flatten() for part in parts])

    def _parts(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split_with_sizes([shape.numel() for shape in self._shapes.values()])
        return {n: part.view(self._shapes[n]) for n, part in zip(self._shapes, parts, strict=True)}
