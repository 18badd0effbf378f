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

    arrays = {
        n.replace("clients lacking", "sites lacking"): v for n, v in content["arrays"].items()
    }
    arrays["test/sites"] = np.full(len(arrays["test/labels"]), -1)  # nobody knows whose they are
    if "sums/rows" not in arrays:  # its checks measured trials without limits on groups or shares
        arrays["sums/without_limits"] = np.ones(1, np.int64)
    # Where the public count of rows was not kept, the histogram's stands in.
    histogram = arrays["sums/histogram"]
    rows = arrays.setdefault("sums/rows", np.array([max(1, int(histogram.sum()))]))
    arrays.setdefault("sums/min_group_size", (rows // (5 * histogram.shape[-2])).clip(1, 100))
    return content | {"arrays": arrays}


MODEL: Upgrades = {1: _model_2}
CHECKPOINT: Upgrades = {2: _with_model_2}
CHECKSUMS: Upgrades = {1: _with_model_2}
FIT: Upgrades = {1: _fit_2, 2: with_coded_warnings}
