"""A site fits its specific disentangler and its reconstructor against the two finished critics.

It uses its own rows without noise. That is sound because nothing that it sends comes afterwards.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.adaptation.networks import (
    LocalNetwork,
    SharedNetwork,
    Splitter,
    fourier,
    parts_of,
)
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Inputs

_MOST_STEPS, _BATCH_SIZE, _LR = 200, 128, 0.01
_FAR = 0.25  # of the SVM's mean score: below this a row lies well outside


def fit_local(
    config: TrainConfig, shared: SharedNetwork, one_class: Tensor, domain: int, inputs: Inputs
) -> LocalNetwork:
    with torch.random.fork_rng([]):
        # All sites start alike, so that only their training can set the specific parts apart.
        torch.default_generator.manual_seed(config.seed)
        local = LocalNetwork()
        parts = parts_of(
            Splitter(shared, deepcopy(local).to(shared.classifier.weight.device)), inputs
        )
        features = [torch.from_numpy(parts[name]) for name in ("extracted", "invariant")]
        critic = deepcopy(shared.critic).cpu().requires_grad_(False)
        optimizer = torch.optim.Adam(local.parameters(), _LR, fused=True)
        steps = min(_MOST_STEPS, 2 * (config.rounds or 1))
        for step in range(steps):
            rows = torch.randint(len(inputs), (_BATCH_SIZE,))
            optimizer.zero_grad()
            _loss(
                config, local, critic, one_class, domain, *(one[rows] for one in features)
            ).backward()
            optimizer.param_groups[0]["lr"] = _LR * min(1, 2 * (1 - step / steps))
            optimizer.step()
    return local


def _loss(
    config: TrainConfig,
    local: LocalNetwork,
    critic: nn.Module,
    one_class: Tensor,
    domain: int,
    extracted: Tensor,
    invariant: Tensor,
) -> Tensor:
    specific = local.specific(extracted)
    unrecognised: Tensor = -critic(specific).log_softmax(1)[:, domain].mean()
    familiarity = fourier(specific) @ one_class / (one_class @ one_class)
    error = functional.mse_loss(local.rebuild(invariant, specific), extracted)
    return (
        (config.specificity_weight or 0) * unrecognised
        + (config.one_class_weight or 0) * (familiarity - _FAR).relu().mean()
        + (config.reconstruction_weight or 0) * error
    )
