import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed import InputError
from secure_dbfed.data.partitions import deal, hold_out

STRATA = np.repeat(np.arange(8), 500)


def dealt(strata, clients, alpha=None, seed=0):
    return list(deal(strata, clients, alpha, np.random.default_rng(seed)).values())


@given(st.integers(1, 20), st.integers(0, 200), st.integers(0, 1000))
def test_iid_gives_every_row_to_one_client_in_even_shares(clients, spare, seed):
    parts = dealt(np.zeros(clients + spare, int), clients, seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(clients + spare))
    assert np.ptp(list(map(len, parts))) <= 1


@given(st.floats(0.5, 100), st.integers(0, 1000))
def test_dirichlet_gives_every_row_to_one_client(alpha, seed):
    assert sorted(np.concatenate(dealt(STRATA, 4, alpha, seed))) == list(range(len(STRATA)))


def test_a_smaller_alpha_makes_clients_differ_more():
    def skew(alpha):
        parts = dealt(STRATA, 4, alpha)
        return np.std([np.bincount(STRATA[rows], minlength=8) / len(rows) for rows in parts])

    assert skew(0.2) > 2 * skew(5) > 4 * skew(None)


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_the_seed_fixes_the_partition(alpha):
    first, again, other = (dealt(STRATA, 3, alpha, seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_impossible_partitions_are_refused():
    with pytest.raises(InputError, match="more sites"):
        dealt(STRATA[:3], 4)
    with pytest.raises(InputError, match="empty"):
        dealt(STRATA, 40, 0.001)


def test_a_fifth_of_each_owners_rows_is_held_out():
    owners = np.repeat([0, 1], [50, 200])
    assert np.bincount(owners[hold_out(owners, np.random.default_rng(0))]).tolist() == [10, 40]


def test_rows_of_one_unit_stay_on_one_side():
    held = hold_out(np.zeros(150, int), np.random.default_rng(0), np.repeat(np.arange(50), 3))
    assert np.bincount(held.reshape(50, 3).sum(1)).tolist() == [40, 0, 0, 10]


@pytest.mark.parametrize("seed", range(10))
def test_a_draw_that_leaves_a_client_empty_is_repeated(seed):
    parts = dealt(STRATA, 12, 0.1, seed)
    assert all(map(len, parts)) and sorted(np.concatenate(parts)) == list(range(len(STRATA)))
