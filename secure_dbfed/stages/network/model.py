"""A network, as the core asks a model about rows."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.core.gradients import Loss
from secure_dbfed.core.per_row import per_row
from secure_dbfed.core.queries import Train, for_each_cell
from secure_dbfed.core.rows import Rows
from secure_dbfed.data.examples import Inputs
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.federation.stage import State
from secure_dbfed.models.predictor import Predictor, predictor_of
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.together import SitesTogether
from secure_dbfed.stages.network.trainer import Trainer


@dataclass(frozen=True)
class NetworkModel:
    trainer: Trainer
    state: State
    together: SitesTogether | None = field(default=None, kw_only=True)

    @property
    def names(self) -> Vocabulary:
        return self.state.spec.vocabulary

    @property
    def version(self) -> int:
        version = 0
        for values in self.state.weights.values():
            version = zlib.crc32(np.ascontiguousarray(values).data, version)
        return version

    @property
    def sends_gradients(self) -> bool:
        return self.trainer.schedule.is_summed

    def outputs(self, inputs: Inputs) -> Tensor:
        if not len(inputs):
            return torch.zeros(0, self.trainer.objective.outputs)
        return self.trainer.outputs(self.state.weights, inputs)

    def predictor(self, *, with_rule: bool = True) -> Predictor:
        spec = self.state.spec
        return predictor_of(spec if with_rule else spec.model_copy(update={"rule": None}))

    def update(self, query: Train, rows: Rows, round_: int, site: int) -> Weights:
        trainer, weights = self.trainer, self.state.weights
        if not 1 <= round_ <= trainer.schedule.rounds:
            raise InputError("A method can train only in a round, not before or after them.")
        if self.together and (
            change := self.together.update(query, weights, rows, round_, lambda: self._loss(query))
        ):
            return change
        loss = self._loss(query)
        return trainer.train(
            weights if query.start is None else query.start,
            rows,
            round_=round_,
            site=site,
            cell_weights=loss.cell_weights,
            objective=loss.objective,
            penalty=query.penalty,
        )

    def _loss(self, query: Train) -> Loss:
        trainer, objective = self.trainer, self.trainer.objective

        def moved(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(values, np.float32)).to(trainer.device)

        if query.loss:
            made_up = torch.zeros(2, objective.classes, device=trainer.device)
            objective = replace(objective, loss=per_row(query.loss, *made_up))
        if query.cell_offsets is not None:
            offsets = for_each_cell("cell_offsets", query.cell_offsets, self.names.shape)
            objective = replace(objective, offsets=moved(offsets))
        if query.terms is not None:
            objective = replace(objective, terms=moved(query.terms))
        if (weights := query.cell_weights) is not None:
            weights = for_each_cell("cell_weights", weights, self.names.shape)
        return Loss(objective, trainer.device, weights)


@dataclass(frozen=True)
class OwnModels(NetworkModel):
    """Where each site has its own, a row is scored by the one that a hash of its inputs picks.

    One count of the test rows then speaks for the sites' models on average, on all sites' rows.
    """

    weights: Callable[[], Sequence[Weights]]

    def outputs(self, inputs: Inputs) -> Tensor:
        each, found = self.weights(), torch.zeros(len(inputs), self.trainer.objective.outputs)
        rows = (inputs.take(row[None]).cpu().numpy() for row in torch.arange(len(inputs)))
        picks = np.array([zlib.crc32(row.tobytes()) % len(each) for row in rows], np.int64)
        for site in np.unique(picks):
            own = np.flatnonzero(picks == site)
            found[own] = self.trainer.outputs(each[site], inputs.select(own))
        return found
