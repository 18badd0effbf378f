"""The findings about one site's updates, by the attacks that replay them many times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np

from secure_dbfed.attacks import group_trials, membership, tampering
from secure_dbfed.attacks.group_trials import GroupTrials
from secure_dbfed.attacks.page import Display
from secure_dbfed.attacks.reconstruction_trials import (
    InformedTrials,
    ReconstructionTrials,
    space_of,
)
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import (
    NO_UPDATE,
    BySum,
    Evidence,
    Finding,
    attempted,
    by_view,
    judge,
    labelled,
    not_applicable,
    untested,
)
from secure_dbfed.models.spec import Weights
from secure_dbfed.report.audit.findings import SCENARIOS
from secure_dbfed.report.blocks import Block

Case = tuple[str, str, int | None]  # attack, scenario and round

_MOST_SUMMED_STEPS, _FEWEST_SUMMED_STEPS, _MOST_SLOW_ROUNDS = 12, 5, 3  # in a trial over the rounds
_ROWS_IN_A_TRIAL = 12_000
_SMALL_BATCH = 32  # no more rows are guessed
_NO_GROUPS = "The run has no sensitive groups."
_NO_REPLAY = "It replays one site alone, which an adaptation does not allow."


def cases_of(target: AuditedRun, *, worst_cases: bool) -> list[Case]:
    """The `worst_cases` depend on the network and its defences, so one site is enough for them."""
    rounds: list[int | None] = [*target.starts] or [None]
    scenarios = SCENARIOS if worst_cases else ["as-trained"]
    cases: list[Case] = [*product(("group-inference", "reconstruction"), scenarios, rounds)]
    cases.append(("group-mix-over-rounds", "as-trained", None))
    if worst_cases:
        cases += product(["membership"], ["single-batch"], rounds)
        cases.append(("trap-weights", "single-batch", None))
    return cases


@dataclass
class UpdateAudit:
    target: AuditedRun
    batch_size: int
    level: float
    generator: np.random.Generator
    starts: Mapping[int, Weights]  # of every round of a rerun
    displays: list[Display] = field(default_factory=list)
    _group_trials: dict[tuple[int | None, bool], GroupTrials] = field(default_factory=dict)

    def findings(self, attack: str, scenario: str, round_: int | None) -> list[Finding]:
        target, likeness = self.target, space_of(self.target).measure
        if target.spec.adaptation:
            result = (
                not_applicable(_NO_GROUPS)
                if "group" in attack and len(target.spec.groups) < 2
                else untested(_NO_REPLAY)
            )
            return labelled(
                target, attack, "not measured", by_view(target, {False: result}), scenario, round_
            )
        if attack == "trap-weights":
            views = attempted(
                lambda: tampering.trap_findings(target, self.level, self.generator),
                lambda failure: {"coordinator": failure},
            )
            return labelled(target, attack, likeness, views, scenario)
        attacks: dict[str, tuple[Callable[..., BySum], str]] = {
            "group-inference": (self._infer_groups, group_trials.MEASURE),
            "group-mix-over-rounds": (self._infer_mix_over_rounds, group_trials.MEASURE),
            "reconstruction": (self._reconstruct, likeness),
            "membership": (self._find_known_row, membership.MEASURE),
        }
        run, measure = attacks[attack]
        size = self.batch_size if scenario == "single-batch" else None
        if target.sends_nothing:
            results = {False: not_applicable(NO_UPDATE)}
        elif "group" in attack and (target.rows.groups < 0).all():
            results = {False: not_applicable(group_trials.HOLDS_NO_GROUPS)}
        else:
            replay = target.replay(round_) if round_ else target.replay(1, target.first)
            replay = replay.single_batch(size) if size else replay
            results = attempted(lambda: run(replay, size), lambda failure: {False: failure})
        return labelled(target, attack, measure, by_view(target, results), scenario, round_)

    def _infer_mix_over_rounds(self, first: Replay, size: None) -> BySum:
        """From the first round to the last. Of many, the later ones are thinned out."""
        if not self.starts:
            return {False: untested("The run could not be repeated.")}
        trainer, starts = first.trainer, sorted({**self.starts, **self.target.starts}.items())
        is_quick = trainer.schedule.is_summed and not self.target.is_convolutional
        steps = _ROWS_IN_A_TRIAL // self.target.rows_in_an_update(self.target.client)
        steps = min(max(steps, _FEWEST_SUMMED_STEPS), _MOST_SUMMED_STEPS)
        most = steps if is_quick else _MOST_SLOW_ROUNDS
        if len(starts) > most:
            places = np.unique(np.geomspace(1, len(starts), most).round().astype(int) - 1)
            starts = [starts[place] for place in places]
        later = [self.target.replay(*one) for one in starts[1:]]

        def run(trials: GroupTrials, replay: Replay, level: float) -> dict[bool, Evidence]:
            rest = later
            if first.plans and not replay.plans:
                # A control that works on the first round and the last needs no others.
                rest = [one.undefended() for one in later]
                control = trials.run(replay, level, later=rest[-1:])
                if all(one.p_value <= level for one in control.values()):
                    return control
            return trials.run(replay, level, later=rest)

        details = {"rounds_used": len(starts)}
        return {summed: one | details for summed, one in self._groups(run, first, None).items()}

    def _infer_groups(self, replay: Replay, size: int | None) -> BySum:
        results, plain = self._groups(GroupTrials.run, replay, size), None
        uninformed = {summed: one for summed, one in results.items() if not one.get("informed")}
        if uninformed and (replay.spec.slices > 1 or replay.spec.group_outputs):
            plain = self._trials(size, informed=False).run(replay, self.level, plain=True)
        for summed, one in results.items():
            score = plain[summed].score if plain else one["score"]
            one["plain_head_score"] = score if summed in uninformed else None
        return results

    def _groups(
        self, run: Callable[..., dict[bool, Evidence]], replay: Replay, size: int | None
    ) -> BySum:
        """Where an outsider fails even without DP, one who holds the other cells tries."""
        level = self.level / 2
        results = self._judged(partial(run, self._trials(size, informed=False)), replay, level)
        if unsure := [view for view in results if results[view]["verdict"] == "inconclusive"]:
            more = self._judged(partial(run, self._trials(size, informed=True)), replay, level)
            told = (view for view in unsure if more[view]["verdict"] != "inconclusive")
            results |= {view: more[view] | {"informed": True} for view in told}
        return results

    def _trials(self, size: int | None, *, informed: bool) -> GroupTrials:
        if (key := (size, informed)) not in self._group_trials:
            trials = GroupTrials(self.target, size, self.generator, informed=informed)
            self._group_trials[key] = trials
        return self._group_trials[key]

    def _find_known_row(self, replay: Replay, size: int) -> BySum:
        trials = membership.KnownRowTrials(self.target, replay, size, self.generator)
        return self._judged(trials.run, replay, self.level)

    def _judged(
        self, run: Callable[[Replay, float], dict[bool, Evidence]], replay: Replay, level: float
    ) -> BySum:
        found = run(replay, level)
        control = run(replay.undefended(), level) if replay.plans else found
        return {summed: judge(found[summed], control[summed], level) for summed in found}

    def _reconstruct(self, replay: Replay, size: int | None) -> BySum:
        target, level = self.target, self.level
        sizes = dict.fromkeys(range(len(target.sites)), size) if size else {}
        sent = target.rows_in_an_update(target.client)
        # Only where an update is a sum over its rows can the known ones be taken out of it.
        can_subtract = not size and replay.trainer.schedule.is_summed and not target.has_batch_norm
        views, results = (False, True)[: 1 + bool(target.bystanders)], {}
        shown: dict[bool, list[Block]] = {}
        if not (can_subtract and replay.plans):  # under DP, the stronger attacker stands for both
            level, batch = level / (1 + can_subtract), replay
            if not (size or replay.plans) and sent <= min(_SMALL_BATCH, len(target.rows) // 2):
                sizes = {site: target.rows_in_an_update(site) for site in range(len(target.sites))}
                batch = replay.single_batch(max(sizes.values()))
            trials = ReconstructionTrials(target, sizes, level, self.generator)
            for summed in views:
                control, arms = trials.run(batch.undefended(), summed=summed)
                found, more = trials.run(batch, summed=summed) if batch.plans else (control, [])
                results[summed], shown[summed] = judge(found, control, level), arms + more
        unharmed = [view for view in views if results.get(view, {}).get("verdict") != "leak"]
        if can_subtract and unharmed:
            informed = InformedTrials(target, level, self.generator)
            # Without noise the other sites' rows cancel, so a sum shows the same.
            control, arms = informed.run(replay.undefended(), summed=False)
            for summed in unharmed:
                found, more = informed.run(replay, summed=summed) if replay.plans else (control, [])
                results[summed] = judge(found, control, level) | {"informed": True}
                shown[summed] = arms + more
        where = target.name, replay.round, "single-batch" if size else "as-trained"
        self.displays += [Display(*where, summed, blocks) for summed, blocks in shown.items()]
        return results
