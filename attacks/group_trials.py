"""Trials of group inference: draw rows, replay them, and score the guesses against the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_dbfed.attacks.group_inference import Sketcher, infer_counts, single_labels
from secure_dbfed.attacks.reconstruction.histogram import is_whole_model
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence, pairing_test
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most, pooled

MEASURE = "overlap of group counts"
HOLDS_NO_GROUPS = "None of the site's rows has a group."
_SPREAD_OF_MIXES = 0.8  # the deviation of the logarithm of a group's weight
_ROWS_FOR_PROXIES, _INFORMED_TRIALS = 2000, 48


def random_mixes(usual: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """[count, groups]. A mix that never varied could be guessed without any message."""
    mixes = usual * generator.lognormal(0, _SPREAD_OF_MIXES, (count, len(usual)))
    return np.asarray(mixes / mixes.sum(1, keepdims=True))


def _centred(values: np.ndarray) -> np.ndarray:
    values = values - values.mean(0)
    return np.asarray(values / (values.std() + 1e-12))


@dataclass(frozen=True)
class _Sample:
    """Replayed updates as sketches, alone and within a sum, and the groups behind them."""

    alone: np.ndarray
    summed: np.ndarray
    counts: np.ndarray

    @classmethod
    def joined(cls, rounds: Sequence["_Sample"]) -> "_Sample":
        alone, summed = [one.alone for one in rounds], [one.summed for one in rounds]
        return cls(np.hstack(alone), np.hstack(summed), rounds[0].counts)


class GroupTrials:
    """The same rows for every arm and round, so that all of those compare fairly."""

    def __init__(
        self,
        target: AuditedRun,
        batch_size: int | None,
        generator: np.random.Generator,
        *,
        informed: bool = False,
    ) -> None:
        """Without a `batch_size`, each trial is a whole site. All rows of a trial have a group.

        An `informed` attacker holds every cell but the site's groups. So its trials and its
        shadows are all of the same rows, and only their groups are drawn.
        """
        self._target, self._generator, self._whole = target, generator, batch_size is None
        self._sizes = [min(batch_size or len(rows), len(rows)) for rows in target.sites]
        trainer, slow = target.trainer, target.is_convolutional
        trials = (12 if slow else 24) if self._whole else (64 if slow else 128)
        self._known: list[Examples] = []
        if informed:
            each = zip(self._sizes, target.sites, strict=True)
            self._known = [at_most(size, rows, generator) for size, rows in each]
            trials = min(trials, _INFORMED_TRIALS)
        own = target.rows.with_a_group()
        varied = len(np.unique(own.groups)) > 1
        self._population = own if varied else pooled(*target.sites).with_a_group()
        self._public = target.simulation.test.with_a_group()  # for the attacker's own rows
        if not len(self._public):
            raise CannotAttackError("It learns from test rows with a group, and there are none.")
        self._trials = [self._draw(self._population) for _ in range(trials)]
        self._shadows = [self._draw(self._public) for _ in range(trials)]
        self._sketcher = Sketcher(trainer.network, trainer.objective, target.first)
        if is_whole_model(trainer.network) and not informed:
            own = at_most(_ROWS_FOR_PROXIES, self._public, generator)
            self._sketcher.learn_proxies(own, len(target.spec.groups))
        self._seed_of_bystanders = int(generator.integers(2**63))
        self._samples: dict[tuple[int, bool, bool, bool], _Sample] = {}

    def run(
        self, replay: Replay, level: float, *, plain: bool = False, later: Sequence[Replay] = ()
    ) -> dict[bool, Evidence]:
        """By whether the update is seen within a sum. A `plain` head has one slice for all rows.

        The attacker also sees the updates of the same rows in the `later` rounds.
        """
        target, sketcher, replays = self._target, self._sketcher, (replay, *later)
        real, shadows = (
            _Sample.joined([self._sample(one, plain, shadow=shadow) for one in replays])
            for shadow in (False, True)
        )
        idle = sketcher(replay.idle_update(self._rows(self._shadows[0], shadow=True)))

        def infer(sketches: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return infer_counts(
                sketcher, sketches, shadows=known, shadow_counts=shadows.counts, idle=idle
            )

        results = {}
        for summed in (False, True)[: 1 + bool(target.bystanders)]:
            seen, known = (real.summed, shadows.summed) if summed else (real.alone, shadows.alone)
            guesses, shares = infer(seen, known)
            overlaps = np.minimum(guesses[:, None], real.counts).sum(2) / real.counts.sum(1)
            details = {"presence_accuracy": float(((guesses > 0) == (real.counts > 0)).mean())}
            if self._sizes[target.client] == 1 and not self._known:
                labels = single_labels(sketcher, seen)
                truth = self._population.labels[np.concatenate(self._trials)]
                if labels is not None:
                    details["label_accuracy"] = float((labels == truth).mean())
            if self._whole and not summed and not plain:
                sent = [sketcher(one.update(target.client, target.rows)) for one in replays]
                (guess,), _ = infer(np.concatenate(sent)[None], known)
                true = self._count(target.rows.with_a_group().groups)
                own = np.minimum(guess, true * len(target.rows) / true.sum()).sum() / len(
                    target.rows
                )
                details["own_mix_overlap"] = float(own)
            # Rounded to whole rows, a cautious guess is always the same, and would show nothing.
            guessed, drawn = (_centred(one) for one in (shares, real.counts))
            p_value = pairing_test(guessed @ drawn.T, level, self._generator).p_value
            scores = float(overlaps.diagonal().mean()), float(overlaps.mean())
            results[summed] = Evidence(*scores, p_value, details)
        return results

    def _draw(self, rows: Examples) -> np.ndarray:
        """Row numbers, or for the informed attacker each row's group."""
        weights, size = np.ones(len(self._target.spec.groups)), self._sizes[self._target.client]
        if self._whole or self._known:
            (weights,) = random_mixes(weights, 1, self._generator)
        if self._known:
            return self._generator.choice(len(weights), size, p=weights)
        chances = weights[rows.groups] / weights[rows.groups].sum()
        return self._generator.choice(len(rows), size, p=chances)

    def _rows(self, draw: np.ndarray, *, shadow: bool) -> Examples:
        if self._known:
            return replace(self._known[self._target.client], groups=draw)
        return (self._public if shadow else self._population).select(draw)

    def _count(self, groups: np.ndarray) -> np.ndarray:
        return np.bincount(groups, minlength=len(self._target.spec.groups))

    def _sample(self, replay: Replay, plain: bool, *, shadow: bool) -> _Sample:
        """Kept, since the attack over many rounds reads those of single rounds again."""
        key = replay.round, bool(replay.plans), plain, shadow
        if key not in self._samples:
            self._samples[key] = self._replayed(replay, plain, shadow=shadow)
        return self._samples[key]

    def _replayed(self, replay: Replay, plain: bool, *, shadow: bool) -> _Sample:
        target, generator = self._target, np.random.default_rng([self._seed_of_bystanders, shadow])

        def sketch(client: int, rows: Examples) -> np.ndarray:
            rows = replace(rows, groups=np.zeros_like(rows.groups)) if plain else rows
            return self._sketcher(replay.update(client, rows))

        alone, counts = [], []
        for draw in self._shadows if shadow else self._trials:
            rows = self._rows(draw, shadow=shadow)
            alone.append(sketch(target.client, rows))
            counts.append(self._count(rows.groups))
        summed, repeats = np.stack(alone) * self._sizes[target.client], 2 if self._whole else 12
        for client in target.bystanders:
            size, bank = self._sizes[client], alone  # the attacker has only its own shadows
            if self._known:  # only the noise varies
                bank = [
                    sketch(client, self._known[client]) for _ in range(4 if replay.plans else 1)
                ]
            elif not shadow:
                batches = (at_most(size, target.sites[client], generator) for _ in range(repeats))
                bank = [sketch(client, rows) for rows in batches]
            elif self._whole:  # those have random mixes, and a bystander has an ordinary one
                picks = generator.integers(len(self._public), size=(repeats, size))
                bank = [sketch(client, self._public.select(pick)) for pick in picks]
            summed += size * np.stack(bank)[generator.integers(len(bank), size=len(alone))]
        summed /= sum(self._sizes[client] for client in (target.client, *target.bystanders))
        return _Sample(np.stack(alone), summed, np.stack(counts))
