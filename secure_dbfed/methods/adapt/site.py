"""A site's half. It sends feature rows, receives the critics, and learns against them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.data.examples import Examples
from secure_dbfed.models.devices import downloaded, staged, uploaded
from secure_dbfed.models.disentangler import Critics, LocalNetwork, SharedNetwork
from secure_dbfed.models.weights import set_weights
from secure_dbfed.protocol.messages import Turn
from secure_dbfed.protocol.optimizer import laid_out_like
from secure_dbfed.protocol.schedule import Schedule
from secure_dbfed.protocol.site import update_name
from secure_dbfed.protocol.trainer import Trainer

FEATURES, UPDATE = "features", "update"
SENT = ("extracted", "invariant")
BETAS = (0.5, 0.999)  # more momentum makes the two players circle each other

_OWN_LR = 3e-3  # of the networks that stay at the site
_WARM_UP = 0.3  # of the rounds: an untrained critic gives poor advice
_SELF_TRAINING_FROM = 0.25  # of the rounds: before the domains are aligned, guesses are poor
_CONFIDENT = 0.95
_MARGIN = 0.5  # outside the SVM's boundary, where -1 is infinitely far
_LARGEST_LOSS = 1e3


class Diverged(Exception):
    """A loss or a feature left the range of sound training."""


@dataclass(frozen=True)
class LossWeights:
    invariance: float
    specificity: float
    one_class: float
    reconstruction: float
    self_training: float


@dataclass(frozen=True)
class Disentangling:
    """What a site needs beside the shared network. A source-only site has none."""

    local: LocalNetwork
    critics: Critics
    weights: LossWeights


class MeanOptimizer:
    """FedAdam (Reddi et al., 2021): every site takes the same Adam step on the mean update.

    Adam at each site would blow a target's faint adversarial gradient up to the task's size.
    """

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self.learnt = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._adam = torch.optim.Adam(self.learnt.values(), betas=BETAS, fused=True)
        self._schedule, self._round = schedule, 0

    def absorb(self, round_: int, total: Payload) -> None:
        """Simulated sites share one network, whose weights never leave its device."""
        if self._round == round_:
            return
        self._round, weights = round_, list(self.learnt.values())
        slopes = uploaded([-total[update_name(name)] for name in self.learnt], weights[0].device)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = laid_out_like(weight, slope)
        self._adam.param_groups[0]["lr"] = self._schedule.lr * _decay(self._schedule, self._round)
        self._adam.step()


class AdaptSite:
    """`share` is the site's weight in the mean update. Only a source is `labelled`.

    It reads its own rows, because feature rows are no sum that a mechanism could answer with.
    """

    def __init__(
        self,
        trainer: Trainer,
        mean: MeanOptimizer,
        disentangling: Disentangling | None,
        index: int,
        rows: Examples,
        share: float,
        labelled: bool,
    ) -> None:
        shared = trainer.network
        assert isinstance(shared, SharedNetwork)
        self._shared, self._mean, self._own = shared, mean, disentangling
        self._schedule, self._device = trainer.schedule, trainer.device
        self._index, self._rows = index, rows
        self._share, self._labelled = share, labelled
        self._own_weights = list(disentangling.local.parameters()) if disentangling else []
        if disentangling:
            self._own_optimizer = torch.optim.Adam(self._own_weights, _OWN_LR, fused=True)

    def respond(self, turn: Turn, payload: Payload) -> Payload:
        if turn.phase == "send":
            return (self._features if turn.exchange == FEATURES else self._update)(turn.round)
        if turn.exchange == UPDATE:
            self._mean.absorb(turn.round, payload)
        elif self._own:
            set_weights(self._own.critics, dict(payload))
        return {}

    def _batch(self, round_: int, step: int) -> tuple[Tensor, Tensor]:
        schedule, device, count = self._schedule, self._device, len(self._rows)
        generator = np.random.default_rng([schedule.seed, round_, self._index, step])
        rows = generator.choice(count, min(count, schedule.batch_size), replace=False)
        inputs = staged(self._rows.inputs.take(torch.from_numpy(rows)), device)
        (labels,) = uploaded([self._rows.labels[rows]], device)
        return inputs.to(device, non_blocking=True), labels

    def _features(self, round_: int) -> Payload:
        self._shared.train()
        with torch.no_grad():
            extracted = self._shared.extract(self._batch(round_, 0)[0])
            parts = extracted, self._shared.invariant(extracted)
        return dict(zip(SENT, downloaded(parts), strict=True))

    def _update(self, round_: int) -> Payload:
        """One step a round: in a second one, a site would outrun the frozen critic."""
        self._shared.train()
        if self._own:
            self._own_optimizer.zero_grad()
        self._shared.zero_grad()
        loss = self._loss(round_, *self._batch(round_, 1))
        loss.backward(inputs=[*self._mean.learnt.values(), *self._own_weights])
        if self._own:
            decay = _decay(self._schedule, round_)
            self._own_optimizer.param_groups[0]["lr"] = _OWN_LR * decay
            self._own_optimizer.step()
        # Until it trains on its own guesses, a target has no gradient for the classifier.
        learnt = self._mean.learnt
        slopes = [torch.zeros_like(p) if p.grad is None else p.grad for p in learnt.values()]
        sent = downloaded([(slope * -self._share).contiguous() for slope in slopes])
        return dict(zip(map(update_name, learnt), sent, strict=True))

    def _loss(self, round_: int, inputs: Tensor, labels: Tensor) -> Tensor:
        extracted = self._shared.extract(inputs)
        invariant = self._shared.invariant(extracted)
        terms: list[tuple[float, Tensor]] = []
        done = (round_ - 1) / self._schedule.rounds
        if self._labelled:
            terms.append((1, functional.cross_entropy(self._shared.classifier(invariant), labels)))
        elif self._own and self._own.weights.self_training and done > _SELF_TRAINING_FROM:
            warmth = min(1, (done - _SELF_TRAINING_FROM) / _WARM_UP)
            loss = self._self_training_loss(inputs, invariant)
            terms.append((self._own.weights.self_training * warmth, loss))
        if self._own:
            critics, weights = self._own.critics, self._own.weights
            domain = torch.full_like(labels, self._index)
            warmth = min(1, done / _WARM_UP)
            # The specific part reads the extractor, but must not pull it towards one domain.
            given = extracted.detach()
            specific = self._own.local.specific(given)
            # Reversed, not aimed at even odds: that can move a whole domain into one class.
            confusion = -functional.cross_entropy(critics.domain(invariant), domain)
            rebuilt = self._own.local.rebuild(invariant, specific)
            terms += [
                (weights.invariance * warmth, confusion),
                (weights.specificity, functional.cross_entropy(critics.domain(specific), domain)),
                (weights.one_class, (critics.familiarity(specific) + _MARGIN).relu().mean()),
                (weights.reconstruction, functional.mse_loss(rebuilt, given)),
            ]
        losses = torch.stack([loss for _, loss in terms])
        if not losses.detach().abs().max() < _LARGEST_LOSS:
            raise Diverged
        return losses @ losses.new_tensor([weight for weight, _ in terms])

    def _self_training_loss(self, inputs: Tensor, invariant: Tensor) -> Tensor:
        """A confident guess must survive dropout, as in FixMatch (Sohn et al., 2020).

        That teaches the classifier the inputs that matter only in the target domain.
        """
        with torch.no_grad():
            confidence, guesses = self._shared.eval()(inputs).softmax(1).max(1)
        self._shared.train()
        logits = self._shared.classifier(invariant)
        losses = functional.cross_entropy(logits, guesses, reduction="none")
        return torch.mean(losses * (confidence > _CONFIDENT))


def _decay(schedule: Schedule, round_: int) -> float:
    """1 for half of the rounds, and then down to 0, which lets the game settle."""
    return min(1, 2 * (1 - (round_ - 1) / schedule.rounds))
