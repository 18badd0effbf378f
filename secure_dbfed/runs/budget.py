"""One budget over many runs on the same rows, for `train`, `sweep` and `join`."""

from collections.abc import Sequence

from secure_dbfed.config.settings import LEAST_EPSILON, TrainConfig
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import Release, with_extras
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import BudgetError, InputError, OverLifetimeError, listing
from secure_dbfed.store.report import Training

LIFETIME_DELTA = 1e-5
_MARGIN = 1.08  # another ε brings other counts and defaults


def lifetime_of(config: TrainConfig, dataset: Dataset) -> LifetimeLedger | None:
    if config.budget is None or config.lifetime_epsilon is None:
        return None
    if not config.budget.parent.is_dir():
        raise InputError(f"The folder of the budget {config.budget} does not exist. Create it.")
    return LifetimeLedger(
        config.budget, config.lifetime_epsilon, LIFETIME_DELTA, unit_of(dataset.by_person)
    )


def require_room(
    lifetime: LifetimeLedger,
    runs: Sequence[Sequence[PrivacyPlan]],
    earlier: Sequence[Training] = (),
) -> None:
    """For all the `runs` together, and any `earlier` ones that the ledger does not hold yet."""
    if others := [one.name for one in earlier if one.unit != lifetime.unit]:
        raise BudgetError(
            f"The first weights or the schema come from {listing(others)}, which had no ε for "
            f"{lifetime.unit}. That would void --budget. Start without them."
        )
    try:
        lifetime.require_room(*due(lifetime, runs, earlier))
    except OverLifetimeError as error:
        raise OverLifetimeError(f"{error} {_what_fits(lifetime, runs, earlier)}") from None


def due(
    lifetime: LifetimeLedger, runs: Sequence[Sequence[PrivacyPlan]], earlier: Sequence[Training]
) -> list[Sequence[Release]]:
    unpaid = [one.releases for one in earlier if not lifetime.holds(one.id)]
    return [*map(lifetime.costliest, [*unpaid, *map(releases_of, runs)])]


def _what_fits(
    lifetime: LifetimeLedger, runs: Sequence[Sequence[PrivacyPlan]], earlier: Sequence[Training]
) -> str:
    """A run's cost falls at least as fast as that of one Gaussian release with the same ε."""
    from secure_dbfed.core.accounting import single_release_noise  # slow to import

    # Any run has a count, for which the ledger keeps a part of its δ aside.
    fixed = [*due(lifetime, [], earlier), with_extras((), 1e-9, 0)]
    before, plans = lifetime.counted_with(*fixed), [own[0] for own in runs]
    costs = [lifetime.counted_with(*fixed, one) - before for one in due(lifetime, runs, ())]
    largest = max(one.epsilon for one in plans)

    def cost(plan: PrivacyPlan, epsilon: float) -> float:
        noises = (single_release_noise(one, plan.delta) for one in (plan.epsilon, epsilon))
        return (next(noises) / next(noises)) ** 2

    lower = (float(f"{largest * 0.96**step:.2g}") for step in range(1, 250))
    for epsilon in (one for one in lower if one >= LEAST_EPSILON):
        each = zip(plans, costs, strict=True)
        total = sum(own * cost(plan, min(epsilon, plan.epsilon)) for plan, own in each)
        if before + _MARGIN * total <= lifetime.epsilon:
            return f"A --dp-epsilon of {epsilon:g} would fit{' for each run' * (len(runs) > 1)}."
    return "No further run fits."


def releases_of(plans: Sequence[PrivacyPlan]) -> list[Sequence[Release]]:
    return [with_extras(one.releases, one.extra_epsilon, one.extra_delta) for one in plans]
