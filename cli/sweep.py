"""`secure-dbfed sweep`. It takes the options of `train`, and lets five of them repeat."""

from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options, train
from secure_dbfed.cli.options import described
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.errors import InputError

_ONLY_FOR_TRAIN = {"fair_also", "noise_test_counts"}


def _repeating(text: str, metavar: str) -> Any:
    return described("Sweep (all but --seeds and --validation repeat)", text, metavar=metavar)


def sweep(
    method: Annotated[
        list[str] | None,
        _repeating("dbfed, fedavg, fairfed or local. Default: the first two.", "NAME"),
    ] = None,
    dp_epsilon: Annotated[
        list[str] | None,
        _repeating("Each client's budget for one training. Default: 1, 8 and none.", "E|none"),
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
        _repeating("Training rows set aside to recommend a run. Default: 0.1.", "SHARE"),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file; options override it.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="SWEEP", help="Finish a sweep, and retry failed runs.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **of_train: Any,
) -> None:
    """Compare methods, privacy budgets and fairness targets on one split of the data."""
    from secure_dbfed.reporting.sweep.terminal import show_sweep
    from secure_dbfed.runs.config import settings_of
    from secure_dbfed.runs.sweep.plan import SweepPlan

    swept = {"method": method, "dp_epsilon": dp_epsilon, "fair": fair, "max_gap": max_gap}
    repeats = {"seed": seed, "seeds": seeds, "validation": validation}
    settings = settings_of(config)
    if seeds and isinstance(settings.get("seed"), list):
        settings["seed"] = settings["seed"][:1]
    settings |= options.stated(swept | repeats | of_train)
    if of_train["pretrained"] == train.USUAL_WEIGHTS:
        settings["pretrained"] = True
    if resume is None:
        SweepPlan(settings)  # refuse a bad option before torch takes seconds to load
    elif out is not None and out.resolve() != resume.resolve():
        raise InputError("A resumed sweep stays in its folder. Leave out --out.")

    from secure_dbfed.runs.sweep import running

    if resume is None:
        folder = running.sweep(settings, out=out, progress=True)
    else:
        folder = running.resume(resume, settings, progress=True)
    report = folder.read_report()
    show(report, as_json, show_sweep)
    warn(report["warnings"])
    tell(f"Saved in {folder.path}. Open {folder.path / 'report.html'}")


def _with_options_of_train(own: Signature) -> Signature:
    named = [p for p in own.parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
    taken = own.parameters.keys() | _ONLY_FOR_TRAIN
    inherited = [p for p in signature(train.train).parameters.values() if p.name not in taken]
    return own.replace(parameters=[*named, *inherited])


sweep.__signature__ = _with_options_of_train(signature(sweep))  # type: ignore[attr-defined]
