"""Opacus' accountants, imported without the rest of Opacus.

As it is packaged, they bring in its optimisers, distributed PyTorch and all of SciPy's statistics,
which take longer to load than a small run takes to train. Stand-ins take their place meanwhile.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft


def _convolve(first: np.ndarray, second: np.ndarray, mode: str) -> np.ndarray:
    """What `scipy.signal.convolve` does with long arrays."""
    assert mode == "same"
    size, start = next_fast_len(len(first) + len(second) - 1, real=True), (len(second) - 1) // 2
    return np.asarray(irfft(rfft(first, size) * rfft(second, size), size)[start:][: len(first)])


@contextmanager
def _standing_in() -> Iterator[None]:
    """Nothing of it stays, so whoever imports Opacus later gets all of it."""
    spec = None if "opacus" in sys.modules else find_spec("opacus")
    if not (spec and spec.origin):
        yield
        return
    folder = Path(spec.origin).parent
    stand_ins: dict[str, dict[str, object]] = {
        "opacus": {"__path__": [str(folder)]},
        "opacus.accountants": {"__path__": [str(folder / "accountants")]},
        "opacus.optimizers": {"DPOptimizer": object},  # only a type annotation names it
        "scipy.signal": {"convolve": _convolve},
    }
    missing = stand_ins.keys() - sys.modules.keys()
    for name in missing:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(stand_ins[name])
    try:
        yield
    finally:
        for name in [*sys.modules]:
            if name in missing or name.startswith("opacus."):
                del sys.modules[name]


with _standing_in():
    from opacus.accountants.analysis import prv, rdp
    from opacus.accountants.prv import PRVAccountant
    from opacus.accountants.rdp import RDPAccountant

__all__ = ["PRVAccountant", "RDPAccountant", "prv", "rdp"]
