"""The one place where a report is built: for a finished run, for new rows, or for another rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.fairness.fitting import Fit
from secure_dbfed.fairness.verdict import judge, verdict_warnings, widest
from secure_dbfed.methods.fair import LACKING, fitter_of
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.store.arrays import Arrays
from secure_dbfed.store.report import AdaptReport, Provenance, RunReport, Section


def report_of(
    made: Provenance,
    spec: ModelSpec,
    findings: Section,
    warnings: Sequence[str],
    **further: Any,
) -> AdaptReport:
    """`findings` come from `findings_of`. Their own warnings follow the given ones."""
    kind = AdaptReport if spec.adaptation else RunReport
    fields = {"format_version": 1, **describe_task(spec), "fair_target": None}
    fields |= made.content() | findings | further
    return kind.model_validate(fields | {"warnings": [*warnings, *findings["warnings"]]})


def describe_task(spec: ModelSpec) -> Section:
    return {"classes": list(spec.classes), "positive_label": spec.classes[spec.positive]}


def findings_of(
    spec: ModelSpec,
    counts: np.ndarray,
    fit: tuple[Section, list[str]] | None,
    *,
    names: Vocabulary | None = None,
    noise: float = 0.0,
) -> Section:
    """Accuracy, fairness and the verdict on any target, from `confusion_tables`.

    `fit` describes how the rule was fitted, and `noise` is the deviation in each count.
    """
    names = names or spec.vocabulary
    findings = assess(counts[0], names, noise)
    if spec.rule is None or fit is None:
        return findings
    target = judge(spec.rule.target, counts[1], counts[0], names, noise)
    target |= {"known_group": spec.known_group, "fit": fit[0]}
    warnings = [*fit[1], *verdict_warnings(target), *findings["warnings"]]
    return findings | {"fair_target": target, "warnings": warnings}


def describe_fit(spec: ModelSpec, sums: Arrays) -> tuple[Section, list[str]] | None:
    """`fair_target.fit` in a report, and its warnings."""
    if spec.rule is None:
        return None
    names, fit = spec.vocabulary, fitter_of(spec, sums).fit(spec.rule.target)
    apart = widest(fit.rates, names)
    section = {
        "aimed_gap": fit.aimed_gap,
        "training_gap": apart["gap"] if apart else None,
        "groups_left_out": _groups(np.isnan(fit.rates), names),
    }
    return section, _fit_warnings(fit, names, sums[LACKING])


def _groups(marked: np.ndarray, names: Vocabulary) -> list[str]:
    return [names.groups[group] for group in np.flatnonzero(marked.any((0, 2))).tolist()]


def _fit_warnings(fit: Fit, names: Vocabulary, lacking: np.ndarray) -> list[str]:
    warnings, max_gap = [], fit.rule.max_gap
    if left_out := _groups(np.isnan(fit.rates), names):
        warnings.append(
            f"The groups {listing(left_out)} have too few training rows, in all or in a class, to "
            "tell from the noise. The fairness rule leaves those rates out, and does not hold "
            "them to the target. Merge groups or classes, or raise --dp-epsilon."
        )
    if unsure := _groups(fit.errors > max_gap, names):
        warnings.append(
            f"The groups {listing(unsure)} are too small for a gap of {max_gap:g}: sampling and "
            f"noise leave their rates uncertain by up to {np.nanmax(fit.errors):.3f}. The rule is "
            "the best that their counts allow."
        )
    if (apart := widest(fit.rates, names)) and apart["gap"] > max_gap + 1e-4:
        warnings.append(
            f"No rule was found that meets the target on the training rows. The best leaves a gap "
            f"of about {apart['gap']:.3f} between the groups {listing(apart['groups'])}."
        )
    if absent := [name for name, clients in zip(names.groups, lacking, strict=True) if clients]:
        warnings.append(
            f"Some clients have no training rows of the groups {listing(absent)}, or too few to "
            "tell from the noise. The target is for all clients' rows together, not for each one's."
        )
    return warnings
