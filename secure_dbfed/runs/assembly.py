"""Put the independent choices together: method, network, privacy and aggregation."""

from collections.abc import Sequence

import numpy as np
import torch

from secure_dbfed.aggregation.base import Sealer
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.federation.site import Consensus, Site
from secure_dbfed.federation.trainer import Schedule, Trainer
from secure_dbfed.methods.dbfed import dbfed
from secure_dbfed.methods.fairfed import fairfed
from secure_dbfed.methods.fedavg import fedavg
from secure_dbfed.methods.local import local
from secure_dbfed.methods.method import Method
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.weights import get_weights
from secure_dbfed.privacy.engine import choose_clipper
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.privacy.plan import PrivacyPlan, make_plans
from secure_dbfed.runs.config import TrainConfig


def method_of(config: TrainConfig) -> Method:
    if config.method == "fairfed":
        rounds = schedule_of(config).rounds
        return fairfed(rounds=rounds, beta=config.fairfed_beta, reweigh=config.reweigh)
    return {"dbfed": dbfed, "fedavg": fedavg, "local": local}[config.method]()


def schedule_of(config: TrainConfig) -> Schedule:
    return Schedule(**{name: getattr(config, name) for name in Schedule.__dataclass_fields__})


def spec_of(config: TrainConfig, dataset: Dataset) -> ModelSpec:
    assert config.model is not None
    method = method_of(config)
    return ModelSpec(
        network=config.model,
        input_shape=dataset.test.inputs.shape,
        classes=tuple(dataset.classes),
        groups=tuple(dataset.groups),
        positive=dataset.positive,
        slices=len(dataset.groups) if method.slice_per_group else 1,
        slice_rule=config.slice_rule,
        clients=tuple(dataset.clients) if method.model_per_client else (),
    )


def plans_of(config: TrainConfig, client_rows: Sequence[int]) -> list[PrivacyPlan]:
    if config.dp_epsilon is None:
        return []
    assert config.dp_delta is not None and config.dp_clip_norm is not None
    schedule = schedule_of(config)
    return make_plans(
        client_rows,
        epsilon=config.dp_epsilon,
        delta=config.dp_delta,
        clip_norm=config.dp_clip_norm,
        batch_size=schedule.batch_size,
        local_epochs=schedule.local_epochs,
        rounds=schedule.rounds,
        side_releases=method_of(config).side_releases,
    )


def trainer_of(config: TrainConfig, spec: ModelSpec, model: CustomModel | None) -> Trainer:
    device = choose_device(config.device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        network = spec.build(model).to(device)
        probe = torch.randn(4, *spec.input_shape).to(device)
    clipper = None
    if config.dp_epsilon is not None:
        clipper = choose_clipper(network.train(), probe, force_opacus=config.dp_engine == "opacus")
    return Trainer(network, spec.objective, schedule_of(config), clipper)


def held_test_rows(dataset: Dataset) -> list[np.ndarray]:
    """The test rows that each simulated site holds."""
    return np.array_split(np.arange(len(dataset.test)), len(dataset.clients))


def sites_of(
    dataset: Dataset,
    spec: ModelSpec,
    method: Method,
    trainer: Trainer,
    sealer: Sealer,
    ledgers: Sequence[Ledger],
) -> list[Site]:
    consensus = Consensus(spec, get_weights(trainer.network))
    clients = zip(dataset.clients.items(), held_test_rows(dataset), strict=True)
    return [
        Site(
            name=name,
            index=index,
            examples=Examples(rows.inputs.to(trainer.device), rows.labels, rows.groups),
            test=dataset.test.select(test_rows),
            trainer=trainer,
            consensus=consensus,
            sealer=sealer,
            exchanges=method.exchanges,
            guard=PrivacyGuard(ledgers[index]) if ledgers else None,
        )
        for index, ((name, rows), test_rows) in enumerate(clients)
    ]
