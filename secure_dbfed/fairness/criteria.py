"""The fairness targets and the cut-offs that a user can ask for."""

from typing import Literal, NamedTuple, get_args

from secure_dbfed.errors import InputError, suggestion

Criterion = Literal["demographic-parity", "equal-opportunity", "equalized-odds"]
CRITERIA: tuple[Criterion, ...] = get_args(Criterion)
DEFAULT_GAP = 0.02

# Which of `Margins.rates` each criterion compares between the groups.
SELECTION, TRUE_POSITIVE, FALSE_POSITIVE = range(3)
_RATES = {
    "demographic-parity": (SELECTION,),
    "equal-opportunity": (TRUE_POSITIVE,),
    "equalized-odds": (TRUE_POSITIVE, FALSE_POSITIVE),
}


def metric_of(criterion: str) -> str:
    return criterion.replace("-", "_") + "_gap"


class Aim(NamedTuple):
    """What a cut-off is to select: this share of all rows, or of the positive ones."""

    figure: Literal["share", "recall"]
    value: float


class Target(NamedTuple):
    criterion: Criterion
    max_gap: float = DEFAULT_GAP

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, _, gap = text.partition(":")
        if name not in CRITERIA:
            raise InputError(f"{name!r} is no fairness criterion. {suggestion(name, CRITERIA)}")
        try:
            if 0 <= (max_gap := float(gap or DEFAULT_GAP)) < 1:
                return cls(name, max_gap)
        except ValueError:
            pass
        raise InputError(f"The gap in {text!r} must be from 0 to below 1, as in {name}:0.02.")

    def __str__(self) -> str:
        return f"{self.criterion}:{float(self.max_gap)!r}"

    @property
    def rates(self) -> list[int]:
        return list(_RATES[self.criterion])
