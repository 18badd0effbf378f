"""A site's mix of groups, from the histograms that it sends beside its updates.

DBFed counts groups, FairFed counts their errors, a fairness rule their scores, and the search for
proxies their inputs. Each histogram adds up to the size of every group, so the attacker averages
them by their precision.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from secure_dbfed.attacks.group_trials import HOLDS_NO_GROUPS, random_mixes
from secure_dbfed.attacks.membership import one_row_each
from secure_dbfed.attacks.replay import replayed_guard
from secure_dbfed.attacks.rerun import SentCounts
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import BySum, Evidence, judge, not_applicable
from secure_dbfed.data.examples import Examples

_TRIALS = 64
_SMALL_GROUP = 10  # an exact count of so few says something about each of them


def count_findings(
    target: AuditedRun, sent: Sequence[SentCounts], level: float, generator: np.random.Generator
) -> list[BySum]:
    """For each site. Each trial gives it a random mix, while the others keep their own."""
    if not sent:
        return [{False: not_applicable("The run sends no counts by group.")}] * len(target.sites)

    def counts_of(rows: Examples) -> np.ndarray:
        return np.bincount(rows.groups, minlength=len(target.spec.groups))

    sites = [rows.with_a_group() for rows in target.sites]
    own = np.stack([counts_of(rows) for rows in sites])
    people = np.stack([counts_of(one_row_each(rows, generator)) for rows in sites])
    sizes = np.array([rows.size(private=bool(target.plans)) for rows in sites])
    prior, mixes = own.sum(0) / max(own.sum(), 1), own / own.sum(1, keepdims=True).clip(1)
    # What the attacker cannot know of a site that it does not care about.
    unknown = generator.multinomial(sizes, mixes, (_TRIALS, len(sizes))) - np.outer(sizes, prior)
    noise = np.stack([_noise(target, site, sent) for site in range(len(sizes))], axis=1)
    findings: list[BySum] = []
    for site, size in enumerate(sizes):
        if not size:
            findings.append({False: not_applicable(HOLDS_NO_GROUPS)})
            continue
        truth = generator.multinomial(size, random_mixes(prior, _TRIALS, generator))
        others, results = target.at(site).bystanders, {}
        for summed in (False, True)[: 1 + bool(others)]:
            senders = others * summed
            exact = truth + unknown[:, senders].sum(1)
            noised = exact + noise[:, [site, *senders]].sum(1)
            found, control = (
                _evidence(seen, truth, int(prior.argmax())) for seen in (noised, exact)
            )
            small = not target.plans and _has_small_group(people[[site, *senders]].sum(0))
            results[summed] = judge(found, control, level) | {"exposes_small_group": small}
        findings.append(results)
    return findings


def _has_small_group(counts: np.ndarray) -> bool:
    return bool(((counts > 0) & (counts <= _SMALL_GROUP)).any())


def _noise(target: AuditedRun, site: int, sent: Sequence[SentCounts]) -> np.ndarray:
    """[trials, groups]: what the site's own guard leaves in the attacker's best estimate."""
    shape = _TRIALS, len(target.spec.groups)
    if not target.plans:
        return np.zeros(shape)
    guard = replayed_guard(target.plans[site], len(target.sites))
    draws = [
        guard.histogram(one.name, one.index, np.zeros((*shape, one.cells), np.int64)).sum(2)
        for one in sent
    ]
    precisions = [1 / (one.cells * guard.deviation(one.name) ** 2) for one in sent]
    return np.asarray(np.average(draws, 0, precisions))


def _evidence(seen: np.ndarray, truth: np.ndarray, largest: int) -> Evidence:
    """Kendall's test has the null of shuffled trials, and reaches any level without decoys."""
    guesses, shares = (c.clip(1e-9) / c.clip(1e-9).sum(1, keepdims=True) for c in (seen, truth))
    overlaps = np.minimum(guesses[:, None], shares).sum(2)
    test = stats.kendalltau(guesses[:, largest], shares[:, largest], alternative="greater")
    return Evidence(
        float(overlaps.diagonal().mean()),
        float(overlaps[~np.eye(len(truth), dtype=bool)].mean()),
        float(np.nan_to_num(test.pvalue, nan=1.0)),
    )
