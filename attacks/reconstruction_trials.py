"""Trials of reconstruction: hide a random choice of candidates in an update, and attack it."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from secure_dbfed.attacks.page import exhibit_of
from secure_dbfed.attacks.reconstruction.attack import Reconstruction, reconstruct
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.scoring import LINEUP, Trial, lineup_test
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Vectors
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence
from secure_dbfed.data.examples import Inputs
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.progress import track
from secure_dbfed.report.blocks import Block, Heading

_MOST_TRIALS = 4
_FEWEST_CELLS = 24


def space_of(target: AuditedRun) -> Space:
    spec, schema = target.spec, target.simulation.dataset.schema
    if spec.frozen_backbone:
        return Vectors(spec.trained_shape)
    if spec.images:
        return Images(spec.input_shape)
    return Rows(schema) if schema else tensor_space(target.rows.inputs)


def tensor_space(inputs: Inputs) -> Space:
    """Tensors count as images if they have one or three channels, and values from 0 to 1."""
    shape, some = inputs.shape, inputs.take(torch.arange(min(len(inputs), LINEUP)))
    pictures = len(shape) == 3 and shape[0] in (1, 3) and some.min() >= 0 and some.max() <= 1
    return Images(shape) if pictures else Vectors(shape)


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
        count = len(self._candidates)
        self._inputs = self._candidates.inputs.take(torch.arange(count))
        # One row among 500 cannot give a p-value below 1/500, but two such trials can.
        trials = math.ceil(math.log(20 / level) / math.log(max(2, math.comb(count, size))))
        if isinstance(self.space, Rows):  # strangers often agree on all of a few cells
            trials = max(trials, math.ceil(_FEWEST_CELLS / (size * len(self.space.columns))))
        self._choices = [
            generator.choice(count, size, replace=False) for _ in range(min(trials, _MOST_TRIALS))
        ]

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
        target, schedule = self._target, replay.trainer.schedule
        own = pooled(self._candidates.select(chosen), self._rest)
        others = {client: target.sites[client] for client in target.bystanders if summed}
        if sizes := self._batches:
            others = {c: at_most(sizes[c], rows, self._generator) for c, rows in others.items()}
        senders = {target.client: own} | others
        seen = Observation(
            network=replay.trainer.network,
            objective=replay.trainer.objective,
            start=replay.start,
            change=replay.mean_update(senders),
            rows=sum(map(len, senders.values())),
            rates=replay.rates(len(own)),
            optimizer="sgd" if schedule.is_summed else schedule.optimizer,
            weight_decay=0.0 if schedule.is_summed else schedule.weight_decay,
        )
        return reconstruct(seen, self.space)
