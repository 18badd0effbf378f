"""Train one classifier across sites, and show that it is fair and private.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from secure_dbfed.errors import BudgetError, InputError, SecureDbfedError

if TYPE_CHECKING:
    from secure_dbfed.attacks.audit import audit
    from secure_dbfed.attacks.own_update import audit_update
    from secure_dbfed.runs.adapt.running import adapt
    from secure_dbfed.runs.config import TrainConfig
    from secure_dbfed.runs.run import Run, load
    from secure_dbfed.runs.training import resume, train

__all__ = [
    "BudgetError",
    "InputError",
    "Run",
    "SecureDbfedError",
    "TrainConfig",
    "adapt",
    "audit",
    "audit_update",
    "load",
    "resume",
    "train",
]

# Imported on first use: torch takes seconds to load, and `--help` needs none of it.
_HOMES = {
    "Run": "runs.run",
    "TrainConfig": "runs.config",
    "adapt": "runs.adapt.running",
    "audit": "attacks.audit",
    "audit_update": "attacks.own_update",
    "load": "runs.run",
    "resume": "runs.training",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
