"""The coordinator's half: it trains two critics on the feature rows that sites send."""

from collections import deque

import numpy as np
import torch
from sklearn.linear_model import SGDOneClassSVM
from torch import Tensor
from torch.nn import functional

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.methods.adapt.site import BETAS, FEATURES, SENT, Diverged
from secure_dbfed.models.disentangler import Critics
from secure_dbfed.models.weights import get_weights
from secure_dbfed.protocol.driver import Sites
from secure_dbfed.protocol.messages import Turn

_STEPS, _LR = 3, 2e-3
_OUTLIER_SHARE = 0.1
_ROUNDS_PER_SVM = 10
_MOST_SVM_ROWS = 1024


class CriticTrainer:
    def __init__(self, sites: Sites, critics: Critics, seed: int) -> None:
        self._sites, self._critics = sites, critics
        self._generator = np.random.default_rng(seed)
        self._optimizer = torch.optim.Adam(critics.domain.parameters(), _LR, BETAS, fused=True)

    def exchange(self, round_: int) -> None:
        """Feature rows cannot be summed, so each site's reply is read by itself."""
        replies = self._sites.ask(Turn(exchange=FEATURES, round=round_, phase="send"), {})
        rows = [np.concatenate([reply[part] for part in SENT]) for reply in replies]
        features = torch.from_numpy(np.concatenate(rows))
        if not features.isfinite().all():
            raise Diverged
        domains = torch.from_numpy(np.repeat(np.arange(len(rows)), list(map(len, rows))))
        self._train_domain_classifier(features, domains)
        if (round_ - 1) % _ROUNDS_PER_SVM == 0:
            self._fit_one_class(features)
        weights: Payload = get_weights(self._critics)
        deque(
            self._sites.ask(Turn(exchange=FEATURES, round=round_, phase="receive"), weights),
            maxlen=0,
        )

    def _train_domain_classifier(self, features: Tensor, domains: Tensor) -> None:
        balance = 1 / domains.bincount()
        for _ in range(_STEPS):
            self._optimizer.zero_grad()
            functional.cross_entropy(self._critics.domain(features), domains, balance).backward()
            self._optimizer.step()

    def _fit_one_class(self, features: Tensor) -> None:
        rows = self._generator.permutation(len(features))[:_MOST_SVM_ROWS]
        mapped = self._critics.fourier(features[rows]).numpy()
        svm = SGDOneClassSVM(nu=_OUTLIER_SHARE, max_iter=10, tol=None, random_state=0).fit(mapped)
        # A few epochs find the direction. Its best offset leaves the share nu of rows outside.
        offset = max(float(np.quantile(mapped @ svm.coef_, _OUTLIER_SHARE)), 1e-6)
        with torch.no_grad():
            self._critics.one_class.weight[0] = torch.from_numpy(svm.coef_ / offset)
            self._critics.one_class.bias.fill_(-1)
