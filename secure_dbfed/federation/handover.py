"""The shared state, as one site passes it to the others when they connect.

A site that was away catches up from it. The others take its weights too, so that all hold the very
same bits, whatever their processors made of the first weights: the masks depend on those.
"""

from dataclasses import dataclass

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.models.curves import GRID
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.store.arrays import Arrays, prefixed, under
from secure_dbfed.store.checkpoint import Checkpoint

_FITTED = {
    "active_slices",
    "slice_weights",
    "calibration",
    "cut_off",
    "rule",
    "curves",
}  # what sums change
_UNFIT = "The model that another site passed on does not fit this site's run."


@dataclass(frozen=True)
class Handover:
    """It holds nothing of a site's own: no memory and no charges."""

    checkpoint: Checkpoint
    weights: Weights
    sums: Arrays

    def to_bytes(self) -> bytes:
        described = self.checkpoint.model_copy(update={"charges": ()}).model_dump_json().encode()
        arrays = prefixed("weights", self.weights) | prefixed("sums", self.sums)
        dense = {name: np.asarray(values, order="C") for name, values in arrays.items()}
        return save(dense | {"checkpoint": np.frombuffer(described, np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Handover":
        try:
            arrays = {name: values.copy() for name, values in load(content).items()}
            checkpoint = Checkpoint.model_validate_json(arrays["checkpoint"].tobytes())
        except (SafetensorError, KeyError, ValueError):
            raise RefusedError(_UNFIT) from None
        return cls(checkpoint, under("weights", arrays), under("sums", arrays))

    def require_fit(self, round_: int, spec: ModelSpec, weights: Weights, *, same: bool) -> None:
        """With `same`, the site has these weights itself, up to rounding."""
        if not (
            self.checkpoint.round == round_
            and self.checkpoint.spec.model_dump(exclude=_FITTED | {"images"})
            == spec.model_dump(exclude=_FITTED | {"images"})
            and forms(self.weights) == forms(weights)
        ):
            raise RefusedError(_UNFIT)
        if [one.uncounted for one in self.checkpoint.spec.curves] != [
            one.uncounted for one in spec.curves
        ]:
            raise RefusedError(_UNFIT)
        rounding = 2 * GRID if spec.curves else 1e-5
        if same and not all(
            np.allclose(self.weights[name], own, rtol=1e-4, atol=rounding, equal_nan=True)
            for name, own in weights.items()
        ):
            raise RefusedError(f"The sites hold different models after round {max(round_, 0)}.")


def forms(weights: Weights) -> dict[str, tuple[object, ...]]:
    return {name: (values.dtype, values.shape) for name, values in weights.items()}
