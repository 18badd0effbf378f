"""A trained model, with all that is needed to build it again and to predict."""

import hashlib
import json
import re

import numpy as np
from torch import nn

from secure_dbfed.adaptation.networks import Layout, SharedNetwork
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.calibration import Calibration, CutOff
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.models.backbone import Backbone, BackboneSpec, empty_body
from secure_dbfed.models.custom import CustomModel, adopt
from secure_dbfed.models.networks import build_network, feature_head, with_head
from secure_dbfed.models.objective import Objective, SliceRule
from secure_dbfed.models.standardising import Standardised
from secure_dbfed.models.vision import RESNET_FEATURES, Norm, resnet_backbone
from secure_dbfed.storage import Document

CUSTOM = "custom"


class ImageSpec(Document):
    column: str
    size: int


class AdaptationSpec(Document):
    layout: Layout = "first"  # which is what version 1 of the model's description means
    scaling: Scaling
    domains: tuple[str, ...]  # each has a specific disentangler and a reconstructor


class ModelSpec(Document):
    format_version: int = 2  # version 1 has no common head, calibration, cut-off or backbone
    network: str
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    groups: tuple[str, ...]
    positive: int
    slices: int
    slice_rule: SliceRule
    active_slices: tuple[int, ...] | None = None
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

    @property
    def scaling(self) -> Scaling | None:
        return self.adaptation.scaling if self.adaptation else None

    @property
    def objective(self) -> Objective:
        return Objective(
            len(self.classes),
            self.slices,
            self.slice_rule,
            self.active_slices,
            self.group_outputs,
            self.common_head,
        )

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

    def build(self, model: CustomModel | None = None, body: nn.Module | None = None) -> nn.Module:
        """The trained network. `body` is that of a `backbone`, if it has been loaded already."""
        if (model is None) == (self.network == CUSTOM):
            raise InputError(
                "This run used its own nn.Module, and code is never stored. Pass the same model= "
                "in Python, as in secure_dbfed.load(run, model=...)."
                if model is None
                else f"This run used the built-in {self.network!r} network. Leave out model=."
            )
        if model is not None:
            return adopt(model, self.input_shape, self.objective)
        if self.adaptation:
            own = self.adaptation.layout, len(self.adaptation.domains)
            return SharedNetwork(
                self.network, self.trained_shape, len(self.classes), self.norm, *own
            )
        parts = self.backbone.parts if self.backbone else None
        if self.frozen_backbone:
            return feature_head(self.objective.outputs, parts)
        if parts:
            head = nn.Sequential(Standardised(parts), nn.Linear(sum(parts), self.objective.outputs))
            return with_head(self.build_backbone(body), head)
        return build_network(self.network, self.input_shape, self.objective.outputs, self.norm)

    def build_backbone(self, body: nn.Module | None = None) -> nn.Module:
        if self.backbone is None:
            return resnet_backbone(self.network, "locked")
        body = empty_body(self.backbone) if body is None else body
        return Backbone(self.backbone, body, self.norm)

    @property
    def trained_shape(self) -> tuple[int, ...]:
        """Of a row as the trained network takes it."""
        if not self.frozen_backbone:
            return self.input_shape
        return (sum(self.backbone.parts) if self.backbone else RESNET_FEATURES,)

    @property
    def needs_groups(self) -> bool:
        return self.known_group and self.rule is not None


def encoding_digest(schema: Schema) -> str:
    """Of all that gives the model's inputs and outputs their meaning."""
    columns = [*schema.inputs, *map(schema.column, schema.roles)]
    facts = [(c.name, c.min, c.max, c.scale, c.knots, c.cuts, c.categories) for c in columns]
    fine = [(c.name, c.fine_knots) for c in columns if c.fine_knots]
    return hashlib.sha256(json.dumps([*facts, *fine]).encode()).hexdigest()
