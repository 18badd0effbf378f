"""How well the features were disentangled. Only a simulation can pool the clients' parts so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.adaptation import probes
from secure_dbfed.adaptation.networks import Parts, Splitter, parts_of
from secure_dbfed.adaptation.report.plots import feature_plot
from secure_dbfed.adaptation.report.sections import (
    AdaptReport,
)
from secure_dbfed.data.examples import Domain, Inputs

Features = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """Some rows of one side of a domain's split, in random order."""

    rows: np.ndarray
    parts: Features

    @property
    def shared(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows, np.hstack([self.parts["extracted"], self.parts["invariant"]])


def _sample(inputs: Inputs, network: Splitter, marked: np.ndarray, seed: int) -> Sample:
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(marked))[: probes.MOST_ROWS]
    return Sample(rows, parts_of(network, inputs.select(rows)))


def measure(
    report: AdaptReport,
    domains: Sequence[Domain],
    inputs: Sequence[Inputs],
    networks: Sequence[Splitter],
    seed: int,
) -> bytes:
    """Add the report's fields, and return the plot. `inputs` are as the networks take them."""
    each = list(zip(domains, inputs, networks, strict=True))
    training = [_sample(rows, network, ~one.held_out, seed) for one, rows, network in each]
    held_out = [_sample(rows, network, one.held_out, seed) for one, rows, network in each]
    titles = [f"{one.name} ({'source' if one.is_source else 'target'})" for one in domains]
    plot = feature_plot(dict(zip(titles, (one.parts for one in held_out), strict=True)))

    def part(samples: Sequence[Sample], name: str) -> list[np.ndarray]:
        return [one.parts[name] for one in samples]

    report.probes = {
        name: probes.domain_probe(part(training, name), part(held_out, name))
        for name in Parts._fields
    }
    report.reconstruction = probes.reconstruction(
        part(held_out, "extracted"), part(held_out, "random")
    )
    report.input_recovery = [
        probes.input_recovery(domain.name, domain.rows.inputs, known.shared, secret.shared)
        for domain, known, secret in zip(domains, training, held_out, strict=True)
    ]
    return plot
