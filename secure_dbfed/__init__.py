"""Train one classifier across sites, and show that it is fair and private.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from secure_dbfed.errors import BudgetError, InputError, SecureDbfedError

if TYPE_CHECKING:
    from secure_dbfed.attacks.audit import audit
    from secure_dbfed.attacks.own_update import audit_update
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.privacy.plan import SideRelease
    from secure_dbfed.protocol.method import Exchange, Method, SiteView, State
    from secure_dbfed.protocol.queries import Answer, ClippedSum, Histogram, Total, Train
    from secure_dbfed.registry import register_method
    from secure_dbfed.workflows.adapt.running import adapt
    from secure_dbfed.workflows.callbacks import RoundResult
    from secure_dbfed.workflows.exporting import export_onnx
    from secure_dbfed.workflows.loading import load
    from secure_dbfed.workflows.personal import personalize
    from secure_dbfed.workflows.run import Run
    from secure_dbfed.workflows.sweep.running import Sweep, sweep
    from secure_dbfed.workflows.training import resume, train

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
    "privacy.plan": ["SideRelease"],
    "protocol.method": ["Exchange", "Method", "SiteView", "State"],
    "protocol.queries": ["Answer", "ClippedSum", "Histogram", "Total", "Train"],
    "registry": ["register_method"],
    "workflows.adapt.running": ["adapt"],
    "workflows.callbacks": ["RoundResult"],
    "workflows.exporting": ["export_onnx"],
    "workflows.loading": ["load"],
    "workflows.personal": ["personalize"],
    "workflows.run": ["Run"],
    "workflows.sweep.running": ["Sweep", "sweep"],
    "workflows.training": ["resume", "train"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
