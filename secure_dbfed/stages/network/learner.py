"""The network of a run, ready to train: built, initialised, placed and checked for privacy."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Examples
from secure_dbfed.errors import InputError
from secure_dbfed.models import hub
from secure_dbfed.models.backbone import empty_body
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.inference import require_known_tokens
from secure_dbfed.models.made_up import made_up_rows
from secure_dbfed.models.networks import backbone_of, network_of
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.pretrained import load_backbone, weights_digest
from secure_dbfed.models.spec import CUSTOM, IMAGE_NETWORKS, TABLE_NETWORKS, ModelSpec
from secure_dbfed.registry import ADDITIVE
from secure_dbfed.stages.network.features import FeatureExtractor
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.arrays import Arrays, prefixed
from secure_dbfed.store.model import FROZEN

# An additive model takes every row in every step, and works out its own rate.
_ALL_ROWS: dict[str, Any] = {
    "batch_size": 2**40,
    "lr": 1.0,
    "optimizer": "sgd",
    "weight_decay": 0.0,
}


@dataclass(frozen=True)
class Learner:
    spec: ModelSpec
    trainer: Trainer
    extractor: FeatureExtractor | None = None
    revision: str | None = None  # of the pretrained weights, if they came from the hub

    def prepare(self, examples: Examples) -> Examples:
        """Rows as the trained network takes them, on its device where they fit."""
        inputs = self.extractor(examples.inputs) if self.extractor else examples.inputs
        if self.spec.network == CUSTOM:
            with self.trainer.watching():
                require_known_tokens(self.trainer.network, inputs)
        return replace(examples, inputs=inputs.to(self.trainer.device))

    def trained_state(self) -> Arrays:
        return _state(self.trainer.network)

    def frozen_state(self) -> Arrays:
        return prefixed(FROZEN, _state(self.extractor.backbone)) if self.extractor else {}


def schedule_of(config: TrainConfig, site_rows: Collection[int] = ()) -> Schedule:
    """`site_rows` are the training rows of each site in the whole federation."""
    settings = config.model_dump(include=set(Schedule.__dataclass_fields__))
    schedule = Schedule(**settings | (_ALL_ROWS if config.model == ADDITIVE else {}))
    if config.adapts:  # more momentum makes the network and its critic circle each other
        schedule = replace(schedule, summed_betas=(0.5, 0.99))
    if not (schedule.is_summed and site_rows):
        return schedule
    rate = min(1.0, schedule.batch_size * len(site_rows) / sum(site_rows))
    schedule = replace(schedule, common_rate=rate)
    if config.dp_epsilon is None or config.shares_noise:
        return schedule
    from secure_dbfed.core.accounting import single_release_noise

    assert config.dp_delta is not None and config.dp_clip_norm is not None
    # A generous estimate of the noise in the smallest site's gradient. No ε rests on it.
    whole = single_release_noise(config.dp_epsilon, config.dp_delta)
    noise = (whole * math.sqrt(schedule.rounds) + 1 / rate) / min(site_rows)
    return replace(schedule, largest_gradient=config.dp_clip_norm * (2 + 8 * noise))


def learner_of(
    config: TrainConfig, spec: ModelSpec, model: CustomModel | None, site_rows: Collection[int] = ()
) -> Learner:
    device, shape = choose_device(config.device), spec.input_shape
    takes_images = spec.network in IMAGE_NETWORKS or config.names_hub_model
    is_image = len(shape) == 3 and shape[0] == 3 and min(shape[1:]) >= 8
    if config.augment and len(shape) != 3:
        raise InputError("--augment flips and crops images, and these rows are none. Leave it out.")
    if takes_images and not is_image:
        raise InputError(
            f"--model {spec.network} takes colour images of at least 8 pixels, and these rows have "
            f"the shape {shape}. For a table, use --model mlp or linear."
        )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        body, revision = None, None
        if config.has_library_backbone:
            found, body, revision = _fetch(config, spec)
            begun = spec.backbone or found
            if begun.library == "timm" and begun.settings != found.settings:
                # A run keeps the network that it began with, whatever the config now says.
                weights, body = body.state_dict(), empty_body(begun)
                body.load_state_dict(weights)
            spec = spec.model_copy(update={"backbone": begun})
        network = network_of(spec, model, body)
        probe = torch.randn(4, *spec.trained_shape).to(device)
        frozen = backbone_of(spec, body) if spec.frozen_backbone else None

    if model is not None and config.dp_epsilon is not None:
        probe = made_up_rows(network, shape).to(device)
    if spec.network in ("linear", ADDITIVE) and config.local_steps == 1:
        # The problem is convex, and random weights on rare inputs would never be trained away.
        for parameter in network.parameters():
            nn.init.zeros_(parameter)

    extractor = None
    if isinstance(config.pretrained, str):
        backbone = frozen or network.get_submodule("backbone")
        if body is None:
            revision = load_backbone(backbone, spec.network, config.pretrained)
        digest = weights_digest(backbone)
        if spec.pretrained_digest not in (None, digest):
            raise InputError(
                f"The weights in {config.pretrained} are not those that the run began with. "
                "Restore them, or start a new run."
            )
        spec = spec.model_copy(update={"pretrained_digest": digest})
        extractor = FeatureExtractor(frozen.to(device), digest, spec.backbone) if frozen else None

    network, clipper = network.to(device), None
    schedule = schedule_of(config, site_rows)
    if spec.network == ADDITIVE:
        return Learner(spec, _additive_trainer(config, spec, network, schedule))
    if config.dp_epsilon is not None:
        clipper = choose_clipper(network.train(), probe, force_opacus=config.dp_engine == "opacus")
    elif spec.network in IMAGE_NETWORKS and body is None:
        # Not under DP: in this layout, GroupNorm on several threads rounds a row differently
        # when another row joins the batch.
        network = network.to(memory_format=torch.channels_last)
    if config.encrypt and not clipper and spec.encoding_digest and spec.network in TABLE_NETWORKS:
        # A table's inputs lie within ±1, so gradients stay far below this. A bound packs them.
        schedule = replace(schedule, largest_gradient=4.0)
    trainer = Trainer(network, objective_of(spec), schedule, clipper, config.micro_batch_size)
    return Learner(spec, trainer, extractor, revision)


def _additive_trainer(
    config: TrainConfig, spec: ModelSpec, network: nn.Module, schedule: Schedule
) -> Trainer:
    # They import SciPy, which is slow, and predicting needs neither.
    from secure_dbfed.clipping.whitened import WhitenedClipper
    from secure_dbfed.stages.additive.trainer import AdditiveTrainer, BoundedErrors

    objective, clipper = objective_of(spec), None
    if config.dp_epsilon is not None:
        objective, clipper = BoundedErrors(**vars(objective)), WhitenedClipper(network)
    return AdditiveTrainer(network, objective, schedule, clipper, config.micro_batch_size)


def _fetch(config: TrainConfig, spec: ModelSpec) -> hub.Fetched:
    return hub.fetch(
        spec.network,
        config.pretrained if isinstance(config.pretrained, str) else None,
        max(spec.input_shape[1:]),
        depths=config.feature_depths or 1,
        trained_blocks=(config.train_last_blocks or 0) if config.freeze_backbone else None,
    )


def _state(network: nn.Module) -> Arrays:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}
