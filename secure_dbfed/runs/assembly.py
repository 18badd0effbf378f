"""What a config means: its stages, its model and its privacy plans."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.plan import PrivacyPlan, SideRelease, held_out_plan, make_plans
from secure_dbfed.core.release import (
    DP_SGD,
    SCHEMA,
    TEST_COUNTS,
    TEST_SCORES,
    Release,
    is_spare,
    spare,
)
from secure_dbfed.core.sharing import require_noise_above_rounding
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.pooling import pooled
from secure_dbfed.data.positive import evident_positive
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, USUAL_LOG_ODDS
from secure_dbfed.federation.stage import Stage
from secure_dbfed.methods.method import Method
from secure_dbfed.models.binning import column_bins
from secure_dbfed.models.curves import Curve, curves_of
from secure_dbfed.models.spec import (
    TABLE_NETWORKS,
    AdaptationSpec,
    ImageSpec,
    Layout,
    ModelSpec,
    encoding_digest,
)
from secure_dbfed.registry import ADDITIVE, from_adaptation, load_method
from secure_dbfed.stages.additive.stage import CountingColumns
from secure_dbfed.stages.calibration import Calibrating
from secure_dbfed.stages.checks.stage import CheckingSites
from secure_dbfed.stages.cut_off import PlacingCutOff
from secure_dbfed.stages.evaluation import Evaluation, PrivateEvaluation
from secure_dbfed.stages.network.learner import schedule_of
from secure_dbfed.stages.network.validation import validation_releases
from secure_dbfed.stages.people import CountingPeople
from secure_dbfed.stages.proxies import FindingProxies
from secure_dbfed.stages.rule import FittingRule
from secure_dbfed.stages.standardising import Standardising
from secure_dbfed.store.folder import Part

_MOST_SIDE_SHARE = 0.9
_MOST_PAIRED_CLASSES = 10
_SPARE_SHARE = 1 / 4  # of the first closing's budget, so a second one has twice its noise


def method_of(config: TrainConfig) -> Method:
    method = load_method(config.method)(config)
    if not isinstance(method, Method):
        raise InputError(f"The method {config.method!r} must be a secure_dbfed.Method.")
    return method


def stages_before(
    config: TrainConfig, classes: int, schema: Schema | None = None, *, by_person: bool = False
) -> list[Stage[Any]]:
    """Those that come before the training."""
    stages: list[Stage[Any]] = []
    if config.site_checks:
        accepted, is_skewed = config.accept or (), config.alpha is not None
        stages.append(CheckingSites(schema, accepted, by_person=by_person, is_skewed=is_skewed))
    if config.model == ADDITIVE:
        stages.append(CountingColumns(classes, has_group_head=bool(config.fair)))
    elif config.standardises_features and not config.init_from:  # whose weights bring their own
        stages.append(Standardising(trains_alone=config.trains_alone))
    return stages


def stages_after(
    config: TrainConfig,
    classes: int,
    *,
    across_machines: bool = False,
    by_position: bool = False,
    by_person: bool = False,
    schema: Schema | None = None,
) -> list[Stage[Any]]:
    """A run that began `by_position`, in an earlier release, keeps the sums that it had planned."""
    stages: list[Stage[Any]] = []
    further, aim = [], config.aim
    weighs = by_person and not (config.adapts or (by_position and config.dp_epsilon))
    if config.calibrate:
        reach = USUAL_LOG_ODDS if by_position else LARGEST_LOG_ODDS
        stages.append(calibrating := Calibrating(classes, aim, by_person=weighs, reach=reach))
        if aim and not by_position:
            stages.append(PlacingCutOff(aim, calibrating))
    if config.fair:
        rule = FittingRule(
            config.targets,
            min_group_size=config.min_group_size,
            aim=aim,
            by_person=weighs,
        )
        stages.append(rule)
        further = [partial(rule.rule_for, target) for target in config.targets[1:]]
    if config.proxies:
        stages.append(FindingProxies(column_bins(schema) if schema else None))
    # Its table has classes³ cells for a group, whose noise would soon hide every change.
    most = 2 if config.noise_test_counts else _MOST_PAIRED_CLASSES
    own_slices = config.method == "dbfed" and classes <= most and not (config.fair or by_position)
    bins = column_bins(schema) if schema and schema.inputs and config.chooses_test_rows else None
    if config.noise_test_counts and not (by_position or config.adapts):
        evaluation = PrivateEvaluation(
            has_rule=bool(config.fair),
            is_calibrated=bool(config.calibrate),
            further_rules=further,
            inputs=bins,
            own_slices=own_slices,
        )
        stages.append(evaluation)
    elif not (config.trains_alone or config.adapts):  # there each site judges by itself
        noised = bool(config.noise_test_counts)
        # Noised scores need the calibration's bins. Exact ones need no sum in one process.
        by_score = bool(config.calibrate) if noised else across_machines
        stages.append(
            Evaluation(
                noised=noised,
                has_rule=bool(config.fair),
                by_score=by_score,
                by_person=by_person,
                inputs=bins,
                own_slices=own_slices,
            )
        )
    return [CountingPeople(), *stages] if weighs and stages else stages


def side_releases_of(
    config: TrainConfig,
    classes: int,
    *,
    may_lose_sites: bool = False,
    by_position: bool = False,
    by_person: bool = False,
) -> list[SideRelease]:
    """Those that the training rows' ledger pays for."""
    stages: list[Method | Stage[Any]] = [method_of(config), *stages_before(config, classes)]
    after = stages_after(config, classes, by_position=by_position, by_person=by_person)
    stages += [stage for stage in after if not isinstance(stage, PrivateEvaluation)]
    sides = [side for stage in stages for side in stage.side_releases]
    own = [
        side
        for stage in stages
        if not isinstance(stage, Evaluation)
        for side in stage.side_releases
    ]
    names = [DP_SGD, SCHEMA, TEST_COUNTS, TEST_SCORES, *(side.what for side in own)]
    if (
        len(set(names)) < len(names)
        or not all(side.count >= 1 and side.share > 0 for side in own)
        or sum(side.share for side in own) > _MOST_SIDE_SHARE
    ):
        raise InputError(
            f"The side releases of {config.method!r} need distinct names other than "
            f"{listing(names[:4])}, counts from 1 up, and positive shares that add up to at most "
            f"{_MOST_SIDE_SHARE}. They are {listing(own)}."
        )
    again = (side for stage in stages if stage.closing() for side in stage.side_releases)
    return sides + _spares(again) * may_lose_sites


def _spares(sides: Iterable[SideRelease]) -> list[SideRelease]:
    return [SideRelease(spare(one.what), one.count, one.share * _SPARE_SHARE) for one in sides]


def as_trained(config: TrainConfig, dataset: Dataset) -> Dataset:
    """The clients that the method trains: `pooled` has one, with everyone's rows."""
    if not config.pools_rows:
        return dataset
    return replace(
        dataset,
        clients={"pooled": pooled(*dataset.clients.values())},
        test_sites=np.zeros(len(dataset.test), np.int64),
        validation_sites=np.zeros(len(dataset.validation or ()), np.int64),
    )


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
    if any(target.setting == "min_group_recall" for target in config.targets):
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


def resolved(stated: TrainConfig, dataset: Dataset) -> TrainConfig:
    """For a simulation: the config with every default filled in."""
    sizes = list(dataset.sizes(private=stated.dp_epsilon is not None).values())
    images = len(dataset.test.inputs.shape) == 3
    if dataset.survey.by_position:  # a sweep of an earlier release goes on as it began
        stated = stated.changed(noise_test_counts=bool(stated.noise_test_counts))
    is_table = bool(dataset.schema) and not (images or dataset.survey.by_position)
    config = resolve(
        stated,
        sizes,
        images=images,
        columns=dataset.columns,
        codes=dataset.codes,
        table_classes=len(dataset.classes) * is_table,
    )
    return config.changed(group_priors=None) if dataset.survey.by_position else config


def planned(stated: TrainConfig, dataset: Dataset) -> dict[Part, list[PrivacyPlan]]:
    """Every plan under which a row can take part."""
    config, sizes = resolved(stated, dataset), dataset.sizes(private=True)
    plans = plans_of(
        config, sizes, sizes, len(dataset.classes), dataset.survey, by_person=dataset.by_person
    )
    return {"training": plans, **held_out_plans(config, plans, dataset)}


def plans_of(
    config: TrainConfig,
    site_rows: Mapping[str, int],
    names: Iterable[str],
    classes: int,
    survey: Survey | None = None,
    *,
    may_lose_sites: bool = False,
    by_person: bool = False,
) -> list[PrivacyPlan]:
    """One for each of the sites in `names`."""
    if config.dp_epsilon is None:
        return []
    assert config.dp_delta is not None and config.dp_clip_norm is not None
    schedule, survey = schedule_of(config, site_rows.values()), survey or Survey()
    plans = make_plans(
        [site_rows[name] for name in names],
        epsilon=config.dp_epsilon,
        delta=config.dp_delta,
        clip_norm=config.dp_clip_norm,
        sample_rate=schedule.sample_rate,
        steps=schedule.steps,
        rounds=schedule.rounds,
        side_releases=side_releases_of(
            config,
            classes,
            may_lose_sites=may_lose_sites,
            by_position=survey.by_position,
            by_person=by_person,
        ),
        colluding_sites=config.colluding_sites,
        extra_epsilon=survey.epsilon,
        extra_delta=survey.delta,
        schema_noise=survey.schema_noise,
    )
    for plan in plans if config.shares_noise else ():
        require_noise_above_rounding(plan, site_rows.values())
    return plans


def plans_of_job(
    config: TrainConfig, stages: Sequence[Stage[Any]], rows: Sequence[int], survey: Survey
) -> list[PrivacyPlan]:
    """For sites of so many `rows`, if the job trains nothing."""
    if config.dp_epsilon is None:
        return []
    assert config.dp_delta is not None
    budget = PrivacyPlan(
        epsilon=config.dp_epsilon,
        delta=config.dp_delta,
        extra_epsilon=survey.epsilon,
        extra_delta=survey.delta,
        rows=1,
        clip_norm=1,
        steps_per_round=1,
        releases=(),
    )
    noises = [survey.schema_noise] if survey.schema_noise else []
    made = [Release(what=SCHEMA, noise_multiplier=one, sample_rate=1, count=1) for one in noises]
    sides = [side for stage in stages for side in stage.side_releases]
    plan = held_out_plan(budget, sides, 1, config.colluding_sites, made)
    return [plan.model_copy(update={"rows": own}) for own in rows]


def held_out_releases(config: TrainConfig, dataset: Dataset) -> dict[Part, list[SideRelease]]:
    """What the test rows and the validation rows release, if they have ledgers of their own."""
    parts: dict[Part, list[SideRelease]] = {}
    if config.dp_epsilon is None or dataset.survey.by_position or config.job:
        return parts
    if config.noise_test_counts and config.adapts:
        parts["test"] = from_adaptation("settings:held_out_releases")(len(dataset.groups))
    elif config.noise_test_counts:
        last = stages_after(config, len(dataset.classes), schema=dataset.schema)[-1]
        parts["test"] = [*last.side_releases]
    if dataset.validation is not None:
        schedule = schedule_of(config)
        points = math.ceil(schedule.rounds / schedule.rounds_per_checkpoint)
        monitor = config.monitored if config.patience else None
        parts["validation"] = validation_releases(
            0 if config.trains_alone else points, monitor, len(config.targets)
        )
    return parts


def held_out_plans(
    config: TrainConfig,
    plans: Sequence[PrivacyPlan],
    dataset: Dataset,
    *,
    may_lose_sites: bool = False,
) -> dict[Part, list[PrivacyPlan]]:
    """Beside the sites' `plans`: one for each site's test rows, and one for all validation rows."""
    parts, found = held_out_releases(config, dataset), dict[Part, list[PrivacyPlan]]()
    if sides := parts.get("test"):
        sides = sides + _spares(sides) * may_lose_sites
        colluders = None if config.adapts else config.colluding_sites  # there no count is sent
        found["test"] = [held_out_plan(one, sides, one.rows // 4, colluders) for one in plans]
    if sides := parts.get("validation"):
        rows = sum(one.rows for one in plans)
        share = config.validation_share
        found["validation"] = [
            held_out_plan(plans[0], sides, int(rows * share / (1 - share)), None)
        ]
    return found


def follows(plan: PrivacyPlan, config: TrainConfig, rows: int, dataset: Dataset) -> bool:
    """Whether a stored plan is one that `plans_of` could have made."""
    if config.job:
        return (plan.epsilon, plan.delta, plan.rows) == (config.dp_epsilon, config.dp_delta, rows)
    schedule = schedule_of(config)
    sides = side_releases_of(
        config,
        len(dataset.classes),
        by_position=dataset.survey.by_position,
        by_person=dataset.by_person,
    )
    counts = {side.what: side.count for side in sides}
    counts[DP_SGD] = schedule.steps(rows) * schedule.rounds
    alone = {side.what for side in sides if side.has_own_noise}
    releases = [release for release in plan.releases if release.what != SCHEMA]
    return (
        (plan.epsilon, plan.delta) == (config.dp_epsilon, config.dp_delta)
        and (plan.rows, plan.steps_per_round) == (rows, schedule.steps(rows))
        and plan.clip_norm == config.dp_clip_norm
        and {release.what: release.count for release in releases if not is_spare(release)} == counts
        and all(
            release.colluding_sites == (None if release.what in alone else config.colluding_sites)
            for release in releases
        )
    )
