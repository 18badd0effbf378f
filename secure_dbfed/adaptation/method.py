"""Feature disentanglement for sites without labels, from sums alone.

The sources train by themselves at first, which gives the source-only model. Its predictions give
an estimate of the targets' mix of classes. In the remaining rounds all sites train the network
against a domain classifier. A last sum gives the one-class critic.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.adaptation.networks import CENTRE, CRITIC, fourier, loss_weights
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import ClippedSum, Train
from secure_dbfed.federation.stage import Exchange, SiteView, State
from secure_dbfed.methods.method import Method
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.schedule import rounds_per_block

MEANS, MIX, ONE_CLASS = "input-means", "class-mix", "one-class"
SOURCE_MIX, TARGET_MIX = "source-mix", "target-mix"

_SOURCE_ONLY = "source-only."  # the prefix of that model's weights among the sums
_WARM_UP = 0.3  # of the rounds: an untrained critic gives poor advice
# An encrypted sum needs a share from every site. A waiting target's zeros hide nobody's update,
# which `Policy` and the run's warning take into account.
_WAITING_SHARE = 0.01
_LEAST_SHIFT = 0.1  # in a class's share; self-training would magnify a smaller estimate's error
_RIDGE = 1.0  # shifted inputs also move predictions, so the estimate of the mix is half trusted


class _Recipe(NamedTuple):
    alone: float  # the part of the rounds in which only the sources train
    aligning: float  # the next part, before self-training: until then a target's guesses are poor
    target_share: float  # of the summed update, and so of its noise
    critic_weight: float  # its gradient shares a row's clip norm with the network's
    critic_rate: float  # relative to the network's


_PLAIN = _Recipe(alone=0.16, aligning=0.14, target_share=0.5, critic_weight=1.0, critic_rate=5.0)
_PRIVATE = _Recipe(alone=0.33, aligning=0.0, target_share=0.33, critic_weight=0.3, critic_rate=0.3)


class Adapt(Method):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        assert config.rounds is not None
        self.side_releases = (
            SideRelease(MEANS, 1, share=0.08),
            SideRelease(MIX, 1, share=0.03),
            SideRelease(ONE_CLASS, 1, share=0.01),
        )
        self._targets = config.unlabelled_site or ()
        self._recipe = _PLAIN if config.dp_epsilon is None else _PRIVATE
        self._rounds, self._block = config.rounds, rounds_per_block(config.rounds)
        self._alone = math.ceil(self._recipe.alone * config.rounds / self._block) * self._block

    def opening(self) -> Sequence[Exchange]:
        return (Exchange(MEANS, self._sum_inputs, self._centre),)

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        update = Exchange("update", self.train, partial(self._step, round_))
        # A crash can forfeit a whole block of rounds, so each later one offers the estimate again.
        if round_ > self._alone and (round_ - 1) % self._block == 0:
            return self._estimate, update
        return (update,)

    def closing(self) -> Sequence[Exchange]:
        return self._estimate, Exchange(ONE_CLASS, self._sum_features, self._fit_one_class)

    def train(self, site: SiteView) -> Answer:
        state, config, recipe = site.state, self.config, self._recipe
        is_target = site.name in self._targets
        is_adapting = site.round > self._alone and self._uses_targets
        targets = recipe.target_share if is_adapting else _WAITING_SHARE
        # A site's part of its own side, which is the sources or the targets.
        part = state.site_rows[site.name] / self._rows(state, of_targets=is_target)
        share = (
            site.share if config.shares_noise else part * (targets if is_target else 1 - targets)
        )
        if is_target and not (is_adapting or config.shares_noise):  # it reads no row
            return Answer({n: np.zeros_like(w) for n, w in state.weights.items()}, None, share)
        # Both sides weigh the same, however their shares differ.
        sources = self._rows(state, of_targets=False) / sum(state.site_rows.values())
        scale = part * (sources if config.shares_noise else 1 - targets) / share
        done = (site.round - self._alone) / self._rounds * is_adapting
        warmth, trust = (min(1, max(0, done - wait) / _WARM_UP) for wait in (0, recipe.aligning))
        terms = loss_weights(
            list(state.site_rows).index(site.name),
            len(state.site_rows),
            task=not is_target,
            self_training=(config.self_training_weight or 0) * trust * is_target,
            critic=recipe.critic_weight * is_adapting,
            invariance=(config.invariance_weight or 0) * warmth,
        )
        by_class = None
        if is_adapting and not is_target:
            by_class = np.tile(self._class_weights(state), (len(state.spec.groups), 1))
        return site.ask(
            Train(
                start=state.weights if is_target else for_sources(state),
                share=None if config.shares_noise else share,
                cell_weights=by_class,
                terms=terms * scale,
            )
        )

    @property
    def _uses_targets(self) -> bool:
        return bool(self.config.invariance_weight or self.config.self_training_weight)

    @property
    def _estimate(self) -> Exchange:
        return Exchange(MIX, self._count_predictions, self._correct_for_mix)

    def _rows(self, state: State, *, of_targets: bool) -> int:
        targets = self._targets
        return sum(n for name, n in state.site_rows.items() if (name in targets) == of_targets)

    def _class_weights(self, state: State) -> np.ndarray:
        sources, targets = state.sums[SOURCE_MIX], state.sums[TARGET_MIX]
        if self.config.same_class_mix or np.abs(targets - sources).max() <= _LEAST_SHIFT:
            return np.ones_like(sources)
        return np.asarray(targets / sources)

    def _step(self, round_: int, state: State, total: Total) -> None:
        rate = min(1, 2 * (1 - (round_ - 1) / self._rounds))  # the fall lets the game settle
        for name, values in state.weights.items():
            own = self._recipe.critic_rate if name.startswith(CRITIC) else 1
            values += rate * own * total.values[name]

    def _slot(self, site: SiteView, label: Tensor) -> Tensor:
        """One-hot: a source row's class, or a last place for every target row.

        All sites then answer in one form, as encryption and shared noise require.
        """
        is_target = site.name in self._targets
        return functional.pad(label * (not is_target), (0, 1), value=float(is_target))

    def _sum_inputs(self, site: SiteView) -> Answer | None:
        def function(inputs: Tensor, label: Tensor, *_: Tensor) -> Tensor:
            return torch.outer(self._slot(site, label), functional.normalize(inputs, dim=0))

        return site.ask(ClippedSum(MEANS, function, 1.0)) if CENTRE in site.state.weights else None

    def _centre(self, state: State, total: Total) -> None:
        if CENTRE in state.weights:
            means = total.values / self._rows(state, of_targets=False)
            means[-1] = total.values[-1] / self._rows(state, of_targets=True)
            state.sums[MEANS] = means
            state.weights[CENTRE] = np.asarray(sum(means[:-1]), np.float32)

    def _count_predictions(self, site: SiteView) -> Answer | None:
        def function(_: Tensor, label: Tensor, group: Tensor, scores: Tensor) -> Tensor:
            return torch.outer(self._slot(site, label), (scores >= scores.max()).float())

        is_known = TARGET_MIX in site.state.sums
        return None if is_known else site.ask(ClippedSum(MIX, function, 1.0, index=0))

    def _correct_for_mix(self, state: State, total: Total) -> None:
        sums = state.sums
        if TARGET_MIX in sums:
            return
        sums |= {_SOURCE_ONLY + name: values.copy() for name, values in state.weights.items()}
        sums[SOURCE_MIX], sums[TARGET_MIX] = estimate_mixes(total.values, total.variance or 0)
        if CENTRE in state.weights and self._uses_targets:
            # What another mix of classes explains is no shift of the domain, and must stay.
            excess = (self._class_weights(state) - 1)[:, None] * sums[MEANS][:-1]
            state.weights[CENTRE] = np.asarray(sums[MEANS][-1] - sum(excess), np.float32)

    def _sum_features(self, site: SiteView) -> Answer:
        classes = len(site.state.spec.classes)

        def function(_: Tensor, label: Tensor, group: Tensor, outputs: Tensor) -> Tensor:
            return fourier(outputs[classes:])

        return site.ask(ClippedSum(ONE_CLASS, function, 1.0, reads_outputs=True))

    def _fit_one_class(self, state: State, total: Total) -> None:
        """With nu = 1, the weights of a one-class SVM are the mean of the mapped rows."""
        state.sums[ONE_CLASS] = np.asarray(total.values / sum(state.site_rows.values()), np.float32)


def source_only(state: State) -> Weights | None:
    """The weights from before the targets joined in, or None until then."""
    if TARGET_MIX not in state.sums:
        return None
    return {name: state.sums[_SOURCE_ONLY + name] for name in state.weights}


def for_sources(state: State) -> Weights:
    """The model as the sources' rows go through it: around their own centre."""
    centre = state.sums.get(_SOURCE_ONLY + CENTRE)
    return state.weights if centre is None else state.weights | {CENTRE: centre}


def estimate_mixes(counts: np.ndarray, variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The sources' and the targets' mix of classes, by black-box shift estimation.

    `counts[label, prediction]` has the targets' predictions in a last row. See Lipton et al., 2018.
    """
    classes = counts.shape[1]
    # A class that is lost in the noise must not get a huge weight.
    sizes = np.maximum(counts.sum(1), 1 + 2 * math.sqrt(variance * classes))
    rates, prior = counts / sizes[:, None], sizes[:-1] / sizes[:-1].sum()
    confusion, ridge = rates[:-1], _RIDGE * np.eye(classes)
    mix = np.linalg.solve(confusion @ confusion.T + ridge, confusion @ rates[-1] + ridge @ prior)
    mix = np.maximum(mix, prior / 10)
    # Processors differ in the last bits, and all sites must hold the very same model.
    return np.round(prior, 6).clip(1e-6), np.round(mix / mix.sum(), 6)
