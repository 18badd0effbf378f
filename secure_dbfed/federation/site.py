"""A site: its rows, what it knows in common with the others, and how it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload, Sealer
from secure_dbfed.data.examples import Examples
from secure_dbfed.federation.step import Step
from secure_dbfed.federation.trainer import Trainer
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.weights import Weights
from secure_dbfed.privacy.guard import PrivacyGuard


@dataclass
class Consensus:
    """What every site has worked out from the same sums. Simulated sites share one."""

    spec: ModelSpec
    weights: Weights
    sums: dict[str, np.ndarray] = field(default_factory=dict)
    last_topic: str = ""
    fitting: dict[str, np.ndarray] = field(default_factory=dict)  # the sums behind a fairness rule


def keep_sums(consensus: Consensus, total: Payload) -> None:
    consensus.sums.update(total)


@dataclass(frozen=True)
class Exchange:
    """One sum over all sites: what each puts in, and what each does with the total."""

    name: str
    contribute: Callable[["Site", int], Payload]
    absorb: Callable[[Consensus, Payload], None] = keep_sums
    share: Callable[["Site"], float] = lambda site: 1.0  # the weight that is in a contribution


@dataclass
class Site:
    name: str
    index: int
    examples: Examples
    test: Examples
    trainer: Trainer
    consensus: Consensus
    sealer: Sealer
    exchanges: Mapping[str, Exchange]
    guard: PrivacyGuard | None = None
    memory: dict[str, np.ndarray] = field(default_factory=dict)  # checkpointed, never sent

    def respond(self, step: Step, payload: Payload) -> Payload:
        exchange = self.exchanges[step.exchange]
        if step.phase == "send":
            values = exchange.contribute(self, step.round)
            share = exchange.share(self)
            return self.sealer.seal(values, topic=step.topic, client=self.index, share=share)
        if self.consensus.last_topic != step.topic:
            exchange.absorb(self.consensus, self.sealer.open(payload, topic=step.topic))
            self.consensus.last_topic = step.topic
        return {}

    def train(self, start: Weights, round_: int, cell_weights: np.ndarray | None = None) -> Weights:
        return self.trainer.train(
            start,
            self.examples,
            round_=round_,
            client=self.index,
            guard=self.guard,
            cell_weights=cell_weights,
        )

    def predict(self, examples: Examples) -> np.ndarray:
        if not len(examples):
            return np.zeros(0, np.int64)
        logits = self.trainer.outputs(self.consensus.weights, examples.inputs)
        return self.consensus.spec.decide(logits, examples.groups)

    def release(self, what: str, round_: int, counts: np.ndarray) -> tuple[np.ndarray, float]:
        """Counts of training rows as they may be used, and the variance of each one's noise."""
        if self.guard is None:
            return counts, 0.0
        return self.guard.histogram(what, round_, counts), self.guard.deviation(what) ** 2
