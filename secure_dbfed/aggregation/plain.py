"""Aggregation in clear: the coordinator can read every site's arrays."""

from collections.abc import Iterable

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.errors import SecureDbfedError


class PlainSealer:
    def seal(self, values: Payload, *, topic: str, client: int, share: float = 1.0) -> Payload:
        return values

    def open(self, total: Payload, *, topic: str) -> Payload:
        return total


class PlainAdder:
    def add(self, payloads: Iterable[Payload]) -> Payload:
        remaining = iter(payloads)
        total = {name: np.array(values) for name, values in next(remaining).items()}
        shapes = {name: values.shape for name, values in total.items()}
        for payload in remaining:
            if {name: values.shape for name, values in payload.items()} != shapes:
                raise SecureDbfedError(
                    "The sites sent arrays that do not match. They must share a schema and a model."
                )
            for name, values in payload.items():
                total[name] += values
        return total
