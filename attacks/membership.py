"""Membership inference on the final model: a row with a low loss was probably trained on."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import stats

from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence, judge, untested
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.weights import Weights
from secure_dbfed.privacy.people import People
from secure_dbfed.protocol.driver import drive
from secure_dbfed.protocol.method import State
from secure_dbfed.protocol.session import Session
from secure_dbfed.protocol.site import Site
from secure_dbfed.protocol.trainer import Trainer

MEASURE = "AUC"
FALSE_POSITIVE_RATE = 0.01
_MOST_ROWS = 20_000
_SHUFFLES = 20


def suspicion(trainer: Trainer, weights: Weights, rows: Examples) -> np.ndarray:
    """The attack: from 0 to 1, how low a row's loss is among rows of its label and group.

    Ranks within those cells keep a rare class, or another mix in the test rows, from passing
    for membership.
    """
    logits = trainer.outputs(weights, rows.inputs).double()
    labels, groups = torch.from_numpy(rows.labels), torch.from_numpy(rows.groups)
    losses = trainer.objective.losses(logits, labels, groups).numpy()
    cells, ranks = rows.groups * (rows.labels.max() + 1) + rows.labels, np.empty(len(rows))
    for cell in np.unique(cells):
        inside = cells == cell
        ranks[inside] = (stats.rankdata(-losses[inside]) - 0.5) / inside.sum()
    return ranks


def score_membership(
    scores: np.ndarray, members: np.ndarray, generator: np.random.Generator
) -> Evidence:
    """The p-value covers the whole ranking and its top, where a few rows may stand out alone."""
    ranks, inside, outside = stats.rankdata(scores), int(members.sum()), int((~members).sum())

    def auc(chosen: np.ndarray) -> float:
        return float((ranks[chosen].mean() - (inside + 1) / 2) / outside)

    whole = stats.mannwhitneyu(scores[members], scores[~members], alternative="greater").pvalue
    top = scores > np.quantile(scores, 1 - FALSE_POSITIVE_RATE)
    tail = stats.hypergeom.sf((top & members).sum() - 1, len(scores), inside, top.sum())
    threshold = np.sort(scores[~members])[-1 - int(FALSE_POSITIVE_RATE * outside)]
    return Evidence(
        auc(members),
        float(np.mean([auc(generator.permutation(members)) for _ in range(_SHUFFLES)])),
        min(1.0, 2 * float(np.nanmin([whole, tail]))),
        {
            "true_positive_rate": float((scores[members] > threshold).mean()),
            "false_positive_rate": FALSE_POSITIVE_RATE,
            "members": inside,
            "non_members": outside,
        },
    )


def membership_finding(
    target: AuditedRun, level: float, generator: np.random.Generator
) -> dict[str, Any]:
    """It is a leak if the rows as a whole stand out, or those of any one group."""
    simulation, names = target.simulation, target.spec.groups
    trained = target.rows if target.spec.clients else pooled(*target.sites)
    parts = [_independent(rows, generator) for rows in (trained, simulation.test)]
    rows = pooled(*parts)
    members = np.arange(len(rows)) < len(parts[0])
    trainer = simulation.learner.trainer
    found = suspicion(trainer, target.final, rows)
    control = suspicion(trainer, _train_undefended(target), rows) if target.plans else found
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
    overall, undefended = (
        replace(arm[0], p_value=min(1.0, tests * min(part.p_value for part in arm)))
        for arm in zip(*arms, strict=True)
    )
    return judge(overall, undefended, level) | {"groups": groups}


def _independent(rows: Examples, generator: np.random.Generator) -> Examples:
    """The tests below would take a person's rows for separate evidence, so each keeps one."""
    if rows.people is not None:
        rows = rows.select(People(rows.people).one_row_each(generator))
    return at_most(_MOST_ROWS, rows, generator)


def _train_undefended(target: AuditedRun) -> Weights:
    """The whole run again from the same start, without clipping or noise."""
    session, defended = target.simulation.session, target.simulation.learner.trainer
    trainer = Trainer(defended.network, defended.objective, defended.schedule)
    sites = [
        Site(site.name, replace(site.mechanism, trainer=trainer))
        for site in session.sites
        if not target.spec.clients or site.name == target.name
    ]
    site_rows = {site.name: len(site.mechanism.rows) for site in sites}
    state = State(target.spec, deepcopy(session.state.weights), site_rows)
    control = Session(session.method, state, sites, only_rounds=range(1, session.rounds + 1))
    drive(control, control.adder, title="Training the control")
    return own_weights(state.weights, sites[0].memory)
