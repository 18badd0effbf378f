"""The life cycle of every run, whether `train` or `join` drives it."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import LOCK, Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.data.examples import Dataset
from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import BudgetError, SecureDbfedError
from secure_dbfed.fairness.findings import FittedRules
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.handover import Handover
from secure_dbfed.federation.journal import HeldOut, Journal, no_checkpoint
from secure_dbfed.federation.messages import (
    NOT_STARTED,
    Begin,
    Progress,
    RefusedError,
    RemainingSums,
    Turn,
)
from secure_dbfed.federation.session import Session
from secure_dbfed.results.outcome import OneSite, Outcome
from secure_dbfed.results.privacy import client_entries
from secure_dbfed.results.totals import drafts_behind
from secure_dbfed.runs.assembly import stages_before
from secure_dbfed.runs.earlier_rules import earlier_rule
from secure_dbfed.runs.encryption import encrypted_aggregation, simulated_keyring
from secure_dbfed.runs.kinds import Kind, kind_of
from secure_dbfed.runs.payment import Payment
from secure_dbfed.runs.plans import held_out_plans, plans_of, plans_of_job
from secure_dbfed.runs.reopening import first_spec, open_held_out, open_ledgers
from secure_dbfed.runs.retraining import EarlierRun
from secure_dbfed.runs.sites import Federated, LocalSites
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.stages.cut_off import PlacingCutOff
from secure_dbfed.stages.evaluation import Evaluation, PrivateEvaluation
from secure_dbfed.stages.proxies import FindingProxies
from secure_dbfed.stages.rule import FittingRule
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.checkpoint import Checkpoint, Checkpoints
from secure_dbfed.store.checksums import note_results
from secure_dbfed.store.folder import Manifest, Part, RunFolder
from secure_dbfed.store.guides import ONE_FOLDER_GUIDE, SHARED_GUIDE, UNPROTECTED_GUIDE
from secure_dbfed.store.membership import Membership
from secure_dbfed.store.private import Folder
from secure_dbfed.store.report import ClientPrivacy

if TYPE_CHECKING:
    from secure_dbfed.aggregation.keyring import Keyring


class Attempt:
    """One attempt at a run, by the sites in this process. It is the driver's way to them.

    Making it checks and prepares all that it can, and writes nothing. `begin` sets up a new
    folder, pays the lifetime budget and opens the session, and `finish` writes the results.
    Whoever continues a run holds its folder's lock. A new folder is locked until `close`.
    """

    session: Session  # once it has begun

    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        dataset: Dataset,
        supplied: Supplied,
        lifetime: LifetimeLedger | None,
        *,
        is_new: bool,
        federated: Federated | None = None,
        earlier: EarlierRun | None = None,
        kind: Kind | None = None,
        before_spending: Callable[[Sequence[Ledger]], None] = lambda ledgers: None,
    ) -> None:
        self.folder, self._config, self._supplied = folder, config, supplied
        self._lifetime, self._federated, self._before_spending = (
            lifetime,
            federated,
            before_spending,
        )
        self.attendance = federated.attendance if federated else Attendance()
        self._site_rows = federated.rows if federated else dataset.sizes(private=True)
        self._classes, self._kind = len(dataset.classes), kind or kind_of(config)
        self._survey, self._by_person = dataset.survey, dataset.by_person
        self._stages = self._kind.stages(config, dataset)
        self._exits, self._has_begun = ExitStack(), False
        self._journal: Journal | None = None
        if is_new:
            # A sweep that began with an earlier release keeps its one folder.
            may_split = not folder.sweep or Folder(folder.sweep).is_split
            folder.prepare(split=config.dp_epsilon is not None and may_split)
            spec, weights = self._kind.first_model(config, dataset, self._site_rows)
            if earlier:
                dataset = earlier.noted_in(dataset, is_private=config.dp_epsilon is not None)
                spec = earlier.fitting(spec)
            self.plans = self.plans_of(dataset.clients)
            self._held_out = self.held_out_plans(self.plans, dataset)
            drafts = drafts_behind(dataset, earlier.schema if earlier else None)
            drafts = [] if config.validates else drafts  # they are the model's, not these rows'
            before = [*drafts, *(earlier.trainings if earlier else ())]
            self._history = tuple({one.id: one for one in before}.values())
        else:
            manifest, ledgers = folder.read_manifest(), open_ledgers(folder, config, dataset)
            spec, self._history = first_spec(folder, manifest), manifest.earlier_runs
            held_out = open_held_out(folder, config, dataset)
            self._journal = self._journal_of(ledgers, held_out)
            self.plans = [one.plan for one in ledgers]
            self._held_out = {part: [one.plan for one in own] for part, own in held_out.items()}
        self._payment = None
        if lifetime is not None:
            first = self._stages or stages_before(config, self._classes)
            plans = [*self.plans, *chain(*self._held_out.values())]
            self._payment = Payment(
                lifetime, folder, dataset, plans, self._history, first, at_site=bool(federated)
            )
            self._payment.require_room(None if is_new else self.ledgers)
        self._keyring = None  # sites across machines agree theirs later
        if config.encrypt and not federated:
            self._keyring = simulated_keyring(config, len(dataset.clients))
        self.local = LocalSites(config, dataset, spec, supplied.model, federated, self._stages)
        if not is_new and config.fair and (rule := earlier_rule(folder, self.ledgers)):
            self.local.keep_rule(rule)
        if earlier:
            self.local.state.weights = earlier.weights(self.local.state.weights)
        elif is_new and weights:
            self.local.state.weights = {name: weights[name] for name in self.local.state.weights}

    @property
    def ledgers(self) -> Sequence[Ledger]:
        return self._journal.ledgers if self._journal else ()

    def plans_of(self, names: Iterable[str]) -> list[PrivacyPlan]:
        if self._stages is not None:
            rows = [self._site_rows[name] for name in names]
            return plans_of_job(self._config, self._stages, rows, self._survey)
        may_lose_sites = self.attendance.may_lose_sites
        return plans_of(
            self._config,
            self._site_rows,
            names,
            self._classes,
            self._survey,
            may_lose_sites=may_lose_sites,
            by_person=self._by_person,
        )

    def held_out_plans(
        self, plans: Sequence[PrivacyPlan], dataset: Dataset
    ) -> dict[Part, list[PrivacyPlan]]:
        may_lose_sites = self.attendance.may_lose_sites
        return held_out_plans(self._config, plans, dataset, may_lose_sites=may_lose_sites)

    def spending(self) -> list[ClientPrivacy]:
        """Of the sites in this process."""
        return client_entries(self._outcome(()))

    def progress(self) -> Mapping[str, Progress]:
        """The sites of one process save together, so the first speaks for all."""
        progress = self._journal.progress() if self._journal else Progress()
        return {next(iter(self.local.rows)): progress}

    def handover(self, after: int) -> Handover:
        if self._journal:
            return self._journal.handover(after)
        if after != NOT_STARTED:
            raise no_checkpoint(after)
        state = self.local.state
        return Handover(Checkpoint(round=after, spec=state.spec, charges=()), state.weights, {})

    def begin(
        self, request: Begin, handover: Handover | None = None, keyring: "Keyring | None" = None
    ) -> RemainingSums:
        if self._has_begun:
            raise RefusedError("The coordinator began the run twice.")
        self._has_begun, self._keyring = True, keyring or self._keyring
        if self._config.encrypt and not self._keyring:
            raise SecureDbfedError("An encrypted run needs its keys, so nothing was sent.")
        if self._journal:
            self._open_session(self._journal, request)
            self._pay()
            self._keep_accepted()
        else:
            try:
                self._set_up(request)
            finally:
                self.folder.withdraw_failed_start()
            self._before_spending(self.ledgers)
            try:
                self._pay()
            except BudgetError:  # another run took the room meanwhile, so no draft may stay
                for path in (self.folder.manifest, self.folder.schema, self.folder.config):
                    path.unlink(missing_ok=True)
                raise
        return self.session.begin(request, handover)

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        if not self._has_begun:
            raise RefusedError("The coordinator asked for a step out of order.")
        if self._payment:
            self._payment.pay_for(turn.exchange, self.ledgers)
        return self.session.ask(turn, payload)

    def add(self, payloads: Iterable[Payload]) -> Payload:
        """In a simulation, this process is the coordinator too."""
        return self.session.adder.add(payloads)

    @property
    def is_complete(self) -> bool:
        return self._has_begun and self.session.is_complete

    def finish(self, spending: Sequence[ClientPrivacy] = (), into: RunFolder | None = None) -> None:
        """`spending` is what other machines state. Results that are rebuilt go `into` a folder."""
        metrics = self._supplied.callbacks.metrics
        self._kind.write_results(into or self.folder, self._outcome(spending), metrics)
        if into is None:
            note_results(self.folder)

    def salvage(self) -> str:
        """For a run that stops early: a sentence on what was kept, if anything."""
        return self._kind.salvage(self._outcome(())) if hasattr(self, "session") else ""

    def close(self) -> None:
        self._exits.close()

    def _pay(self) -> None:
        if self._payment:
            self._payment.pay(self.ledgers)

    def _journal_of(self, ledgers: Sequence[Ledger], held_out: HeldOut) -> Journal:
        checkpoints = Checkpoints(self.folder, keep_earlier=self._federated is not None)
        return Journal(checkpoints, ledgers, self.attendance, held_out)

    def _open_session(self, journal: Journal, request: Begin) -> None:
        local, meter = self.local, None
        if self._keyring:
            rows, plan = local.state.site_rows.values(), next(iter(self.plans), None)
            trainer = local.learner.trainer
            meter = encrypted_aggregation(self._config, self._keyring, trainer, rows, plan)
        self.session = local.session(journal, meter, uses_spare=bool(request.closing))
        self._exits.callback(self.session.close)

    def _set_up(self, request: Begin) -> None:
        folder, config, dataset = self.folder, self._config, self.local.dataset
        self._exits.enter_context(folder.locked())
        manifest = Manifest(
            id=secrets.token_hex(8) if self.plans else None,
            earlier_runs=self._history,
            settings=config.settings(),
            survey=dataset.survey,
            data_fingerprint=dataset.fingerprint() + dataset.all_rows_digest,
            data_in_python=self._supplied.data is not None or self._supplied.test is not None,
            model=self.local.state.spec.model_dump(mode="json"),
            warnings=dataset.notices.warnings,
            private_warnings=dataset.notices.private,
            not_covered=dataset.notices.not_covered,
        )
        texts = {folder.path / "README.txt": self._guide(), folder.config: config.to_toml()}
        if federated := self._federated:
            (site,), entry = dataset.clients, secrets.token_hex(8) if self._lifetime else None
            member = Membership(
                run=federated.run, site=site, rows=federated.rows, lifetime_entry=entry
            )
            texts[folder.membership] = to_json(member.model_dump())
        if schema := dataset.agreed or dataset.schema:
            texts[folder.schema] = schema.to_toml()
        parts: dict[Part, list[PrivacyPlan]] = {"training": self.plans, **self._held_out}
        paths = [folder.ledger(n, part) for part, own in parts.items() for n in range(len(own))]
        locks = {path.with_name(LOCK) for path in paths}
        with folder.starting(
            manifest.id, texts, [*paths, *locks, folder.checkpoint, folder.manifest]
        ):
            ledgers: dict[Part, list[Ledger]] = {}
            for part, plans in parts.items():
                names = dataset.test_holders if part == "test" else dataset.clients
                named = enumerate(zip(names, plans, strict=False))
                with errors_for(folder.ledger(0, part)):
                    ledgers[part] = Ledger.create_all({folder.ledger(n, part): p for n, p in named})
            self._journal = self._journal_of(ledgers.pop("training"), ledgers)
            self._open_session(self._journal, request)
            self.session.save(NOT_STARTED)
            self.session.hold_room([1])  # without room for a round, the start has failed
            write_atomically(folder.manifest, to_json(manifest.model_dump(mode="json")))

    def _keep_accepted(self) -> None:
        """A run that its checks have stopped may go on with --accept, which is then a setting."""
        manifest, accepted = self.folder.read_manifest(), self._config.accept or ()
        known = manifest.settings.get("accept", [])
        if (new := [one for one in accepted if one not in known]) and not self.folder.is_finished:
            settings = manifest.settings | {"accept": [*known, *new]}
            changed = manifest.model_copy(update={"settings": settings})
            write_atomically(self.folder.manifest, to_json(changed.model_dump(mode="json")))
            write_atomically(self.folder.config, TrainConfig(**settings).to_toml())

    def _guide(self) -> str:
        one_folder = ONE_FOLDER_GUIDE if self.plans else UNPROTECTED_GUIDE
        of_a_model = SHARED_GUIDE if self.folder.is_split else one_folder
        return of_a_model * (self._stages is None) + self._kind.guide

    def _outcome(self, spending: Sequence[ClientPrivacy]) -> Outcome:
        local, session, site = self.local, self.session, None
        has_test_file = bool(self._config.test) or self._supplied.test is not None
        if self._federated:
            site = OneSite(self._federated.run, session.sites[0].name, session.absences, spending)
        return Outcome(
            config=self._config,
            dataset=local.dataset,
            folder=self.folder,
            site_rows=local.site_rows,
            learner=local.learner,
            state=local.state,
            forfeited=session.forfeited,
            sums=session.sums,
            trained=session.training.result,
            fit=session.result(FittingRule) or FittedRules(),
            placed=session.result(PlacingCutOff),
            proxies=session.result(FindingProxies),
            evaluated=session.result(PrivateEvaluation) or session.result(Evaluation),
            result_of=session.result,
            scored=local.scored,
            model_arrays=local.model_arrays,
            ledgers=self.ledgers,
            held_out=self._journal.held_out if self._journal else {},
            has_test_file=has_test_file and not self._config.adapts,
            lifetime=self._lifetime,
            meter=session.meter,
            keys=self.attendance.sent.keys,
            site=site,
            sweep_total=self._supplied.sweep_total,
        )
