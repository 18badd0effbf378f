"""FedProx (Li et al., 2020): FedAvg with a penalty that keeps a client near the shared model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from secure_dbfed.core.queries import Train
from secure_dbfed.federation.stage import Contribution, SiteView
from secure_dbfed.methods.method import Method

DEFAULT_MU = 0.01


class FedProx(Method):
    def train(self, site: SiteView) -> Contribution:
        return site.ask(Train(penalty=self._proximal_term))

    def _proximal_term(self, weights: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> Tensor:
        mu = DEFAULT_MU if self.config.fedprox_mu is None else self.config.fedprox_mu
        squares = [(values - start[name]).square().sum() for name, values in weights.items()]
        return mu / 2 * torch.stack(squares).sum()
