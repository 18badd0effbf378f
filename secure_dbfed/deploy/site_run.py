"""One site's run folder and lifetime budget, around the session that takes part in the sums."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from secure_dbfed.adaptation.results import write_adaptation
from secure_dbfed.aggregation.base import Payload
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.handshake import Handshake
from secure_dbfed.deploy.messages import FinalMetrics, Finish, PassOn, Readiness, Spending
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.deploy.terms import differences, shared_settings
from secure_dbfed.errors import BudgetError, listing
from secure_dbfed.federation.handover import Handover
from secure_dbfed.federation.messages import Begin, RefusedError, RemainingSums, Turn
from secure_dbfed.results.outcome import OneSite
from secure_dbfed.results.privacy import client_entry
from secure_dbfed.results.writing import write_results
from secure_dbfed.runs import assembly, budget
from secure_dbfed.runs.setup import first_spec, open_ledgers, require_same_data, set_up
from secure_dbfed.runs.sites import Federated, LocalSites
from secure_dbfed.storage import to_json
from secure_dbfed.store.checksums import note_results
from secure_dbfed.store.membership import Membership, membership_of
from secure_dbfed.store.report import ClientPrivacy

_METRICS = ("accuracy", "fairness", "intervals")
_HANDOVER = "handover"


class SiteRun:
    def __init__(
        self,
        site_settings: SiteSettings,
        run: str,
        config: TrainConfig,
        dataset: Dataset,
        federated: Federated,
        handshake: Handshake | None,
        tell: Callable[[Event], None],
    ) -> None:
        self._site_settings, self._run, self._tell = site_settings, run, tell
        self._folder, self._lifetime = site_settings.folder(run), site_settings.policy.lifetime
        if self._lifetime:
            self._lifetime.unit = unit_of(dataset.by_person)
        self._resumed = self._folder.manifest.exists()
        spec = assembly.spec_of(config, dataset, federated.rows)
        if self._resumed:
            self._require_same_run(config, dataset, federated)
            spec = first_spec(self._folder, self._folder.read_manifest())
        self._local = LocalSites(config, dataset, spec, None, federated)
        self._session, self._name = self._local.session, site_settings.site
        self._handshake, self._lock = handshake, ExitStack()
        self._plans: list[PrivacyPlan] = []
        self._saved: int | None = None  # a round that other sites may not have saved yet

    def close(self) -> None:
        self._session.close()
        self._lock.close()

    def prepare(self) -> Readiness:
        """Nothing is written or charged yet: another site may still refuse."""
        local, folder, state = self._local, self._folder, self._session.state
        if self._resumed:
            self._lock.enter_context(folder.locked())
            local.attach(folder, open_ledgers(folder, local.config, local.dataset))
            self._plans = [ledger.plan for ledger in self._session.ledgers]
        else:
            folder.require_unused()
            self._plans = self._plans_of([self._name])
        self._pay_lifetime(for_real=False)
        return Readiness(
            settings=shared_settings(local.config),
            model=state.spec.model_dump(mode="json", exclude={"images"})
            | {"--person": local.dataset.by_person}
            | {
                "the shared noise": [
                    p.model_dump(mode="json")["releases"] for p in self._plans if p.colluding_sites
                ]
            },
            first_weights=[np.abs(w).sum(dtype=np.float64) for w in state.weights.values()],
            progress=self._session.progress()[self._name],
            rows=local.site_rows,
        )

    def deal(self, request: PassOn) -> Payload:
        if not (self._handshake or self._session.attendance.may_lose_sites):
            raise RefusedError("No site can be behind in this run, so none passes on its model.")
        content = self._session.handover(request.after_round).to_bytes()
        if self._handshake:
            return self._handshake.deal(content)
        return {_HANDOVER: np.frombuffer(content, np.uint8)}

    def begin(self, request: Begin, dealt: Payload) -> RemainingSums:
        session, keyring = self._session, None
        content = dealt[_HANDOVER].tobytes() if _HANDOVER in dealt else None
        if self._handshake:
            keyring, content = self._handshake.accept(dealt)
        if session.checkpoints is None:
            self._create()
        self._pay_lifetime(for_real=True)
        if self._handshake and keyring:
            self._note_keys(self._handshake)
            self._local.encrypt_with(keyring)
        remaining = session.begin(request, Handover.from_bytes(content) if content else None)
        path = str(self._folder.path)
        if absent := session.attendance.absent:
            self._tell(Event(kind="note", text=f"Going on without {listing(absent)}."))
        self._tell(
            Event(kind="began", text=path, round=request.after_round, rounds=remaining.rounds)
        )
        return remaining

    def take(self, turn: Turn, payload: Payload) -> Payload:
        if self._saved is not None:  # the coordinator goes on only once every site has saved
            self._tell(Event(kind="round", round=self._saved, rounds=self._session.rounds))
        (reply,) = self._session.ask(turn, payload)
        is_saved = self._session.is_between_blocks and turn.round <= self._session.rounds
        self._saved = turn.round if is_saved else None
        return reply

    def spending(self) -> Spending:
        ledgers = self._session.ledgers
        return Spending(**client_entry(ledgers[0]).content() if ledgers else {"name": self._name})

    def finish(self, request: Finish) -> FinalMetrics:
        if not self._session.is_complete and not self._folder.is_finished:
            raise RefusedError("The coordinator ended the run before its last sum.")
        if [one.name for one in request.spending] != list(self._session.state.site_rows):
            raise RefusedError("The coordinator changed the list of sites.")
        if not self._folder.is_finished:
            write = write_adaptation if self._local.config.adapts else write_results
            write(self._folder, self._local.outcome(self._lifetime, self._one_site(request)))
            note_results(self._folder)
        self._tell(Event(kind="finished", text=str(self._folder.path)))
        # In an adaptation, the figures are exact ones of this site's rows, and stay here.
        if self._local.config.encrypt or self._local.config.adapts:
            return FinalMetrics(metrics=None)
        report = self._folder.read_report()
        return FinalMetrics(metrics={name: report[name] for name in _METRICS})

    def _one_site(self, request: Finish) -> OneSite:
        spending = [ClientPrivacy(**dict(one)) for one in request.spending if self._plans]
        # A site that has left stated nothing, and can have spent no more than its plan.
        absent = self._session.attendance.absent
        for name, plan in zip(absent, self._plans_of(absent), strict=False):
            spending.append(ClientPrivacy(name=name, epsilon=plan.epsilon, releases=plan.releases))
        return OneSite(self._run, self._name, self._session.absences, spending)

    def _plans_of(self, names: Sequence[str]) -> list[PrivacyPlan]:
        return assembly.plans_of(
            self._local.config,
            self._local.site_rows,
            names,
            len(self._session.state.spec.classes),
            may_lose_sites=self._session.attendance.may_lose_sites,
        )

    def _note_keys(self, handshake: Handshake) -> None:
        attendance = self._session.attendance
        if not attendance.sent.keys and self._session.progress()[self._name].has_sent:
            attendance.note_keys("unmasked")  # by a release that had none, for all that is known
        attendance.note_keys(handshake.keys)

    def _create(self) -> None:
        folder = self._folder
        self._lock.enter_context(folder.locked())
        membership = Membership(
            run=self._run,
            site=self._name,
            rows=self._local.site_rows,
            lifetime_entry=secrets.token_hex(8) if self._lifetime else None,
        )
        further = {folder.membership: to_json(membership.model_dump())}
        set_up(folder, self._local, self._plans, data_in_python=False, further=further)

    def _pay_lifetime(self, *, for_real: bool) -> None:
        """The entry is named by the folder, not by the coordinator, so a new folder pays anew."""
        if self._lifetime is None:
            return
        member = membership_of(self._folder)
        entry = member and (member.lifetime_entry or str(self._folder.path))
        has_spent = bool(member and member.lifetime_entry and self._has_charges())
        try:
            if entry and (for_real or has_spent):
                budget.pay(
                    self._lifetime,
                    self._folder,
                    entry,
                    self._plans,
                    name=self._run,
                    has_spent=has_spent,
                )
            elif not (entry and self._lifetime.holds(entry)):
                budget.require_room(self._lifetime, [self._plans])
        except BudgetError as error:
            raise RefusedError(str(error)) from error

    def _has_charges(self) -> bool:
        path = self._folder.ledger(0)
        return path.exists() and bool(Ledger(path).charges())

    def _require_same_run(
        self, config: TrainConfig, dataset: Dataset, federated: Federated
    ) -> None:
        folder, manifest = self._folder, self._folder.read_manifest()
        member = membership_of(folder)
        if member is None or (member.run, member.site) != (self._run, self._site_settings.site):
            raise RefusedError(
                "The site's --out holds another run, which is never overwritten. Join with a new "
                "--out, or serve that other run again."
            )
        changed = differences(member.rows, federated.rows)
        if changed or list(member.rows) != list(federated.rows):
            raise RefusedError(
                f"The sites or their rows have changed since the run began: {listing(changed)}. "
                "Restore them, or start a new run."
            )
        before = shared_settings(TrainConfig(**manifest.settings))
        if changed := differences(before, shared_settings(config)):
            raise RefusedError(
                f"A resumed run keeps its plan, but this changes {listing(changed)}."
            )
        require_same_data(folder, manifest, dataset)
        dataset.notices.warnings[:] = manifest.warnings
