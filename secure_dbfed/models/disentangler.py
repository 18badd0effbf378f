"""The networks of feature disentanglement.

Every feature row is normalised, so that none can fool a critic by merely growing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.models import vision
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.networks import UnitVariance

FEATURES = 32  # in each of the parts
FOURIER_FEATURES = 2048
_HIDDEN_UNITS = 128
_CRITIC_UNITS = 64
_INPUT_DROPOUT, _HIDDEN_DROPOUT = 0.5, 0.2
_WIDE = 500  # inputs; fewer have too little redundancy for the full dropout


class _Dropout(nn.Dropout):
    """On a CPU, a mask from uniform numbers is drawn several times faster than PyTorch's own."""

    def forward(self, input: Tensor) -> Tensor:
        return (
            input * torch.rand_like(input).ge_(self.p).div_(1 - self.p) if self.training else input
        )


def _block(inputs: int, hidden: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)]


def _disentangler() -> nn.Module:
    return nn.Sequential(*_block(FEATURES, FEATURES, FEATURES), UnitVariance())


class SharedNetwork(nn.Module):
    """What the sites average, and all that prediction needs."""

    def __init__(
        self, name: str, row_shape: tuple[int, ...], classes: int, norm: vision.Norm
    ) -> None:
        super().__init__()
        self.backbone: nn.Module
        if len(row_shape) == 3 and name == "cnn":
            self.backbone, width = vision.cnn_backbone(min(row_shape[1:]))
        elif len(row_shape) == 3 and name in vision.RESNETS:
            self.backbone, width = vision.resnet_backbone(name, norm), vision.RESNET_FEATURES
        elif name in vision.RESNETS:  # a frozen backbone's features
            self.backbone, width = UnitVariance(), vision.RESNET_FEATURES
        else:
            self.backbone, width = nn.Flatten(), math.prod(row_shape)
        self.neck = nn.Sequential(
            _Dropout(_INPUT_DROPOUT * min(1, width / _WIDE)),
            nn.Linear(width, _HIDDEN_UNITS),
            nn.ReLU(),
            _Dropout(_HIDDEN_DROPOUT),
            nn.Linear(_HIDDEN_UNITS, FEATURES),
            UnitVariance(),
        )
        self.invariant = _disentangler()
        self.classifier = nn.Linear(FEATURES, classes)

    def extract(self, inputs: Tensor) -> Tensor:
        extracted: Tensor = self.neck(self.backbone(inputs))
        return extracted

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.invariant(self.extract(inputs)))
        return logits


class LocalNetwork(nn.Module):
    """What never leaves a site."""

    def __init__(self) -> None:
        super().__init__()
        self.specific = _disentangler()
        self.reconstructor = nn.Sequential(*_block(2 * FEATURES, _HIDDEN_UNITS, FEATURES))

    def rebuild(self, invariant: Tensor, specific: Tensor) -> Tensor:
        rebuilt: Tensor = self.reconstructor(torch.cat([invariant, specific], 1))
        return rebuilt


class Parts(NamedTuple):
    extracted: Tensor
    invariant: Tensor
    specific: Tensor
    random: Tensor  # what the reconstruction leaves over


class Splitter(nn.Module):
    """A site's whole network. Its output is the `Parts`, side by side."""

    def __init__(self, shared: SharedNetwork, local: LocalNetwork) -> None:
        super().__init__()
        self.shared, self.local = shared, local

    def forward(self, inputs: Tensor) -> Tensor:
        extracted = self.shared.extract(inputs)
        invariant, specific = self.shared.invariant(extracted), self.local.specific(extracted)
        random = extracted - self.local.rebuild(invariant, specific)
        return torch.cat(Parts(extracted, invariant, specific, random), 1)


def parts_of(splitter: nn.Module, inputs: Inputs) -> dict[str, np.ndarray]:
    """`splitter` is a `Splitter`, perhaps behind a frozen backbone."""
    blocks = outputs_of(splitter, inputs).split(FEATURES, 1)
    return {name: rows.numpy().copy() for name, rows in zip(Parts._fields, blocks, strict=True)}


class Critics(nn.Module):
    """What the coordinator trains, and the sites hold frozen."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, domains: int) -> None:
        super().__init__()
        first = nn.Linear(FEATURES, _CRITIC_UNITS), nn.ReLU()
        self.domain = nn.Sequential(*first, *_block(_CRITIC_UNITS, _CRITIC_UNITS, domains))
        # An exact SVM would hand out its support vectors, which are clients' rows. This one is
        # linear on random Fourier features of a Gaussian kernel (Rahimi and Recht, 2007).
        self.one_class = nn.Linear(FOURIER_FEATURES, 1)
        generator = torch.Generator().manual_seed(0)  # public, so it need not be sent
        frequencies = torch.randn(FEATURES, FOURIER_FEATURES, generator=generator)
        phases = 2 * math.pi * torch.rand(FOURIER_FEATURES, generator=generator)
        self.register_buffer("frequencies", frequencies * (2 / FEATURES) ** 0.5, persistent=False)
        self.register_buffer("phases", phases, persistent=False)

    def fourier(self, features: Tensor) -> Tensor:
        angles = torch.addmm(self.phases, features, self.frequencies)
        return angles.cos() * math.sqrt(2 / FOURIER_FEATURES)

    def familiarity(self, features: Tensor) -> Tensor:
        """The SVM's decision: 0 on its boundary, and -1 far from every row that it knows."""
        decisions: Tensor = self.one_class(self.fourier(features))
        return decisions[:, 0]
