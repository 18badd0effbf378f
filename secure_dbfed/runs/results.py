"""What a finished run leaves: its model, its predictions and its report."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from secure_dbfed.data.examples import Examples
from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import assess, average, collapse_first
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.groups import small_groups_by_test_rows
from secure_dbfed.federation.site import Site
from secure_dbfed.methods.evaluation import summed_deviation
from secure_dbfed.methods.fair import fitter_of
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.weights import set_weights
from secure_dbfed.reporting.html import run_page
from secure_dbfed.reporting.privacy import privacy_section, privacy_warnings
from secure_dbfed.reporting.wording import Report
from secure_dbfed.runs.arrays import Arrays, prefixed, write_arrays
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.encryption import encryption_section, encryption_warnings
from secure_dbfed.runs.folder import RunFolder
from secure_dbfed.runs.learner import Learner
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.runs.targets import Kept, Scored, verdict_of
from secure_dbfed.storage import to_csv, to_json, write_atomically

_REPORTED_SETTINGS = {
    "model",
    "pretrained",
    "freeze_backbone",
    "image_size",
    "partition",
    "rounds",
    "local_epochs",
    "batch_size",
    "lr",
    "lr_schedule",
    "optimizer",
    "weight_decay",
    "seed",
}


def write_results(
    folder: RunFolder,
    local: LocalSites,
    forfeited: Sequence[int],
    amend: Callable[[Report], Report] = lambda report: report,
) -> None:
    """`amend` adds what only a site across machines has to say."""
    config, dataset, sites = local.config, local.dataset, local.sites
    consensus, learner, test = local.consensus, local.learner, local.test
    spec, trainer, ledgers, sums = consensus.spec, learner.trainer, local.ledgers, consensus.sums
    noise = summed_deviation(sites[0], len(local.everyone)) if config.noise_test_counts else 0.0
    rows, least = sum(local.everyone.values()), config.min_group_size
    if spec.clients:
        model, predictions, assessment = _local_results(test, learner, sites, rows, least)
    else:
        set_weights(trainer.network, consensus.weights)
        model = learner.trained_state()
        logits = torch.from_numpy(np.concatenate([site.memory["test_logits"] for site in sites]))
        scored = Scored(logits, test.labels, test.groups)
        predictions = {"prediction": scored.predictions(spec)}
        if spec.rule:
            small = fitter_of(spec, consensus.fitting).small_groups()
        else:
            small = small_groups_by_test_rows(sums["test_counts"], spec.groups, rows, least)
        assessment = assess(sums["test_counts"], spec.vocabulary, noise, small_groups=small)

    engine = trainer.clipper.name if trainer.clipper else None
    warnings = [
        *dataset.notices.warnings,
        *privacy_warnings(ledgers, forfeited),
        *encryption_warnings(config),
        *_slice_warnings(spec),
    ]
    fair_target = None
    if spec.rule:
        kept = Kept(consensus.fitting, scored, list(warnings))
        kept.write(folder.path)
        counts = sums["test_counts_before_rule"], sums["test_counts"]
        fair_target, about_rule = kept.section(
            spec, verdict_of(spec, *counts, spec.vocabulary, noise)
        )
        warnings += about_rule
    warnings = collapse_first(assessment, warnings)
    del assessment["warnings"]
    report = {
        "format_version": 1,
        "method": config.method,
        **describe_task(spec),
        **assessment,
        "test_count_noise": noise or None,
        "fair_target": fair_target,
        "privacy": privacy_section(ledgers, dataset.notices.not_covered, engine, noise > 0),
        "encryption": encryption_section(config, local.meter),
        "data": {
            "name": dataset.name,
            "target": dataset.schema.target if dataset.schema else None,
            "sensitive": list(dataset.schema.sensitive) if dataset.schema else [],
            "training_rows": sum(local.everyone.values()),
            "test_rows": sum(group["rows"] for group in assessment["groups"]),
            "rows_left_out": dataset.rows_left_out,
            "clients": [{"name": name, "rows": rows} for name, rows in local.everyone.items()],
        },
        "training": config.model_dump(include=_REPORTED_SETTINGS)
        | {"device": trainer.device.type, "forfeited_rounds": list(forfeited)},
        "warnings": warnings,
    }
    write_arrays(folder.model, model | learner.frozen_state(), spec)
    write_predictions(folder, spec, test.labels, test.groups, predictions)
    write_report(folder, amend(report), config)


def write_predictions(
    folder: RunFolder,
    spec: ModelSpec,
    labels: np.ndarray,
    groups: np.ndarray,
    predictions: dict[str, np.ndarray],
) -> None:
    classes, names = np.array(spec.classes), np.array(spec.groups)
    columns = [classes[labels], names[groups], *(classes[p] for p in predictions.values())]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    write_atomically(folder.predictions, to_csv(["label", "group", *predictions], rows))


def write_report(folder: RunFolder, report: dict[str, Any], config: TrainConfig) -> None:
    write_atomically(folder.page, run_page(report, config.to_toml()))
    write_atomically(folder.report, to_json(report))


def describe_task(spec: ModelSpec) -> dict[str, Any]:
    return {"classes": list(spec.classes), "positive_label": spec.classes[spec.positive]}


def _local_results(
    test: Examples, learner: Learner, sites: Sequence[Site], rows: int, least: int | None
) -> tuple[Arrays, dict[str, np.ndarray], dict[str, Any]]:
    """Every client's own model is judged on all the test rows."""
    spec = learner.spec
    models: Arrays = {}
    predictions, assessments, warnings = {}, [], {}
    for site in sites:
        predicted = spec.decide(site.trainer.outputs(own_weights(site), test.inputs))
        models |= prefixed(f"client-{site.index}", learner.trained_state())
        predictions[f"prediction:{site.name}"] = predicted
        counts = count_confusion(test.groups, test.labels, predicted, spec.vocabulary.shape)
        small = small_groups_by_test_rows(counts, spec.groups, rows, least)
        assessments.append(assess(counts, spec.vocabulary, small_groups=small))
        warnings[site.name] = assessments[-1].pop("warnings")
    everywhere = [w for w in warnings[sites[0].name] if all(w in own for own in warnings.values())]
    summary = average(assessments) | {
        "clients": [
            {"name": site.name} | {key: own[key] for key in ("accuracy", "fairness", "intervals")}
            for site, own in zip(sites, assessments, strict=True)
        ],
        "warnings": everywhere
        + [f"{name}: {w}" for name, own in warnings.items() for w in own if w not in everywhere],
    }
    return models, {"prediction": next(iter(predictions.values()))} | predictions, summary


def _slice_warnings(spec: ModelSpec) -> list[str]:
    if spec.active_slices is None:
        return []
    absent = [name for i, name in enumerate(spec.groups) if i not in spec.active_slices]
    return [
        f"The groups {listing(absent)} have no training rows, or too few to tell from the noise. "
        "DBFed leaves their slices out of its average, so it does not debias for them."
    ]
