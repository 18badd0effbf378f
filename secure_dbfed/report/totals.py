"""Sentences on what several runs have spent together."""

from secure_dbfed.report.wording import Report, colluders_text, delta_text, epsilon_text

_HELD_OUT = "That does not cover the exact figures of any run's test or validation rows."


def total_text(total: Report) -> str:
    runs = f"{total['runs']} training{'s' * (total['runs'] != 1)}"
    if total["epsilon"] is None:
        return f"no ε covers the {runs} together, since {total['no_guarantee']}."
    return (
        f"the total over {runs} is ε = {epsilon_text(total['epsilon'])}, δ = "
        f"{delta_text(total['delta'])}{colluders_text(total)}. If one was planned after seeing "
        "another, take the plain sum, "
        f"ε = {epsilon_text(total['epsilon_sum'])} and δ = {delta_text(total['delta_sum'])}. "
        f"{_HELD_OUT}"
    )


def across_runs(privacy: Report | None) -> list[str]:
    """For a run with earlier weights or a budget file."""
    lines = []
    if privacy and privacy.get("total"):
        lines.append(
            f"With the runs that its first weights came from, {total_text(privacy['total'])}"
        )
    if privacy and (lifetime := privacy.get("lifetime")):
        runs = f"{lifetime['runs']} run{'s count' if lifetime['runs'] != 1 else ' counts'}"
        lines.append(
            f"In the budget file, {runs} as ε = {epsilon_text(lifetime['counted_epsilon'])} of "
            f"{lifetime['epsilon']:g}{colluders_text(lifetime)}, by a more cautious accountant "
            f"than one run's. {_HELD_OUT}"
        )
    return lines
