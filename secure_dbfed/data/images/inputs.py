"""Some images of a store, as a network's inputs."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.data.examples import fits
from secure_dbfed.data.images.store import ImageStore

_UPLOAD_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class ImageInputs:
    store: ImageStore
    rows: np.ndarray  # positions in the store
    device: torch.device | None = None  # where batches are wanted, if not on the CPU
    resident: Tensor | None = field(default=None, repr=False)  # the rows' pixels, on that device

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.store.pixels.shape[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Tensor) -> Tensor:
        """float32 [B, 3, S, S] in [0, 1]."""
        if self.resident is not None:
            pixels = self.resident.index_select(0, rows.to(self.resident.device, non_blocking=True))
        else:
            pixels = self._read(self.rows[rows.cpu().numpy()])
            if self.device is not None:  # as bytes, a quarter of the floats' size
                pixels = pixels.pin_memory() if self.device.type == "cuda" else pixels
                pixels = pixels.to(self.device, non_blocking=True)
        return pixels.to(torch.float32).div_(255)

    def select(self, rows: np.ndarray) -> "ImageInputs":
        return ImageInputs(self.store, self.rows[rows], self.device)

    def to(self, device: torch.device) -> "ImageInputs":
        if device.type == "cpu":
            return self if self.device is None else ImageInputs(self.store, self.rows)
        if self.resident is not None and self.device == device:
            return self
        row_bytes = int(np.prod(self.shape))
        if not fits(device, len(self) * row_bytes):
            return replace(self, device=device, resident=None)
        resident = torch.empty((len(self), *self.shape), dtype=torch.uint8, device=device)
        step = max(1, _UPLOAD_BYTES // row_bytes)  # the host may have less memory than the GPU
        for start in range(0, len(self), step):
            resident[start : start + step] = self._read(self.rows[start : start + step])
        return replace(self, device=device, resident=resident)

    def fingerprint(self) -> str:
        rows = self.rows.astype("<i8").tobytes()
        return hashlib.sha256(self.store.key.encode() + rows).hexdigest()

    def _read(self, positions: np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(self.store.pixels)[positions])
