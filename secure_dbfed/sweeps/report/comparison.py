"""Methods against a baseline, seed by seed.

Runs with one seed share their start and their partition, so the differences between them vary far
less than the runs do.
"""

import math
from collections.abc import Sequence

from scipy import stats

from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.wording import Report, figure, metric_value
from secure_dbfed.sweeps.report.summary import GAPS, by_setting, spread

BASELINE = "fedavg"


def paired_differences(runs: Sequence[Report]) -> list[Report]:
    """Each setting less the same one with FedAvg, or else with the sweep's first method."""
    grouped, methods = by_setting(runs), [run["method"] for run in runs]
    baseline = BASELINE if BASELINE in methods else next(iter(methods), None)
    rows = []
    for setting, own in grouped.items():
        others = grouped.get(setting._replace(method=str(baseline)), ())
        same_seed = {run["training"]["seed"]: run for run in others}
        pairs = [
            (run, same_seed[seed]) for run in own if (seed := run["training"]["seed"]) in same_seed
        ]
        if pairs and setting.method != baseline:
            figures = {name: _difference(pairs, name) for name in ("accuracy", *GAPS)}
            rows.append(setting._asdict() | {"baseline": baseline, "seeds": len(pairs)} | figures)
    return rows


def difference_text(difference: Report) -> str:
    if not isinstance(difference["mean"], float):
        return figure(difference["mean"])
    ends = (
        " ({:+z.3f} to {:+z.3f})".format(*difference["interval"]) if difference["interval"] else ""
    )
    return f"{difference['mean']:+z.3f}{ends}"


def _difference(pairs: Sequence[tuple[Report, Report]], metric: str) -> Report:
    """The mean, and Student's interval at 95%."""
    values = [[metric_value(run, metric) for run in pair] for pair in pairs]
    if any(isinstance(value, Hidden) for pair in values for value in pair):
        return {"mean": Hidden(), "interval": None}
    found = spread([None if own is None or other is None else own - other for own, other in values])
    if found["deviation"] is None:
        return {"mean": found["mean"], "interval": None}
    half = float(stats.t.ppf(0.975, len(pairs) - 1)) * found["deviation"] / math.sqrt(len(pairs))
    return {"mean": found["mean"], "interval": [found["mean"] - half, found["mean"] + half]}
