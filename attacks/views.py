"""From an attack on one update and on a sum, to a finding for each party that could make it."""

from typing import Any

from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import not_applicable, untested

Finding = dict[str, Any]
BySum = dict[bool, Finding]  # by whether the update is seen within a sum

_CIPHERTEXT = (
    "The coordinator sees only ciphertext, and a failed attack on that would show nothing. "
    "Its view rests on the encryption and on who holds the key."
)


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
