"""Earlier forms of a run's model description, its checkpoint and its fairness sums."""

from secure_dbfed.migrations.reports import with_coded_warnings
from secure_dbfed.storage import Content, Upgrades, upgraded


def _model_2(spec: Content) -> Content:
    if spec.get("adaptation"):
        spec = spec | {"adaptation": {"layout": "first"} | spec["adaptation"]}
    # DBFed may have paid for such counts already, and a paid answer is never drawn again.
    return spec | {"counts_groups_only": True}


def _with_model_2(content: Content) -> Content:
    """These files kept the description that their run began with, whatever their own version."""
    if not content.get("spec"):
        return content
    return content | {"spec": upgraded(content["spec"], MODEL, 2)}


def _fit_2(content: Content) -> Content:
    import numpy as np  # slow to import, and --help needs none of it

    arrays = content["arrays"]
    sites = np.full(len(arrays["test/labels"]), -1)  # nobody knows whose the test rows are
    return content | {"arrays": arrays | {"test/sites": sites}}


MODEL: Upgrades = {1: _model_2}
CHECKPOINT: Upgrades = {2: _with_model_2}
CHECKSUMS: Upgrades = {1: _with_model_2}
FIT: Upgrades = {1: _fit_2, 2: with_coded_warnings}
