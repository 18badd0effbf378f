"""A frozen backbone's features, computed once for a set of images, and cached on request.

The backbone is public and fixed, so a row's features depend on that row alone.
"""

import hashlib
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from secure_dbfed.data.examples import Inputs, TensorInputs
from secure_dbfed.data.images.cache import cache_folder, keeps_copies
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.errors import InputError
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.spec import BackboneSpec
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import read_arrays, write_arrays


class _Cached(Document):
    format_version: int = 1


class FeatureExtractor:
    def __init__(self, backbone: nn.Module, weights_digest: str, spec: BackboneSpec | None) -> None:
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self._digest = weights_digest + (spec.model_dump_json() if spec else "")
        # Another kind of device rounds otherwise, and a resumed run must get its own features.
        if (device := next(backbone.parameters()).device).type != "cpu":
            self._digest += device.type

    def __call__(self, inputs: Inputs) -> TensorInputs:
        if not isinstance(inputs, ImageInputs):
            return TensorInputs(outputs_of(self.backbone, inputs, "Computing features"))
        # The whole store is done at once, so that any other split or target finds it ready.
        store = inputs.store
        if self._digest not in store.features:
            store.features[self._digest] = self._of_store(ImageInputs(store, np.arange(len(store))))
        return TensorInputs(torch.from_numpy(store.features[self._digest])).select(inputs.rows)

    def _of_store(self, images: ImageInputs) -> np.ndarray:
        key = hashlib.sha256(f"{images.store.key} {self._digest}".encode()).hexdigest()
        path = cache_folder() / f"features-{key[:32]}.safetensors"
        with suppress(InputError):  # absent or damaged, so it is made again
            return read_arrays(path, _Cached)[0]["features"]
        features = outputs_of(self.backbone, images, "Computing features").numpy()
        if keeps_copies():
            write_arrays(path, {"features": features}, _Cached())
        return features
