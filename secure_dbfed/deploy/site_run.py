"""One site's run folder, its budget and its place in the order of sums."""

import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.data.examples import Dataset
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.holdings import Holdings
from secure_dbfed.deploy.messages import Begin, Finish, Outcome, Programme, Readiness, Spending
from secure_dbfed.deploy.policy import RefusedError
from secure_dbfed.deploy.terms import differences, shared_settings
from secure_dbfed.errors import BudgetError, InputError, listing
from secure_dbfed.federation.step import Step
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.privacy.plan import PrivacyPlan
from secure_dbfed.reporting.privacy import client_entry
from secure_dbfed.reporting.wording import Report
from secure_dbfed.runs import assembly
from secure_dbfed.runs.arrays import read_arrays
from secure_dbfed.runs.checkpoint import (
    NOT_STARTED,
    Checkpoint,
    keep_round_start,
    restore_checkpoint,
    save_checkpoint,
)
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.folder import DAMAGED
from secure_dbfed.runs.membership import Membership, membership_of
from secure_dbfed.runs.results import write_results
from secure_dbfed.runs.setup import first_spec, open_ledgers, require_same_data, set_up
from secure_dbfed.runs.sites import Federated, LocalSites
from secure_dbfed.storage import to_json, write_atomically

_METRICS = ("accuracy", "fairness", "intervals")
_CRAFTED_WEIGHTS = "rounding errors, if another party crafts the model's weights to magnify them"


class SiteRun:
    def __init__(
        self,
        holdings: Holdings,
        run: str,
        config: TrainConfig,
        dataset: Dataset,
        federated: Federated,
        tell: Callable[[Event], None],
    ) -> None:
        self._holdings, self._run, self._tell = holdings, run, tell
        self._folder, self._lifetime = holdings.folder(run), holdings.policy.lifetime
        self._resumed = self._folder.manifest.exists()
        spec = assembly.spec_of(config, dataset)
        if self._resumed:
            self._require_same_run(config, dataset, federated)
            spec = first_spec(self._folder, self._folder.read_manifest())
        self._local = LocalSites(config, dataset, spec, None, federated)
        self._site = self._local.sites[0]
        self._lock = ExitStack()
        self._plans: list[PrivacyPlan] = []
        self._forfeited: list[int] = []
        self._steps: deque[Step] | None = None

    def close(self) -> None:
        self._lock.close()

    def prepare(self) -> Readiness:
        """Nothing is written or charged yet: another site may still refuse."""
        local, folder = self._local, self._folder
        if self._resumed:
            self._lock.enter_context(folder.locked())
            local.guard_with(open_ledgers(folder, local.config, local.dataset))
            self._plans = [ledger.plan for ledger in local.ledgers]
        else:
            self._require_no_other_run()
            self._plans = assembly.plans_of(local.config, [len(self._site.examples)])
        self._pay_lifetime(for_real=False)
        weights = local.consensus.weights.values()
        checkpoints = tuple(self._checkpoints()) if self._resumed else (NOT_STARTED,)
        return Readiness(
            settings=shared_settings(local.config),
            model=local.consensus.spec.model_dump(mode="json", exclude={"images"}),
            first_weights=tuple(float(np.abs(w).sum(dtype=np.float64)) for w in weights),
            checkpoints=checkpoints,
            has_folder=self._resumed,
            has_sent=self._has_charges() or max(checkpoints, default=NOT_STARTED) > NOT_STARTED,
            paid=tuple(self._paid()),
        )

    def begin(self, request: Begin) -> Programme:
        local, folder, after = self._local, self._folder, request.after_round
        if self._steps is not None:
            raise RefusedError("The coordinator began the run twice.")
        if not self._resumed:
            self._create()
        self._pay_lifetime(for_real=True)
        checkpoints = self._checkpoints()
        if after not in checkpoints:
            raise RefusedError(f"The site has no checkpoint after round {after}.")
        if checkpoints[after] != folder.checkpoint:  # another site did not finish the later one
            checkpoints[after].replace(folder.checkpoint)
        checkpoint = restore_checkpoint(folder.checkpoint, local.sites)
        local.keep_meter_in_checkpoints()
        # A round that any site paid for may have been seen, so it is never run again.
        lost = sorted(r for r in {*request.forfeited, *self._paid()} if after < r <= local.rounds)
        self._forfeited = sorted({*checkpoint.forfeited, *lost})
        if folder.report.exists() and local.remaining_rounds(after, self._forfeited):
            raise RefusedError("The site has finished this run, and trains no further in it.")
        for round_ in lost:
            keep_round_start(folder, local.consensus.weights, round_, local.rounds)
        sums = tuple(self._sums_after(after))
        self._steps = deque(step for one in sums for step in _halves(*one))
        self._tell(Event(kind="began", text=str(folder.path), round=after, rounds=local.rounds))
        return Programme(rounds=local.rounds, forfeited=tuple(self._forfeited), sums=sums)

    def take(self, step: Step, payload: Payload) -> Payload:
        local, folder, steps = self._local, self._folder, self._steps
        if not steps or steps.popleft() != step:
            raise RefusedError("The coordinator asked for a step out of order.")
        training = 1 <= step.round <= local.rounds
        if training and step == _halves(local.method.each_round[0].name, step.round)[0]:
            keep_round_start(folder, local.consensus.weights, step.round, local.rounds)
        reply = self._site.respond(step, payload)
        if steps and steps[0].round != step.round:
            # The round before is kept, in case another site fails before it has saved this one.
            folder.checkpoint.replace(folder.earlier_checkpoint)
            save_checkpoint(folder.checkpoint, local.sites, step.round, self._forfeited)
            self._tell(Event(kind="round", round=step.round, rounds=local.rounds))
        return reply

    def spending(self) -> Spending:
        ledgers = self._local.ledgers
        return Spending(**client_entry(ledgers[0]) if ledgers else {"name": self._site.name})

    def finish(self, request: Finish) -> Outcome:
        if self._steps is None or self._steps:
            raise RefusedError("The coordinator ended the run before its last sum.")
        if [one.name for one in request.spending] != list(self._local.everyone):
            raise RefusedError("The coordinator changed the list of sites.")
        if not self._folder.report.exists():
            write_results(
                self._folder, self._local, self._forfeited, lambda r: self._amend(r, request)
            )
        self._tell(Event(kind="finished", text=str(self._folder.path)))
        if self._local.config.encrypt:
            return Outcome(metrics=None)
        report = self._folder.read_report()
        return Outcome(metrics={name: report[name] for name in _METRICS})

    def _amend(self, report: Report, request: Finish) -> Report:
        if privacy := report["privacy"]:
            (own,) = privacy["clients"]  # from this site's ledger, whatever the coordinator says
            others = (one.model_dump(mode="json") for one in request.spending)
            privacy["clients"] = [own if one["name"] == own["name"] else one for one in others]
            privacy["not_covered"].append(_CRAFTED_WEIGHTS)
            privacy["epsilon"] = max(one["epsilon"] or 0 for one in privacy["clients"])
        lifetime = self._lifetime.standing() if self._lifetime else None
        own_part = {"run": self._run, "site": self._site.name, "lifetime": lifetime}
        return report | {"federation": own_part | {"own_test_rows": len(self._site.test)}}

    def _sums_after(self, finished: int) -> Iterator[tuple[str, int]]:
        local, method = self._local, self._local.method
        if finished == NOT_STARTED:
            yield from ((exchange.name, 0) for exchange in method.opening)
        for round_ in local.remaining_rounds(finished, self._forfeited):
            yield from ((exchange.name, round_) for exchange in method.each_round)
        yield from ((exchange.name, local.rounds + 1) for exchange in method.closing)

    def _paid(self) -> list[int]:
        return [round_ for ledger in self._local.ledgers for round_ in ledger.trained_rounds()]

    def _checkpoints(self) -> dict[int, Path]:
        folder = self._folder
        paths = [folder.earlier_checkpoint, folder.checkpoint]
        if folder.report.exists():  # a finished run may help others to finish, but not change
            paths = paths[1:]
        return {read_arrays(path, Checkpoint)[1].round: path for path in paths if path.exists()}

    def _create(self) -> None:
        folder = self._folder
        self._lock.enter_context(folder.locked())
        self._require_no_other_run()
        # A set-up that was cut short has sent nothing, and may have left an unused ledger.
        shutil.rmtree(folder.ledger(0).parent, ignore_errors=True)
        membership = Membership(
            run=self._run,
            site=self._site.name,
            rows=self._local.everyone,
            lifetime_entry=secrets.token_hex(8) if self._lifetime else None,
        )
        write_atomically(folder.membership, to_json(membership.model_dump()))
        set_up(folder, self._local, self._plans, data_in_python=False)

    def _pay_lifetime(self, *, for_real: bool) -> None:
        """The entry is named by the folder, not by the coordinator, so a new folder pays anew."""
        if self._lifetime is None:
            return
        member = membership_of(self._folder)
        entry = member and (member.lifetime_entry or str(self._folder.path))
        if entry and self._lifetime.holds(entry):
            return
        if member and member.lifetime_entry and self._has_charges():
            raise InputError(
                f"The lifetime ledger {self._lifetime.path} lacks the run in {self._folder.path}, "
                "so it understates what was spent. Restore its newest copy."
            )
        try:
            self._lifetime.require_room(self._plans[0].releases)
            if for_real and entry:
                self._lifetime.charge(entry, self._run, self._plans[0].releases)
        except BudgetError as error:
            raise RefusedError(str(error)) from error

    def _require_no_other_run(self) -> None:
        folder = self._folder
        if not folder.membership.exists():
            folder.require_unused()
        elif folder.manifest.exists() or folder.first_round.exists() or self._has_charges():
            raise InputError(f"{folder.path} holds a run that has lost its run.json. {DAMAGED}")

    def _has_charges(self) -> bool:
        path = self._folder.ledger(0)
        return path.exists() and bool(Ledger(path).charges())

    def _require_same_run(
        self, config: TrainConfig, dataset: Dataset, federated: Federated
    ) -> None:
        folder, manifest = self._folder, self._folder.read_manifest()
        member = membership_of(folder)
        if member is None or (member.run, member.site) != (self._run, self._holdings.site):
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


def _halves(exchange: str, round_: int) -> tuple[Step, Step]:
    return Step(exchange, round_, "send"), Step(exchange, round_, "receive")
