"""`secure-dbfed adapt`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.options import described
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.config.groups import ColumnSettings, ReadingSettings, names_in
from secure_dbfed.data.scalings import Scaling


def _loss(text: str) -> Any:
    return described("Losses; 0 turns one off", text, metavar="WEIGHT")


@options.with_settings(["image_column", "device", *names_in(ColumnSettings, ReadingSettings)])
def adapt(
    source: Annotated[
        list[Path] | None, described("Data", "A labelled table. Repeat for one per client.")
    ] = None,
    target_domain: Annotated[
        list[Path] | None,
        described("Data", "The rows to adapt to; repeats. Any labels are only scored."),
    ] = None,
    schema: Annotated[Path | None, described("Data", "Column types and bounds.")] = None,
    scaling: Annotated[
        Scaling | None,
        described(
            "Data",
            "Of numbers: bounds (default; each column from 0 to 1), log (for counts), "
            "unit-length (each row) or log-unit-length.",
            metavar="KIND",
        ),
    ] = None,
    model: Annotated[
        str | None, described("Extractor", "mlp; for images also cnn, resnet18 or resnet34.")
    ] = None,
    pretrained: Annotated[
        str | None, described("Extractor", "A ResNet's weights, as in train.", metavar="[SOURCE]")
    ] = None,
    freeze_backbone: Annotated[
        bool | None, described("Extractor", "Adapt on the ResNet's cached features.")
    ] = None,
    image_size: Annotated[int | None, described("Extractor", "In pixels, as in train.")] = None,
    rounds: Annotated[int | None, described("Training", "Each is one batch. Default: 400.")] = None,
    batch_size: Annotated[int | None, described("Training", "Default: 128.")] = None,
    lr: Annotated[float | None, described("Training", "Default: 0.001.")] = None,
    seed: Annotated[int | None, described("Training", "Fixes the split and the training.")] = None,
    invariance_weight: Annotated[
        float | None, _loss("The invariant part confuses the domain classifier. Default: 0.6.")
    ] = None,
    specificity_weight: Annotated[
        float | None, _loss("That classifier recognises the specific part. Default: 0.02.")
    ] = None,
    one_class_weight: Annotated[
        float | None, _loss("The specific part lies outside the one-class SVM. Default: 0.02.")
    ] = None,
    reconstruction_weight: Annotated[
        float | None, _loss("The two parts rebuild the extracted features. Default: 0.1.")
    ] = None,
    self_training_weight: Annotated[
        float | None, _loss("A target's confident guesses survive dropout. Default: 1.")
    ] = None,
    dp_epsilon: Annotated[float | None, typer.Option(hidden=True)] = None,
    dp_delta: Annotated[float | None, typer.Option(hidden=True)] = None,
    encrypt: Annotated[bool | None, typer.Option(hidden=True)] = None,
    config: options.Config = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Train for a site without labels, by disentangling features across domains.

    Feature rows leave the clients, so --dp-epsilon and --encrypt are refused.
    Export the feature parts with: predict RUN --data PATH --features
    """
    given = {n: v for n, v in locals().items() if n not in {"config", "out", "as_json", "shared"}}
    from secure_dbfed.reporting.adapt.terminal import show_adaptation
    from secure_dbfed.workflows.adapt.config import adapt_config, adapt_settings

    settings = adapt_settings(config) | options.stated(given | shared)
    adapt_config(settings)  # refuse a bad option before torch takes seconds to load

    from secure_dbfed.workflows.adapt import running

    run = running.adapt(settings, out=out, progress=True)
    show(run.report, as_json, show_adaptation)
    warn(run.report["warnings"])
    tell(f"Saved in {run.path}. Its report.html plots the features.")
