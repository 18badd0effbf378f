"""Membership of a known record, from what every site sends in all rounds together.

The attacker holds a list of suspects for each site. A lottery leaves a third of them out, the run
is repeated without those, and the attacker tries to tell them from the others. All suspects are the
site's own rows, so no difference between populations can pass for membership.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from secure_dbfed.attacks.membership import score_membership
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.rerun import SentCounts, rerun
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence
from secure_dbfed.attacks.whitening import DenseLayers, Whitener, likeness
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import pooled
from secure_dbfed.models.spec import Weights
from secure_dbfed.progress import track

_BLOCKS = 6  # the updates of neighbouring rounds are added, and attacked as one
_MOST_SUSPECTS, _MOST_IMAGES, _MOST_VALUES = 40_000, 1500, 2**25
_ENOUGH_LEFT_OUT = 400  # at one site, over all its lotteries
_FEWEST_SUSPECTS = 6  # with fewer, pooled lotteries would give too many false alarms
_MOST_RERUNS, _MOST_SITES_IN_RERUNS, _MOST_ROWS_IN_RERUNS = 12, 50, 20_000
_MOST_KEPT_VALUES = 2**26  # of the weights that the rounds began with


@dataclass(frozen=True)
class _Lottery:
    """At one site. A suspect is a person where people are known, and otherwise a row."""

    trained: Examples
    listed: Examples
    suspect_of_row: np.ndarray
    members: np.ndarray  # for each suspect

    @classmethod
    def drawn(cls, rows: Examples, most_rows: int, generator: np.random.Generator) -> "_Lottery":
        people = np.arange(len(rows)) if rows.people is None else rows.people
        everyone = generator.permutation(np.unique(people))
        suspects = np.sort(
            everyone[: max(_FEWEST_SUSPECTS, most_rows * len(everyone) // len(rows))]
        )
        members = generator.permutation(len(suspects)) >= len(suspects) // 3 * (
            len(suspects) >= _FEWEST_SUSPECTS
        )
        listed = np.flatnonzero(np.isin(people, suspects))
        trained = rows.select(np.flatnonzero(~np.isin(people, suspects[~members])))
        return cls(trained, rows.select(listed), np.searchsorted(suspects, people[listed]), members)


class _Attacker:
    """It hears every update, and holds the lists of suspects without the lottery's result."""

    def __init__(
        self,
        target: AuditedRun,
        layers: DenseLayers,
        lists: list[Examples],
        clip_norm: float | None,
        generator: np.random.Generator,
    ) -> None:
        self._target, self._layers, self._clip_norm = target, layers, clip_norm
        self._rows, self._generator = pooled(*lists), generator
        self._places = [slice(*ends) for ends in pairwise(np.cumsum([0, *map(len, lists)]))]
        self._length = math.ceil(target.rounds / _BLOCKS)
        self._starts: dict[int, Weights] = {}
        self._updates: dict[int, list[Tensor]] = {}
        self._scores = np.zeros((2, len(self._rows)))  # alone, and within a sum

    def hear(self, round_: int, start: Weights, site: int, update: Weights) -> None:
        if round_ not in self._starts:
            if (round_ - 1) % self._length == 0:
                self._attack_block()
            self._starts[round_] = {name: values.copy() for name, values in start.items()}
        found = self._layers.matrices(update)
        earlier = self._updates.get(site) or [torch.zeros_like(one) for one in found]
        self._updates[site] = [one + other for one, other in zip(found, earlier, strict=True)]

    def scores(self) -> list[np.ndarray]:
        """For each site, [alone and within a sum, listed rows]."""
        self._attack_block()
        if not self._scores.any():
            raise CannotAttackError("The method sends no update of the weights.")
        return [self._scores[:, place] for place in self._places]

    def _attack_block(self) -> None:
        if not self._updates:
            return
        target, starts = self._target, list(self._starts.values())
        middle = {name: np.mean([start[name] for start in starts], 0) for name in starts[0]}
        sizes = [len(rows) for rows in target.sites]
        for layer, factors in enumerate(self._layers.factors(middle, self._rows, self._clip_norm)):
            whitener = Whitener(factors, self._generator)
            seen = torch.stack([self._updates[site][layer] for site in range(len(sizes))])
            expected = torch.stack(
                [
                    factors.slopes[at].T @ factors.inputs[at] * (size / (at.stop - at.start))
                    for at, size in zip(self._places, sizes, strict=True)
                ]
            )
            sums: dict[tuple[int, ...], Tensor] = {}  # most sites lie in the same one
            for site, place in enumerate(self._places):
                senders = tuple(sorted([site, *target.at(site).bystanders]))
                if senders not in sums:
                    parts = (matrices[list(senders)].sum(0) for matrices in (seen, expected))
                    sums[senders] = whitener.direction(*parts)
                alone = whitener.direction(seen[site], expected[site])
                self._scores[:, place] += likeness(factors, place, [alone, sums[senders]])
        self._starts, self._updates = {}, {}


class OverRounds:
    """The same lotteries for both arms. A small site gets several, for enough non-members."""

    def __init__(self, target: AuditedRun, generator: np.random.Generator) -> None:
        self._target, self._generator = target, generator
        self.counts: list[SentCounts] | None = None  # what else the sites sent
        self.starts: dict[int, Weights] = {}  # of the rounds, or of evenly spread ones

    def evidence(self, *, with_control: bool = True) -> list[dict[bool, tuple[Evidence, Evidence]]]:
        """For each site and by whether its update is in a sum: with the defences, and without."""
        target, sites = self._target, self._target.sites
        slow = target.is_convolutional
        layers = DenseLayers(target.trainer, target.first, target.rows)
        most = min(_MOST_IMAGES if slow else _MOST_SUSPECTS, _MOST_VALUES // layers.width)

        def draw() -> list[_Lottery]:
            return [_Lottery.drawn(rows, most // len(sites), self._generator) for rows in sites]

        draws = [draw()]
        fewest = max(1, min(int((~lottery.members).sum()) for lottery in draws[0]))
        affordable = min(
            _MOST_SITES_IN_RERUNS // len(sites), _MOST_ROWS_IN_RERUNS // sum(map(len, sites))
        )
        wanted = 1 if slow else min(math.ceil(_ENOUGH_LEFT_OUT / fewest), _MOST_RERUNS, affordable)
        draws += [draw() for _ in range(wanted - 1)]
        found = self._arm(layers, draws, defended=True)
        control = (
            self._arm(layers, draws, defended=False) if target.plans and with_control else found
        )
        return [
            {summed: (one[summed], other[summed]) for summed in one}
            for one, other in zip(found, control, strict=True)
        ]

    def _arm(
        self, layers: DenseLayers, draws: list[list[_Lottery]], *, defended: bool
    ) -> list[dict[bool, Evidence]]:
        ranks = [
            self._ranks(layers, lotteries, defended, first=defended and lotteries is draws[0])
            for lotteries in track(draws, "Repeating the run" + " without DP" * (not defended))
        ]
        results = []
        for site in range(len(self._target.sites)):
            members = np.concatenate([lotteries[site].members for lotteries in draws])
            scores = np.concatenate([one[site] for one in ranks], axis=1)
            views = (False, True)[: 1 + bool(self._target.at(site).bystanders)]
            results.append(
                {s: score_membership(scores[int(s)], members, self._generator) for s in views}
                if not members.all()
                else {}
            )
        return results

    def _ranks(
        self, layers: DenseLayers, lotteries: list[_Lottery], defended: bool, *, first: bool
    ) -> list[np.ndarray]:
        """From 0 to 1 within each site, so that several lotteries can be pooled."""
        target = self._target
        clip_norm = target.plans[0].clip_norm if defended and target.plans else None
        lists = [lottery.listed for lottery in lotteries]
        attacker = _Attacker(target, layers, lists, clip_norm, self._generator)
        size = sum(values.size for values in target.first.values())
        every = math.ceil(target.rounds * size / _MOST_KEPT_VALUES)

        def hear(round_: int, start: Weights, site: int, update: Weights) -> None:
            if first and site == 0 and (round_ - 1) % every == 0:
                self.starts[round_] = {name: values.copy() for name, values in start.items()}
            attacker.hear(round_, start, site, update)

        trained = [lottery.trained for lottery in lotteries]
        counts = rerun(target, trained, defended=defended, closing=first, listener=hear).counts
        self.counts = counts if first else self.counts
        results = []
        for lottery, scores in zip(lotteries, attacker.scores(), strict=True):
            totals = np.stack([np.bincount(lottery.suspect_of_row, view) for view in scores])
            results.append((stats.rankdata(totals, axis=1) - 0.5) / totals.shape[1])
        return results
