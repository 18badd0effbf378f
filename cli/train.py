"""`secure-dbfed train`."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from secure_dbfed.cli import options, training_options
from secure_dbfed.cli.options import described
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.cli.training_options import BY_SIZE
from secure_dbfed.errors import InputError

USUAL_WEIGHTS = "imagenet"
_SITES_CONFIG = (
    "This config is one site's. train simulates a federation on that site's rows alone, and no "
    "policy or lifetime ledger counts what it spends."
)


class TrainCommand(TyperCommand):
    """Lets --pretrained stand alone or take a value, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = [
            f"{word}={USUAL_WEIGHTS}" if word == "--pretrained" and after.startswith("-") else word
            for word, after in pairwise([*args, "-"])
        ]
        return super().parse_args(ctx, completed)


def train(
    dataset: Annotated[
        Literal["adult", "digits", "celeba", "fairface", "utkface"] | None,
        described(
            "Data",
            "A named set. Default: adult. The face sets take their folder from --data.",
            metavar="adult|digits|celeba|fairface|utkface",
        ),
    ] = None,
    data: Annotated[
        list[Path] | None,
        described("Data", "Your table: CSV, TSV, .gz, Parquet or xlsx. Repeat for one per client."),
    ] = None,
    test: Annotated[Path | None, described("Data", "Test rows. Default: hold out 20%.")] = None,
    schema: Annotated[
        Path | None, described("Data", "Column types, bounds and categories.")
    ] = None,
    image_column: Annotated[
        str | None, described("Data", "The column of image paths. Default: found by file endings.")
    ] = None,
    all_races: Annotated[bool | None, described("Data", "Keep UTKFace's fifth race label.")] = None,
    target: options.Target = None,
    sensitive: options.Sensitive = None,
    drop: options.Drop = None,
    bins: options.Bins = None,
    positive_label: options.PositiveLabel = None,
    dp_epsilon: training_options.Epsilon = None,
    dp_delta: training_options.Delta = None,
    dp_clip_norm: Annotated[
        float | None, described("Privacy", "The bound on one row's gradient.")
    ] = None,
    dp_engine: Annotated[
        Literal["auto", "opacus"] | None,
        described("Privacy", "opacus forces Opacus' own per-row gradients."),
    ] = None,
    noise_test_counts: Annotated[
        bool | None, described("Privacy", "Cover the test rows' metrics by ε too, as serve does.")
    ] = None,
    encrypt: training_options.Encrypt = None,
    key: Annotated[
        Path | None, described("Privacy", "A key from keygen. Default: one made in memory.")
    ] = None,
    fewest_sites: Annotated[
        int | None, described("Privacy", "Refuse an encrypted sum of fewer sites. Default: 3.")
    ] = None,
    fair: training_options.Fair = None,
    max_gap: training_options.MaxGap = None,
    known_group: Annotated[
        bool | None,
        described("Fairness", "The rule reads the true group, so predict needs its column."),
    ] = None,
    min_group_size: Annotated[
        int | None,
        described("Fairness", "Groups with fewer training rows do not steer. Default: up to 100."),
    ] = None,
    select_share: Annotated[
        float | None,
        described("Fairness", "The share that the rule selects. Default: near the model's own."),
    ] = None,
    fair_also: Annotated[
        list[str] | None,
        described(
            "Fairness",
            "Count for a further target in the same ε, as a sweep does; repeats.",
            metavar="CRITERION:GAP",
        ),
    ] = None,
    method: Annotated[
        Literal["dbfed", "fedavg", "fairfed", "local"] | None,
        described("Federation", "Default: dbfed."),
    ] = None,
    clients: Annotated[int | None, described("Federation", "Default: 5.")] = None,
    partition: Annotated[
        str | None, described("Federation", "iid (default), dirichlet:ALPHA or column:NAME.")
    ] = None,
    slice_rule: Annotated[
        Literal["mean-probability", "summed-logits"] | None,
        described("Federation", "How DBFed combines its slices.", metavar="RULE"),
    ] = None,
    fairfed_beta: Annotated[
        float | None, described("Federation", "How fast FairFed's weights move. Default: 1.")
    ] = None,
    reweigh: Annotated[
        bool | None, described("Federation", "FairFed's reweighing of rows. Default: on.")
    ] = None,
    model: Annotated[
        str | None,
        described("Network", "mlp or linear; for images also cnn, resnet18 or resnet34."),
    ] = None,
    pretrained: Annotated[
        str | None,
        described(
            "Network",
            "Start a ResNet from ImageNet weights, or from a hub name or .safetensors file.",
            metavar="[SOURCE]",
        ),
    ] = None,
    freeze_backbone: Annotated[
        bool | None, described("Network", "Train only the head, on cached features.")
    ] = None,
    image_size: Annotated[
        int | None, described("Network", "In pixels. Default: 96 for a ResNet, else 32.")
    ] = None,
    preset: Annotated[
        Literal["paper"] | None, described("Training", "The DBFed paper's settings.")
    ] = None,
    micro_batch_size: Annotated[
        int | None, described("Training", "Rows clipped at once under DP; lower it to save memory.")
    ] = None,
    rounds: training_options.Rounds = None,
    local_epochs: Annotated[int | None, described("Training", BY_SIZE)] = None,
    batch_size: Annotated[int | None, described("Training", BY_SIZE)] = None,
    lr: Annotated[float | None, described("Training", f"The learning rate. {BY_SIZE}")] = None,
    lr_schedule: Annotated[
        Literal["linear", "constant"] | None, described("Training", "Default: linear, to zero.")
    ] = None,
    optimizer: Annotated[
        Literal["adam", "sgd"] | None, described("Training", "Default: adam.")
    ] = None,
    weight_decay: Annotated[float | None, described("Training", BY_SIZE)] = None,
    seed: training_options.Seed = None,
    columns: options.Columns = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    sheet: options.Sheet = None,
    device: options.Device = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file; options override it.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Finish an interrupted run.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
) -> None:
    """Simulate a federation on one machine, and report fairness and privacy together."""
    given = {n: v for n, v in locals().items() if n not in {"config", "resume", "out", "as_json"}}
    from secure_dbfed.reporting.terminal import show_report
    from secure_dbfed.runs.config import TrainConfig, settings_of
    from secure_dbfed.runs.folder import RunFolder

    settings = settings_of(config) | options.stated(given)
    if pretrained == USUAL_WEIGHTS:
        settings["pretrained"] = True
    if resume is None:
        TrainConfig(**settings)  # refuse a bad call before torch takes seconds to load
        if out is not None:
            RunFolder(out).require_unused()
    elif out is not None and out.resolve() != resume.resolve():
        raise InputError("A resumed run stays in its folder. Leave out --out.")

    if config and RunFolder(config.parent).membership.exists():
        warn([_SITES_CONFIG])

    from secure_dbfed.runs import training

    if resume is None:
        run = training.train(settings, out=out, progress=True)
    else:
        run = training.resume(resume, settings, progress=True)
    show(run.report, as_json, show_report)
    warn(run.report["warnings"])
    tell(f"Saved in {run.path}")
