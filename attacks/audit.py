"""The audit of a finished run."""

import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.attacks.page import Display, render_page
from secure_dbfed.attacks.pipeline import pipeline_findings
from secure_dbfed.attacks.reconstruction.spaces import Images
from secure_dbfed.attacks.reconstruction_trials import space_of
from secure_dbfed.attacks.sweeps import audit_sweep
from secure_dbfed.attacks.target import AuditedRun, open_target
from secure_dbfed.attacks.updates import UpdateAudit, cases_of
from secure_dbfed.attacks.verdicts import SIGNIFICANCE, Finding
from secure_dbfed.attacks.whole_run import RunAudit
from secure_dbfed.errors import InputError
from secure_dbfed.inference.run import Run
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.report.audit.findings import FORMAT_VERSION, LIMITS
from secure_dbfed.report.audit.summary import summary_of
from secure_dbfed.results.pages import page_of
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.checksums import rewrite_page
from secure_dbfed.store.folder import RunFolder, is_sweep
from secure_dbfed.store.private import make_folder
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.running import Sweep

_IMAGES_IN_A_BATCH, _ROWS_IN_A_BATCH = 1, 8
_FILES = ("audit.json", "audit.html", "audit-shareable.html")
_OF_ADAPTATION = (
    "In an adaptation it attacks only the updates and the model, and not the sums of inputs, "
    "predictions and features. Its attacks are made for labelled rows, and are weak at a target."
)
_TIME_BUDGET, _ENOUGH_ROWS = 120.0, 64
_PIPELINE, _WHOLE_RUN, _FIRST_SITE, _OTHER_SITES = 0.1, 0.25, 0.45, 0.2  # of the significance


def audit(
    run: Run | Sweep | str | Path,
    *,
    out: str | Path | None = None,
    private_out: str | Path | None = None,
    batch_size: int | None = None,
    client: str | None = None,
    time_budget: float | None = None,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Attack a finished run, write audit.json and two pages, and return the first's content.

    They go to `out`, or else to the run's folder, where they replace an earlier audit. Under DP
    that is its private folder, which `private_out` names if it was moved. Pass the `data`, `test`
    and `model` that the run was given in Python. Every site is attacked, or only `client`.
    The slower attacks begin no further site after `time_budget` seconds.

    Given a sweep, it measures each training's leakage, and returns the sweep's report with that.
    """
    path = run.path if isinstance(run, Run | Sweep) else Path(run)
    supplied = Supplied(data, test, model)
    if is_sweep(path):
        if (out, batch_size, client, time_budget) != (None,) * 4:
            raise InputError(
                "A whole sweep takes no --out, --batch-size, --client or --time-budget. To use "
                "them, audit one of the folders under its runs/."
            )
        with showing_progress(progress):
            return audit_sweep(SweepFolder(path, private_out), supplied, device)
    audited = RunFolder(path, private_out)
    folder = audited.private if out is None else Path(out)
    is_inside = folder.resolve().is_relative_to(path.resolve())
    if audited.is_split and is_inside:
        raise InputError(
            f"An audit shows exact rows, and {path} may be handed on. Choose an --out outside it."
        )
    check_request(None if out is None else folder, batch_size, time_budget)
    began = time.monotonic()
    with showing_progress(progress):
        target = open_target(audited, supplied, client, device)
        sites = [target.client] if client else list(range(len(target.sites)))
        largest = target.at(max(sites, key=lambda site: len(target.sites[site])))
        size = _batch_size(largest, batch_size)
        make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write to {folder}. Choose another folder with --out.")
        if time_budget is None:  # sites that were dealt evenly at random differ only by chance
            time_budget = 0.0 if _are_alike(target) else _TIME_BUDGET
        place = audited.private if os.access(audited.private, os.W_OK) else folder
        outside = pipeline_findings(target, audited, supplied, place, SIGNIFICANCE * _PIPELINE)
        result, displays = _attack(target, sites, size, began + time_budget, outside)
    report = audited.read_report()
    pages = render_page(result, report, displays), render_page(result, report)
    for name, content in zip(_FILES, (to_json(result), *pages), strict=True):
        write_atomically(folder / name, content)
    if folder.resolve() == path.resolve():
        rewrite_page(audited, page_of(audited))
    return result


def _attack(
    target: AuditedRun, sites: list[int], size: int, deadline: float, findings: list[Finding]
) -> tuple[dict[str, Any], list[Display]]:
    generator = np.random.default_rng(target.simulation.config.seed).spawn(1)[0]
    whole = RunAudit(target, SIGNIFICANCE * _WHOLE_RUN / RunAudit.tests(len(sites)), generator)
    members, counts = whole.over_rounds(), whole.counts()
    if target.spec.clients:  # each site has a model of its own, and that is all there is to attack
        members = [
            whole.final_model(target.at(n)) if n in sites else [] for n in range(len(members))
        ]
    sites.sort(key=lambda site: _exposure(members[site], len(target.sites[site])))
    # A tiny site has too few rows to line up with a batch, so it would show nothing.
    first = max(sites, key=lambda n: min(len(target.sites[n]), max(_ENOUGH_ROWS, size)))
    worst = target.at(sites[0])
    findings += [] if target.spec.clients else whole.final_model(worst)
    findings += whole.canaries(worst)
    levels: dict[str, float] = {}
    displays: list[Display] = []
    for rank, site in enumerate(map(target.at, dict.fromkeys([first, *sites]))):
        if rank and time.monotonic() > deadline:
            break
        cases = cases_of(site, worst_cases=not rank)
        # These shares add up to that of the other sites, however many the time allows.
        share = _OTHER_SITES / (rank * (rank + 1)) if rank else _FIRST_SITE
        level = SIGNIFICANCE * share / (2 * len(cases))  # each alone, and within a sum
        updates = UpdateAudit(site, size, level, generator, whole.rounds.starts, displays)
        levels[site.name] = level
        for case in track(cases, f"Auditing site {rank + 1} of {len(sites)}"):
            findings += updates.findings(*case)
    findings += [finding for each in (members, counts) for site in sites for finding in each[site]]
    facts = {
        "client": worst.name,
        "clients": [target.at(site).name for site in sites],
        "clients_in_depth": list(levels),
        "batch_size": size,
        "epsilon": worst.epsilon,
        "federated": not target.sends_nothing,
        "encrypted": target.encrypted,
        "masked": target.masked,
        "colluding_sites": target.simulation.config.colluding_sites,
        "significance": SIGNIFICANCE,
        "level_per_finding": levels[target.at(first).name],
        "findings": findings,
        "limits": [*LIMITS, *[_OF_ADAPTATION] * bool(target.spec.adaptation)],
    }
    result = {"format_version": FORMAT_VERSION, "summary": summary_of(facts)} | facts
    return result, displays


def _exposure(findings: list[Finding], rows: int) -> tuple[float, float, int]:
    """The most exposed come first. A small site can score high by chance, so only leaks count."""
    scores = [finding["score"] for finding in findings if finding["verdict"] == "leak"]
    return -max(scores, default=0.0), min(one.get("p_value", 1.0) for one in findings), -rows


def _are_alike(target: AuditedRun) -> bool:
    config, dataset = target.simulation.config, target.simulation.dataset
    return config.partition == "iid" and not (config.adapts or dataset.ownership().known)


def check_request(out: Path | None, batch_size: int | None, time_budget: float | None) -> None:
    """What can be refused before any slow work."""
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise InputError(f"--batch-size must be a whole number from 1 up, not {batch_size!r}.")
    if time_budget is not None and not 0 <= time_budget < math.inf:
        raise InputError(f"--time-budget must be a number of seconds from 0 up, not {time_budget}.")
    for file in (out / name for name in _FILES) if out else ():
        if file.exists():
            raise InputError(
                f"{file} already exists, and is never overwritten. Choose another --out."
            )


def _batch_size(target: AuditedRun, asked: int | None) -> int:
    rows = len(target.rows)
    if asked is None:
        images = isinstance(space_of(target), Images)
        fewest = 1 + target.has_batch_norm  # which cannot train on one row
        return min(rows, max(fewest, _IMAGES_IN_A_BATCH if images else _ROWS_IN_A_BATCH))
    if asked > rows:
        raise InputError(
            f"--batch-size {asked} is more than the {rows:,} rows of {target.name}. Lower it."
        )
    return asked
