"""One site's round of local training, with or without DP-SGD."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import (
    Clipper,
    UnsupportedNetworkError,
    named_trainable,
)
from secure_dbfed.clipping.randomness import own_randomness, seed_torch
from secure_dbfed.clipping.writes import WriteWatch
from secure_dbfed.core.gradients import Batches, GradientSum, Loss
from secure_dbfed.core.plan import steps_per_epoch
from secure_dbfed.core.rows import ExactRows, PrivateRows, Rows
from secure_dbfed.data.examples import Examples, Inputs
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.models.devices import (
    downloaded,
    explaining_memory,
    is_convolutional,
    mixed_precision,
    staged,
    threads_for,
)
from secure_dbfed.models.flat import FlatLayout
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import buffer_changes, set_weights
from secure_dbfed.stages.network.optimizer import Optimizer, shared_step
from secure_dbfed.stages.network.resident import Resident
from secure_dbfed.stages.network.schedule import Schedule

if TYPE_CHECKING:
    from secure_dbfed.core.queries import Penalty

# Sound training stays orders of magnitude below both.
_LARGEST_LOSS = 1e3
_LARGEST_CHANGE = 1e3

_MOST_VALUES_WHILE_CLIPPING = 2**28

_LARGER_BATCHES = "Raise --batch-size, or lower --clients."


@contextmanager
def _explaining_one_row() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"The network fails on a batch of one row: {error}. {_LARGER_BATCHES} Or name the "
            "axis in every squeeze, as in squeeze(-1)."
        ) from error


class Trainer:
    """Holds the one working network. Simulated sites take turns on it."""

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        schedule: Schedule,
        clipper: Clipper | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        self.network, self.objective, self.schedule = network, objective, schedule
        self.clipper, self._watch = clipper, WriteWatch(network)
        self._named = named_trainable(network)
        self._parameters = list(self._named.values())
        self._layout = FlatLayout(self._parameters)
        self._optimizer: Optimizer | None = None
        self._has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in network.modules())
        self.device = self._parameters[0].device
        self.micro_batch_size = micro_batch_size or self._rows_that_fit()
        self.resident: Resident | None = None

    def train(
        self,
        start: Weights,
        rows: Rows,
        *,
        round_: int,
        site: int = 0,
        cell_weights: np.ndarray | None = None,
        objective: Objective | None = None,
        penalty: "Penalty | None" = None,
    ) -> Weights:
        """The change in the weights. `queries.Train` describes the options.

        In a summed step it is the negative gradient, on which all sites then step together.
        """
        set_weights(self.network, start, self.resident.weights(start) if self.resident else {})
        self.network.train()
        augment, is_private = self.schedule.augment or (), isinstance(rows, PrivateRows)
        loss = Loss(objective or self.objective, self.device, cell_weights, augment)
        if isinstance(rows, PrivateRows) and self.clipper:
            count, gradients = rows.plan.rows, self._private_gradients(rows, loss, round_)
        elif isinstance(rows, ExactRows) and not self.clipper:
            if not (count := len(rows.examples)):  # a site that is left out, to be tested on
                return self._with_buffers({n: np.zeros_like(start[n]) for n in self._named}, start)
            gradients = self._plain_gradients(rows.examples, loss, round_, site)
        else:
            raise SecureDbfedError("A private run needs its ledger, so nothing was trained.")
        if penalty:
            gradients = self._penalised(gradients, penalty, flat=is_private)
        remedy = (
            f"Resume with a --micro-batch-size below {self.micro_batch_size}."
            if is_private
            else "Lower --batch-size or --image-size."
        )
        with (
            own_randomness(),
            threads_for(self.network),
            explaining_memory(remedy),
            self.watching(trained=True),
        ):
            if self.schedule.is_summed:
                # The whole iterator is run, since it checks the loss after the step.
                (gradient,) = map(self._flat, gradients)
                return self._descent(gradient, start, round_)
            weights = [self._as_one_tensor()] if is_private else self._parameters
            kind, decay = self.schedule.optimizer, self.schedule.weight_decay
            optimizer = self._optimizer = Optimizer(kind, weights, decay, spent=self._optimizer)
            steps = self.schedule.steps(count)
            for step, each in enumerate(gradients):
                optimizer.step(each, self.schedule.rate(round_, step / steps))
        learnt = zip(self._named, downloaded(self._parameters), strict=True)
        change = {name: np.asarray(now - start[name], order="C") for name, now in learnt}
        self._require_small(change.values(), round_)
        return self._with_buffers(change, start)

    def clip_together(
        self, start: Weights, sites: Sequence[PrivateRows], round_: int, loss: Loss
    ) -> None:
        """The first half of a summed step, for several sites at once."""
        set_weights(self.network, start)
        with threads_for(self.network), self.watching(trained=True):
            PrivateRows.clip_together(sites, self.gradient_sum(loss), round_)

    def descent_ahead(self, start: Weights, rows: PrivateRows, round_: int) -> Weights:
        """The second half, for one of them. It gives what `train` would."""
        with threads_for(self.network):
            (gradient,) = rows.gradients(None, round_)
            return self._descent(gradient, start, round_)

    def begin_rounds(self) -> None:
        """Whoever calls this then tells the `resident` copy, if there is one, of every change."""
        stays = self.device.type == "cuda" and self.schedule.is_summed
        self.resident = Resident(self._named) if stays else None

    def step_together(
        self, descent: Weights, weights: Weights, moments: Weights, round_: int
    ) -> Weights:
        """The change in the weights for the total of a summed step. `moments` are updated."""
        learnt = {name: descent[name] for name in self._named}
        if self.resident:
            change, largest = self.resident.step(self.schedule, learnt, weights, moments, round_)
            self._require_small([np.array(largest)], round_)
        else:
            change = shared_step(self.schedule, learnt, weights, moments, round_)
            self._require_small(change.values(), round_)
        return descent | change  # running statistics come as changes already

    def changed(self, schedule: Schedule | None = None, *, private: bool = True) -> Self:
        """For the audit: the same network, on another schedule or without clipping."""
        other = copy(self)
        other.schedule, other._optimizer = schedule or self.schedule, None
        other.clipper, other.resident = self.clipper if private else None, None
        return other

    def as_gradient(self, update: Weights) -> Weights:
        """An update in the terms of the network's weights, if it was sent in others."""
        return update

    def as_sent(self, gradient: Weights) -> Weights:
        """The reverse: in the terms in which a private step's noise is the same everywhere."""
        return gradient

    def outputs(self, weights: Weights, inputs: Inputs) -> Tensor:
        set_weights(self.network, weights)
        with self.watching():
            return outputs_of(self.network, inputs)

    def watching(self, *, trained: bool = False) -> AbstractContextManager[None]:
        """A write that only real rows set off stops the run before anything is sent or saved."""
        return self._watch.requiring_no_writes(trained=trained) if self.clipper else nullcontext()

    def gradient_sum(self, loss: Loss) -> GradientSum:
        assert self.clipper is not None
        return GradientSum(loss, self.clipper, self._named, self._layout, self.micro_batch_size)

    def _rows_that_fit(self) -> int:
        rows = 8192
        if is_convolutional(self.network):
            rows = 128 if self.device.type == "cuda" else 32
            # A Poisson sample with that mean is often larger, and should still take one pass.
            rows += math.ceil(3 * math.sqrt(rows))
            if isinstance(self.clipper, BookkeepingClipper):
                return rows
        if self.clipper is None:
            return rows
        return min(rows, max(1, _MOST_VALUES_WHILE_CLIPPING // self.clipper.values_per_row))

    def _plain_gradients(
        self, examples: Examples, row_loss: Loss, round_: int, site: int
    ) -> Iterator[Sequence[Tensor | None]]:
        batches, count = Batches(examples, row_loss), len(examples)
        # Seeded by round and site, so that a resumed run repeats an unbroken one exactly.
        generator = np.random.default_rng([self.schedule.seed, round_, site])
        seed_torch(int(generator.integers(2**32)))
        precision = mixed_precision(self.network, self.device)
        self.network.zero_grad()
        for epoch in self._epochs(count, generator):
            losses = []
            for rows in epoch:
                with self._needing_two(rows):
                    with precision:
                        logits = self.network(batches.inputs(rows))
                    loss = batches.losses(rows)(logits.float()).mean()
                loss.backward()
                losses.append(loss.detach())
                yield [parameter.grad for parameter in self._parameters]
                for parameter in self._parameters:
                    parameter.grad = None
            mean = torch.stack(losses).mean().item()
            if not math.isfinite(mean) or mean > _LARGEST_LOSS:
                raise self._diverged(round_)

    def _needing_two(self, rows: Tensor) -> AbstractContextManager[None]:
        if len(rows) < 2 and self._has_batch_norm:
            raise InputError(f"BatchNorm needs two rows in every batch. {_LARGER_BATCHES}")
        return nullcontext() if len(rows) > 1 else _explaining_one_row()

    def _epochs(self, count: int, generator: np.random.Generator) -> Iterator[Sequence[Tensor]]:
        """The row numbers of each batch, without DP. Local steps count as one epoch."""
        schedule = self.schedule
        if schedule.local_steps:
            size = round(schedule.sample_rate(count) * count)
            size = min(count, max(size, 1 + self._has_batch_norm))
            drawn = [generator.choice(count, size, False) for _ in range(schedule.local_steps)]
            yield staged(torch.from_numpy(np.stack(drawn)), self.device).unbind()
            return
        for _ in range(schedule.local_epochs or 1):
            # Batches of even size: a last one of a single row would break BatchNorm.
            order = staged(torch.from_numpy(generator.permutation(count)), self.device)
            yield order.tensor_split(steps_per_epoch(count, schedule.batch_size))

    def _private_gradients(
        self, rows: PrivateRows, loss: Loss, round_: int
    ) -> Iterator[Sequence[Tensor | None]]:
        try:
            for gradient in rows.gradients(self.gradient_sum(loss), round_):
                yield [gradient]
        except UnsupportedNetworkError as error:
            raise InputError(
                f"The network treats real rows otherwise than the made-up ones that it was checked "
                f"on: {error}. Let every layer take all rows of a batch, whatever their values."
            ) from error

    def _penalised(
        self, gradients: Iterator[Sequence[Tensor | None]], penalty: "Penalty", *, flat: bool
    ) -> Iterator[Sequence[Tensor | None]]:
        """Added after the noise. The penalty gets copies, through which no row can be reached."""

        def copies() -> dict[str, Tensor]:
            return {name: p.detach().clone() for name, p in self._named.items()}

        start = copies()
        for gradient in gradients:
            now = {name: values.requires_grad_() for name, values in copies().items()}
            pull = torch.autograd.grad(penalty(now, start), [*now.values()], materialize_grads=True)
            pull = (self._layout.joined(pull),) if flat else pull
            yield [p if g is None else g + p for g, p in zip(gradient, pull, strict=True)]

    def _flat(self, gradient: Sequence[Tensor | None]) -> Tensor:
        return (
            gradient[0]
            if self.clipper and gradient[0] is not None
            else self._layout.joined(gradient)
        )

    def _descent(self, gradient: Tensor, start: Weights, round_: int) -> Weights:
        descent = gradient.neg_().cpu()
        values = descent.numpy()
        largest = np.maximum(values.max(), -values.min())  # NaN if any value is
        if not math.isfinite(largest):
            raise self._diverged(round_)
        bound = self.schedule.largest_gradient
        if bound and largest > bound:  # after the noise, so it costs no privacy
            values.clip(-bound, bound, out=values)
        parts = (np.asarray(part.numpy(), order="C") for part in self._layout.parts(descent))
        return self._with_buffers(dict(zip(self._named, parts, strict=True)), start)

    def _with_buffers(self, change: Weights, start: Weights) -> Weights:
        if len(change) == len(start):
            return change
        change |= buffer_changes(self.network, start, private=self.clipper is not None)
        return {name: change[name] for name in start}

    def _require_small(self, changes: Iterable[np.ndarray], round_: int) -> None:
        """Under DP this looks at noised weights only, so stopping here reveals nothing more."""
        ends = (end for one in changes for end in (one.min(initial=0), one.max(initial=0)))
        if not all(abs(end) < _LARGEST_CHANGE for end in ends):
            raise self._diverged(round_)

    def _as_one_tensor(self) -> Tensor:
        """Make the weights views of one tensor, which a flat noisy gradient updates at once."""
        flat = self._layout.joined(self._parameters)
        for parameter, view in zip(self._parameters, self._layout.parts(flat), strict=True):
            parameter.data = view
        return flat

    def _diverged(self, round_: int) -> InputError:
        return InputError(
            f"The loss diverged in round {round_}. Start a new run with an --lr well below "
            f"{self.schedule.lr:g}. What was saved so far is kept, and any budget stays spent."
        )
