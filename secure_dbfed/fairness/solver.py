"""SciPy's mixed-integer solver, kept off standard output."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_STANDARD_OUTPUT = 1
_REDIRECTING = threading.Lock()  # two at once would restore each other's descriptor


def solve(cost: np.ndarray, **problem: Any) -> np.ndarray | None:
    """The solution of `scipy.optimize.milp`, or None if it found none."""
    from scipy.optimize import milp  # slow to import, and only --fair needs it

    with _silenced():
        solution: np.ndarray | None = milp(cost, **problem).x
    return solution


@contextmanager
def _silenced() -> Iterator[None]:
    """HiGHS prints some lines from C++ whatever its options say, past `sys.stdout`."""
    with _REDIRECTING:
        try:
            original = os.dup(_STANDARD_OUTPUT)
        except OSError:  # the process has no standard output
            original = None
        if original is None:
            yield
            return
        try:
            _flush_c_streams()
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), _STANDARD_OUTPUT)
            yield
        finally:
            _flush_c_streams()
            os.dup2(original, _STANDARD_OUTPUT)
            os.close(original)


def _flush_c_streams() -> None:
    """C buffers what goes to a pipe, and would write it after the descriptor has changed."""
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
