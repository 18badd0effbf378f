"""When a run pays its lifetime budget, and how much."""

from collections.abc import Sequence
from typing import Any

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import SCHEMA, before_training
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError
from secure_dbfed.federation.stage import Stage
from secure_dbfed.runs import budget
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.membership import membership_of
from secure_dbfed.store.report import Training


class Payment:
    """A run pays before it sends anything, and a resumed run pays once.

    A stage whose releases all come `before_training` may stop the run, as the site checks do. If
    `stages` has one, only that part of the plans is paid at first, and the rest before any other
    stage's sum. Any `earlier` runs that the lifetime ledger lacks are paid along with it.
    """

    def __init__(
        self,
        lifetime: LifetimeLedger,
        folder: RunFolder,
        dataset: Dataset,
        plans: Sequence[PrivacyPlan],
        earlier: Sequence[Training],
        stages: Sequence[Stage[Any]],
        *,
        at_site: bool,
    ) -> None:
        self._lifetime, self._folder, self._earlier = lifetime, folder, earlier
        has_drafted = bool(dataset.survey.schema_noise)
        # A site pays before it sends its draft.
        self._plans = [*map(_without_survey, plans)] if at_site and has_drafted else plans
        draft = dataset.agreed.private_draft if dataset.agreed and has_drafted else None
        self._draft_id = draft.id if draft else None
        early = {one.what for plan in plans for one in before_training(plan.releases)}
        self._early_sums = {  # empty once the whole is due
            exchange.name
            for stage in stages
            if stage.side_releases and all(one.what in early for one in stage.side_releases)
            for exchange in stage.opening()
        }

    def require_room(self, ledgers: Sequence[Ledger] | None) -> None:
        """Before an attempt begins. A new run has no `ledgers` yet."""
        if ledgers is not None and self._has_spent(ledgers):
            self._charge(ledgers)
        elif ledgers is None or not self._lifetime.holds(self._entry()[0]):
            budget.require_room(self._lifetime, [self._plans], self._earlier)

    def pay(self, ledgers: Sequence[Ledger]) -> None:
        """As it begins, once the folder is set up."""
        self._charge(ledgers)
        if self._draft_id:  # a description has paid for its schema, so later runs find it paid
            self._lifetime.charge(f"schema {self._draft_id}", self._entry()[1], ())

    def pay_for(self, exchange: str, ledgers: Sequence[Ledger]) -> None:
        """Before each sum."""
        if self._early_sums and exchange not in self._early_sums:
            self._early_sums = set()
            self.pay(ledgers)

    def _charge(self, ledgers: Sequence[Ledger]) -> None:
        lifetime, (entry, name) = self._lifetime, self._entry()
        if self._has_spent(ledgers) and not lifetime.holds(entry):
            raise InputError(
                f"The lifetime ledger {lifetime.path} lacks the run in {self._folder.path}, "
                "so it understates what was spent. Restore its newest copy."
            )
        for one in () if lifetime.holds(entry) else self._earlier:
            lifetime.charge(one.id, one.name, lifetime.costliest(one.releases))
        planned = budget.releases_of(self._plans)
        charged = map(before_training, planned) if self._early_sums else planned
        lifetime.charge(entry, name, lifetime.costliest(charged))

    def _entry(self) -> tuple[str, str]:
        """Its key and the run's name. The key is the folder's own, so a new folder pays anew."""
        folder, member = self._folder, membership_of(self._folder)
        key = member.lifetime_entry if member else folder.read_manifest().id
        return key or str(folder.path), member.run if member else folder.path.name

    def _has_spent(self, ledgers: Sequence[Ledger]) -> bool:
        """A site may have got its lifetime budget only after the run began."""
        member = membership_of(self._folder)
        return bool(not member or member.lifetime_entry) and any(one.charges() for one in ledgers)


def _without_survey(plan: PrivacyPlan) -> PrivacyPlan:
    releases = tuple(release for release in plan.releases if release.what != SCHEMA)
    return plan.model_copy(update={"releases": releases, "extra_epsilon": 0, "extra_delta": 0})
