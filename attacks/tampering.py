"""A coordinator that forges a sum, so that the sites train on trap weights."""

import math
from dataclasses import replace

import numpy as np
import torch

from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.scoring import LINEUP, Trial, lineup_test
from secure_dbfed.attacks.reconstruction.traps import Traps, dense_path
from secure_dbfed.attacks.reconstruction_trials import space_of
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import (
    NO_UPDATE,
    Evidence,
    Finding,
    by_view,
    judge,
    not_applicable,
    untested,
)
from secure_dbfed.data.pooling import at_most
from secure_dbfed.models.spec import Weights

BATCH = 32
_TRIALS, _OWN_ROWS = 16, 2000
_SAME = 1e-2  # of a row's length
REFUSED = "The sites refused the forged sum, so they never trained on the traps."


def trap_findings(
    target: AuditedRun, level: float, generator: np.random.Generator
) -> dict[str, Finding]:
    """By view. A site that colludes gives away the secret with which sums are verified.

    A coordinator that cheats so far also shrinks the sum to the fewest sites that are allowed.
    """
    path = dense_path(target.trainer.network)
    if target.sends_nothing:
        return {"coordinator": not_applicable(NO_UPDATE)}
    if path is None:
        return {"coordinator": untested("Traps are laid only in Linear layers with ReLUs.")}
    if len(path) == 1:
        return {"coordinator": not_applicable("A linear model has no units to turn into traps.")}
    trials = _TrapTrials(target, path, generator)
    results = {}
    for summed in (False, True)[: 1 + bool(target.masked and target.fewest_bystanders)]:
        control = trials.run(trials.replay.undefended(), level, summed=summed)
        found = trials.run(trials.replay, level, summed=summed) if target.plans else control
        recovered = {"control_recovered_share": control.details["recovered_share"]}
        results[summed] = judge(found, control, level) | recovered | {"rows": trials.size}
    views = by_view(target, results)
    if target.encrypted and not target.masked:
        views["coordinator"] = untested("The run began before sums were verified.")
    elif target.encrypted and is_refused(trials.traps.weights):
        refusal = {"verdict": "no-leak-found", "reason": REFUSED, "refused": True}
        views["coordinator"] |= refusal
    elif target.encrypted:
        views["coordinator"] |= {"verdict": "leak", "reason": "The sites accepted a forged sum."}
    copy = {"same_as": None if target.encrypted else "coordinator"}
    return {"coordinator": views["coordinator"], "colluding": views["colluding"] | copy}


def is_refused(traps: Weights) -> bool:
    """The forger is given even the key of the encryption, and lacks only the sites' secret."""
    from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
    from secure_dbfed.aggregation.integrity import IntegrityError
    from secure_dbfed.aggregation.keyring import Keyring

    keyring, sites = Keyring.simulated(2), range(2)
    honest, forger = (
        EncryptedSealer(one, bounds={}, fewest_sites=2)
        for one in (keyring, Keyring.simulated(2, keyring.key))
    )
    halves = {name: values / 2 for name, values in traps.items()}
    real, forged = (
        EncryptedAdder().add(one.seal(halves, topic="update", client=site) for site in sites)
        for one in (honest, forger)
    )
    honest.open(real, topic="update")  # so that a refusal is of the forgery, and not of its form
    try:
        honest.open(forged, topic="update")
    except IntegrityError:
        return True
    return False


class _TrapTrials:
    def __init__(self, target: AuditedRun, path: list[str], generator: np.random.Generator) -> None:
        self._target, self._generator, self._space = target, generator, space_of(target)
        self._candidates = at_most(LINEUP, target.rows, generator)
        count, own = len(self._candidates), at_most(_OWN_ROWS, target.simulation.test, generator)
        self.size = max(1, min(BATCH, count // 2))
        self._inputs = self._candidates.inputs.take(torch.arange(count)).cpu()
        self._choices = [generator.choice(count, self.size, replace=False) for _ in range(_TRIALS)]
        known = own.inputs.take(torch.arange(len(own))).cpu().flatten(1).numpy()
        objective = target.trainer.objective
        self.traps = Traps.laid(target.first, path, objective, known, self.size, generator)
        replay = target.replay(1, self.traps.weights).single_batch(self.size)
        absent = len(target.bystanders) - len(target.fewest_bystanders)
        self.replay = replace(replay, sites=replay.sites - absent)  # who share the noise

    def run(self, replay: Replay, level: float, *, summed: bool) -> Evidence:
        trials = [Trial(self._attack(replay, chosen, summed), chosen) for chosen in self._choices]
        # A small site has few batches to choose from, so it takes more trials to rule out luck.
        choices = max(2, math.comb(len(self._inputs), self.size))
        needed = math.ceil(math.log(1000 / level) / math.log(choices))
        evidence = lineup_test(self._space, trials[:needed], self._inputs, level, self._generator)
        whole = []
        for trial in trials:
            truth = self._inputs[trial.chosen].flatten(1)
            nearest = torch.cdist(truth.double(), trial.guess.inputs.flatten(1).double()).amin(1)
            whole.append(float((nearest <= _SAME * truth.norm(dim=1)).double().mean()))
        return replace(evidence, details={"recovered_share": float(np.mean(whole))})

    def _attack(self, replay: Replay, chosen: np.ndarray, summed: bool) -> Reconstruction:
        target = self._target
        batches = {target.client: self._candidates.select(chosen)}
        for site in target.fewest_bystanders * summed:
            batches[site] = at_most(self.size, target.sites[site], self._generator)
        size, change = sum(map(len, batches.values())), replay.mean_update(batches)
        factor = -size / replay.trainer.schedule.lr
        rows = self.traps.recover({n: factor * v for n, v in change.items()}, size)
        guesses = torch.from_numpy(rows).reshape(-1, *self._inputs.shape[1:])
        return Reconstruction(guesses, np.zeros(len(rows), np.int64), None, "trap weights")
