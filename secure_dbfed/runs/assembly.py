"""The method and the list of stages that a config asks for."""

from functools import partial
from typing import Any

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, USUAL_LOG_ODDS
from secure_dbfed.federation.stage import Stage
from secure_dbfed.methods.method import Method
from secure_dbfed.models.binning import column_bins
from secure_dbfed.registry import ADDITIVE, load_method
from secure_dbfed.stages.additive.stage import CountingColumns
from secure_dbfed.stages.calibration import Calibrating
from secure_dbfed.stages.checks.stage import CheckingSites
from secure_dbfed.stages.cut_off import PlacingCutOff
from secure_dbfed.stages.evaluation import Evaluation, PrivateEvaluation
from secure_dbfed.stages.people import CountingPeople
from secure_dbfed.stages.positives import CountingPositives
from secure_dbfed.stages.proxies import FindingProxies
from secure_dbfed.stages.rule import FittingRule
from secure_dbfed.stages.standardising import Standardising

_MOST_PAIRED_CLASSES = 10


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
        positives = []
        if config.holds_back_rows and config.aims_at_group_recall and not by_position:
            positives = [CountingPositives("training"), CountingPositives("held-back")]
        rule = FittingRule(
            config.targets,
            min_group_size=config.min_group_size,
            aim=aim,
            by_person=weighs,
            positives=positives,
        )
        stages += [*positives, rule]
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
