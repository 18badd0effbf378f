"""The baseline without a federation: each client trains alone, and sends nothing."""

from collections.abc import Sequence

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.queries import Train
from secure_dbfed.federation.stage import Exchange, SiteView
from secure_dbfed.methods.method import Method
from secure_dbfed.models.spec import Weights


def own_name(weight: str) -> str:
    """Under which a site's memory holds its own copy."""
    return f"own.{weight}"


def own_weights(start: Weights, memory: Payload) -> Weights:
    return {name: memory.get(own_name(name), values) for name, values in start.items()}


class Local(Method):
    def exchanges(self, round_: int) -> Sequence[Exchange]:
        return (Exchange("update", self.train),)

    def train(self, site: SiteView) -> None:
        weights = own_weights(site.state.weights, site.memory)
        for name, change in site.ask(Train(start=weights, share=1.0)).values.items():
            site.memory[own_name(name)] = weights[name] + change
