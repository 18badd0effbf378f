"""model.safetensors, opened for use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.networks import backbone_of, network_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.store.arrays import Arrays, read_arrays, under
from secure_dbfed.store.folder import DAMAGED, RunFolder

FROZEN = "frozen"  # the prefix of a frozen backbone


@dataclass(frozen=True)
class StoredModel:
    path: Path
    arrays: Arrays
    spec: ModelSpec

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        return cls(path, *read_arrays(path, ModelSpec, RunFolder(path.parent).remedy(path)))

    def owner(self, client: str | int | None) -> str | None:
        """Whose model `client` picks, or None where all clients have the same."""
        clients = self.spec.clients
        if not clients and client is not None:
            raise InputError("This run has one model for all sites. Leave out --client.")
        if client is None and len(clients) > 1:
            raise InputError(
                f"A local run has a model for each site. Pick one with --client: "
                f"{listing(clients)}."
            )
        return clients[place_of(clients, client or 0)] if clients else None

    def network(self, model: CustomModel | None, client: str | int | None) -> nn.Sequential:
        """Any frozen backbone, and then the trained network."""
        spec, arrays = self.spec, {n: v for n, v in self.arrays.items() if "/" not in n}
        if owner := self.owner(client):
            arrays = under(f"client-{spec.clients.index(owner)}", self.arrays)
        with torch.random.fork_rng([]):
            parts = [(network_of(spec, model), arrays)]
            if spec.frozen_backbone:
                parts.insert(0, (backbone_of(spec), under(FROZEN, self.arrays)))
        try:
            for network, own in parts:
                network.load_state_dict({name: torch.from_numpy(v) for name, v in own.items()})
        except RuntimeError as error:
            remedy = DAMAGED if model is None else "Pass the model that it was trained with."
            raise InputError(f"{self.path} does not fit the network. {remedy}") from error
        return nn.Sequential(*(network for network, _ in parts))


def place_of(names: Sequence[str], client: str | int) -> int:
    name = str(client)
    if name in names:
        return names.index(name)
    if name.isdecimal() and int(name) < len(names):
        return int(name)
    raise InputError(f"There is no site {name!r}. {suggestion(name, names)}")
