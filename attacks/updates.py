"""The findings about a round's messages: each attack, from all three views."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from secure_dbfed.attacks import group_trials, membership
from secure_dbfed.attacks.exhibits import Exhibit
from secure_dbfed.attacks.known_row import KnownRowTrials
from secure_dbfed.attacks.reconstruction import scoring
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.reconstruction_trials import ReconstructionTrials, space_of
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import judge, untested
from secure_dbfed.errors import InputError
from secure_dbfed.reporting.audit import VIEWS

Finding = dict[str, Any]
BySum = dict[bool, Finding]  # by whether the update is seen within a sum

_CIPHERTEXT = (
    "The coordinator sees only ciphertext, and a failed attack on that would show nothing. "
    "Its view rests on the encryption and on who holds the key."
)


@dataclass(frozen=True)
class Display:
    """The exhibits of one reconstruction finding, by arm."""

    round: int
    scenario: str
    summed: bool
    arms: dict[str, Exhibit]


@dataclass
class UpdateAudit:
    target: AuditedRun
    batch_size: int
    level: float
    generator: np.random.Generator
    displays: list[Display] = field(default_factory=list)

    def findings(self, attack: str, scenario: str, round_: int | None) -> list[Finding]:
        target = self.target
        attacks: dict[str, tuple[Callable[..., BySum], str]] = {
            "group-inference": (self._infer_groups, group_trials.MEASURE),
            "reconstruction": (self._reconstruct, scoring.measure(space_of(target))),
            "membership": (self._find_known_row, membership.MEASURE),
        }
        run, measure = attacks[attack]
        size = self.batch_size if scenario == "single-batch" else None
        if round_ is None:
            results = {False: untested("A local run sends no update.")}
        else:
            replay = target.replay(round_)
            replay = replay.single_batch(size) if size else replay
            try:
                results = run(replay, size)
            except (CannotAttackError, InputError, ArithmeticError) as error:
                results = {False: untested(f"The attack could not run. {error}")}

        # Of two clients, each finds the other's update by taking its own from the sum.
        by_view = dict.fromkeys(VIEWS, results[False])
        by_view["participant"] = results.get(True, results[False])
        if len(target.sites) == 1:
            by_view["participant"] = untested("No other participant's rows are here to sum with.")
        if target.masked:  # without other sites' rows, it is one upload with all of the noise
            by_view["colluding"] = results.get(True, results[False])
        if target.encrypted:
            control = {"control_score": results[False]["control_score"]}
            by_view["coordinator"] = untested(_CIPHERTEXT) | control
        return [
            {"attack": attack, "view": view, "scenario": scenario, "round": round_}
            | {"measure": measure, **result}
            for view, result in by_view.items()
        ]

    def _infer_groups(self, replay: Replay, size: int | None) -> BySum:
        trials = group_trials.GroupTrials(self.target, size, self.generator)
        found = trials.run(replay, self.level)
        control = trials.run(replay.undefended(), self.level) if replay.plans else found
        knows_groups = replay.spec.slices > 1 or replay.spec.group_outputs
        plain = trials.run(replay, self.level, plain=True) if knows_groups else found
        return {
            summed: judge(found[summed], control[summed], self.level)
            | {"plain_head_score": plain[summed].score}
            for summed in found
        }

    def _find_known_row(self, replay: Replay, size: int) -> BySum:
        trials = KnownRowTrials(self.target, replay, size, self.generator)
        found = trials.run(replay, self.level)
        control = trials.run(replay.undefended(), self.level) if replay.plans else found
        return {summed: judge(found[summed], control[summed], self.level) for summed in found}

    def _reconstruct(self, replay: Replay, size: int | None) -> BySum:
        trials = ReconstructionTrials(self.target, size, self.level, self.generator)
        results = {}
        for summed in (False, True)[: 1 + bool(self.target.bystanders)]:
            control, exhibit = trials.run(replay.undefended(), summed=summed)
            found, arms = control, {"Without DP": exhibit}
            if replay.plans:
                found, arms["With the run's DP"] = trials.run(replay, summed=summed)
            results[summed] = judge(found, control, self.level)
            scenario = "single-batch" if size else "as-trained"
            self.displays.append(Display(replay.round, scenario, summed, arms))
        return results
