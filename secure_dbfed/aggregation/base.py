"""What crosses a site's boundary, and the two halves of summing it."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

Payload = Mapping[str, np.ndarray]


class Sealer(Protocol):
    """The sites' half. `topic` names one sum: an exchange in a round, on one shared model."""

    def seal(self, values: Payload, *, topic: str, client: int, share: float = 1.0) -> Payload:
        """`share` is the weight that an update was multiplied by. With 0 a client adds nothing."""

    def open(self, total: Payload, *, topic: str) -> Payload: ...


class Adder(Protocol):
    """The coordinator's half. It takes the payloads one at a time, and keeps only the sum."""

    def add(self, payloads: Iterable[Payload]) -> Payload: ...
