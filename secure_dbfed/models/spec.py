"""A trained model's description: all that is needed to build it again. It needs no torch."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Schema
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.calibration import Calibration, CutOff
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.migrations.runs import MODEL
from secure_dbfed.models.curves import Curve
from secure_dbfed.storage import Document

Weights = dict[str, np.ndarray]
Norm = Literal["batch", "group", "locked"]
SliceRule = Literal["mean-probability", "summed-logits"]
# Of an adaptation. "narrow" has one hidden layer, since every further weight takes noise under DP.
# "first" is "deep" without a centre or a critic: it predicts, and cannot be trained.
Layout = Literal["first", "deep", "narrow"]

CUSTOM = "custom"
TABLE_NETWORKS = ("linear", "mlp")
HUB_NAMES = {"resnet18": "timm/resnet18.a1_in1k", "resnet34": "timm/resnet34.a1_in1k"}
RESNETS = tuple(HUB_NAMES)
IMAGE_NETWORKS = ("cnn", *RESNETS)
RESNET_FEATURES = 512
_LATER_FIELDS = ("counts_groups_only", "curves", "slice_weights")


class BackboneSpec(Document):
    """All that builds it again without the hub. It names an architecture, and never code."""

    library: Literal["timm", "transformers"]
    architecture: str
    settings: dict[str, Any]  # timm's arguments, or transformers' config
    size: int  # to which images are scaled
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    depths: int = 1  # from which features are taken
    trained_blocks: int | None = None  # None if all of it is trained
    parts: tuple[int, ...] = ()  # the number of features in each
    bgr: bool = False  # the channels are reversed, once they are scaled

    @model_serializer(mode="wrap")
    def _as_stored(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A rebuilt model file must match its checksum, so an unused field adds no bytes."""
        return {n: v for n, v in serialise(self).items() if v or n != "bgr"}


class ImageSpec(Document):
    column: str
    size: int


class AdaptationSpec(Document):
    layout: Layout
    scaling: Scaling
    domains: tuple[str, ...]  # each has a specific disentangler and a reconstructor


class ModelSpec(Document):
    upgrades = MODEL

    format_version: int = 2
    network: str
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    groups: tuple[str, ...]
    positive: int
    slices: int
    slice_rule: SliceRule
    active_slices: tuple[int, ...] | None = None
    slice_weights: tuple[float, ...] = ()  # unless the active slices count alike
    clients: tuple[str, ...] = ()  # only where each has a model of its own
    encoding_digest: str | None = None  # of the schema that turns a table into inputs
    images: ImageSpec | None = None
    norm: Norm = "group"
    frozen_backbone: bool = False  # the trained network is then only the head, on features
    backbone: BackboneSpec | None = None  # unless it is a built-in network, with one depth
    pretrained_digest: str | None = None
    group_outputs: int = 0
    common_head: bool = False
    known_group: bool = False  # the rule reads each row's true group
    calibration: Calibration | None = None
    cut_off: CutOff | None = None
    rule: Rule | None = None  # it takes the place of the cut-off
    adaptation: AdaptationSpec | None = None
    counts_groups_only: bool = False  # DBFed then corrects no skew in a site's classes
    curves: tuple[Curve, ...] = ()  # of an additive model

    @model_serializer(mode="wrap")
    def _as_stored(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A rebuilt model file must match its checksum, so an unused field adds no bytes."""
        return {n: v for n, v in serialise(self).items() if v or n not in _LATER_FIELDS}

    @property
    def scaling(self) -> Scaling | None:
        return self.adaptation.scaling if self.adaptation else None

    @property
    def labels(self) -> np.ndarray:
        """The classes as a user gets them: text, unless all are whole numbers or truth values."""
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.classes):
            return np.array([int(name) for name in self.classes])
        if set(self.classes) == {"False", "True"}:
            return np.array([name == "True" for name in self.classes])
        return np.array(self.classes)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes, self.groups, self.positive)

    @property
    def trained_shape(self) -> tuple[int, ...]:
        """Of a row as the trained network takes it."""
        if not self.frozen_backbone:
            return self.input_shape
        return (sum(self.backbone.parts) if self.backbone else RESNET_FEATURES,)

    @property
    def needs_groups(self) -> bool:
        return self.known_group and self.applied_rule is not None

    @property
    def applied_rule(self) -> Rule | None:
        """One that is not applied only records its target."""
        return self.rule if self.rule and self.rule.is_applied else None

    def with_rule(self, rule: Rule | None) -> "ModelSpec":
        return self.model_copy(update={"rule": rule})


def encoding_digest(schema: Schema) -> str:
    """Of all that gives the model's inputs and outputs their meaning."""
    columns = [*schema.inputs, *map(schema.column, schema.roles)]
    facts = [(c.name, c.min, c.max, c.scale, c.knots, c.cuts, c.categories) for c in columns]
    fine = [(c.name, c.fine_knots) for c in columns if c.fine_knots]
    dates = [(c.name, c.day_first) for c in columns if c.type == "date"]
    merged = [(c.name, c.merge) for c in columns if c.merge]
    return hashlib.sha256(json.dumps([*facts, *fine, *dates, *merged]).encode()).hexdigest()


def is_hub_name(source: str) -> bool:
    path = Path(source)
    has_file_suffix = path.suffix in {".safetensors", ".pt", ".pth", ".bin", ".ckpt"}
    return not (has_file_suffix or path.is_absolute() or path.exists())
