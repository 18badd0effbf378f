"""Train one classifier across sites, and show that it is fair and private.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from secure_dbfed.errors import BudgetError, InputError, SecureDbfedError

if TYPE_CHECKING:
    from secure_dbfed.adaptation.running import adapt
    from secure_dbfed.attacks.audit import audit
    from secure_dbfed.attacks.own_update import audit_update
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.core.answers import Answer, Total
    from secure_dbfed.core.plan import SideRelease
    from secure_dbfed.core.queries import ClippedSum, Histogram, Train
    from secure_dbfed.federation.stage import Exchange, SiteView, State
    from secure_dbfed.inference.exporting import export_onnx
    from secure_dbfed.inference.loading import load
    from secure_dbfed.inference.run import Run
    from secure_dbfed.methods.method import Method
    from secure_dbfed.registry import register_method
    from secure_dbfed.runs.callbacks import RoundResult
    from secure_dbfed.runs.personal import personalize
    from secure_dbfed.runs.training import resume, train
    from secure_dbfed.sweeps.running import Sweep, sweep

__all__ = [
    "Answer",
    "BudgetError",
    "ClippedSum",
    "Exchange",
    "Histogram",
    "InputError",
    "Method",
    "RoundResult",
    "Run",
    "SecureDbfedError",
    "SideRelease",
    "SiteView",
    "State",
    "Sweep",
    "Total",
    "Train",
    "TrainConfig",
    "adapt",
    "audit",
    "audit_update",
    "export_onnx",
    "load",
    "personalize",
    "register_method",
    "resume",
    "sweep",
    "train",
]

# Imported on first use: torch takes seconds to load, and `--help` needs none of it.
_HOMES = {
    "attacks.audit": ["audit"],
    "attacks.own_update": ["audit_update"],
    "config.settings": ["TrainConfig"],
    "core.plan": ["SideRelease"],
    "federation.stage": ["Exchange", "SiteView", "State"],
    "methods.method": ["Method"],
    "core.answers": ["Answer", "Total"],
    "core.queries": ["ClippedSum", "Histogram", "Train"],
    "registry": ["register_method"],
    "adaptation.running": ["adapt"],
    "runs.callbacks": ["RoundResult"],
    "inference.exporting": ["export_onnx"],
    "inference.loading": ["load"],
    "runs.personal": ["personalize"],
    "inference.run": ["Run"],
    "sweeps.running": ["Sweep", "sweep"],
    "runs.training": ["resume", "train"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
