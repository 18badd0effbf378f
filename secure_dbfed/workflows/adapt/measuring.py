"""How well the features were disentangled. Only a simulation can pool the clients' parts so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from secure_dbfed.data.domains import Domain
from secure_dbfed.methods.adapt.site import SENT
from secure_dbfed.models.disentangler import Parts, Splitter, parts_of
from secure_dbfed.workflows.adapt import probes

Features = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """Some rows of one side of a domain's split, in random order."""

    rows: np.ndarray
    parts: Features

    @property
    def sent(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows, np.concatenate([self.parts[name] for name in SENT], 1)


def sample(domain: Domain, network: Splitter, marked: np.ndarray, seed: int) -> Sample:
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(marked))[: probes.MOST_ROWS]
    return Sample(rows, parts_of(network, domain.rows.inputs.select(rows)))


def measure(
    domains: Sequence[Domain], training: Sequence[Sample], held_out: Sequence[Sample]
) -> dict[str, Any]:
    """`domains` hold the inputs as they were read: pixels, and not a frozen backbone's features."""

    def part(samples: Sequence[Sample], name: str) -> list[np.ndarray]:
        return [one.parts[name] for one in samples]

    return {
        "probes": {
            name: probes.domain_probe(part(training, name), part(held_out, name))
            for name in Parts._fields
        },
        "reconstruction": probes.reconstruction(
            part(held_out, "extracted"), part(held_out, "random")
        ),
        "input_recovery": [
            {"name": domain.name}
            | probes.input_recovery(domain.rows.inputs, known.sent, secret.sent)
            for domain, known, secret in zip(domains, training, held_out, strict=True)
        ],
    }
