import pandas as pd
import pytest
import torch

from secure_dbfed.data import encoding
from secure_dbfed.data.encoding import encode_inputs, with_knots
from secure_dbfed.data.examples import TensorInputs
from tests.data.tables import PUBLIC, WIDE, read
from tests.samples import patients


def inputs_of(frame):
    inputs = encode_inputs([read(frame)], with_knots(PUBLIC, 4), [])
    return inputs.take(torch.arange(len(inputs)))


def test_missing_unlisted_and_known_values_all_differ():
    frame = pd.DataFrame(
        {"age": 50, "dose": [0, None, 0, 0], "ward": ["east", "east", None, "unseen"]}
    )
    assert len(inputs_of(frame).unique(dim=0)) == 4


def test_a_number_out_of_range_counts_as_the_nearest_bound():
    rows = inputs_of(pd.DataFrame({"age": 50, "dose": [-3, 0, 5, 1e30], "ward": "east"}))
    assert rows[0].tolist() == rows[1].tolist() != rows[2].tolist() == rows[3].tolist()


def test_compact_storage_gives_the_same_batches(monkeypatch):
    dense = inputs_of(patients(50))
    monkeypatch.setattr(encoding, "_MOST_DENSE_CELLS", 0)
    compact = encode_inputs([read(patients(50))], with_knots(PUBLIC, 4), [])
    assert isinstance(compact, encoding.TableInputs)
    assert torch.equal(
        compact.select(torch.arange(10, 50).numpy()).take(torch.tensor([3, 0])), dense[[13, 10]]
    )


def test_a_small_sparse_table_keeps_the_hash_that_stored_runs_hold():
    inputs = encode_inputs([read(patients(3000))], WIDE, []).select(torch.arange(5, 2500).numpy())
    assert isinstance(inputs, encoding.TableInputs)
    whole = TensorInputs(inputs.take(torch.arange(len(inputs))))
    assert inputs.fingerprint() == whole.fingerprint()


@pytest.mark.parametrize("scaling", [None, "bounds", "log-unit-length"])
def test_rows_encoded_a_batch_at_a_time_are_those_of_training(scaling):
    frame, rows = patients(50), torch.tensor([30, 3, 7, 3])
    frame.loc[3, ["dose", "ward"]] = None
    whole = encode_inputs([read(frame)], WIDE, [], scaling)
    late = encoding.ColumnInputs.read([read(frame)], WIDE, [], scaling)
    assert (late.shape, len(late)) == (whole.shape, len(whole))
    assert torch.equal(late.take(rows), whole.take(rows))
