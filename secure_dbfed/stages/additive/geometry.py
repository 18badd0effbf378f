"""Directions in which an additive model's weights are uncorrelated, from its opening histogram."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from secure_dbfed.models.curves import Curve
from secure_dbfed.stages.additive.prior import recurrence, root_of, shares_of

_STRETCH = 0.65  # with 1, every direction would take the same part of a row's length
_OF_INTERCEPT = 0.3  # its part of that length, against a common direction's


@dataclass(frozen=True)
class Block:
    """One column's directions. Each is uncorrelated with the others, and has a prior of N(0, 1)."""

    curve: Curve
    shares: np.ndarray  # of the rows at each point
    basis: np.ndarray  # [points, directions]
    rotation: np.ndarray  # back to coordinates on which all processors agree
    variances: np.ndarray  # of each direction over the rows
    trend: np.ndarray  # the direction, of variance 1, along which it may go with other columns


@dataclass(frozen=True)
class Geometry:
    """Its matrices have the bias as their last input, and the intercept as their last direction."""

    curves: Sequence[Curve]
    counts: np.ndarray  # [inputs, outcome]: of all rows, with the positive ones second
    count_noise: float
    rows: float
    step_noise: float  # if all the steps were one
    # Of a whitened row, in clip norms. Shortening most rows saves more in noise than it costs.
    usual_length: float = 1.4

    @cached_property
    def shares(self) -> list[np.ndarray]:
        return [shares_of(self.counts[curve.points].sum(1), self.rows) for curve in self.curves]

    @cached_property
    def blocks(self) -> list[Block]:
        return [self._block(*pair) for pair in zip(self.curves, self.shares, strict=True)]

    def _block(self, curve: Curve, shares: np.ndarray) -> Block:
        counts, rows = self.counts[curve.points], self.rows
        are_amounts = curve.kind == "amounts"
        recurs = recurrence(counts[1:].sum(1), 2**0.5 * self.count_noise) if are_amounts else 0
        root = root_of(curve, shares, len(self.curves), recurs)
        # A point that seems empty may hold as many rows as the noise hides.
        padded = shares + 0.5 * min(self.count_noise / rows, 1 / len(shares))
        variances, rotation = np.linalg.eigh((root.T * padded) @ root)
        variances, basis = variances.clip(1e-12), root @ rotation
        # The trend is the column's effect by itself, as far as that stands out of the noise.
        rate = np.clip(self.counts[:, 1].sum() / (rows * len(self.curves)), 0.01, 0.99)
        curvature = rows * rate * (1 - rate) * variances
        noise = self.count_noise**2 * (basis**2).sum(0) / 2
        trend = basis.T @ (counts @ [-rate, 1 - rate]) / (curvature + 1 + noise / curvature)
        trend /= np.sqrt(variances @ trend**2) + 1e-6
        return Block(curve, shares, basis, rotation, variances, trend)

    @cached_property
    def variances(self) -> np.ndarray:
        return np.concatenate([*(block.variances for block in self.blocks), [1.0]])

    @cached_property
    def basis(self) -> sparse.csr_array:
        """[inputs, directions]"""
        return self._placement @ _diagonal([block.basis for block in self.blocks])

    @cached_property
    def rotation(self) -> sparse.csr_array:
        """[inputs, directions]. Eigenvectors differ between processors, and its products do not."""
        return self._placement @ _diagonal([block.rotation for block in self.blocks])

    @cached_property
    def trends(self) -> sparse.csr_array:
        """[directions, columns]"""
        return _diagonal([block.trend[:, None] for block in self.blocks])[:, :-1]

    @cached_property
    def input_trends(self) -> sparse.csr_array:
        """[inputs, columns], without the bias"""
        return (self.basis @ self.trends)[:-1]

    @cached_property
    def stretch(self) -> np.ndarray:
        """Of each direction in what a private step sends.

        Rare directions are stretched, so that they bear less of the noise.
        """
        drowned = 5 * max(self.step_noise * len(self.curves) ** 0.5, 2) / self.rows
        squares = (self.variances + drowned) ** -_STRETCH
        squares[-1] = _OF_INTERCEPT * (0.25 + drowned) ** -_STRETCH
        usual = np.concatenate([*(b.shares @ b.basis**2 for b in self.blocks), [1.0]]) @ squares
        return np.asarray(np.sqrt(squares / usual) * self.usual_length)

    @cached_property
    def whitening(self) -> sparse.csr_array:
        """[inputs, inputs], from a gradient to what a private step sends."""
        ends = np.cumsum([len(block.variances) for block in self.blocks])
        *each, intercept = np.split(self.stretch, ends)
        parts = [(b.rotation * s) @ b.basis.T for b, s in zip(self.blocks, each, strict=True)]
        return self._placement @ _diagonal(parts, intercept[0]) @ self._placement.T

    def from_whitened(self, sent: np.ndarray) -> np.ndarray:
        """The gradient by direction."""
        return np.asarray(self.rotation.T @ sent / self.stretch[:, None])

    def unwhitened(self, sent: np.ndarray) -> np.ndarray:
        """The gradient by input, as an attacker would work it out."""
        gradient, by_direction = np.zeros_like(sent), self.from_whitened(sent)
        gradient[-1], start = by_direction[-1], 0
        for block, inverse in zip(self.blocks, self._inverses, strict=True):
            curve, end = block.curve, start + len(block.variances)
            own, start = inverse @ np.vstack([by_direction[start:end], gradient[-1]]), end
            gradient[curve.first : curve.first + curve.width] = own
        return gradient

    @cached_property
    def _inverses(self) -> list[np.ndarray]:
        """Centring loses a column's total, which is the bias's gradient."""
        return [
            b.curve.inputs().T @ np.linalg.pinv(np.c_[b.basis, np.ones(len(b.basis))].T, 1e-9)
            for b in self.blocks
        ]

    @cached_property
    def _placement(self) -> sparse.csr_array:
        points = np.concatenate([*(curve.points for curve in self.curves), [len(self.counts)]])
        return sparse.eye_array(len(self.counts) + 1, format="csr")[:, points]


def _diagonal(blocks: Sequence[np.ndarray], last: float = 1.0) -> sparse.csr_array:
    return sparse.csr_array(sparse.block_diag([*blocks, [[last]]]))
