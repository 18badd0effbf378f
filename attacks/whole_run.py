"""The findings about a run as a whole: every site's rounds, the final model and the DP step."""

import math

import numpy as np

from secure_dbfed.attacks import canary, group_trials, layer_canary, membership
from secure_dbfed.attacks.final_model import membership_finding
from secure_dbfed.attacks.over_rounds import OverRounds
from secure_dbfed.attacks.sent_counts import count_findings
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import (
    NO_LABELS,
    NO_UPDATE,
    BySum,
    Finding,
    attempted,
    by_view,
    judge,
    labelled,
    not_applicable,
    untested,
)
from secure_dbfed.clipping.whole_rows import OpacusClipper


class RunAudit:
    def __init__(self, target: AuditedRun, level: float, generator: np.random.Generator) -> None:
        self.target, self.level, self.generator = target, level, generator
        self.rounds = OverRounds(target, generator)

    @staticmethod
    def tests(sites: int) -> int:
        """Two attacks on each site, alone and in a sum, with the final model and the canaries.

        A local run has a model at each site in place of those.
        """
        return 4 * sites + 2

    def over_rounds(self) -> list[list[Finding]]:
        """For each site."""
        target, sites = self.target, range(len(self.target.sites))
        results: list[BySum] = [{False: not_applicable(NO_UPDATE)}] * len(sites)
        if not target.sends_nothing:
            results = attempted(self._find_members, lambda failure: [{False: failure}] * len(sites))
        return self._by_site("membership-over-rounds", membership.MEASURE, results)

    def counts(self) -> list[list[Finding]]:
        """For each site, after `over_rounds`, which overhears what counts are sent."""
        target, sent = self.target, self.rounds.counts
        if sent is None and not (target.sends_nothing or target.spec.adaptation):
            results = [{False: untested("The run could not be repeated.")}] * len(target.sites)
        else:
            results = count_findings(target, sent or (), self.level, self.generator)
        return self._by_site("group-counts", group_trials.MEASURE, results)

    def final_model(self, target: AuditedRun) -> list[Finding]:
        result = attempted(
            lambda: membership_finding(target, self.level, self.generator), lambda failure: failure
        )
        whose = {} if target.spec.clients else {"client": None}  # all sites share the model
        if "false_positive_rate" in result and target.claims and whose:
            costliest = target.at(int(np.argmax(target.claims)))
            result |= _bounds(costliest, result["false_positive_rate"])
        results = [result | whose]
        if 0 < len(target.unlabelled) < len(target.sites):
            results += [
                untested(NO_LABELS) | {"client": target.at(n).name} for n in target.unlabelled
            ]
        views = ({"participant": one} for one in results)
        return [f for one in views for f in labelled(target, "membership", membership.MEASURE, one)]

    def canaries(self, target: AuditedRun) -> list[Finding]:
        trainer, by_person = target.trainer, target.rows.people is not None
        bound = canary.canary_finding(
            target.plans[target.client] if target.plans else None,
            target.epsilon,
            level=self.level,
            generator=self.generator,
            device=trainer.device,
            force_opacus=isinstance(trainer.clipper, OpacusClipper),
            rows_each=canary.ROWS_OF_A_PERSON if by_person else 1,
            by_person=by_person,
            sites=len(target.sites),
        )
        layers = attempted(
            lambda: layer_canary.layer_canary_finding(target, self.generator),
            lambda failure: failure,
        )
        view = "colluding" if target.encrypted else "coordinator"
        return [
            *labelled(target, "canary", canary.MEASURE, {view: bound}),
            *labelled(target, "layer-canary", layer_canary.MEASURE, {view: layers}),
        ]

    def _find_members(self) -> list[BySum]:
        results = []
        for site, views in enumerate(self.rounds.evidence()):
            judged = {summed: judge(*arms, self.level) for summed, arms in views.items()}
            for one in judged.values():
                one |= _bounds(self.target.at(site), one["false_positive_rate"])
            results.append(
                judged or {False: untested("The site has too few rows to leave any out.")}
            )
        return results

    def _by_site(self, attack: str, measure: str, results: list[BySum]) -> list[list[Finding]]:
        sites = map(self.target.at, range(len(results)))
        return [
            labelled(site, attack, measure, by_view(site, result))
            for site, result in zip(sites, results, strict=True)
        ]


def _bounds(target: AuditedRun, rate: float) -> Finding:
    """What (ε, δ) allows any attacker: true positives at this rate of false ones, and AUC."""
    if target.epsilon is None:
        return {"true_positive_bound": None, "score_bound": None}
    odds, delta = math.exp(min(target.epsilon, 50)), target.plans[target.client].delta
    return {
        "true_positive_bound": min(odds * rate + delta, 1 - (1 - rate - delta) / odds),
        "score_bound": 1 - (1 - delta) ** 2 / (1 + odds),  # the area under that bound
    }
