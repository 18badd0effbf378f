"""DBFed ("Debiasing Federated Learning Framework based on Domain-Independent").

It is FedAvg with one slice of the head for each group. The loss is in `models.objective`.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram, Train
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.groups import default_min_group_size
from secure_dbfed.federation.stage import Exchange, SiteView, State
from secure_dbfed.methods.method import Method

GROUP_COUNTS, PRIORS = "group-counts", "group-priors"

_DEVIATIONS_OF_SKEW = 4


class DBFed(Method):
    side_releases = (SideRelease(GROUP_COUNTS, count=1, share=0.02),)
    slice_per_group = True

    def opening(self) -> Sequence[Exchange]:
        return (Exchange(GROUP_COUNTS, self._count_groups, self._choose_slices),)

    def train(self, site: SiteView) -> Answer:
        priors = site.state.sums.get(PRIORS)
        if GROUP_COUNTS not in site.memory:
            return site.ask(Train(cell_offsets=priors))
        own, deviation = site.memory[GROUP_COUNTS], float(site.memory["deviation"][0])
        offsets, trust = skew_correction(own, site.state.sums[GROUP_COUNTS], deviation)
        if priors is not None:
            offsets = priors if offsets is None else priors + offsets
        update = site.ask(Train(cell_offsets=offsets))
        return replace(update, values={name: trust * v for name, v in update.values.items()})

    def _count_groups(self, site: SiteView) -> Answer:
        spec = site.state.spec
        # A summed step has no skew to correct, and with more classes the offsets do harm.
        if self.config.local_steps == 1 or len(spec.classes) > 2 or spec.counts_groups_only:
            by: list[Axis] = ["group", "label"] if self.config.group_priors else ["group"]
            return site.ask(Histogram(GROUP_COUNTS, by))
        answer = site.ask(Histogram(GROUP_COUNTS, ["group", "label"]))
        site.memory[GROUP_COUNTS] = answer.values
        site.memory["deviation"] = np.sqrt([answer.variance or 0])
        return answer

    def _choose_slices(self, state: State, total: Total) -> None:
        """A slice that few rows train is mostly noise, and must not have a vote in the average."""
        if strength := self.config.group_priors:
            state.sums[PRIORS] = strength * group_priors(total.values, total.variance or 0)
        if state.spec.curves:  # all groups share them, and differ in their priors alone
            return
        cells = state.sums[GROUP_COUNTS] = total.values.reshape(state.spec.slices, -1)
        sizes, deviation = cells.sum(1), np.sqrt((total.variance or 0) * cells.shape[1])
        least = self.config.min_group_size
        if least is None:
            least = default_min_group_size(sum(state.site_rows.values()), state.spec.slices)
        present = sizes > 2 * deviation
        large = present & (sizes >= least)
        voting = np.flatnonzero(large if large.any() else present)
        if 0 < len(voting) < state.spec.slices:
            state.spec = state.spec.model_copy(update={"active_slices": tuple(voting.tolist())})
        if strength and len(voting):
            weights = sizes * np.isin(np.arange(len(sizes)), voting)
            shares = tuple((weights / weights.sum()).round(6).tolist())
            state.spec = state.spec.model_copy(update={"slice_weights": shares})


def group_priors(cells: np.ndarray, variance: float) -> np.ndarray:
    """log P(class | group) − log P(class). Added to the logits in training alone, it explains how
    the groups differ, so that the inputs need not. A small or noisy group is drawn towards 0.
    """
    cells, deviation = cells.clip(0), round(variance, 6) ** 0.5
    usual = cells.sum(0) + 1 + deviation
    usual, prior = usual / usual.sum(), (5 + 3 * deviation) * cells.shape[1]
    return np.asarray(
        np.log((cells + prior * usual) / (cells.sum(1, keepdims=True) + prior) / usual)
    )


def skew_correction(
    own: np.ndarray, total: np.ndarray, deviation: float
) -> tuple[np.ndarray | None, float]:
    """Offsets for a site's logits in training, and a factor for its update, from [group, class].

    A site that sees a group with nearly one class drives that slice towards the class, and Adam
    takes full steps however few such rows there are. The offsets make the site's own mix of
    classes what it expects, so that it has nothing of the kind to teach.
    A site whose mix could be chance is left as it is.
    """
    own, total, prior = own.clip(0), total.clip(0) + 1, 1 + deviation
    mix, rows = total / total.sum(1, keepdims=True), own.sum(1, keepdims=True)
    usual_variety = rows * mix * (1 - mix)
    chance = _DEVIATIONS_OF_SKEW * np.sqrt(usual_variety + deviation**2) + 1
    skewed = (np.abs(own - rows * mix) > chance).any(1, keepdims=True)
    if not skewed.any():
        return None, 1.0
    offsets = skewed * np.log((own + prior * mix) / ((rows + prior) * mix))
    if deviation:  # noise already keeps Adam's steps in proportion to the gradient
        return offsets, 1.0
    # With one class in each group, Adam would blow what little gradient is left up to full steps.
    variety = (own * (1 - own / rows.clip(1))).sum() / usual_variety.sum()
    return offsets, float(np.clip(4 * variety, 0.05, 1))
