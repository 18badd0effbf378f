"""A lower bound on ε, from gradient canaries that pass through the real DP step.

A canary is a row whose gradient is huge and lies on one weight of its own. Which weights have a
canary is drawn at random, and the attacker guesses it from the updates. A sound step samples
each row and noises each weight independently, so one run holds as many independent trials as
weights, and Clopper–Pearson intervals bound the attacker's two error rates.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from secure_dbfed.attacks.layer_canary import NO_DP_STEP
from secure_dbfed.attacks.replay import replayed_guard, replayed_rows
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.data.encoding import TableInputs
from secure_dbfed.data.examples import Examples
from secure_dbfed.models.objective import Objective
from secure_dbfed.progress import track
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer

MEASURE = "lower bound on ε"
_CANARIES = 1000
_OVERSIZE = 1000  # a canary's gradient, in clip norms
ROWS_OF_A_PERSON = 20
_MOST_STEPS = 2000  # fewer rounds than the run's still give a true lower bound
_DEVIATIONS = 2.0 ** np.arange(-5, 4)  # thresholds, fixed before any score is seen
_LR = 1e-6
_DELTA_WITHOUT_DP = 1e-5


class _OneOutput(Objective):
    """The gradient of this loss is the row's input, in the weights of its label's output."""

    def losses(self, logits: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        return -logits.gather(1, labels[:, None])[:, 0]


@dataclass(frozen=True)
class _Outcome:
    scores: np.ndarray  # for each weight, the sum of its gradients in clip norms
    thresholds: np.ndarray

    def bound(self, planted: np.ndarray, delta: float, alpha: float) -> float:
        """It holds with probability 1 − `alpha`, over all thresholds together."""
        risk, others = alpha / (2 * len(self.thresholds)), len(self.scores) - len(planted)
        above = self.scores[:, None] > self.thresholds
        hits = above[planted].sum(0)
        false_alarms = above.sum(0) - hits
        least_hits = np.nan_to_num(stats.beta.ppf(risk, hits, len(planted) - hits + 1), nan=0.0)
        most_alarms = stats.beta.isf(risk, false_alarms + 1, others - false_alarms)
        ratios = (least_hits - delta) / np.nan_to_num(most_alarms, nan=1.0)
        return math.log(max(1.0, float(ratios.max())))


def canary_finding(
    plan: PrivacyPlan | None,
    claimed: float | None,
    *,
    level: float,
    generator: np.random.Generator,
    device: torch.device,
    force_opacus: bool = False,
    rows_each: int = 1,
    by_person: bool = False,
    sites: int = 1,
) -> dict[str, Any]:
    """Here a leak means that the bound refutes the claimed ε.

    A canary has `rows_each` equal rows, which the step knows to be one person's if `by_person`.
    Under shared noise the attacker sees the sum of those of the `sites` that do not collude.
    """
    # No false alarm among n empty weights shows an ε of about log(n / 10) at most.
    side = round(math.sqrt(np.clip(80 * math.exp(min(claimed or 0, 10)), 20_000, 250_000)))
    planted, decoys = (generator.choice(side**2, _CANARIES, replace=False) for _ in range(2))
    control = _train(side, planted, None, None, device, force_opacus)
    repeated = planted.repeat(rows_each)
    people = repeated if by_person else None
    found = _train(side, repeated, people, plan, device, force_opacus, sites) if plan else control
    delta = plan.delta if plan else _DELTA_WITHOUT_DP

    verdict, reason = "inconclusive", "The claimed ε is above any bound that these canaries reach."
    if plan is None:
        verdict, reason = "not-applicable", NO_DP_STEP
    elif found.bound(planted, delta, level) > (claimed or 0):
        verdict, reason = "leak", "The DP step breaks its claimed ε."
    elif control.bound(planted, delta, level) > (claimed or 0):
        verdict, reason = "no-leak-found", ""
    bound = found.bound(planted, delta, 0.05)
    return {
        "level": level,
        "score": bound,
        "null_score": found.bound(decoys, delta, 0.05),
        "control_score": control.bound(planted, delta, 0.05),
        "verdict": verdict,
        "reason": reason or None,
        "epsilon_lower_bound": bound,
        "claimed_epsilon": claimed,
    }


def _train(
    side: int,
    planted: np.ndarray,
    people: np.ndarray | None,
    plan: PrivacyPlan | None,
    device: torch.device,
    force_opacus: bool,
    sites: int = 1,
) -> _Outcome:
    clip_norm = plan.clip_norm if plan else 1.0
    labels, columns = np.divmod(planted, side)
    values = torch.full((len(planted), 1), _OVERSIZE * clip_norm)
    inputs = TableInputs(torch.from_numpy(columns[:, None]), values, side)
    rows = Examples(inputs, labels, np.zeros_like(labels), people)
    units = rows.size(private=True)
    with torch.random.fork_rng([]):
        network, probe = nn.Linear(side, side, bias=False).to(device), torch.randn(4, side)

    rounds, batch, clipper, thresholds = 1, float(units), None, np.array([0.5])
    others: list[PrivacyGuard] = []
    if plan:
        step = plan.release(DP_SGD)
        rounds = max(1, min(step.count, _MOST_STEPS) // plan.steps_per_round)
        batch *= step.sample_rate
        clipper = choose_clipper(network, probe.to(device), force_opacus=force_opacus)
        honest = max(1, sites - (plan.colluding_sites or sites))
        own = plan.model_copy(update={"rows": units})
        others = [replayed_guard(own, sites) for _ in range(honest - 1)]
        deviation = step.noise_multiplier * math.sqrt(rounds * plan.steps_per_round)
        thresholds = np.append(thresholds, deviation * _DEVIATIONS)
    schedule = Schedule(rounds, 1, len(rows), _LR / clip_norm, "constant", "sgd")
    trainer = Trainer(network, _OneOutput(side), schedule, clipper)
    held = replayed_rows(rows, plan, sites)
    # The loss is linear, so every round can start from zero, where floats are finest.
    start, total = {"weight": np.zeros((side, side), np.float32)}, np.zeros(side**2)
    for round_ in track(range(1, rounds + 1), "Planting canaries" + " without DP" * (not plan)):
        total += trainer.train(start, held, round_=round_)["weight"].ravel()
        for other in others:  # they hold no canary, so all that they add is their noise
            for noise in other.gradients(round_, units, lambda *_: torch.zeros(side**2)):
                total -= schedule.lr * noise.numpy()
    return _Outcome(total * batch / _LR, thresholds)
