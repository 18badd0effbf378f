"""The model that a config describes for these rows."""

from collections.abc import Iterable

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.positive import evident_positive
from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.curves import Curve, curves_of
from secure_dbfed.models.spec import (
    TABLE_NETWORKS,
    AdaptationSpec,
    ImageSpec,
    Layout,
    ModelSpec,
    encoding_digest,
)
from secure_dbfed.registry import ADDITIVE
from secure_dbfed.runs.assembly import method_of
from secure_dbfed.runs.plans import side_releases_of


def spec_of(config: TrainConfig, dataset: Dataset, sites: Iterable[str] = ()) -> ModelSpec:
    """`sites` are those of the whole federation, where the dataset holds only one."""
    assert config.model is not None
    if config.fair and len(dataset.groups) < 2:
        raise InputError("--fair needs at least two groups to compare, and the data has one.")
    if config.proxies and not (dataset.schema and dataset.schema.inputs):
        raise InputError("Only the columns of a table can be proxies. Leave out --proxies.")
    if config.site_checks and (config.image_column or not dataset.schema):
        raise InputError("Only the columns of a table can be compared. Leave out --site-checks.")
    names = tuple(sites or dataset.clients)
    config.require_accepted_among(names)
    # Also without DP, so that a mistake shows early.
    side_releases_of(config, len(dataset.classes), by_person=dataset.by_person)
    require_positive_label(config, dataset)
    method, shape = method_of(config), dataset.test.inputs.shape
    images = ImageSpec(column=config.image_column, size=shape[-1]) if config.image_column else None
    curves = _curves(config, dataset)
    slices = len(dataset.groups) if method.slice_per_group and not curves else 1
    # In an adaptation, running statistics would be a blend that suits no domain.
    may_mix_rows = config.dp_epsilon is None and not config.adapts
    is_shallow = config.model in TABLE_NETWORKS or config.standardises_features
    return ModelSpec(
        network=config.model,
        input_shape=shape,
        classes=tuple(dataset.classes),
        groups=tuple(dataset.groups),
        positive=dataset.positive,
        slices=slices,
        common_head=slices > 1 and config.local_steps == 1 and is_shallow,
        slice_rule=config.slice_rule,
        clients=tuple(dataset.clients) if config.trains_alone else (),
        encoding_digest=encoding_digest(dataset.schema) if dataset.schema else None,
        images=images,
        # BatchNorm in training mode mixes rows, which no clipping can bound.
        norm="batch" if may_mix_rows else "locked" if config.pretrained else "group",
        frozen_backbone=config.caches_features,
        group_outputs=len(dataset.groups) if config.fair else 0,
        known_group=config.known_group,
        curves=curves,
        adaptation=_adaptation_of(config, names) if config.adapts else None,
    )


def _curves(config: TrainConfig, dataset: Dataset) -> tuple[Curve, ...]:
    if config.model != ADDITIVE:
        return ()
    if config.image_column or not dataset.schema:
        raise InputError(
            "--model additive and --monotone need a table, whose columns have names. Pass a file "
            "or a data frame, or choose another --model."
        )
    return curves_of(dataset.schema, config.monotone or {})


def require_positive_label(config: TrainConfig, dataset: Dataset) -> None:
    """Parity and equalised odds treat both classes alike, and so does any rule for more classes."""
    is_stated = dataset.schema.positive_label if dataset.schema else config.positive_label
    if is_stated or evident_positive(dataset.classes) is not None:
        return
    criteria = {target.criterion for target in config.targets}
    needs = "The cut-off" if config.aim else "--monotone" if config.monotone else None
    if config.aims_at_group_recall:
        needs = needs or "A group's recall"
    if len(dataset.classes) == 2 and "equal-opportunity" in criteria:
        needs = needs or "Equal opportunity"
    if needs:
        raise InputError(
            f"{needs} is about one class, and it is not evident which of "
            f"{listing(dataset.classes)} that is. Name it with --positive-label, or as "
            "positive_label in the schema."
        )


def _adaptation_of(config: TrainConfig, domains: tuple[str, ...]) -> AdaptationSpec:
    assert config.scaling is not None
    layout: Layout = "deep" if config.dp_epsilon is None else "narrow"
    return AdaptationSpec(layout=layout, scaling=config.scaling, domains=domains)
