"""A fairness target on top of a method: sums that end in a decision rule.

Each count of training rows passes `site.release`, and one row moves one cell by 1. Bins and trial
rules come from public sizes, the final model and earlier sums only. So a resumed run asks the same
questions, and the ledgers repeat their answers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import CHECKS, Fitter
from secure_dbfed.fairness.offsets import OffsetFitter
from secure_dbfed.fairness.rules import Rule, Scores
from secure_dbfed.fairness.thresholds import ThresholdFitter
from secure_dbfed.federation.site import Consensus, Exchange, Site
from secure_dbfed.methods.method import Method
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.privacy.plan import SideRelease

HISTOGRAM = "fair-histogram"
CHECK = "fair-checks"
LACKING = "clients lacking"


def with_targets(
    method: Method,
    targets: Sequence[Target],
    min_group_size: int | None = None,
    select_share: float | None = None,
) -> Method:
    """The model gets the rule of the first target. The others are prepared for `retarget`."""
    steps = [(target, check) for target in targets for check in range(CHECKS)]
    checks = (
        Exchange(
            f"{CHECK}-{number}",
            partial(_count_outcomes, number=number, target=target),
            partial(_learn, step=(target, check), following=steps[number + 1 : number + 2]),
        )
        for number, (target, check) in enumerate(steps)
    )
    start = partial(_start, target=targets[0], size=min_group_size, share=select_share)
    return replace(
        method,
        closing=(
            Exchange(HISTOGRAM, _count_scores, start),
            *checks,
            Exchange("fair-groups", _name_lacking, partial(_finish, target=targets[0])),
            *method.closing,
        ),
        side_releases=(
            *method.side_releases,
            SideRelease(HISTOGRAM, count=1, share=0.04),
            SideRelease(CHECK, count=len(steps), share=0.08),
        ),
    )


def fitter_of(spec: ModelSpec, state: dict[str, np.ndarray]) -> Fitter:
    kind = ThresholdFitter if len(spec.classes) == 2 else OffsetFitter
    return kind(spec.vocabulary, spec.known_group, state)


def _fitter(consensus: Consensus) -> Fitter:
    return fitter_of(consensus.spec, consensus.fitting)


def _adopt(consensus: Consensus, rule: Rule) -> None:
    consensus.spec = consensus.spec.model_copy(update={"rule": rule})


def _deviation(site: Site, what: str) -> float:
    return site.guard.deviation(what) if site.guard else 0.0


def _scores(site: Site) -> Scores:
    known = site.examples.groups if site.consensus.spec.known_group else None
    return Scores(site.memory["fair.classes"], site.memory["fair.groups"], known)


def _count_scores(site: Site, round_: int) -> Payload:
    consensus, rows = site.consensus, site.examples
    scores = consensus.spec.scores(
        site.trainer.outputs(consensus.weights, rows.inputs), rows.groups
    )
    site.memory["fair.classes"], site.memory["fair.groups"] = scores.classes, scores.groups
    site.memory["fair.sizes"] = np.zeros((2, len(consensus.spec.groups)))
    # Sites share one ε and δ, and so this deviation: all of them choose the same bins.
    summed = _deviation(site, HISTOGRAM) * float(np.sqrt(consensus.sums["clients"][0]))
    everyone = int(consensus.sums["rows"][0])
    exact = _fitter(consensus).histogram(scores, rows.labels, rows.groups, everyone, summed)
    counts, variance = site.release(HISTOGRAM, round_, exact)
    return {"counts": counts, "variances": np.array([variance, _deviation(site, CHECK) ** 2])}


def _start(
    consensus: Consensus, total: Payload, *, target: Target, size: int | None, share: float | None
) -> None:
    consensus.fitting = {}
    fitter = _fitter(consensus)
    # Rounded, so that the last bits of an encrypted sum do not reach the rule.
    variances, rows = total["variances"].round(6), int(consensus.sums["rows"][0])
    fitter.start(total["counts"], *variances, rows=rows, min_group_size=size, select_share=share)
    _adopt(consensus, fitter.propose(target, 0))


def _count_outcomes(site: Site, round_: int, *, number: int, target: Target) -> Payload:
    rows, rule = site.examples, site.consensus.spec.rule
    assert rule is not None
    predicted = rule.decide(_scores(site))
    exact = _fitter(site.consensus).outcomes(target, predicted, rows.labels, rows.groups)
    counts, variance = site.release(CHECK, number, exact)
    site.memory["fair.sizes"][0] += counts.sum((1, 2))
    site.memory["fair.sizes"][1] += variance * counts[0].size
    return {"counts": counts}


def _learn(
    consensus: Consensus,
    total: Payload,
    *,
    step: tuple[Target, int],
    following: Sequence[tuple[Target, int]],
) -> None:
    fitter = _fitter(consensus)
    fitter.learn(*step, total["counts"])
    if following:
        _adopt(consensus, fitter.propose(*following[0]))


def _name_lacking(site: Site, round_: int) -> Payload:
    """From the counts that the site has already released, so this costs nothing more."""
    del site.memory["fair.classes"], site.memory["fair.groups"]
    sizes, variances = site.memory.pop("fair.sizes")
    return {"lacking": (sizes <= 2 * np.sqrt(variances)).astype(np.int64)}


def _finish(consensus: Consensus, total: Payload, *, target: Target) -> None:
    consensus.fitting[LACKING] = total["lacking"]
    _adopt(consensus, _fitter(consensus).fit(target).rule)
