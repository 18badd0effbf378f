"""What a config means: its method, its model and its privacy plans."""

from collections.abc import Sequence

from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError
from secure_dbfed.methods.dbfed import dbfed
from secure_dbfed.methods.evaluation import with_noised_evaluation
from secure_dbfed.methods.fair import with_targets
from secure_dbfed.methods.fairfed import fairfed
from secure_dbfed.methods.fedavg import fedavg
from secure_dbfed.methods.local import local
from secure_dbfed.methods.method import Method
from secure_dbfed.models.classifier import ImageSpec, ModelSpec, encoding_digest
from secure_dbfed.privacy.plan import PrivacyPlan, make_plans
from secure_dbfed.privacy.release import DP_SGD
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.learner import schedule_of


def method_of(config: TrainConfig) -> Method:
    method = _base_method(config)
    if config.fair:
        method = with_targets(method, config.targets, config.min_group_size, config.select_share)
    if config.noise_test_counts:
        method = with_noised_evaluation(method, with_rule=bool(config.fair))
    return method


def _base_method(config: TrainConfig) -> Method:
    if config.method == "fairfed":
        rounds = schedule_of(config).rounds
        return fairfed(
            rounds=rounds,
            beta=config.fairfed_beta,
            reweigh=config.reweigh,
            fewest=config.fewest_sites or 1,
        )
    return {"dbfed": dbfed, "fedavg": fedavg, "local": local}[config.method]()


def spec_of(config: TrainConfig, dataset: Dataset) -> ModelSpec:
    assert config.model is not None
    if config.fair and len(dataset.groups) < 2:
        raise InputError("--fair needs at least two groups to compare, and the data has one.")
    method, shape = method_of(config), dataset.test.inputs.shape
    images = ImageSpec(column=config.image_column, size=shape[-1]) if config.image_column else None
    return ModelSpec(
        network=config.model,
        input_shape=shape,
        classes=tuple(dataset.classes),
        groups=tuple(dataset.groups),
        positive=dataset.positive,
        slices=len(dataset.groups) if method.slice_per_group else 1,
        slice_rule=config.slice_rule,
        clients=tuple(dataset.clients) if method.model_per_client else (),
        encoding_digest=encoding_digest(dataset.schema) if dataset.schema else None,
        images=images,
        # BatchNorm in training mode mixes rows, which no clipping can bound.
        norm="batch" if config.dp_epsilon is None else "locked" if config.pretrained else "group",
        frozen_backbone=config.freeze_backbone,
        group_outputs=len(dataset.groups) if config.fair else 0,
        known_group=config.known_group,
    )


def plans_of(config: TrainConfig, client_rows: Sequence[int]) -> list[PrivacyPlan]:
    if config.dp_epsilon is None:
        return []
    assert config.dp_delta is not None and config.dp_clip_norm is not None
    schedule = schedule_of(config)
    return make_plans(
        client_rows,
        epsilon=config.dp_epsilon,
        delta=config.dp_delta,
        clip_norm=config.dp_clip_norm,
        batch_size=schedule.batch_size,
        local_epochs=schedule.local_epochs,
        rounds=schedule.rounds,
        side_releases=method_of(config).side_releases,
    )


def follows(plan: PrivacyPlan, config: TrainConfig, rows: int) -> bool:
    """Whether a stored plan is one that `plans_of` could have made."""
    schedule = schedule_of(config)
    counts = {side.what: side.count for side in method_of(config).side_releases}
    counts[DP_SGD] = schedule.steps(rows) * schedule.rounds
    return (
        (plan.epsilon, plan.delta) == (config.dp_epsilon, config.dp_delta)
        and (plan.rows, plan.steps_per_round) == (rows, schedule.steps(rows))
        and plan.clip_norm == config.dp_clip_norm
        and {release.what: release.count for release in plan.releases} == counts
    )
