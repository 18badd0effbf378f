"""A federation of source and target clients in one process."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.data.domains import Domain
from secure_dbfed.methods.adapt.coordinator import CriticTrainer
from secure_dbfed.methods.adapt.site import (
    FEATURES,
    SENT,
    UPDATE,
    AdaptSite,
    Disentangling,
    Diverged,
    LossWeights,
    MeanOptimizer,
)
from secure_dbfed.models.devices import explaining_memory, threads_for
from secure_dbfed.models.disentangler import Critics, LocalNetwork
from secure_dbfed.models.weights import Weights, get_weights, set_weights
from secure_dbfed.progress import track
from secure_dbfed.protocol.driver import add_up
from secure_dbfed.protocol.messages import Turn
from secure_dbfed.workflows.learner import Learner


@dataclass
class Traffic:
    """The way to the sites, which counts what really leaves each."""

    sites: Sequence[AdaptSite]
    sent: list[Counter[str]] = field(default_factory=list)

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        for index, reply in enumerate(site.respond(turn, payload) for site in self.sites):
            if index == len(self.sent):
                self.sent.append(Counter())
            size = sum(values.nbytes for values in reply.values())
            if reply and turn.exchange == FEATURES:
                self.sent[index].update(feature_rows=len(reply[SENT[0]]), feature_bytes=size)
            elif reply:
                self.sent[index].update(updates=1, update_bytes=size)
            yield reply


class AdaptSimulation:
    """Without `losses`, the sites learn the task alone: that is the source-only model.

    The domains' inputs are as `learner.prepare` gives them.
    """

    def __init__(
        self,
        learner: Learner,
        start: Weights,
        domains: Sequence[Domain],
        losses: LossWeights | None,
    ) -> None:
        self._trainer, self.round = learner.trainer, 0
        schedule, device = self._trainer.schedule, self._trainer.device
        self._start = start
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(schedule.seed)
            # All start alike, so that only their training can set the specific parts apart.
            local, critics = LocalNetwork(), Critics(len(domains))
        self.local_networks = [deepcopy(local).to(device) for _ in domains]
        frozen = deepcopy(critics).to(device)
        mean, sites = MeanOptimizer(self._trainer.network, schedule), []
        for index, (domain, share) in enumerate(zip(domains, _shares(domains), strict=True)):
            own = Disentangling(self.local_networks[index], frozen, losses) if losses else None
            rows = replace(domain.training, inputs=domain.training.inputs.to(device))
            sites.append(AdaptSite(self._trainer, mean, own, index, rows, share, domain.is_source))
        self.traffic = Traffic(sites)
        self._critics = CriticTrainer(self.traffic, critics, schedule.seed) if losses else None

    def train(self, description: str) -> Weights:
        """Raises `Diverged`, and `round` then says when."""
        schedule, gpus = self._trainer.schedule, range(torch.cuda.device_count())
        remedy = "Lower --batch-size or --image-size."
        set_weights(self._trainer.network, self._start)
        with torch.random.fork_rng(gpus), threads_for(self._trainer.network):
            torch.manual_seed(schedule.seed)
            for self.round in track(range(1, schedule.rounds + 1), description):
                with explaining_memory(remedy):
                    if self._critics:
                        self._critics.exchange(self.round)
                    add_up(self.traffic, PlainAdder(), UPDATE, self.round)
        weights = get_weights(self._trainer.network)
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise Diverged
        return weights


def _shares(domains: Sequence[Domain]) -> list[float]:
    """The sources weigh as much as the targets, and within a side each client by its rows."""
    sides: Counter[bool] = Counter()
    for domain in domains:
        sides[domain.is_source] += len(domain.rows)
    return [len(domain.rows) / sides[domain.is_source] / len(sides) for domain in domains]
