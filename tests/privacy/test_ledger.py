import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.core import ledger as ledger_module
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.errors import BudgetError, InputError, WriteError
from tests.privacy.kit import COUNTS, guard_of, plan_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


@pytest.fixture
def guard(path):
    return guard_of(path, steps=4, rounds=2, histograms=2)


def untouched(sample, clip_norm):
    pytest.fail("the rows were read without a charge")


def spent(ledger):
    return {release.what: release.count for release in ledger.spent()}


def test_a_round_is_on_disk_before_its_rows_are_read(guard, path):
    seen = []

    def clipped_sum(sample, clip_norm):
        seen.append(spent(Ledger(path)))
        return torch.zeros(1)

    list(guard.gradients(1, 100, clipped_sum))
    assert seen == [{DP_SGD: 4}] * 4


def test_nothing_is_released_if_the_charge_cannot_be_written(guard, monkeypatch):
    def full_disk(contents):
        raise OSError("no space left")

    monkeypatch.setattr(ledger_module, "write_together", full_disk)
    with pytest.raises(OSError, match="no space"):
        next(guard.gradients(1, 100, untouched))
    with pytest.raises(OSError, match="no space"):
        guard.histogram(COUNTS, 1, np.zeros(2, int))


def test_an_exhausted_ledger_refuses_training_and_keeps_the_histograms_share(guard, path):
    guard.ledger.charge_training(1)
    guard.ledger.charge_training(2)
    reopened = PrivacyGuard(Ledger(path))
    with pytest.raises(BudgetError, match="used up"):
        next(reopened.gradients(3, 100, untouched))
    reopened.histogram(COUNTS, 3, np.zeros(2, int))
    assert spent(Ledger(path)) == {DP_SGD: 8, COUNTS: 1}


def test_a_histogram_too_many_or_outside_the_plan_is_refused(guard):
    for round_ in (1, 2):
        guard.histogram(COUNTS, round_, np.zeros(2, int))
    with pytest.raises(BudgetError, match="used up"):
        guard.histogram(COUNTS, 3, np.zeros(2, int))
    with pytest.raises(BudgetError, match="no budget"):
        guard.histogram("training-loss", 1, np.zeros(2, int))


def test_a_round_is_never_repeated(guard, path):
    guard.ledger.charge_training(1)
    with pytest.raises(BudgetError, match="already spent"):
        next(PrivacyGuard(Ledger(path)).gradients(1, 100, untouched))


def test_asking_for_a_histogram_again_cannot_average_its_noise_away(guard, path):
    counts = np.arange(12).reshape(3, 4)
    first = guard.histogram(COUNTS, 1, counts)
    assert np.array_equal(PrivacyGuard(Ledger(path)).histogram(COUNTS, 1, counts + 50), first)
    assert spent(guard.ledger) == {COUNTS: 1}


def test_all_rows_are_sampled_and_the_mean_is_over_the_noisy_count(path):
    guard, seen = guard_of(path, rows=100, rate=1, noise=1e-9, steps=1), []
    (mean,) = guard.gradients(1, 120, lambda sample, _: seen.extend(sample) or torch.ones(1))
    assert sorted(seen) == list(range(120)) and float(mean) == pytest.approx(1 / 100)


def test_a_ledger_is_never_created_over_another(guard, path):
    guard.ledger.charge_training(1)
    with pytest.raises(InputError, match="never replaced"):
        Ledger.create(path, "clinic", plan_of())
    assert Ledger(path).trained_rounds() == [1]


def test_a_ledger_deleted_while_in_use_refuses(guard, path):
    path.unlink()
    with pytest.raises(InputError, match="Cannot read"):
        next(guard.gradients(1, 100, untouched))


def test_a_ledger_sees_what_another_process_added_after_its_own_charge(guard, path):
    guard.ledger.charge_training(1)
    Ledger(path).charge_training(2)
    assert guard.ledger.trained_rounds() == [1, 2]


def test_a_ledger_notices_an_edit_of_the_same_size_after_its_own_charge(guard, path):
    guard.ledger.charge_training(1)
    path.write_bytes(path.read_bytes().replace(b'"round":1', b'"round":2'))
    with pytest.raises(InputError, match="changed or damaged"):
        guard.ledger.charges()


def test_a_ledger_rewound_while_in_use_refuses(guard, path):
    unspent = path.read_bytes()
    guard.ledger.charge_training(1)
    path.write_bytes(unspent)
    with pytest.raises(InputError, match="replaced while in use"):
        next(guard.gradients(1, 100, untouched))


@pytest.mark.parametrize(
    "edit",
    [
        lambda book: book["charges"].pop(),
        lambda book: book.pop("charges"),
        lambda book: book.pop("checksum"),
        lambda book: book["charges"][0].update(count=1),
        lambda book: book["charges"][0].update(round=9),
        lambda book: book["plan"].update(clip_norm=5.0),
        lambda book: book["plan"].update(steps_per_round=1),
        lambda book: book["plan"]["releases"][0].update(count=800),
        lambda book: book["plan"]["releases"][0].update(noise_multiplier=0.1),
        lambda book: book["plan"]["releases"][0].update(sample_rate=0.9),
    ],
)
def test_an_edited_ledger_refuses(guard, path, edit):
    guard.ledger.charge_training(1)
    book = json.loads(path.read_text())
    edit(book)
    path.write_text(json.dumps(book))
    with pytest.raises(InputError, match="changed or damaged"):
        Ledger(path)


def test_a_ledger_cut_short_anywhere_refuses(guard, path):
    guard.ledger.charge_training(1)
    whole = path.read_bytes().strip()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="Restore the newest copy"):
            Ledger(path)


def test_rivals_for_one_ledger_never_overspend(guard, path):
    def granted(round_):
        try:
            Ledger(path).charge_training(round_)
        except BudgetError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(granted, [1, 1, 2, 2, 3, 3, 4, 4])) == 2
    assert spent(guard.ledger) == {DP_SGD: 8}


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.booleans()), max_size=12))
def test_no_order_of_requests_and_restarts_gets_more_than_the_plan(tmp_path_factory, requests):
    path = tmp_path_factory.mktemp("ledger") / "ledger.json"
    guard, steps, answers = guard_of(path), 0, set()
    for trains, round_, restarts in requests:
        guard = PrivacyGuard(Ledger(path)) if restarts else guard
        try:
            if trains:
                steps += len(list(guard.gradients(round_, 100, lambda *_: torch.zeros(1))))
            else:
                answers.add(tuple(guard.histogram(COUNTS, round_, np.zeros(20, int))))
        except BudgetError:
            continue
    assert steps == spent(guard.ledger).get(DP_SGD, 0) <= 8
    assert len(answers) == spent(guard.ledger).get(COUNTS, 0) <= 2


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be flushed")
@pytest.mark.parametrize("fails", [False, True])
def test_sites_that_pay_together_train_only_once_their_folder_is_flushed(
    tmp_path, monkeypatch, fails
):
    guards, flushed = [guard_of(tmp_path / f"{site}.json") for site in range(3)], []

    def fsync(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        flushed.append([one.ledger.trained_rounds() for one in guards] if is_folder else "file")
        if is_folder and fails:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(WriteError) if fails else nullcontext():
        PrivacyGuard.prepay_all(guards, [1, 2])
    assert flushed == ["file"] * 3 + [[[1, 2]] * 3]
    with pytest.raises(BudgetError) if fails else nullcontext():
        next(guards[0].gradients(1, 100, lambda *_: torch.zeros(1)))
