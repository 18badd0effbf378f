"""One site's attempt at a run, behind the checks that a coordinator's requests need."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.handshake import Handshake
from secure_dbfed.deploy.messages import FinalMetrics, Finish, PassOn, Readiness, Spending
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.deploy.terms import changes_of_plan, differences, shared_settings
from secure_dbfed.errors import BudgetError, listing
from secure_dbfed.federation.handover import Handover
from secure_dbfed.federation.messages import Begin, RefusedError, RemainingSums, Turn
from secure_dbfed.migrations.sites import unnoted_keys
from secure_dbfed.notices import Code
from secure_dbfed.runs.attempt import Attempt
from secure_dbfed.runs.kinds import Kind
from secure_dbfed.runs.reopening import require_same_data
from secure_dbfed.runs.sites import Federated
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import write_atomically
from secure_dbfed.store.membership import membership_of
from secure_dbfed.store.report import ClientPrivacy, Section

_METRICS = "accuracy", "fairness", "intervals", "unmeasured_groups", "groups_in_no_gap", "withholds"
_HANDOVER = "handover"


class SiteRun:
    def __init__(
        self,
        site_settings: SiteSettings,
        config: TrainConfig,
        dataset: Dataset,
        federated: Federated,
        handshake: Handshake | None,
        tell: Callable[[Event], None],
        kind: Kind | None = None,
    ) -> None:
        """Nothing is written or charged yet: another site may still refuse."""
        self._name, self._handshake, self._tell = site_settings.site, handshake, tell
        self._folder = folder = site_settings.folder(federated.run)
        self._last_schema = site_settings.last_schema
        self._saved: int | None = None  # a round that other sites may not have saved yet
        if lifetime := site_settings.policy.lifetime:
            lifetime.unit = unit_of(dataset.by_person)
        with ExitStack() as exits, refusing_over_budget():
            if is_resumed := folder.manifest.exists():
                self._require_same_run(config, dataset, federated)
                exits.enter_context(folder.locked())
            self._attempt = Attempt(
                folder,
                config,
                dataset,
                Supplied(),
                lifetime,
                is_new=not is_resumed,
                federated=federated,
                kind=kind,
            )
            exits.callback(self._attempt.close)
            self.close = exits.pop_all().close

    def readiness(self) -> Readiness:
        local, state = self._attempt.local, self._attempt.local.state
        shared = [plan for plan in self._attempt.plans if plan.colluding_sites]
        return Readiness(
            settings=shared_settings(local.config),
            model=state.spec.model_dump(mode="json", exclude={"images"})
            | {"--person": local.dataset.by_person}
            | {"the shared noise": [plan.model_dump(mode="json")["releases"] for plan in shared]},
            first_weights=[np.abs(w).sum(dtype=np.float64) for w in state.weights.values()],
            progress=self._attempt.progress()[self._name],
            rows=local.site_rows,
        )

    def pass_on(self, request: PassOn) -> Payload:
        if not (self._handshake or self._attempt.attendance.may_lose_sites):
            raise RefusedError("No site can be behind in this run, so none passes on its model.")
        content = self._attempt.handover(request.after_round).to_bytes()
        if self._handshake:
            return self._handshake.deal(content)
        return {_HANDOVER: np.frombuffer(content, np.uint8)}

    def begin(self, request: Begin, passed: Payload) -> RemainingSums:
        attempt, keyring = self._attempt, None
        content = passed[_HANDOVER].tobytes() if _HANDOVER in passed else None
        if self._handshake:
            keyring, content = self._handshake.accept(passed)
        handover = Handover.from_bytes(content) if content else None
        with refusing_over_budget():
            remaining = attempt.begin(request, handover, keyring)
        if self._handshake:
            self._note_keys(self._handshake)
        path = str(self._folder.path)
        if absent := attempt.attendance.absent:
            self._tell(Event(kind="note", text=f"Going on without {listing(absent)}."))
        self._tell(
            Event(kind="began", text=path, round=request.after_round, rounds=remaining.rounds)
        )
        return remaining

    def take(self, turn: Turn, payload: Payload) -> Payload:
        attempt = self._attempt
        if self._saved is not None:  # the coordinator goes on only once every site has saved
            self._tell(Event(kind="round", round=self._saved, rounds=attempt.session.rounds))
        (reply,) = attempt.ask(turn, payload)
        is_saved = attempt.session.is_between_blocks and turn.round <= attempt.session.rounds
        self._saved = turn.round if is_saved else None
        return reply

    def spending(self) -> Spending:
        own = self._attempt.spending()
        return Spending(**own[0].content() if own else {"name": self._name})

    def finish(self, request: Finish) -> FinalMetrics:
        attempt, config = self._attempt, self._attempt.local.config
        if not attempt.is_complete and not self._folder.is_finished:
            raise RefusedError("The coordinator ended the run before its last sum.")
        if [one.name for one in request.spending] != list(attempt.local.state.site_rows):
            raise RefusedError("The coordinator changed the list of sites.")
        if not self._folder.is_finished:
            attempt.finish(self._all_spending(request) if attempt.plans else ())
        if agreed := attempt.local.dataset.agreed:
            write_atomically(self._last_schema, agreed.to_toml())
        self._tell(Event(kind="finished", text=str(self._folder.path)))
        if config.describes and (attempt.plans or not config.encrypt):
            return FinalMetrics(metrics=None, report=_for_others(self._folder.read_report()))
        # In an adaptation, the figures are of this site's own rows, and stay here.
        if config.encrypt or config.adapts:
            return FinalMetrics(metrics=None)
        report = self._folder.read_report()
        return FinalMetrics(metrics={name: report[name] for name in _METRICS if name in report})

    def _all_spending(self, request: Finish) -> list[ClientPrivacy]:
        """A site that has left stated nothing, and can have spent no more than its plan."""
        attempt = self._attempt
        absent = attempt.attendance.absent
        plans = attempt.plans_of(absent)
        tests = attempt.held_out_plans(plans, attempt.local.dataset).get("test")
        return [ClientPrivacy(**dict(one)) for one in request.spending] + [
            ClientPrivacy(
                name=name,
                epsilon=plan.epsilon,
                releases=plan.releases,
                test_releases=tests[place].releases if tests else (),
            )
            for place, (name, plan) in enumerate(zip(absent, plans, strict=True))
        ]

    def _note_keys(self, handshake: Handshake) -> None:
        attendance = self._attempt.attendance
        has_sent = self._attempt.progress()[self._name].has_sent
        for keys in (*unnoted_keys(attendance.sent.keys, has_sent=has_sent), handshake.keys):
            attendance.note_keys(keys)

    def _require_same_run(
        self, config: TrainConfig, dataset: Dataset, federated: Federated
    ) -> None:
        folder, manifest = self._folder, self._folder.read_manifest()
        member = membership_of(folder)
        if member is None or (member.run, member.site) != (federated.run, self._name):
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
        if changed := changes_of_plan(before, shared_settings(config)):
            raise RefusedError(
                f"A resumed run keeps its plan, but this changes {listing(changed)}."
            )
        require_same_data(folder, manifest, dataset)
        dataset.notices.warnings[:] = manifest.warnings


def _for_others(report: Section) -> Section:
    """Without what is about this site alone."""
    kept = [one for one in report["notices"] if one["code"] != Code.FILE_WITHOUT_GROUPS]
    data = report["data"] | {"name": ", ".join(site["name"] for site in report["data"]["clients"])}
    warnings = [one["text"] for one in kept]
    return report | {"federation": None, "data": data, "notices": kept, "warnings": warnings}


@contextmanager
def refusing_over_budget() -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        raise RefusedError(str(error)) from error
