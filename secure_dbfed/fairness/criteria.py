"""The fairness targets and the cut-offs that a user can ask for."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from secure_dbfed.errors import InputError, suggestion

Criterion = Literal["demographic-parity", "equal-opportunity", "equalized-odds"]
CRITERIA: tuple[Criterion, ...] = get_args(Criterion)
DEFAULT_GAP = 0.02

Bound = Literal["max_gap", "min_ratio", "min_group_recall"]
BOUNDS: tuple[Bound, ...] = get_args(Bound)
RATIO, LOWEST_RECALL = "demographic_parity_ratio", "lowest_group_recall"
# The criterion whose rates each floor is about, and its metric.
FLOORS: dict[Bound, tuple[Criterion, str]] = {
    "min_ratio": ("demographic-parity", RATIO),
    "min_group_recall": ("equal-opportunity", LOWEST_RECALL),
}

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
    """The most that a gap may be, or the least for a ratio or a group's recall."""

    criterion: Criterion
    bound: float = DEFAULT_GAP
    setting: Bound = "max_gap"  # that states the bound

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, _, stated = text.partition(":")
        named = {kind.name: kind for kind in KINDS}
        if name not in named:
            raise InputError(f"{name!r} is no fairness criterion. {suggestion(name, list(named))}")
        kind = named[name]
        with suppress(ValueError):
            bound = float(stated or kind.bound)
            if 0 < bound < 1 or (bound == 0 and not kind.is_floor):
                return kind._replace(bound=bound)
        if kind.is_floor:
            raise InputError(f"The bound in {text!r} must lie between 0 and 1, as in {name}:0.8.")
        raise InputError(f"The gap in {text!r} must be from 0 to below 1, as in {name}:0.02.")

    @classmethod
    def stated(cls, criterion: Any, settings: object) -> "Target":
        """From anything that has the settings in `BOUNDS`, of which one at most is given."""
        given = ((getattr(settings, name), name) for name in BOUNDS)
        return cls(criterion, *next((one for one in given if one[0] is not None), ()))

    def __str__(self) -> str:
        return f"{self.name}:{float(self.bound)!r}"

    @property
    def is_floor(self) -> bool:
        return self.setting in FLOORS

    @property
    def name(self) -> str:
        return self.setting.replace("_", "-") if self.is_floor else self.criterion

    @property
    def metric(self) -> str:
        return FLOORS[self.setting][1] if self.is_floor else metric_of(self.criterion)

    @property
    def bounds(self) -> dict[str, float | None]:
        """As settings and reports state them."""
        return dict.fromkeys(BOUNDS) | {self.setting: self.bound}

    def judged(self, classes: int, positive: int) -> list[int]:
        """The classes whose rates it is about."""
        is_of_one = classes == 2 or self.setting == "min_group_recall"
        return [positive] if is_of_one else list(range(classes))

    def excess(self, figure: float) -> float:
        """How far a value of its metric is on the wrong side of the bound."""
        return self.bound - figure if self.is_floor else figure - self.bound

    @property
    def rates(self) -> list[int]:
        return list(_RATES[self.criterion])


# A target for each metric that can have one.
KINDS = (*map(Target, CRITERIA), *(Target(one, 0, name) for name, (one, _) in FLOORS.items()))
