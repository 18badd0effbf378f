import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.data.partitions import deal, hold_out
from secure_dbfed.data.tabular import Split
from secure_dbfed.data.tensors import tensor_dataset
from secure_dbfed.errors import InputError
from tests.samples import triple


@given(st.integers(1, 8), st.sampled_from([None, 5.0]), st.integers(0, 1000))
def test_every_row_goes_to_exactly_one_client(clients, alpha, seed):
    dealt = deal(np.arange(400) % 4, clients, alpha, np.random.default_rng(seed))
    assert len(dealt) == clients
    assert sorted(np.concatenate(list(dealt.values()))) == list(range(400))


def test_a_fifth_of_each_site_is_held_out():
    owners = np.repeat([0, 1], [50, 200])
    assert np.bincount(owners[hold_out(owners, np.random.default_rng(0))]).tolist() == [10, 40]


def test_tensors_keep_their_rows_together():
    inputs, labels, groups = triple(100)
    backwards = inputs.numpy()[::-1], labels.flip(0), groups.flip(0)
    data = tensor_dataset(
        {"a": (inputs, labels, groups), "b": backwards}, None, None, Split(5, None, 0)
    )
    assert [len(rows) for rows in data.clients.values()] == [80, 80]
    for rows in (*data.clients.values(), data.test):
        taken = rows.inputs.take(torch.arange(len(rows)))
        assert taken[:, :2].argmax(1).tolist() == rows.labels.tolist()


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, np.full((20, 3), "x"), "not all numbers"),
        (0, torch.full((20, 3), torch.nan), "NaN"),
        (1, torch.ones(20), "only one value"),
        (1, torch.full((20,), 0.5), "whole number"),
        (2, torch.zeros(19), "each of its 20 rows"),
    ],
)
def test_bad_tensors_are_refused(place, value, cause):
    parts = list(triple(20))
    parts[place] = value
    with pytest.raises(InputError, match=cause):
        tensor_dataset({"a": tuple(parts)}, None, None, Split(2, None, 0))
