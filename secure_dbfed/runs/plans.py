"""A run's privacy plans, from the releases that its stages declare."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.stage import Stage
from secure_dbfed.methods.method import Method
from secure_dbfed.registry import from_adaptation
from secure_dbfed.runs.assembly import method_of, stages_after, stages_before
from secure_dbfed.stages.evaluation import Evaluation, PrivateEvaluation
from secure_dbfed.stages.network.learner import schedule_of
from secure_dbfed.stages.network.validation import validation_releases
from secure_dbfed.store.folder import Part

_MOST_SIDE_SHARE = 0.9
_SPARE_SHARE = 1 / 4  # of the first closing's budget, so a second one has twice its noise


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
