"""The audit of a finished run."""

import os
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from secure_dbfed.attacks import canary, membership
from secure_dbfed.attacks.page import render_page
from secure_dbfed.attacks.reconstruction.spaces import Images
from secure_dbfed.attacks.reconstruction_trials import space_of
from secure_dbfed.attacks.target import AuditedRun, open_target
from secure_dbfed.attacks.updates import Finding, UpdateAudit
from secure_dbfed.attacks.verdicts import SIGNIFICANCE, untested
from secure_dbfed.errors import InputError
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.privacy.whole_rows import OpacusClipper
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.reporting.audit import LIMITS, SCENARIOS, VIEWS, read_verdicts
from secure_dbfed.reporting.html import run_page
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.checksums import rewrite_page
from secure_dbfed.store.folder import RunFolder, make_folder
from secure_dbfed.workflows.run import Run
from secure_dbfed.workflows.sources import Supplied

_IMAGES_IN_A_BATCH, _ROWS_IN_A_BATCH = 1, 8
_FILES = ("audit.json", "audit.html")


def audit(
    run: Run | str | Path,
    *,
    out: str | Path | None = None,
    batch_size: int | None = None,
    client: str | None = None,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Attack a finished run, write audit.json and audit.html, and return the first's content.

    They go to `out`, or else to the run's folder, where they replace an earlier audit. Pass the
    `data`, `test` and `model` that the run was given in Python. `client` is whose updates are
    attacked: by default the smallest client's.
    """
    path = run.path if isinstance(run, Run) else Path(run)
    folder = path if out is None else Path(out)
    check_request(None if out is None else folder, batch_size)
    with showing_progress(progress):
        target = open_target(path, Supplied(data, test, model), client, device)
        size = _batch_size(target, batch_size)
        make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write to {folder}. Choose another folder with --out.")
        rounds: list[int | None] = [*target.starts] or [None]
        cases = list(product(("group-inference", "reconstruction"), SCENARIOS, rounds))
        cases += product(["membership"], ["single-batch"], rounds)
        level = SIGNIFICANCE / (len(cases) * len(VIEWS) + 2)
        generator = np.random.default_rng(target.simulation.config.seed).spawn(1)[0]
        updates, findings = UpdateAudit(target, size, level, generator), []
        for case in track(["membership", "canary", *cases], "Auditing"):
            if isinstance(case, tuple):
                findings += updates.findings(*case)
            else:
                finding = _membership if case == "membership" else _canary
                findings.append(finding(target, level, generator))
    result = {
        "format_version": 1,
        "client": target.name,
        "batch_size": size,
        "epsilon": target.epsilon,
        "encrypted": target.encrypted,
        "masked": target.masked,
        "colluding_sites": target.simulation.config.colluding_sites,
        "significance": SIGNIFICANCE,
        "level_per_finding": level,
        "findings": findings,
        "limits": list(LIMITS),
    }
    page = render_page(result, updates.displays, RunFolder(path).read_report())
    for name, content in zip(_FILES, (to_json(result), page), strict=True):
        write_atomically(folder / name, content)
    if folder.resolve() == path.resolve():  # the page that is signed off must not hide a leak
        own = RunFolder(path)
        verdicts = {"findings": read_verdicts(own.audit)}
        rewrite_page(own, run_page(own.read_report(), own.config.read_text("utf-8"), verdicts))
    return result


def check_request(out: Path | None, batch_size: int | None) -> None:
    """What can be refused before any slow work."""
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise InputError(f"--batch-size must be a whole number from 1 up, not {batch_size!r}.")
    for file in (out / name for name in _FILES) if out else ():
        if file.exists():
            raise InputError(
                f"{file} already exists, and is never overwritten. Choose another --out."
            )


def _batch_size(target: AuditedRun, asked: int | None) -> int:
    rows = len(target.rows)
    if asked is None:
        images = isinstance(space_of(target), Images)
        # BatchNorm cannot train on one row.
        return min(rows, max(_fewest(target), _IMAGES_IN_A_BATCH if images else _ROWS_IN_A_BATCH))
    if asked > rows:
        raise InputError(
            f"--batch-size {asked} is more than the {rows:,} rows of {target.name}. "
            "Lower it, or pick a larger client with --client."
        )
    return asked


def _fewest(target: AuditedRun) -> int:
    network = target.simulation.learner.trainer.network
    return 1 + any(isinstance(layer, _BatchNorm) for layer in network.modules())


def _membership(target: AuditedRun, level: float, generator: np.random.Generator) -> Finding:
    try:
        result = membership.membership_finding(target, level, generator)
    except InputError as error:
        result = untested(f"The control could not be trained. {error}")
    return _whole_run("membership", "participant", membership.MEASURE) | result


def _canary(target: AuditedRun, level: float, generator: np.random.Generator) -> Finding:
    clipper = target.simulation.learner.trainer.clipper
    by_person = target.rows.people is not None
    result = canary.canary_finding(
        target.plans[target.client] if target.plans else None,
        target.epsilon,
        level=level,
        generator=generator,
        device=target.simulation.learner.trainer.device,
        force_opacus=isinstance(clipper, OpacusClipper),
        rows_each=canary.ROWS_OF_A_PERSON if by_person else 1,
        by_person=by_person,
        sites=len(target.sites),
    )
    view = "colluding" if target.encrypted else "coordinator"
    return _whole_run("canary", view, canary.MEASURE) | result


def _whole_run(attack: str, view: str, measure: str) -> Finding:
    where = {"attack": attack, "view": view, "scenario": "as-trained", "round": None}
    return where | {"measure": measure}
