"""A finished run of `adapt`."""

from typing import Any

import numpy as np

from secure_dbfed.adaptation.folder import read_local_network
from secure_dbfed.adaptation.networks import SharedNetwork, Splitter, parts_of
from secure_dbfed.adaptation.report.sections import (
    AdaptReport,
)
from secure_dbfed.adaptation.scoring import adapt_assessment
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.sections import (
    Findings,
)
from secure_dbfed.inference.in_use import ModelInUse
from secure_dbfed.inference.new_rows import Labelled, Reading
from secure_dbfed.inference.run import Run
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.store.model import place_of
from secure_dbfed.store.report import Provenance


class AdaptRun(Run):
    _kind = AdaptReport
    _stated: AdaptReport

    def features(
        self, data: Any, *, client: str | int | None = None, **reading: Any
    ) -> dict[str, np.ndarray]:
        """The last two parts come from the networks of `client`, by default the only target.

        An image that cannot be read gives NaN.
        """
        adaptation = self._stored.spec.adaptation
        if self._stated.method != "adapt" and self._stated.adapted:  # it alone has these parts
            inner = AdaptRun(self._folder.adapted, self._model, self._device)
            return inner.features(data, client=client, **reading)
        if self._stated.method != "adapt" or not adaptation:
            return super().features(data)
        targets = self._stated.data.names("target")
        if self._stated.federation:
            site = self._stated.federation.site
            if (
                client is not None
                and adaptation.domains[place_of(adaptation.domains, client)] != site
            ):
                raise InputError(f"Only the networks of {site!r} are here. Leave out --client.")
            client = site
        if client is None and len(targets) > 1:
            raise InputError(
                f"Each site has its own specific part. Pick one with --client: "
                f"{listing(adaptation.domains)}."
            )
        place = place_of(adaptation.domains, targets[0] if client is None else client)
        network = self._network(None)
        shared = network[-1]
        assert isinstance(shared, SharedNetwork)
        network[-1] = Splitter(shared, read_local_network(self._folder, place))
        rows = self._reader.unlabelled(data, Reading(**reading))
        found = parts_of(network.to(choose_device(self._device)), rows.inputs)
        return {n: rows.in_order(found[n], np.nan) for n in ("invariant", "specific", "random")}

    def _provenance(self, model: ModelInUse, rows: Labelled) -> Provenance:
        made = super()._provenance(model, rows)
        made.data = made.data.model_copy(update={"evaluated": True, "held_out_only": False})
        return made

    def _findings(self, spec: ModelSpec, counts: CountedRows) -> Findings:
        return adapt_assessment((counts.whole or counts).confusion[0], counts.names, counts.scores)
