"""`secure-dbfed attack`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, tell

_QUICK_RUN = {"dp_epsilon": 8, "rounds": 10, "model": "mlp"}  # every attack applies to it


def attack(
    run: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RUN]",
            help="A folder that train or sweep wrote. Default: a quick new run on Adult at ε = 8.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Rows in the single batch. Default: 8, or one image.")
    ] = None,
    client: Annotated[
        str | None, typer.Option(help="Attack only this site. Default: every site.")
    ] = None,
    time_budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="After this, the slower attacks begin no further site. Default: 120, or 0 "
            "where the rows were dealt evenly at random.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A folder for audit.json and its two pages. Default: RUN, or under DP "
            "its private folder."
        ),
    ] = None,
    private_out: options.PrivateOut = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Audit what a run's updates and model leak, and what its defences stop."""
    from secure_dbfed.attacks.audit import audit, check_request
    from secure_dbfed.report.audit.sections import describe_audit
    from secure_dbfed.runs.training import train
    from secure_dbfed.store.folder import RunFolder
    from secure_dbfed.sweeps.folder import SweepFolder
    from secure_dbfed.sweeps.report.page import describe_sweep

    check_request(out, batch_size, time_budget)
    if run is None:
        settings = _QUICK_RUN | {"device": device or "auto", "private_out": private_out}
        run = train(settings, out=out / "run" if out else None, progress=True).path
        tell(f"Trained a quick run on Adult in {run}.")
    result = audit(
        run,
        out=out,
        private_out=private_out,
        batch_size=batch_size,
        client=client,
        time_budget=time_budget,
        device=device or "auto",
        progress=True,
    )
    if result.get("kind") == "sweep":
        show(result, as_json, describe_sweep)
        tell(f"Added the leakage to {SweepFolder(run, private_out).audited / 'report.html'}")
        return
    show(result, as_json, describe_audit)
    folder = out or RunFolder(run, private_out).private
    tell(
        f"Wrote audit.json and two pages in {folder}. audit.html holds real records, and "
        "audit-shareable.html holds none."
    )
