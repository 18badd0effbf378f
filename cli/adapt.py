"""`secure-dbfed adapt`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.options import described
from secure_dbfed.cli.output import show, tell_saved, warn_of
from secure_dbfed.config import groups

_SETTINGS = {
    *groups.names_in(*groups.ADAPT_GROUPS, groups.ColumnSettings, groups.PersonSettings),
    *groups.names_in(groups.ReadingSettings, groups.PrivacySettings, groups.MachineSettings),
    *("schema", "image_column", "pretrained", "image_size", "seed", "budget", "lifetime_epsilon"),
} - {"unlabelled_site", "fewest_sites", "early_source_only"}


@options.with_settings(_SETTINGS)
def adapt(
    model: Annotated[
        str | None, described("Network", "mlp; for images also cnn, resnet18 or resnet34.")
    ] = None,
    freeze_backbone: Annotated[
        bool | None, described("Network", "Adapt on the ResNet's cached features.")
    ] = None,
    rounds: Annotated[
        int | None, described("Training", "Each is one batch. Default: 600, or 120 under DP.")
    ] = None,
    batch_size: Annotated[
        int | None, described("Training", "Default: 128, or a quarter of the rows under DP.")
    ] = None,
    lr: Annotated[float | None, described("Training", "Default: 0.001, or 0.04 under DP.")] = None,
    config: options.Config = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Finish a run, or rebuild its results.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Train for a site without labels, by disentangling features across domains.

    The run serves the adapted model, or the source-only one if adapting may have done harm.
    Export the feature parts with: predict RUN --data PATH --features
    """
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.config.stated import adapt_settings
    from secure_dbfed.results.pages import describe_report

    given |= {"model": model, "freeze_backbone": freeze_backbone}
    given |= {"rounds": rounds, "batch_size": batch_size, "lr": lr}
    settings = adapt_settings(config) | options.stated(given)
    if resume is None:
        TrainConfig(**settings)  # refuse a bad option before torch takes seconds to load

    from secure_dbfed.adaptation import running

    run = running.adapt(settings, out=out, resume=resume, progress=True)
    show(run.report, as_json, describe_report)
    warn_of(run.report)
    tell_saved(run.path, settings.get("private_out"))
