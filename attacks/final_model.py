"""Membership in the final model, judged against reference models (RMIA, Zarifzadeh et al., 2024).

A low loss may only mean that a row is easy. So the attacker trains models of its own on halves of
the suspects, and asks how much likelier the real model finds a row than those do.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import special, stats

from secure_dbfed.attacks.membership import one_row_each, score_membership
from secure_dbfed.attacks.rerun import rerun
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import NO_LABELS, SIGNIFICANCE, Evidence, judge, untested
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.models.spec import Weights

_MOST_ROWS = 20_000
_MOST_PAIRS, _ROWS_IN_ALL_PAIRS = 8, 40_000  # of reference models, which halve the suspects
_MOST_REFERENCE_SITES = 5
_OTHER_POPULATION = (
    "The test rows differ from the training rows: the attack also tells them apart with a model "
    "that saw neither. Train with a random share as test rows to measure this."
)


def membership_finding(
    target: AuditedRun, level: float, generator: np.random.Generator
) -> dict[str, Any]:
    """It is a leak if the rows as a whole stand out, or those of any one group."""
    sites, names = [target.rows] if target.spec.clients else target.sites, target.spec.groups
    test = target.simulation.test
    if target.spec.adaptation:  # the attack needs labels, and the sources have no groups
        if not (sources := [one for one in target.simulation.dataset.domains if one.is_source]):
            return untested(NO_LABELS)
        sites, names = target.sites[: len(sources)], ()
        held_out = (one.rows.select(np.flatnonzero(one.held_out)) for one in sources)
        test = target.simulation.learner.prepare(pooled(*held_out))
    parts = [
        at_most(_MOST_ROWS, one_row_each(rows, generator), generator)
        for rows in (pooled(*sites), test)
    ]
    rows = pooled(*parts)
    members = np.arange(len(rows)) < len(parts[0])
    usual, references = _reference_fit(target, rows, len(sites), generator)
    fit = _log_likelihoods(target, target.final, rows)
    found = control = _ranks_in_cells(fit - usual, rows)
    if target.plans:
        undefended = _log_likelihoods(target, _trained(target, sites), rows)
        control = _ranks_in_cells(undefended - usual, rows)
    tests = 1 + len(names)

    def both_arms(inside: np.ndarray) -> tuple[Evidence, Evidence]:
        first, second = (
            score_membership(arm[inside], members[inside], generator) for arm in (found, control)
        )
        return first, second

    arms, groups = [both_arms(np.ones(len(rows), bool))], []
    for code, name in enumerate(names):
        inside = rows.groups == code
        if members[inside].all() or not members[inside].any():
            groups.append({"name": name, **untested("It lacks training rows or test rows.")})
            continue
        arms.append(both_arms(inside))
        groups.append({"name": name, **judge(*arms[-1], level / tests)})
    overall, without_dp = (
        replace(arm[0], p_value=min(1.0, tests * min(part.p_value for part in arm)))
        for arm in zip(*arms, strict=True)
    )
    by_loss = score_membership(_ranks_in_cells(fit, rows), members, generator)
    finding = judge(overall, without_dp, level)
    if finding["verdict"] == "leak":
        # A model that saw neither side should not tell the other training rows from the test rows.
        unseen = ~members | (generator.random(len(rows)) < 0.5)
        other = _trained(target, _dealt(target, rows, np.flatnonzero(~unseen), len(sites)))
        ranks = _ranks_in_cells(_log_likelihoods(target, other, rows) - usual, rows)
        placebo = score_membership(ranks[unseen], members[unseen], generator)
        if placebo.p_value <= SIGNIFICANCE and placebo.score - 0.5 > (overall.score - 0.5) / 2:
            finding |= {"verdict": "inconclusive", "reason": _OTHER_POPULATION}
            groups = []
    return finding | {
        "groups": groups,
        "reference_models": references,
        "loss_ranking": {"score": by_loss.score}
        | {"true_positive_rate": by_loss.details["true_positive_rate"]},
    }


def _reference_fit(
    target: AuditedRun, rows: Examples, sites: int, generator: np.random.Generator
) -> tuple[np.ndarray, int]:
    """The log of each row's mean likelihood, and the number of models.

    Every suspect is in just half of the models, member or not, so this tells nothing of the truth.
    """
    slow = target.is_convolutional
    pairs = 1 if slow else int(np.clip(_ROWS_IN_ALL_PAIRS // len(rows), 1, _MOST_PAIRS))
    fits = []
    for _ in range(pairs):
        for half in np.array_split(generator.permutation(len(rows)), 2):
            final = _trained(target, _dealt(target, rows, half, sites))
            fits.append(_log_likelihoods(target, final, rows))
    return special.logsumexp(fits, axis=0, b=1 / len(fits)), len(fits)


def _dealt(target: AuditedRun, rows: Examples, chosen: np.ndarray, sites: int) -> list[Examples]:
    count = max(1, min(sites, _MOST_REFERENCE_SITES, len(chosen) // 2))
    parts = np.array_split(chosen, sites if target.spec.adaptation else count)
    return [rows.select(part) for part in parts]


def _trained(target: AuditedRun, labelled: list[Examples]) -> Weights:
    """Without the defences. The targets of an adaptation keep their rows."""
    unlabelled = [target.sites[site] for site in target.unlabelled]
    return rerun(target, [*labelled, *unlabelled], defended=False).final


def _log_likelihoods(target: AuditedRun, weights: Weights, rows: Examples) -> np.ndarray:
    trainer = target.trainer
    logits = trainer.outputs(weights | target.at_sources, rows.inputs).double()
    labels, groups = torch.from_numpy(rows.labels), torch.from_numpy(rows.groups)
    return -trainer.objective.losses(logits, labels, groups).numpy()


def _ranks_in_cells(scores: np.ndarray, rows: Examples) -> np.ndarray:
    """From 0 to 1, among the rows of the same label and group.

    That keeps a rare class, or another mix in the test rows, from passing for membership.
    """
    cells, ranks = rows.groups * (rows.labels.max() + 1) + rows.labels, np.empty(len(rows))
    for cell in np.unique(cells):
        inside = cells == cell
        ranks[inside] = (stats.rankdata(scores[inside]) - 0.5) / inside.sum()
    return ranks
