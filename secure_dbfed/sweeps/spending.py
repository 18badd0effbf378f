"""What all the trainings of a sweep spend together. They were planned before the first began."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from secure_dbfed.core.composition import Composition, compose
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import SCHEMA, Release
from secure_dbfed.core.sharing import alone, colluders_assumed
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError, listing
from secure_dbfed.results.privacy import not_covered
from secure_dbfed.results.totals import drafts_behind, total_of
from secure_dbfed.runs.budget import lifetime_of
from secure_dbfed.runs.plans import held_out_releases
from secure_dbfed.runs.simulation import as_trained, resolved
from secure_dbfed.store import report
from secure_dbfed.store.folder import Part
from secure_dbfed.store.report import ClientPrivacy, PrivacyTotal
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan, Training
from secure_dbfed.sweeps.report.sections import SweepPrivacy
from secure_dbfed.sweeps.trainings import may_have_spent

# One training's plans for each part of the rows: one for each site, or one for all of them.
Plans = Mapping[Part, Sequence[PrivacyPlan]]

_PARTS: tuple[Part, ...] = "training", "test", "validation"


def planned_total(
    plan: SweepPlan, plans: Sequence[Plans], dataset: Dataset, id_: str
) -> PrivacyTotal:
    """For the card of each run, which is written before the later trainings have begun."""
    count = len(plan.trainings)
    if exposed := sum(one.config.dp_epsilon is None for one in plan.trainings):
        reason = f"{exposed} of them had no differential privacy"
        return PrivacyTotal(runs=count, epsilon=None, no_guarantee=reason, sweep=True, id=id_)
    whole = _as_one(_composed(plan, plan.trainings, plans, dataset), id_)
    total = total_of([*drafts_behind(dataset), whole])
    return total.model_copy(update={"sweep": True, "id": id_})


def spent_privacy(
    sweep: SweepFolder, plan: SweepPlan, dataset: Dataset, *, has_test_file: bool
) -> tuple[SweepPrivacy | None, str | None]:
    """By the ledgers: the report's privacy section, or else why there is no guarantee."""
    begun = [training for training in plan.trainings if may_have_spent(sweep, training)]
    if not begun:
        return None, "No training began."
    if exposed := sum(training.config.dp_epsilon is None for training in begun):
        return None, (
            f"{exposed} of its {len(begun)} trainings had no differential privacy, and what they "
            "sent or saved can reveal training rows. A run's own ε speaks for that run alone."
        )
    plans, unreadable = [], []
    for training in begun:
        try:
            plans.append(_stored_plans(sweep, training, dataset))
        except InputError:
            unreadable.append(training.name)
    if unreadable:
        return None, (
            f"The ledgers of {listing(unreadable)} are missing or damaged, so nobody can tell "
            "what was spent. Restore them, and resume the sweep."
        )
    privacy = _composed(plan, begun, plans, dataset)
    privacy.not_covered = not_covered(
        dataset,
        protected=set.intersection(*map(set, plans)),
        is_split=sweep.is_split,
        has_test_file=has_test_file,
    )
    if drafts := drafts_behind(dataset):
        privacy.total = total_of([*drafts, _as_one(privacy, "")])
    if lifetime := lifetime_of(begun[0].config, dataset):
        privacy.lifetime = report.Lifetime.model_validate(lifetime.balance())
    return privacy, None


def _stored_plans(sweep: SweepFolder, training: Training, dataset: Dataset) -> Plans:
    rows, folder = as_trained(training.config, dataset), sweep.run(training.name)
    held_out = held_out_releases(resolved(training.config, rows), rows)
    sites = {part: 1 if part == "validation" else len(rows.clients) for part in _PARTS}
    return {
        part: [Ledger(folder.ledger(site, part)).plan for site in range(sites[part])]
        for part in _PARTS
        if part == "training" or part in held_out
    }


def _composed(
    sweep: SweepPlan, trainings: Sequence[Training], plans: Sequence[Plans], dataset: Dataset
) -> SweepPrivacy:
    """Whole plans count, since a training may stop for a reason that depends on the rows.

    Within one partition a row has one site and one part, so the costliest of those is its ε.
    With --redraw its site changes with the seed, and the partitions' ε and δ are added up.
    """
    partitions: dict[int, list[Plans]] = {}
    for training, own in zip(trainings, plans, strict=True):
        partitions.setdefault(training.config.seed * sweep.redraw, []).append(own)
    survey, sites = dataset.survey, range(len(dataset.clients))
    recounts = (own[0]["training"][0].extra_epsilon - survey.epsilon for own in partitions.values())
    extra = survey.epsilon + sum(recounts)
    delta = min(one.delta for own in plans for one in own["training"])

    @cache
    def composed(releases: tuple[Release, ...]) -> Composition:
        return compose(releases, (delta - survey.delta) / len(partitions))

    def epsilon_at(
        among: Iterable[int], seen: Callable[[Sequence[Release]], Sequence[Release]] = tuple
    ) -> float:
        return extra + sum(
            max(
                composed(tuple(seen(_releases(own, site, part)))).epsilon
                for site in among
                for part in _PARTS
            )
            for own in partitions.values()
        )

    clients, accountants = [], set()
    for site, name in enumerate(dataset.clients):
        trained, tested, aside = each = [composed(_releases(plans, site, p)) for p in _PARTS]
        accountants |= {one.accountant for one in each if one.releases}
        clients.append(
            ClientPrivacy(
                name=name,
                epsilon=epsilon_at([site]) if len(partitions) == 1 else None,
                releases=tuple(trained.releases),
                test_releases=tuple(tested.releases),
                validation_releases=tuple(aside.releases),
            )
        )
    further: dict[str, Any] = {"noise": "own"}
    if colluders := colluders_assumed(one for client in clients for one in client.releases):
        further = {"noise": "shared", "colluding_sites": colluders}
        further["epsilon_alone"] = epsilon_at(sites, lambda own: alone(own, len(sites)))
    return SweepPrivacy(
        epsilon=epsilon_at(sites),
        delta=delta,
        extra_epsilon=extra,
        extra_delta=survey.delta,
        unit=unit_of(dataset.by_person),
        accountant=" and ".join(sorted(accountants)),
        trainings=len(plans),
        not_covered=[],
        schema_drafted=dataset.has_drafted_schema,
        clients=clients,
        **further,
    )


def _releases(plans: Sequence[Plans], site: int, part: Part) -> tuple[Release, ...]:
    """Every training's plan lists the draft of the schema, which was made once."""
    each = (own[part][site % len(own[part])] for own in plans if part in own)
    releases = [release for plan in each for release in plan.releases]
    drafts = {release for release in releases if release.what == SCHEMA}
    return *drafts, *(release for release in releases if release.what != SCHEMA)


def _as_one(privacy: SweepPrivacy, id_: str) -> report.Training:
    return report.Training(
        id=id_,
        name="the sweep",
        runs=privacy.trainings,
        unit=privacy.unit,
        epsilon=privacy.epsilon,
        delta=privacy.delta,
        releases=tuple(client.releases for client in privacy.clients),
    )
