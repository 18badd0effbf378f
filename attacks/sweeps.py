"""The leakage of every training of a sweep, by the strongest attack on what the sites sent."""

from typing import Any

import numpy as np

from secure_dbfed.attacks.over_rounds import OverRounds
from secure_dbfed.attacks.target import AuditedRun, open_target
from secure_dbfed.attacks.verdicts import NO_UPDATE, attempted
from secure_dbfed.progress import track
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.sweeps.folder import Leakage, SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan
from secure_dbfed.sweeps.results import add_leakage
from secure_dbfed.sweeps.running import trained_rows


def audit_sweep(folder: SweepFolder, supplied: Supplied, device: str) -> dict[str, Any]:
    """The sweep's new report. A training that has been measured is not measured again."""
    folder.require_private()
    with folder.locked():
        finished = {run["name"] for run in folder.read_report()["runs"]}
        plan, rows = SweepPlan(folder.read_manifest().settings), trained_rows(folder, supplied)
        for training in track(plan.trainings, "Measuring leakage"):
            name = training.name
            if name in finished and not folder.leakage(name).exists():
                target = open_target(folder.run(name), supplied, None, device, rows)
                write_atomically(folder.leakage(name), to_json(_leakage(target).model_dump()))
        return add_leakage(folder, plan)


def _leakage(target: AuditedRun) -> Leakage:
    if target.sends_nothing:
        return Leakage(reason=NO_UPDATE)

    def measure() -> Leakage:
        sites = OverRounds(target, np.random.default_rng(0)).evidence(with_control=False)
        # Under masks nobody sees a site's own update, unless no other is there to sum it with.
        seen = [views[target.masked and True in views][0] for views in sites if views]
        if not seen:
            return Leakage(reason="The sites have too few rows to leave any out.")
        # The worst of many small sites would lie far above 0.5 by chance alone.
        sizes = [evidence.details["members"] for evidence in seen]
        names = "true_positive_rate", "false_positive_rate"
        figures = [[one.score, *(one.details[name] for name in names)] for one in seen]
        auc, *rates = np.average(figures, 0, sizes).tolist()
        return Leakage(auc=auc, **dict(zip(names, rates, strict=True)))

    return attempted(measure, lambda failure: Leakage(reason=failure["reason"]))
