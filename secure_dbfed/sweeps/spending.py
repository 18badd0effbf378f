"""What all the trainings of a sweep have spent together, finished or not, by their ledgers."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from secure_dbfed.core.composition import compose
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.sharing import colluders_assumed
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError, listing
from secure_dbfed.results.privacy import (
    EXACT_TESTS,
    EXACT_VALIDATION,
    always_not_covered,
    epsilon_alone,
)
from secure_dbfed.runs.budget import lifetime_of
from secure_dbfed.store.report import ClientPrivacy
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import Training
from secure_dbfed.sweeps.report.sections import SweepPrivacy
from secure_dbfed.sweeps.trainings import may_have_spent


def composed_privacy(
    sweep: SweepFolder, trainings: Sequence[Training], dataset: Dataset
) -> tuple[SweepPrivacy | None, str | None]:
    """The report's privacy section, or else None and the reason why there is no guarantee."""
    begun = [training for training in trainings if may_have_spent(sweep, training)]
    if not begun:
        return None, "No training began."
    if exposed := sum(training.config.dp_epsilon is None for training in begun):
        return None, (
            f"{exposed} of its {len(begun)} trainings had no differential privacy, and what they "
            "sent or saved can reveal training rows. A run's own ε speaks for that run alone."
        )
    ledgers: dict[str, list[Ledger]] = {name: [] for name in dataset.clients}
    unreadable = []
    for training in begun:
        try:
            for index, own in enumerate(ledgers.values()):
                # The one ledger of a pooled training covers every client's rows.
                place = 0 if training.config.pools_rows else index
                own.append(Ledger(sweep.run(training.name).ledger(place)))
        except InputError:
            unreadable.append(training.name)
    if unreadable:
        return None, (
            f"The ledgers of {listing(unreadable)} are missing or damaged, so nobody can tell "
            "what was spent. Restore them, and resume the sweep."
        )
    lifetime = lifetime_of(begun[0].config, dataset)
    delta = min(ledger.plan.delta for own in ledgers.values() for ledger in own)
    # Whole plans: a training may stop for a reason that depends on the rows, such as divergence.
    composed = {
        name: compose([release for ledger in own for release in ledger.plan.releases], delta)
        for name, own in ledgers.items()
    }
    releases = [one.releases for one in composed.values()]
    further: dict[str, Any] = {"noise": "own"}
    if colluders := colluders_assumed(chain(*releases)):
        each = dict.fromkeys(map(tuple, releases))
        further = {"noise": "shared", "colluding_sites": colluders}
        further["epsilon_alone"] = max(epsilon_alone(own, len(ledgers), delta) for own in each)
    if lifetime:
        further["lifetime"] = lifetime.balance()
    unit = unit_of(dataset.by_person)
    privacy = SweepPrivacy(
        epsilon=max(one.epsilon for one in composed.values()),
        delta=delta,
        unit=unit,
        accountant=" and ".join(sorted({one.accountant for one in composed.values()})),
        trainings=len(begun),
        not_covered=[
            *dataset.notices.not_covered,
            EXACT_TESTS,
            EXACT_VALIDATION,
            *always_not_covered(unit),
        ],
        schema_drafted=dataset.has_drafted_schema,
        clients=[
            ClientPrivacy(name=name, epsilon=one.epsilon, releases=tuple(one.releases))
            for name, one in composed.items()
        ],
        **further,
    )
    return privacy, None
