"""Every setting, stated once. The command's options and a site's terms are derived from these."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from secure_dbfed.data.scalings import Scaling
from secure_dbfed.fairness.criteria import Criterion
from secure_dbfed.registry import ADDITIVE, BUILT_IN
from secure_dbfed.storage import Document

BUILT_IN_NETWORKS = (ADDITIVE, "mlp", "linear", "cnn", "resnet18", "resnet34", "custom")
_BY_SIZE = "Default: chosen from the data's size."


def several(value: Any) -> Any:
    return (value,) if isinstance(value, str | Path | int | float) else value


def _path_as_text(value: Any) -> Any:
    return str(_absolute(value)) if isinstance(value, Path) else value


def network_name(name: str) -> str:
    if name not in BUILT_IN_NETWORKS and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise ValueError(
            f"The known models are {', '.join(BUILT_IN_NETWORKS[:-1])}, or a name on the hub "
            f"such as timm/resnet50, not {name!r}."
        )
    return name


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


FilePath = Annotated[Path, AfterValidator(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(several)]
Cuts = Annotated[tuple[float, ...], BeforeValidator(several), Field(min_length=1)]


def _setting(default: Any, text: str, metavar: str | None = None, **limits: Any) -> Any:
    """`text` and `metavar` are what --help shows."""
    return Field(default, description=text, title=metavar, **limits)


class Group(Document):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    heading: ClassVar[str]


class DataSettings(Group):
    heading = "Data"

    dataset: Literal["adult", "digits", "celeba", "fairface", "utkface"] | None = _setting(
        None,
        "A named set. Default: adult. The face sets take their folder from --data.",
        "adult|digits|celeba|fairface|utkface",
    )
    data: Annotated[tuple[FilePath, ...], BeforeValidator(several)] = _setting(
        (), "CSV, TSV, .gz, Parquet, xlsx, Stata, SPSS or SAS. Repeat for one per site."
    )
    test: FilePath | None = _setting(None, "Test rows. Default: hold out 20%.")
    schema_file: FilePath | None = _setting(
        None, "Column types, bounds and categories.", alias="schema"
    )
    image_column: str | None = _setting(
        None, "The column of image paths. Default: found by file endings."
    )
    all_races: bool = _setting(False, "Keep UTKFace's fifth race label.")
    clients: int | None = _setting(None, "Simulated sites to deal the rows to. Default: 5.", ge=1)
    classes: int | None = _setting(
        None, "How many classes tensors have. Stating it saves privacy budget.", ge=2, le=100
    )
    groups: int | None = _setting(None, "How many groups tensors have; likewise.", ge=1, le=100)
    partition: str = _setting("iid", "iid (default), dirichlet:ALPHA or column:NAME.")


class HoldOutSettings(Group):
    heading = "Data"

    test_site: str | None = _setting(
        None, "Test on this site. The others train on all their rows.", "NAME"
    )
    test_after: str | None = _setting(
        None,
        "Test on the rows after this date or number, as in seen=2023-12-31.",
        "COLUMN=VALUE",
    )


class ColumnSettings(Group):
    heading = "Columns"

    target: str | None = _setting(None, "The column to predict.", "COLUMN")
    sensitive: Names = _setting(
        (), "The groups to compare; repeat to cross. Never an input.", "COLUMN"
    )
    drop: Names = _setting((), "Leave out; repeats.", "COLUMN")
    bins: dict[str, Cuts] = _setting(
        {}, "Cut a numeric target or group: age=30,50 gives <=30, >30 to 50 and >50.", "COLUMN=CUTS"
    )
    positive_label: str | None = _setting(
        None, "The class to look for, such as died. It is evident in yes and no."
    )


class PersonSettings(Group):
    heading = "Columns"

    person: str | None = _setting(
        None,
        "Whose row it is; the split and ε then go by person. With none, each row stands alone.",
        "COLUMN",
    )


class BudgetSettings(Group):
    heading = "Across runs"

    budget: FilePath | None = _setting(
        None, "A .json ledger of all runs on these rows. One that would overspend is refused."
    )
    lifetime_epsilon: float | None = _setting(
        None, "What all the runs in --budget may spend together.", gt=0
    )
    init_from: FilePath | None = _setting(
        None, "Start from this run's weights. Its ε counts towards the total.", "RUN"
    )


class ReadingSettings(Group):
    heading = "Reading"

    columns: Names = _setting((), "Names for a file without a header.", "A,B,C")
    missing: Names = _setting((), "Text that means unknown, beside ? and NA; repeats.")
    encoding: str | None = _setting(None, "Of the text in a file. Default: UTF-8.")
    decimal: Literal[".", ","] | None = _setting(
        None, "The decimal mark, where a file is ambiguous."
    )
    sheet: str | None = _setting(None, "Which sheet of a workbook.")
    header_rows: int | None = _setting(
        None, "How many rows the header takes, as in a survey's export.", "N", ge=1, le=20
    )
    footer_rows: int | None = _setting(
        None, "Rows of notes or totals to leave out at the end.", "N", ge=0, le=1000
    )


class PrivacySettings(Group):
    heading = "Privacy"

    dp_epsilon: float | None = _setting(
        None, "Each site's budget for the whole run; lower is more private."
    )
    dp_delta: float | None = _setting(
        None, "Default: 1e-5, or a tenth of 1/rows if smaller.", gt=0, lt=1
    )
    dp_clip_norm: float | None = _setting(None, "The bound on one row's gradient.", ge=1e-3, le=1e6)
    dp_engine: Literal["auto", "opacus"] = _setting(
        "auto", "opacus forces Opacus' own per-row gradients."
    )
    noise_test_counts: bool | None = _setting(
        None, "Cover the test rows by ε too. It is the default under DP."
    )
    # Another way to say noise_test_counts = false, which is all that a config keeps of it.
    exact_test_counts: bool | None = _setting(
        None, "Declare that the test rows need no protection, and report exact figures."
    )
    encrypt: bool = _setting(False, "The coordinator adds updates that it cannot read.")
    fewest_sites: int | None = _setting(
        None,
        "Go on without absent sites down to this many. Default: 3 with --encrypt, else all.",
        ge=2,
    )
    noise: Literal["own", "shared"] | None = _setting(
        None,
        "With shared, each site adds only a part of the noise. It needs --encrypt. Default: own.",
    )
    colluding_sites: int | None = _setting(
        None, "Shared noise holds while no more sites than this collude. Default: 1.", ge=1
    )


class FairnessSettings(Group):
    heading = "Fairness"

    fair: Criterion | None = _setting(
        None, "Fit a rule for demographic-parity, equal-opportunity or equalized-odds.", "CRITERION"
    )
    max_gap: float | None = _setting(
        None, "The largest gap that you accept. Default: 0.02.", ge=0, lt=1
    )
    min_ratio: float | None = _setting(
        None,
        "In place of a gap: the least for the lowest selection rate over the highest, as 0.8.",
        "RATIO",
        gt=0,
        lt=1,
    )
    min_group_recall: float | None = _setting(
        None, "In place of a gap: the recall that every group must reach.", "SHARE", gt=0, lt=1
    )
    min_group_size: int | None = _setting(
        None,
        "Smaller groups are reported, but steer neither DBFed's average nor a fairness rule.",
        "ROWS",
        ge=0,
    )
    known_group: bool = _setting(
        False, "The rule reads the true group, so predict needs its column."
    )
    proxies: bool | None = _setting(
        None, "Name the inputs that stand in for the groups, inside the same ε. Default: on."
    )
    fair_also: Names = _setting(
        (), "Count for a further target in the same ε, as a sweep does; repeats.", "CRITERION:GAP"
    )


def _site_and_check(text: str) -> str:
    if not re.fullmatch(r".+:(outcome|values|missing|size)", text):
        raise ValueError(
            f"--accept takes a site and a check, as in north:values, not {text!r}. The checks are "
            "outcome, values, missing and size."
        )
    return text


class CheckSettings(Group):
    heading = "Site checks"

    site_checks: bool | None = _setting(
        None, "Compare the sites' tables before training, inside the same ε. Default: on."
    )
    accept: Annotated[
        tuple[Annotated[str, AfterValidator(_site_and_check)], ...] | None, BeforeValidator(several)
    ] = _setting(None, "Train although this check failed; repeats.", "SITE:CHECK")


class DecisionSettings(Group):
    heading = "Scores and cut-off"

    calibrate: bool | None = _setting(
        None, "Calibrate the probabilities, inside the same ε. Default: on."
    )
    select_share: float | None = _setting(
        None, "Give the positive label to this share of the rows.", "SHARE", gt=0, lt=1
    )
    min_recall: float | None = _setting(
        None, "Put the cut-off where this share of the positive rows is found.", "SHARE", gt=0, lt=1
    )


class MethodSettings(Group):
    heading = "Method"

    method: str = _setting(
        "dbfed", f"{', '.join(BUILT_IN)} or one that you installed. Default: dbfed.", "NAME"
    )
    slice_rule: Literal["mean-probability", "summed-logits"] = _setting(
        "mean-probability", "How DBFed combines its slices.", "RULE"
    )
    group_priors: float | None = _setting(
        None,
        "How far DBFed trains as if all groups had one mix of classes, from 0 to 2.",
        "STRENGTH",
        ge=0,
        le=2,
    )
    fairfed_beta: float = _setting(
        1.0, "How fast FairFed's weights move. Default: 1.", ge=0, le=100
    )
    reweigh: bool = _setting(True, "FairFed's reweighing of rows. Default: on.")
    fedprox_mu: float | None = _setting(
        None, "How hard FedProx holds a site to the shared model. Default: 0.01.", ge=0, le=1e6
    )


class DomainSettings(Group):
    heading = "Data"

    source: Annotated[tuple[FilePath, ...] | None, BeforeValidator(several)] = _setting(
        None, "A labelled table. Repeat for one per site."
    )
    target_domain: Annotated[tuple[FilePath, ...] | None, BeforeValidator(several)] = _setting(
        None, "The rows to adapt to; repeats. Any labels are only scored."
    )


def _loss(text: str) -> Any:
    return _setting(None, text, "WEIGHT", ge=0, le=1e6)


class AdaptationSettings(Group):
    heading = "Adaptation; a weight of 0 turns a loss off"

    unlabelled_site: Annotated[tuple[str, ...] | None, BeforeValidator(several)] = _setting(
        None, "With --method adapt, a site to adapt to; repeats.", "NAME"
    )
    scaling: Scaling | None = _setting(
        None,
        "Of numbers: bounds (each column from 0 to 1), log (for counts), unit-length (each row) "
        "or log-unit-length. Default: bounds, but log for a wide table of counts under DP.",
        "KIND",
    )
    same_class_mix: bool | None = _setting(
        None, "You know that the classes are as common in the targets, so nothing is reweighted."
    )
    early_source_only: bool | None = _setting(
        None, "The run began with a release that kept an early model, and served the adapted one."
    )
    invariance_weight: float | None = _loss(
        "The invariant part confuses the domain classifier. Default: 0.6."
    )
    specificity_weight: float | None = _loss(
        "That classifier recognises the specific part. Default: 0.02."
    )
    one_class_weight: float | None = _loss(
        "The specific part lies outside the one-class SVM. Default: 0.02."
    )
    reconstruction_weight: float | None = _loss(
        "The two parts rebuild the extracted features. Default: 0.1."
    )
    self_training_weight: float | None = _loss(
        "A target's confident guesses survive dropout. Default: 1."
    )


class NetworkSettings(Group):
    heading = "Network"

    model: Annotated[str, AfterValidator(network_name)] | None = _setting(
        None, "additive, mlp or linear; for images also cnn, resnet18, resnet34 or a hub name."
    )
    monotone: dict[str, Literal["up", "down"]] | None = _setting(
        None, "The score only rises, or only falls, with this input; repeats.", "COLUMN=up|down"
    )
    pretrained: Annotated[bool | str, BeforeValidator(_path_as_text)] = _setting(
        False,
        "Start from the published weights, or from OWNER/NAME[@REVISION], a folder or a file.",
        "[SOURCE]",
    )
    freeze_backbone: bool = _setting(False, "Train only the head, on cached features.")
    feature_depths: int | None = _setting(
        None,
        "How many of a backbone's depths give features. Default: 3 if frozen, else 1.",
        ge=1,
        le=8,
    )
    train_last_blocks: int | None = _setting(
        None, "With --freeze-backbone: train this many of its last blocks too.", ge=1
    )
    image_size: int | None = _setting(
        None, "In pixels. Default: 96 for a backbone, else 32.", ge=8, le=512
    )


class TrainingSettings(Group):
    heading = "Training"

    preset: Literal["paper"] | None = _setting(None, "The DBFed paper's settings.")
    rounds: int | None = _setting(None, _BY_SIZE, ge=1, le=10_000)
    local_epochs: int | None = _setting(
        None, "Epochs that each site trains alone in a round, as in the paper.", ge=1, le=1000
    )
    local_steps: int | None = _setting(
        None,
        "Steps a round, in place of --local-epochs. With 1, sites sum their gradients and all "
        "take the same step.",
        ge=1,
        le=100_000,
    )
    batch_size: int | None = _setting(None, _BY_SIZE, ge=1)
    lr: float | None = _setting(None, f"The learning rate. {_BY_SIZE}", gt=0)
    lr_schedule: Literal["linear", "constant"] | None = _setting(
        None, "Default: linear, to zero.", "linear|constant"
    )
    optimizer: Literal["adam", "sgd"] = _setting("adam", "Default: adam.", "adam|sgd")
    weight_decay: float | None = _setting(None, _BY_SIZE, ge=0)
    fine_inputs: bool | None = _setting(
        None, "Resolve amounts such as money finely, if the rows allow. Default: on."
    )
    augment: Annotated[tuple[Literal["flip", "crop"], ...], BeforeValidator(several)] | None = (
        _setting(None, "Train on randomly mirrored or cropped images; repeats.", "flip|crop")
    )
    seed: int = _setting(0, "Fixes the split and the start, never DP noise.", ge=0, lt=2**63)


class ValidationSettings(Group):
    """They read exact metrics of all sites' rows, so they are for a simulation alone."""

    heading = "Training"

    validation: float | None = _setting(
        None,
        "The share of each site's training rows to set aside. Default: 0.1 with --patience.",
        "SHARE",
        ge=0,
        le=0.5,
    )
    patience: int | None = _setting(
        None,
        "Stop after this many rounds without a gain on the validation rows, and keep the best.",
        "ROUNDS",
        ge=1,
    )
    monitor: Literal["loss", "accuracy", "auc"] | None = _setting(
        None,
        "What --patience watches. Default: loss, or auc under --dp-epsilon.",
        "loss|accuracy|auc",
    )


class MachineSettings(Group):
    """They affect neither the model nor the privacy plan, so a resumed run may change them."""

    heading = "This machine"

    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Default: a GPU if there is one.")
    micro_batch_size: int | None = _setting(
        None, "Rows clipped at once under DP; lower it to save memory.", ge=1
    )
    # Like --out it belongs to one run, so no config that a run writes holds it.
    private_out: FilePath | None = _setting(
        None,
        "Under DP, the folder for exact data and ledgers. Default: RUN.private.",
        "DIR",
        exclude=True,
    )


class CardSettings(Group):
    """A site's own words. They change no model, so a resumed run may change them."""

    heading = "Model card"

    purpose: str | None = _setting(
        None, "What the model is to be used for, as report.html states it.", "TEXT", max_length=2000
    )


class TaskSettings(Group):
    """The command sets it, so it is no option."""

    heading = "Job"

    job: Literal["describe", "validate"] | None = _setting(
        None, "What the sites do in place of training."
    )


def names_in(*groups: type[Group]) -> tuple[str, ...]:
    return tuple(f.alias or name for group in groups for name, f in group.model_fields.items())


# What a coordinator chooses for all sites. No path is among them, nor any choice of columns.
SHARED_GROUPS = (
    PrivacySettings,
    FairnessSettings,
    CheckSettings,
    DecisionSettings,
    MethodSettings,
    NetworkSettings,
    TrainingSettings,
)
GROUPS = (
    DataSettings,
    HoldOutSettings,
    ColumnSettings,
    PersonSettings,
    *SHARED_GROUPS,
    ValidationSettings,
    BudgetSettings,
    ReadingSettings,
    CardSettings,
    MachineSettings,
)
ADAPT_GROUPS = (DomainSettings, AdaptationSettings)  # of --method adapt alone
# What a sweep can take several values of, beside the method, ε, the targets and the seed.
MAY_VARY = (
    *("rounds", "local_epochs", "local_steps", "batch_size", "lr", "lr_schedule", "optimizer"),
    *(
        "weight_decay",
        "model",
        "slice_rule",
        "group_priors",
        "fairfed_beta",
        "fedprox_mu",
        "dp_clip_norm",
    ),
    *("patience", "monitor", "feature_depths", "train_last_blocks"),
)
MAY_CHANGE = {"accept", *names_in(CardSettings, MachineSettings)}
