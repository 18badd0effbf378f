"""Feature disentanglement for sites without labels, from sums alone.

The sources train by themselves at first, which gives the source-only model. Its predictions give
an estimate of the targets' mix of classes. In the remaining rounds all sites train the network
against a domain classifier. The last sums give the one-class critic, and count both models'
predictions for the signs of harm.

A gain means something only against a source-only model that was trained to its end. Without DP
that model goes on beside the adapted one. Under DP a second model would halve the budget, so the
sources finish theirs first, in most of the rounds.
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

ADAPTED, PLAIN = "adapt", "source-only"  # the two models, as `method` names them in a report
MEANS, MIX, ONE_CLASS, CHECK = "input-means", "class-mix", "one-class", "harm-check"
PLAIN_UPDATE = "source-only-update"
SOURCE_MIX, TARGET_MIX = "source-mix", "target-mix"

_SOURCE_ONLY = "source-only."  # the prefix of that model's weights among the sums
# An encrypted sum needs a share from every site. A waiting target's zeros hide nobody's update,
# which `Policy` and the run's warning take into account.
_WAITING_SHARE = 0.01
_LEAST_SHIFT = 0.1  # in a class's share; self-training would magnify a smaller estimate's error
_RIDGE = 1.0  # shifted inputs also move predictions, so the estimate of the mix is half trusted


class _Recipe(NamedTuple):
    alone: float  # the part of the rounds in which only the sources train
    warm_up: float  # of the rounds: an untrained critic gives poor advice
    aligning: float  # the next part, before self-training: until then a target's guesses are poor
    target_share: float  # of the summed update, and so of its noise
    critic_weight: float  # its gradient shares a row's clip norm with the network's
    critic_rate: float  # relative to the network's


_PLAIN = _Recipe(0.16, warm_up=0.3, aligning=0.14, target_share=0.5, critic_weight=1, critic_rate=5)
_PRIVATE = _Recipe(0.66, 0.1, aligning=0, target_share=0.33, critic_weight=0.3, critic_rate=0.3)
_EARLY = _PRIVATE._replace(alone=0.33, warm_up=0.3)


class Adapt(Method):
    reads_moments = True  # the source-only model goes on from a copy

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        assert config.rounds is not None
        is_private, is_early = config.dp_epsilon is not None, config.early_source_only
        # Under DP the source-only model is final when the mix is estimated, and is counted then.
        self._checked = [ADAPTED] * (not is_early) if is_private else [ADAPTED, PLAIN]
        self.side_releases = (
            SideRelease(MEANS, 1, share=0.08),
            SideRelease(MIX, 1, share=0.03),
            SideRelease(ONE_CLASS, 1, share=0.01),
            *[SideRelease(CHECK, 1, share=0.02)] * bool(self._checked),
        )
        self._targets = config.unlabelled_site or ()
        self._recipe = (_EARLY if is_early else _PRIVATE) if is_private else _PLAIN
        self._rounds, self._block = config.rounds, rounds_per_block(config.rounds)
        self._alone = math.ceil(self._recipe.alone * config.rounds / self._block) * self._block
        if not (is_early or self.uses_targets):
            self._alone = config.rounds
        self._trains_both = not (is_private or is_early)
        self._restarts = is_private and not is_early

    @property
    def source_only_rounds(self) -> int:
        return self._rounds if self._trains_both else self._alone

    @property
    def second_updates(self) -> int:
        return (self._rounds - self._alone) * self._trains_both

    def opening(self) -> Sequence[Exchange]:
        return (Exchange(MEANS, self._sum_inputs, self._centre),)

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        updates = [Exchange("update", self.train, partial(self._step, round_))]
        if round_ <= self._alone:
            return updates
        if self._trains_both:
            step = partial(self._step, round_, of=PLAIN_UPDATE)
            updates.append(Exchange(PLAIN_UPDATE, partial(self.train, plain=True), step))
        # A crash can forfeit a whole block of rounds, so each later one offers the estimate again.
        return [self._estimate] * ((round_ - 1) % self._block == 0) + updates

    def closing(self) -> Sequence[Exchange]:
        checks = (
            Exchange(f"{CHECK}.{one}", partial(self._check, one), partial(_keep_counts, one))
            for one in self._checked
        )
        return self._estimate, Exchange(ONE_CLASS, self._sum_features, self._fit_one_class), *checks

    def updated_by(self, exchange: str, state: State) -> tuple[Weights, Weights]:
        if exchange != PLAIN_UPDATE:
            return super().updated_by(exchange, state)
        names = (name for name in state.sums if name.startswith(_SOURCE_ONLY))
        own = {name.removeprefix(_SOURCE_ONLY): state.sums[name] for name in names}
        return {name: own.pop(name) for name in state.weights}, own

    def train(self, site: SiteView, *, plain: bool = False) -> Answer:
        state, config, recipe = site.state, self.config, self._recipe
        is_target = site.name in self._targets
        is_adapting = site.round > self._alone and self.uses_targets and not plain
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
        warmth, trust = (
            min(1, max(0, done - wait) / recipe.warm_up) for wait in (0, recipe.aligning)
        )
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
                start=self._weights(PLAIN if plain else ADAPTED, site),
                share=None if config.shares_noise else share,
                cell_weights=by_class,
                terms=terms * scale,
            )
        )

    @property
    def uses_targets(self) -> bool:
        return bool(self.config.invariance_weight or self.config.self_training_weight)

    @property
    def _estimate(self) -> Exchange:
        return Exchange(MIX, self._count_for_mix, self._correct_for_mix)

    def _rows(self, state: State, *, of_targets: bool) -> int:
        targets = self._targets
        return sum(n for name, n in state.site_rows.items() if (name in targets) == of_targets)

    def _weights(self, model: str, site: SiteView) -> Weights:
        if model == PLAIN:
            return self.updated_by(PLAIN_UPDATE, site.state)[0]
        return site.state.weights if site.name in self._targets else for_sources(site.state)

    def _class_weights(self, state: State) -> np.ndarray:
        sources, targets = state.sums[SOURCE_MIX], state.sums[TARGET_MIX]
        if self.config.same_class_mix or np.abs(targets - sources).max() <= _LEAST_SHIFT:
            return np.ones_like(sources)
        return np.asarray(targets / sources)

    def _step(self, round_: int, state: State, total: Total, of: str = "update") -> None:
        first, last = 0, self._rounds
        if self._restarts:  # each of the two trainings has a whole schedule
            first, last = (0, self._alone) if round_ <= self._alone else (self._alone, last)
        rate = min(1, 2 * (1 - (round_ - 1 - first) / (last - first)))  # the fall lets it settle
        for name, values in self.updated_by(of, state)[0].items():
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

    def _count_predictions(self, site: SiteView, release: str) -> Answer:
        def function(_: Tensor, label: Tensor, group: Tensor, scores: Tensor) -> Tensor:
            return torch.outer(self._slot(site, label), (scores >= scores.max()).float())

        return site.ask(ClippedSum(release, function, 1.0, index=0))

    def _count_for_mix(self, site: SiteView) -> Answer | None:
        return None if TARGET_MIX in site.state.sums else self._count_predictions(site, MIX)

    def _check(self, model: str, site: SiteView) -> Answer:
        shared, site.state.weights = site.state.weights, self._weights(model, site)
        try:
            return self._count_predictions(site, CHECK)
        finally:
            site.state.weights = shared

    def _correct_for_mix(self, state: State, total: Total) -> None:
        sums = state.sums
        if TARGET_MIX in sums:
            return
        moments = {n: v for n, v in sums.items() if self._trains_both and n.startswith("adam.")}
        sums |= {_SOURCE_ONLY + name: own.copy() for name, own in (state.weights | moments).items()}
        _keep_counts(PLAIN, state, total)
        sums[SOURCE_MIX], sums[TARGET_MIX] = estimate_mixes(total.values, total.variance or 0)
        if CENTRE in state.weights and self.uses_targets:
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


def _keep_counts(model: str, state: State, total: Total) -> None:
    state.sums[f"{CHECK}.{model}"] = np.asarray(total.values)
    state.sums[f"{CHECK}.{model}.variance"] = np.array([total.variance or 0.0])


def predictions_counted(state: State, model: str) -> tuple[np.ndarray, float] | None:
    """The training rows as `estimate_mixes` takes them, and the variance of the noise in a cell."""
    if (name := f"{CHECK}.{model}") not in state.sums:
        return None
    return state.sums[name], state.sums[f"{name}.variance"].item()


def source_only(state: State) -> Weights | None:
    """The weights that no target has changed, or None until the mix has been estimated."""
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
