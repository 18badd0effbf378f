"""Trials of reconstruction: hide a random choice of candidates in an update, and attack it."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from secure_dbfed.attacks.page import exhibit_of
from secure_dbfed.attacks.reconstruction.attack import Reconstruction, reconstruct
from secure_dbfed.attacks.reconstruction.histogram import is_readable
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.scoring import LINEUP, Trial, lineup_test
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Vectors
from secure_dbfed.attacks.reconstruction.tokens import token_space
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence
from secure_dbfed.data.examples import Examples, Inputs
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.models.spec import Weights
from secure_dbfed.progress import track
from secure_dbfed.report.blocks import Block, Heading

_MOST_TRIALS, _QUICK_TRIALS = 4, 32  # with a search, and where a histogram is read
_FEWEST_CELLS = 24


def space_of(target: AuditedRun) -> Space:
    spec, schema = target.spec, target.simulation.dataset.schema
    if spec.frozen_backbone:
        return Vectors(spec.trained_shape)
    if spec.images:
        return Images(spec.input_shape)
    return Rows(schema) if schema else tensor_space(target.rows.inputs, target.trainer.network)


def tensor_space(inputs: Inputs, network: nn.Module) -> Space:
    """Tensors count as images if they have one or three channels, and values from 0 to 1."""
    shape, some = inputs.shape, inputs.take(torch.arange(min(len(inputs), LINEUP)))
    pictures = len(shape) == 3 and shape[0] in (1, 3) and some.min() >= 0 and some.max() <= 1
    return Images(shape) if pictures else token_space(network, some[:2]) or Vectors(shape)


class ReconstructionTrials:
    """The same rows for every arm. All are the site's own, so a page shows nobody else's."""

    def __init__(
        self,
        target: AuditedRun,
        batches: Mapping[int, int],
        level: float,
        generator: np.random.Generator,
    ) -> None:
        """`batches` are the rows in each site's update. Without, it holds nearly the whole site."""
        self._target, self._batches, self._level = target, batches, level
        batch_size = batches.get(target.client)
        self._generator, self.space = generator, space_of(target)
        own = at_most(len(target.rows), target.rows, generator)
        if batch_size is None:
            # A rank test needs a random truth, so a lottery leaves out half of some of the site's
            # rows. Its other rows stay.
            size = max(1, min(len(own) // 4, LINEUP // 2))
            inside, self._rest = 2 * size, own.select(np.arange(2 * size, len(own)))
        else:
            size, self._rest = batch_size, own.select(np.arange(0))
            inside = max(LINEUP, 2 * batch_size)
        if size >= len(own):
            raise CannotAttackError("The site has no other rows to line up with the batch.")
        self._candidates = own.select(np.arange(min(inside, len(own))))
        self._choose(size, is_gradient=bool(batches) or target.trainer.schedule.is_summed)

    def _choose(self, size: int, *, is_gradient: bool) -> None:
        count, space = len(self._candidates), self.space
        self._inputs = self._candidates.inputs.take(torch.arange(count))
        # One row among 500 cannot give a p-value below 1/500, but two such trials can.
        trials = math.ceil(math.log(20 / self._level) / math.log(max(2, math.comb(count, size))))
        if isinstance(space, Rows):  # strangers often agree on all of a few cells
            trials = max(trials, math.ceil(_FEWEST_CELLS / (size * len(space.columns))))
        trials = min(trials, _MOST_TRIALS)
        network = self._target.trainer.network
        if isinstance(space, Rows) and is_gradient and is_readable(network, size):
            trials = _QUICK_TRIALS
        self._choices = [self._generator.choice(count, size, replace=False) for _ in range(trials)]

    def run(self, replay: Replay, *, summed: bool) -> tuple[Evidence, list[Block]]:
        trials = [
            Trial(self._attack(replay, chosen, summed), chosen)
            for chosen in track(self._choices, "Reconstructing")
        ]
        evidence = lineup_test(self.space, trials, self._inputs, self._level, self._generator)
        names, arm = self._target.spec.vocabulary, "With the run's" if replay.plans else "Without"
        exhibit = exhibit_of(self.space, trials, self._candidates, self._inputs, names)
        return evidence, [Heading(f"{arm} DP, by {trials[0].guess.method}", 3), exhibit]

    def _attack(self, replay: Replay, chosen: np.ndarray, summed: bool) -> Reconstruction:
        change, rows, own = self._overheard(replay, chosen, summed)
        schedule = replay.trainer.schedule
        seen = Observation(
            network=replay.trainer.network,
            objective=replay.trainer.objective,
            start=replay.start,
            change=change,
            rows=rows,
            rates=replay.rates(own),
            optimizer="sgd" if schedule.is_summed else schedule.optimizer,
            weight_decay=0.0 if schedule.is_summed else schedule.weight_decay,
        )
        return reconstruct(seen, self.space)

    def _overheard(
        self, replay: Replay, chosen: np.ndarray, summed: bool
    ) -> tuple[Weights, int, int]:
        """The update, the unknown rows behind it, and how many of them are the site's."""
        target, own = self._target, self._candidates.select(chosen)
        own = pooled(own, self._rest) if len(self._rest) else own
        others = {client: target.sites[client] for client in target.bystanders if summed}
        if sizes := self._batches:
            others = {c: at_most(sizes[c], rows, self._generator) for c, rows in others.items()}
        senders = {target.client: own} | others
        return replay.mean_update(senders), sum(map(len, senders.values())), len(own)


class InformedTrials(ReconstructionTrials):
    """The attacker holds every row of a summed step but one (Balle, Cherubin and Hayes, 2022).

    It subtracts what those rows give, and rebuilds the last from what is left. Many other rows
    hide nobody from this attacker, so only noise can stop it.
    """

    def __init__(self, target: AuditedRun, level: float, generator: np.random.Generator) -> None:
        self._target, self._level, self._generator = target, level, generator
        self.space, self._rows = space_of(target), at_most(len(target.rows), target.rows, generator)
        if len(self._rows) < 2:
            raise CannotAttackError("The site has no other rows to line up with the batch.")
        count = min(LINEUP, max(2, len(self._rows) // 2))
        self._candidates = self._rows.select(np.arange(count))
        self._known = np.arange(count, len(self._rows))[
            : target.rows_in_an_update(target.client) - 1
        ]
        self._expected: dict[tuple[int, bool], Weights] = {}
        self._choose(1, is_gradient=True)

    def _overheard(
        self, replay: Replay, chosen: np.ndarray, summed: bool
    ) -> tuple[Weights, int, int]:
        target, replay = self._target, replay.as_drawn()
        batch = self._rows.select(np.append(self._known, chosen))
        parts = [self._unexplained(replay, target.client, batch, len(self._known))]
        # Of another site only its noise is left, which is the same for a batch of any size.
        for site in target.bystanders * summed:
            parts.append(
                self._unexplained(replay, site, target.sites[site].select(np.arange(1)), 1)
            )
        return {name: np.sum([part[name] for part in parts], 0) for name in parts[0]}, 1, 1

    def _unexplained(self, replay: Replay, site: int, batch: Examples, known: int) -> Weights:
        """The sum over a batch, less that over its first `known` rows."""
        if (key := (site, bool(replay.plans))) not in self._expected:
            self._expected[key] = replay.noiseless().update(
                site, batch.select(np.arange(known or 1))
            )
        sent, expected = replay.update(site, batch), self._expected[key]
        return {name: len(batch) * sent[name] - known * expected[name] for name in sent}
