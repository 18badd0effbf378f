import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.data.images import inputs as module
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.data.images.store import store_images
from tests.data.images.layouts import picture, pixels


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    store = store_images([picture(folder / f"{i}.png", i) for i in range(10)], 6).store
    return ImageInputs(store, np.arange(len(store)))


def test_a_batch_is_contiguous_floats_between_zero_and_one(whole):
    batch = whole.take(torch.tensor([3, 3, 0]))
    assert (batch.dtype, batch.shape, whole.shape) == (torch.float32, (3, 3, 6, 6), (3, 6, 6))
    assert batch.is_contiguous()
    np.testing.assert_allclose(batch, whole.store.pixels[[3, 3, 0]] / 255, atol=1e-7)


@given(rows=st.lists(st.integers(0, 9), max_size=15))  # Poisson sampling gives empty batches too
def test_selecting_is_indexing_without_a_copy(whole, rows):
    chosen = whole.select(np.array(rows, np.int64))
    assert chosen.store is whole.store
    assert torch.equal(pixels(chosen), pixels(whole)[rows])


def test_the_fingerprint_follows_the_rows(whole):
    prints = [whole.select(np.array(rows)).fingerprint() for rows in ([0, 1], [1, 0], [0, 1])]
    assert prints[0] == prints[2] != prints[1]


def test_the_cpu_needs_no_move(whole):
    assert whole.to(torch.device("cpu")) is whole


@pytest.mark.cuda
@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("rows_on", ["cpu", "cuda"])
def test_a_gpu_gets_the_same_batches_with_or_without_room(whole, monkeypatch, room, rows_on):
    monkeypatch.setattr(module, "fits", lambda device, size: room)
    monkeypatch.setattr(module, "_UPLOAD_BYTES", 250)
    chosen = whole.select(np.array([7, 2, 5, 1, 9]))
    moved = chosen.to(torch.device("cuda"))
    assert (moved.resident is not None) == room
    assert moved.fingerprint() == chosen.fingerprint()
    for rows in (torch.tensor([4, 0, 2]), torch.tensor([], dtype=torch.int64)):
        batch = moved.take(rows.to(rows_on))
        assert batch.is_cuda
        torch.testing.assert_close(batch.cpu(), chosen.take(rows))


@pytest.mark.parametrize("room", [True, False])
def test_rows_are_resident_as_bytes_only_where_they_fit(whole, monkeypatch, room):
    asked = []
    monkeypatch.setattr(module, "fits", lambda device, size: asked.append(size) or room)
    moved = whole.select(np.array([7, 2])).to(torch.device("meta"))
    assert asked == [2 * 3 * 6 * 6]
    assert (moved.resident.dtype == torch.uint8) if room else (moved.resident is None)
    assert moved.take(torch.tensor([1])).device.type == "meta"
    assert torch.equal(pixels(moved.to(torch.device("cpu"))), pixels(whole)[[7, 2]])
