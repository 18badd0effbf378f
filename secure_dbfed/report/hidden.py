"""A figure that a page leaves out."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Hidden:
    """It formats like a number, so that the same words serve a page and the terminal."""

    at_least: float = 0.0

    def __format__(self, spec: str) -> str:
        floor = math.floor(round(self.at_least * 1000, 6)) / 1000  # a bound is never rounded up
        return f"≥ {floor:{spec}}" if floor > 0 else "hidden"

    def __sub__(self, other: object) -> "Hidden":
        return Hidden()

    __rsub__ = __sub__
