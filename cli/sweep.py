"""`secure-dbfed sweep`. It takes the options of `train`, and lets many of them repeat."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.options import described
from secure_dbfed.cli.output import show, tell, tell_saved, warn_of
from secure_dbfed.config.groups import GROUPS, MAY_VARY, names_in
from secure_dbfed.fairness.criteria import FLOORS
from secure_dbfed.registry import BUILT_IN

_ONLY_FOR_TRAIN = {"fair_also", "init_from"}


def _repeating(text: str, metavar: str) -> Any:
    return described(
        "Sweep (the first five repeat, and so do the options of training)", text, metavar=metavar
    )


@options.with_settings(set(names_in(*GROUPS)) - _ONLY_FOR_TRAIN, repeating=(*MAY_VARY, *FLOORS))
def sweep(
    method: Annotated[
        list[str] | None,
        _repeating(
            f"{', '.join(BUILT_IN)} or one that you installed. Default: the first two.", "NAME"
        ),
    ] = None,
    dp_epsilon: Annotated[
        list[str] | None,
        _repeating(
            "Each site's budget for one training. On built-in data: 1, 8 and none.", "E|none"
        ),
    ] = None,
    fair: Annotated[
        list[str] | None,
        _repeating("demographic-parity, equal-opportunity or equalized-odds.", "CRITERION"),
    ] = None,
    max_gap: Annotated[
        list[float] | None,
        _repeating(
            "Default: 0.02. With none of these four options: parity at 0.01 and 0.05.", "GAP"
        ),
    ] = None,
    seed: Annotated[
        list[int] | None, _repeating("The first fixes the split. Default: 0, 1 and 2.", "N")
    ] = None,
    seeds: Annotated[int | None, _repeating("So many seeds, from --seed or 0.", "COUNT")] = None,
    validation: Annotated[
        float | None,
        _repeating(
            "Training rows set aside to stop early and to recommend a run. Default: 0.1.", "SHARE"
        ),
    ] = None,
    redraw: Annotated[
        bool | None, _repeating("Deal the training rows to the sites anew for each seed.", "")
    ] = None,
    drop: Annotated[
        list[str] | None,
        _repeating(
            "Leave out of every run. With --drop none, each is an alternative to try, and a "
            "comma joins its columns.",
            "COLUMN|none",
        ),
    ] = None,
    audit: Annotated[
        bool,
        typer.Option("--audit", help="Measure each training's leakage, and plot it against ε."),
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Trainings at once. Default: 1.")
    ] = None,
    config: options.Config = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="SWEEP", help="Finish a sweep, and retry failed runs.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **of_train: Any,
) -> None:
    """Compare methods, privacy budgets and fairness targets on one split of the data."""
    from secure_dbfed.config.stated import settings_of
    from secure_dbfed.sweeps.folder import SweepFolder
    from secure_dbfed.sweeps.plan import SweepPlan
    from secure_dbfed.sweeps.report.page import describe_sweep

    swept = {"method": method, "dp_epsilon": dp_epsilon, "fair": fair, "max_gap": max_gap}
    swept["drop"] = drop
    repeats = {"seed": seed, "seeds": seeds, "validation": validation, "redraw": redraw}
    settings = settings_of(config)
    if seeds and isinstance(settings.get("seed"), list):
        settings["seed"] = settings["seed"][:1]
    settings |= options.stated(swept | repeats | of_train)
    if resume is None:
        # Refuse a bad option before torch takes seconds to load.
        SweepPlan({name: value for name, value in settings.items() if name != "jobs"})

    from secure_dbfed.sweeps import running

    done = running.sweep(settings, out=out, resume=resume, progress=True, jobs=jobs)
    report = done.report
    if audit:
        from secure_dbfed.attacks.audit import audit as attack

        report = attack(done, device=settings.get("device", "auto"), progress=True)
    show(report, as_json, describe_sweep)
    warn_of(report)
    if audit and (folder := SweepFolder(done.path)).is_shareable:
        tell(f"No ε covers the leakage, so it is only in {folder.audited / 'report.html'}")
    tell_saved(done.path, settings.get("private_out"))
