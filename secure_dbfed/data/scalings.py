"""The ways in which `adapt` turns a table's number into one input. It needs no torch."""

from typing import Literal

Scaling = Literal["bounds", "log", "unit-length", "log-unit-length"]
