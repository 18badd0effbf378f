"""Records every release of a whole run, and plays them back to a run on a neighbouring file.

The second run then sees just what the first saw. Whatever else differs between them did not pass
through a release, and is a leak.
"""

import re
import shutil
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch

from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.units import MOST_ROWS_IN_A_STEP, People
from secure_dbfed.runs import survey

SURVEY = "survey"


class LeakError(AssertionError):
    pass


def require(holds, otherwise):
    if not holds:
        raise LeakError(otherwise)


@dataclass
class Release:
    what: str
    exact: dict | np.ndarray
    sensitivity: float
    answer: object


class FirstRows:
    """In place of the generator that picks a person's rows."""

    random = staticmethod(np.zeros)


@dataclass
class Tape:
    """Everybody is sampled in every step, which is equal in both runs and leaves nobody out."""

    recorded: dict = field(default_factory=lambda: defaultdict(list))
    playing: dict | None = None
    moved: list = field(default_factory=list)  # of (ledger, what, distance / sensitivity)
    charged: set = field(default_factory=set)  # of (ledger, what)

    def require_complete(self):
        """A sum that went past the tape would be neither measured nor played back."""
        taped = {(ledger, one.what) for ledger, own in self.recorded.items() for one in own}
        require(self.charged <= taped, f"these were not recorded: {self.charged - taped}")

    def rewind(self):
        self.playing, self.moved = {k: deque(own) for k, own in self.recorded.items()}, []

    def require_within_sensitivity(self):
        require(not any(self.playing.values()), "the neighbour released less")
        worst = max(self.moved, key=lambda one: one[2])
        require(worst[2] <= 1.001, f"a release moved by more than its sensitivity: {worst}")
        ledgers = {ledger for ledger, _, distance in self.moved if distance > 1e-3} - {SURVEY}
        require(len(ledgers) <= 1, f"one person moved several sites or parts: {ledgers}")
        if any(ledger.startswith(("test", "validation")) for ledger in ledgers):
            counted = any(distance for ledger, _, distance in self.moved if ledger == SURVEY)
            require(not counted, "a held-out person moved the counts or the schema")

    def release(self, ledger, what, exact, sensitivity, noised):
        if self.playing is None:
            answer = noised()
            self.recorded[ledger].append(Release(what, exact, sensitivity, np.copy(answer)))
            return answer
        require(self.playing.get(ledger), f"the neighbour released more: {ledger}, {what}")
        before = self.playing[ledger].popleft()
        require((before.what, before.sensitivity) == (what, sensitivity), f"{what} is another plan")
        self.moved.append((ledger, what, _distance(before.exact, exact) / sensitivity))
        noised()  # so that the ledger is charged
        return before.answer.item() if before.answer.dtype == object else before.answer.copy()

    def install(self, patch):
        tape = self
        counts, names = survey.noisy_counts, survey.common_names
        cells, rows_each = PrivateCells._noised, People.some_rows_each
        histogram, total = PrivacyGuard.histogram, PrivacyGuard.clipped_sum
        add_noise, charge = PrivacyGuard._add_noise, Ledger.charge_histogram

        def noted_charge(self, what, index, *others):
            tape.charged.add((self._path.stem, f"{what} {index}"))
            return charge(self, what, index, *others)

        def noisy_counts(sites, count, epsilon):
            exact = np.bincount(sites, minlength=count)
            return tape.release(SURVEY, "counts", exact, 1, lambda: counts(sites, count, epsilon))

        def common_names(known, sites, *budget):
            exact = Counter(known[site] for site in sites)
            return tape.release(SURVEY, "names", exact, 1, lambda: names(known, sites, *budget))

        def noised_cells(self, exact, sensitivity, multiplier):
            def noised():
                return cells(self, exact, sensitivity, multiplier)

            return tape.release(SURVEY, f"cells at {multiplier}", exact, sensitivity, noised)

        def noised_histogram(self, what, index, exact, norm, **once):
            def noised():
                return histogram(self, what, index, exact, norm, **once)

            return tape.release(_name(self), f"{what} {index}", exact.copy(), norm, noised)

        def noised_total(self, what, index, exact, norm, **once):
            def noised():
                return total(self, what, index, exact, norm, **once)

            return tape.release(_name(self), f"{what} {index}", exact.copy(), norm, noised)

        def noised_step(self, exact, deviation):
            def noised():
                add_noise(self, exact, deviation)
                return exact.numpy().copy()

            before, what = exact.numpy().copy(), f"step at {deviation}"
            answer = tape.release(_name(self), what, before, self.plan.clip_norm, noised)
            exact.copy_(torch.from_numpy(answer))

        def everybody(self, units, rate):
            return [np.arange(units)] * self.plan.steps_per_round

        def first_rows(self, generator, sample, most=MOST_ROWS_IN_A_STEP):
            return rows_each(self, FirstRows, sample, most)

        patch.setattr(survey, "noisy_counts", noisy_counts)
        patch.setattr(survey, "common_names", common_names)
        patch.setattr(PrivateCells, "_noised", noised_cells)
        patch.setattr(Ledger, "charge_histogram", noted_charge)
        patch.setattr(PrivacyGuard, "histogram", noised_histogram)
        patch.setattr(PrivacyGuard, "clipped_sum", noised_total)
        patch.setattr(PrivacyGuard, "_add_noise", noised_step)
        patch.setattr(PrivacyGuard, "_samples", everybody)
        patch.setattr(People, "some_rows_each", first_rows)


def _name(guard):
    """A sweep's trainings have a ledger each for the same rows, and so share a name."""
    return guard.ledger._path.stem


def _distance(first, second):
    if isinstance(first, dict):
        return float(
            np.linalg.norm([first.get(k, 0) - second.get(k, 0) for k in {*first, *second}])
        )
    require(first.shape == second.shape, "a release has another shape")
    return float(np.linalg.norm((first - second).astype(float)))


_VOLATILE = re.compile(
    rb"\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?"  # dates
    rb'|seconds\w*": [\d.e-]+|\b[\d.]+ s\b'  # timings
    rb'|(?:"id": |\bid = )"[0-9a-f]{16,32}'  # random ids
)


def handed_on(folder):
    """Every byte of a folder, but for dates, timings and random ids."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): _VOLATILE.sub(b"", p.read_bytes()) for p in files}


def _differences(found, expected):
    """The first differing line of every file, since a leak often reaches several."""
    for name in sorted({*found, *expected}):
        lines = zip_longest(*(own.get(name, b"").splitlines() for own in (found, expected)))
        if differing := next((pair for pair in lines if pair[0] != pair[1]), None):
            yield f"{name} differs: {str(differing)[:400]}"


def compare(tmp_path, monkeypatch, start, first, *neighbours):
    """`start(rows)` runs into the folder "run". Returns the ledgers that the neighbours moved."""
    tape, moved = Tape(), set()
    tape.install(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def folder_of(rows):
        for old in tmp_path.glob("run*"):
            shutil.rmtree(old)
        start(rows)
        return handed_on(tmp_path / "run")

    expected = folder_of(first)
    tape.require_complete()
    for neighbour in neighbours:
        tape.rewind()
        found = folder_of(neighbour)
        tape.require_within_sensitivity()
        differences = list(_differences(found, expected))
        require(not differences, "\n".join(differences))
        moved |= {ledger for ledger, _, distance in tape.moved if distance > 1e-3}
    return moved
