"""How well each suspect's own gradient explains an update, once what is common is divided out.

Most of a gradient lies in a few directions that all rows share, and those say nothing about any
one row. So the update is whitened first, in each dense layer's Kronecker eigenbasis (George et al.,
2018). Nothing here knows which suspects were trained on.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.data.examples import Examples
from secure_dbfed.models.inference import rows_at_once
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import set_weights
from secure_dbfed.stages.network.trainer import Trainer

_MOST_WEIGHTS = 2**19  # of the layers that are read, since every site's update to them is held
_WIDEST_BASIS = 1024  # a wider side keeps its own axes
_ROWS_FOR_A_BASIS = 3000
_DAMPINGS = 10.0 ** torch.arange(-3.0, 3.5)  # in mean variances; noise calls for a large one


@dataclass(frozen=True)
class Factors:
    """Each row's gradient in one layer is the outer product of its `slopes` and its `inputs`."""

    inputs: Tensor  # with a last column of ones for a bias
    slopes: Tensor


class DenseLayers:
    """The trained `Linear` layers that take one vector a row, from the head downwards."""

    def __init__(self, trainer: Trainer, weights: Weights, rows: Examples) -> None:
        self._trainer, network = trainer, trainer.network
        self._layers = {
            f"{name}.".lstrip("."): layer
            for name, layer in network.named_modules()
            if type(layer) is nn.Linear and all(p.requires_grad for p in layer.parameters())
        }
        set_weights(network, weights)
        calls, more = (self._forward(rows, torch.zeros(count).long())[0] for count in (2, 3))
        candidates, self._layers, size = self._layers, {}, 0
        for name, seen in reversed(calls.items()):
            shapes = [inputs.shape[:-1] for inputs, _ in (*seen, *more.get(name, ()))]
            if shapes == [(2,), (3,)] and f"{name}weight" in weights:
                size += candidates[name].weight.numel()
                if size <= _MOST_WEIGHTS or not self._layers:
                    self._layers[name] = candidates[name]
        if not self._layers:
            raise CannotAttackError("It needs a trained Linear layer that takes one vector a row.")

    @property
    def width(self) -> int:
        """The values that `factors` holds for each row."""
        return sum(layer.in_features + layer.out_features for layer in self._layers.values())

    def matrices(self, update: Weights) -> list[Tensor]:
        def matrix(name: str) -> Tensor:
            bias = [update[f"{name}bias"][:, None]] if f"{name}bias" in update else []
            return torch.from_numpy(np.hstack([update[f"{name}weight"], *bias])).float()

        return [matrix(name) for name in self._layers]

    def factors(self, weights: Weights, rows: Examples, clip_norm: float | None) -> list[Factors]:
        """Of the negative gradients, clipped as far as these layers show their norms."""
        set_weights(self._trainer.network, weights)
        batches = torch.arange(len(rows)).split(rows_at_once(rows.inputs))
        parts = zip(*(list(self._factors(rows, batch)) for batch in batches), strict=True)
        found = [Factors(*map(torch.cat, zip(*layer, strict=True))) for layer in parts]
        if clip_norm is not None:
            norms = torch.stack([f.inputs.norm(dim=1) * f.slopes.norm(dim=1) for f in found])
            for layer in found:
                layer.slopes.mul_(clip_norm / norms.norm(dim=0).clamp(min=clip_norm)[:, None])
        return found

    def _factors(self, rows: Examples, batch: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        calls, loss = self._forward(rows, batch)
        inputs, outputs = zip(*(calls[name][0] for name in self._layers), strict=True)
        slopes = torch.autograd.grad(-loss, outputs, materialize_grads=True)
        for layer, seen, slope in zip(self._layers.values(), inputs, slopes, strict=True):
            ones = seen.new_ones(len(seen), int(layer.bias is not None))
            yield torch.cat([seen.detach(), ones], 1).cpu(), slope.cpu()

    def _forward(
        self, rows: Examples, batch: Tensor
    ) -> tuple[dict[str, list[tuple[Tensor, Tensor]]], Tensor]:
        trainer, names = self._trainer, {layer: name for name, layer in self._layers.items()}
        calls: dict[str, list[tuple[Tensor, Tensor]]] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            calls.setdefault(names[layer], []).append((inputs[0], output))  # type: ignore[index]
            return output.clone()  # an activation that works in place must not change it

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_hook(note))
            logits = trainer.network.eval()(rows.inputs.take(batch).to(trainer.device))
        codes = (torch.from_numpy(c)[batch].to(trainer.device) for c in (rows.labels, rows.groups))
        return calls, trainer.objective.losses(logits, *codes).sum()


class Whitener:
    """For one layer at one point of training."""

    def __init__(self, factors: Factors, generator: np.random.Generator) -> None:
        some = torch.from_numpy(generator.permutation(len(factors.inputs))[:_ROWS_FOR_A_BASIS])
        slopes, inputs = factors.slopes[some], factors.inputs[some]
        self._left, self._right = _basis(slopes), _basis(inputs)
        variances = _turned(slopes, self._left).square().T @ _turned(inputs, self._right).square()
        self._variances = variances / variances.mean().clamp(min=1e-30)

    def direction(self, update: Tensor, expected: Tensor) -> Tensor:
        """What to hold each row's gradient against. `expected` need be right only up to a factor.

        The update's scale and its share of noise depend on the optimiser, so both are fitted.
        """
        update, expected = (self._turn(m / m.norm().clamp(min=1e-30)) for m in (update, expected))
        fits = (self._fit(update, expected, self._variances + damping) for damping in _DAMPINGS)
        return self._turn(min(fits, key=lambda fit: fit[0])[1], back=True)

    def _fit(self, update: Tensor, expected: Tensor, variances: Tensor) -> tuple[float, Tensor]:
        """The negative log-likelihood of a Gaussian with these variances, and the direction."""
        weighted = expected / variances
        factor = (weighted * update).sum() / (weighted * expected).sum().clamp(min=1e-30)
        rest = update - factor * expected
        direction = rest / variances
        scale = (direction * rest).mean().clamp(min=1e-30)
        return float(scale.log() + variances.log().mean()), direction / scale.sqrt()

    def _turn(self, matrix: Tensor, *, back: bool = False) -> Tensor:
        left, right = (b.T if back and b is not None else b for b in (self._left, self._right))
        return _turned(_turned(matrix, right).T, left).T


def likeness(factors: Factors, rows: slice, directions: Sequence[Tensor]) -> np.ndarray:
    """[directions, rows]: each row's gradient times each direction."""
    inputs, slopes = factors.inputs[rows], factors.slopes[rows]
    return torch.stack([((inputs @ one.T) * slopes).sum(1) for one in directions]).numpy()


def _basis(rows: Tensor) -> Tensor | None:
    if rows.shape[1] > _WIDEST_BASIS:
        return None
    return torch.linalg.eigh((rows.T @ rows).double())[1].float()  # type: ignore[no-any-return]


def _turned(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else rows @ basis
