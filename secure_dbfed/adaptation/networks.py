"""The networks of feature disentanglement: the one that sites share, and those that stay local."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.data.examples import Inputs
from secure_dbfed.models import vision
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.networks import UnitVariance
from secure_dbfed.models.spec import RESNET_FEATURES, RESNETS, Layout, ModelSpec, Norm

FEATURES = 32  # in each of the parts
CENTRE, CRITIC = "centre", "critic."  # in the names of the weights

_FOURIER_FEATURES = 512
_HIDDEN_UNITS = 128
_CRITIC_UNITS = 64
_INPUT_DROPOUT = {"first": 0.5, "deep": 0.5, "narrow": 0.1}
_CONFIDENT = {"first": 0.95, "deep": 0.95, "narrow": 0.7}
_HIDDEN_DROPOUT = 0.2
_WIDE = 500  # inputs; fewer have too little redundancy for the full dropout
_CONSTANT_INPUT = 0.2  # a usual bias would take half of a row's clip norm


class _Dropout(nn.Dropout):
    """On a CPU, a mask from uniform numbers is drawn several times faster than PyTorch's own."""

    def forward(self, input: Tensor) -> Tensor:
        return (
            input * torch.rand_like(input).ge_(self.p).div_(1 - self.p) if self.training else input
        )


def _block(inputs: int, hidden: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)]


def _disentangler() -> nn.Module:
    """Its rows are normalised, so that none can fool a critic by merely growing."""
    return nn.Sequential(*_block(FEATURES, FEATURES, FEATURES), UnitVariance())


class SharedNetwork(nn.Module):
    """The extractor, the invariant disentangler, the classifier and the domain classifier.

    Its outputs begin with the logits. In training, each row's losses follow them in the order of
    `loss_weights`. Otherwise the invariant features do.
    """

    centre: Tensor | None
    invariant: nn.Module

    def __init__(
        self,
        name: str,
        row_shape: tuple[int, ...],
        classes: int,
        norm: Norm,
        layout: Layout,
        domains: int,
    ) -> None:
        super().__init__()
        self.backbone: nn.Module
        if len(row_shape) == 3 and name == "cnn":
            self.backbone, width = vision.cnn_backbone(min(row_shape[1:]))
        elif len(row_shape) == 3 and name in RESNETS:
            self.backbone, width = vision.resnet_backbone(name, norm), RESNET_FEATURES
        elif name in RESNETS and layout != "narrow":  # a frozen backbone's features
            self.backbone, width = UnitVariance(), RESNET_FEATURES
        else:
            self.backbone, width = nn.Flatten(), math.prod(row_shape)
        self._is_narrow, self._confident = layout == "narrow", _CONFIDENT[layout]
        is_centred = self._is_narrow and len(row_shape) == 1
        self.register_buffer(CENTRE, torch.zeros(width) if is_centred else None)
        dropout = _Dropout(_INPUT_DROPOUT[layout] * min(1, width / _WIDE))
        if self._is_narrow:
            first = nn.Linear(width + 1, FEATURES, bias=False)
            nn.init.normal_(first.weight, std=0.3 if width < 100 else 0.1)
            self.neck, self.invariant = nn.Sequential(dropout, first), nn.Sequential(nn.ReLU())
            self.classifier = nn.Linear(FEATURES, classes, bias=False)
            nn.init.normal_(self.classifier.weight, std=FEATURES**-0.5)
            self.critic = nn.Sequential(*_block(FEATURES, FEATURES, domains))
            return
        *hidden, last = _block(width, _HIDDEN_UNITS, FEATURES)
        self.neck = nn.Sequential(dropout, *hidden, _Dropout(_HIDDEN_DROPOUT), last, UnitVariance())
        self.invariant = _disentangler()
        self.classifier = nn.Linear(FEATURES, classes)
        if layout == "deep":
            self.critic = nn.Sequential(
                nn.Linear(FEATURES, _CRITIC_UNITS),
                nn.ReLU(),
                *_block(_CRITIC_UNITS, _CRITIC_UNITS, domains),
            )

    def extract(self, inputs: Tensor) -> Tensor:
        extracted: Tensor = self.neck(self._prepared(inputs))
        return extracted

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self._prepared(inputs)
        invariant = self.invariant(self.neck(rows))
        logits = self.classifier(invariant)
        if not self.training:
            return torch.cat([logits, invariant], 1)
        # The critic learns from fixed features, and the features from a fixed critic.
        critics = self.critic(invariant.detach()), _frozen(self.critic, invariant)
        domain_losses = (-one.log_softmax(1) for one in critics)
        return torch.cat([logits, self._self_training_loss(rows, logits), *domain_losses], 1)

    def _prepared(self, inputs: Tensor) -> Tensor:
        rows: Tensor = self.backbone(inputs)
        if not self._is_narrow:
            return rows
        rows = functional.normalize(rows)
        if self.centre is not None:
            rows = functional.normalize(rows - self.centre)
        return functional.pad(rows, (0, 1), value=_CONSTANT_INPUT)

    def _self_training_loss(self, rows: Tensor, logits: Tensor) -> Tensor:
        """A confident guess must survive dropout, as in FixMatch (Sohn et al., 2020).

        That teaches the classifier the inputs that matter only in the target domain.
        """
        with torch.no_grad():
            for layer in (*self.neck, self.invariant, self.classifier):
                rows = rows if isinstance(layer, _Dropout) else layer(rows)
            confidence, guesses = rows.softmax(1).max(1, keepdim=True)
        return -logits.log_softmax(1).gather(1, guesses) * (confidence > self._confident)


def shared_network(spec: ModelSpec) -> SharedNetwork:
    assert spec.adaptation is not None
    own = spec.adaptation.layout, len(spec.adaptation.domains)
    return SharedNetwork(spec.network, spec.trained_shape, len(spec.classes), spec.norm, *own)


def _frozen(layers: nn.Sequential, rows: Tensor) -> Tensor:
    for layer in layers:
        own = [parameter.detach() for parameter in layer.parameters()]
        rows = functional.linear(rows, *own) if own else layer(rows)
    return rows


def loss_weights(
    domain: int,
    domains: int,
    *,
    task: float,
    self_training: float,
    critic: float,
    invariance: float,
) -> np.ndarray:
    """The `terms` of a `Train` query for the rows of one domain."""
    own = np.eye(domains)[domain]
    # Reversed, and not aimed at even odds, which can move a whole domain into one class.
    return np.concatenate([[task, self_training], critic * own, -invariance * own])


_public = torch.Generator().manual_seed(0)  # so these need not be sent
_FREQUENCIES = torch.randn(FEATURES, _FOURIER_FEATURES // 2, generator=_public) / 4


def fourier(features: Tensor) -> Tensor:
    """Random features of a Gaussian kernel (Rahimi and Recht, 2007). Each row has the length 1.

    A one-class SVM on these is a sum. An exact one would hand out rows as its support vectors.
    """
    angles = functional.layer_norm(features, (FEATURES,)) @ _FREQUENCIES
    return torch.cat([angles.cos(), angles.sin()], -1) * math.sqrt(2 / _FOURIER_FEATURES)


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
