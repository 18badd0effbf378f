"""From scores to a verdict for each party. A score counts only against its decoys."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.errors import InputError

T = TypeVar("T")
Finding = dict[str, Any]

SIGNIFICANCE = 0.01  # for a whole audit, whose findings share it
_FEWEST_DECOYS = 200  # for a steady null score

CONTROL_FAILED = "The attack is too weak here to show anything: it fails even without DP."
NO_LABELS = "The attack needs labels, so it was not tried on the rows of a target."
NO_UPDATE = "A local or pooled run sends no update."
BySum = dict[bool, Finding]  # by whether the update is seen within a sum

_CIPHERTEXT = (
    "The coordinator sees only ciphertext, and a failed attack on that would show nothing. "
    "Its view rests on the encryption and on who holds the key."
)


@dataclass(frozen=True)
class Evidence:
    score: float
    null_score: float  # of the same attack, when the update came from other rows
    p_value: float
    details: dict[str, Any] = field(default_factory=dict)


def rank_test(score: float, decoy_score: Callable[[], float], level: float) -> Evidence:
    """How often a decoy does as well. It is exact if the truth was drawn as the decoys are.

    It draws enough decoys to reach `level`, and stops once that is out of reach.
    """
    if not math.isfinite(score):
        raise ArithmeticError("An attack's score is not a number.")
    most = max(_FEWEST_DECOYS, math.ceil(3 / level))
    total, drawn, as_good = 0.0, 0, 0
    while drawn < most and (drawn < _FEWEST_DECOYS or 1 + as_good <= level * (1 + most)):
        decoy = decoy_score()
        total, drawn = total + decoy, drawn + 1
        as_good += not decoy < score - 1e-9  # a tie counts against the attack
    return Evidence(score, total / drawn, (1 + as_good) / (1 + drawn))


def pairing_test(scores: np.ndarray, level: float, generator: np.random.Generator) -> Evidence:
    """`scores[i, j]` rates the guess from update i against the rows behind update j.

    Each trial's update is thus a decoy for all the others.
    """
    trials = np.arange(len(scores))

    def decoys() -> Iterator[float]:
        while True:
            orders = generator.permuted(np.tile(trials, (_FEWEST_DECOYS, 1)), axis=1)
            yield from scores[orders, trials].mean(1).tolist()

    return rank_test(float(scores.diagonal().mean()), decoys().__next__, level)


def judge(found: Evidence, control: Evidence, level: float) -> Finding:
    """The fields of a finding. `control` is the same attack on the undefended update."""
    verdict, reason = "inconclusive", CONTROL_FAILED
    if found.p_value <= level:
        verdict, reason = "leak", ""
    elif control.p_value <= level:
        verdict, reason = "no-leak-found", ""
    return {
        "level": level,
        "score": found.score,
        "null_score": found.null_score,
        "control_score": control.score,
        "verdict": verdict,
        "reason": reason or None,
        "p_value": found.p_value,
        "control_p_value": control.p_value,
        "control_null_score": control.null_score,
        **found.details,
    }


def untested(reason: str) -> Finding:
    scores = dict.fromkeys(["score", "null_score", "control_score"])
    return scores | {"verdict": "inconclusive", "reason": reason}


def not_applicable(reason: str) -> Finding:
    """The run does not have what the attack aims at. One that merely cannot run is `untested`."""
    return untested(reason) | {"verdict": "not-applicable"}


def attempted(attack: Callable[[], T], failed: Callable[[Finding], T]) -> T:
    """An attack that cannot run gives no clean bill, and does not end the audit."""
    try:
        return attack()
    except (CannotAttackError, InputError, ArithmeticError) as error:
        return failed(untested(f"The attack could not run. {error}"))


def by_view(target: AuditedRun, results: BySum) -> dict[str, Finding]:
    """A party that sees just what an earlier one sees names that one under `same_as`."""
    # Of two sites, each finds the other's update by taking its own from the sum.
    alone, summed = results[False], results.get(True, results[False])
    seen = {"coordinator": alone, "participant": summed, "colluding": alone}
    if len(target.sites) == 1:
        seen["participant"] = (
            untested("No other participant's rows are here to sum with.")
            if target.is_one_of_many
            else not_applicable("The run has only one site.")
        )
    if target.masked:  # without other sites' rows, it is one upload with all of the noise
        seen["colluding"] = summed
    if target.encrypted:
        control = {"control_score": alone["control_score"]}
        seen["coordinator"] = not_applicable(_CIPHERTEXT) | control
    views = {}
    for view, result in seen.items():
        first = next(other for other in seen if seen[other] is result)
        views[view] = result | {"same_as": None if first == view else first}
    return views


def labelled(
    target: AuditedRun,
    attack: str,
    measure: str,
    views: dict[str, Finding],
    scenario: str = "as-trained",
    round_: int | None = None,
) -> list[Finding]:
    where = {"client": target.name, "scenario": scenario, "round": round_, "measure": measure}
    return [
        {"attack": attack, "view": view, **where, "same_as": None, **result}
        for view, result in views.items()
    ]
