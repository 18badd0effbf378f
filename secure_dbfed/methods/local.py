"""The baseline without a federation: each client trains alone, and sends nothing."""

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.federation.site import Exchange, Site
from secure_dbfed.methods.method import Method
from secure_dbfed.models.weights import Weights


def own_weights(site: Site) -> Weights:
    start = site.consensus.weights
    return {name: site.memory.get(f"own.{name}", values) for name, values in start.items()}


def _train_alone(site: Site, round_: int) -> Payload:
    weights = own_weights(site)
    for name, change in site.train(weights, round_).items():
        site.memory[f"own.{name}"] = weights[name] + change
    return {}


def local() -> Method:
    return Method((), (Exchange("update", _train_alone),), (), model_per_client=True)
