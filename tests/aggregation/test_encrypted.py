"""Encrypted sums equal plain ones."""

import gc
import math
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.aggregation.encrypted import LAYOUT, EncryptedAdder
from secure_dbfed.aggregation.parameters import DATA_WORDS, MOST_CLIENTS
from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.aggregation.preamble import SHARE_TOLERANCE
from secure_dbfed.errors import InputError, SecureDbfedError
from tests.aggregation.cohort import TOPIC, sealer, summed

CHUNK = 2 * DATA_WORDS
WHOLE = {"stepped": 1.0}
seeds = st.integers(0, 2**32)
sizes = st.integers(0, 40) | st.sampled_from([CHUNK - 1, CHUNK, CHUNK + 1, 2**15 + 1, 70_001])


@given(
    seed=seeds,
    sizes=st.lists(sizes, min_size=1, max_size=3),
    weights=st.lists(st.integers(1, 10**6), min_size=2, max_size=8),
    idle=st.integers(0, 2),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_the_mean_is_within_1e_5_of_the_bound(seed, sizes, weights, idle, dtype):
    random = np.random.default_rng(seed)
    shares = random.permutation(weights + [0] * idle) / sum(weights)
    bounds = {f"layer{n}": 10 ** random.uniform(-8, 6) for n in range(len(sizes))}
    updates = [
        {
            name: (random.uniform(-1.2, 1.2, size).clip(-1, 1) * bound).astype(dtype)
            for (name, bound), size in zip(bounds.items(), sizes, strict=True)
        }
        for _ in shares
    ]
    weighted = [
        {name: values * float(share) for name, values in update.items()}
        for update, share in zip(updates, shares, strict=True)
    ]
    mean = summed(weighted, shares, bounds=bounds)
    for name, bound in bounds.items():
        expected = shares @ np.array([update[name] for update in updates], np.float64)
        assert mean[name].dtype == dtype
        np.testing.assert_allclose(mean[name], expected, rtol=0, atol=1e-5 * bound)


@given(seed=seeds, size=sizes, clients=st.integers(2, 6), bits=st.integers(1, 55))
def test_counts_add_exactly(seed, size, clients, bits):
    counts = np.random.default_rng(seed).integers(-(2**bits), 2**bits, (clients, size))
    total = summed([{"counts": row} for row in counts])["counts"]
    np.testing.assert_array_equal(total, counts.sum(0), strict=True)


@pytest.mark.parametrize(
    ("dtype", "range_bits", "step"), [(np.float32, 39, 2.0**-40), (np.float64, 55, 2.0**-64)]
)
@given(seed=seeds, clients=st.integers(2, 6))
def test_statistics_of_any_scale_keep_their_precision(dtype, range_bits, step, seed, clients):
    random = np.random.default_rng(seed)
    scales = 2.0 ** np.arange(-70, range_bits + 1)
    values = (random.uniform(-1, 1, (clients, scales.size)) * scales).astype(dtype)
    total = summed([{"variance": row} for row in values])["variance"]
    exact = [math.fsum(column) for column in values.T.tolist()]
    np.testing.assert_allclose(total, exact, rtol=2 * np.finfo(dtype).eps, atol=clients * step / 2)


@pytest.mark.parametrize("clients", [100, MOST_CLIENTS])
def test_many_clients_at_every_extreme_neither_wrap_nor_lose_accuracy(clients):
    # Every client sends the same, so that rounding errors and carries all go one way.
    share = (1 + 0.99 * SHARE_TOLERANCE) / clients
    values = {
        "update": np.r_[1, -1, 1, np.linspace(-1, 1, 5000), -1, 1] * share * (1 + 1e-6),
        "counts": np.array([2**55, -(2**55), 2**55 - 1, 2**40 - 1, -1]),
        "narrow": np.array([2.0**39, -(2.0**39), 0.5, -0.5], np.float32),
        "wide": np.array([2.0**55, -(2.0**55), 2.0**15, 2.0**-25]),
    }
    total = summed([values] * clients, [share] * clients)
    np.testing.assert_allclose(total["update"], clients * values["update"], rtol=0, atol=1e-5)
    for name in ("counts", "narrow", "wide"):
        np.testing.assert_array_equal(total[name], clients * values[name])


def test_the_most_clients_can_each_state_a_whole_share():
    # Sums of counts are not weighted. Shared noise sends whole steps, here as many as can be.
    values = {"counts": np.array([1]), "stepped": np.array([2.0**39, -(2.0**39)])}
    total = summed([values] * MOST_CLIENTS, [1 + SHARE_TOLERANCE] * MOST_CLIENTS, steps=WHOLE)
    for name, array in values.items():
        np.testing.assert_array_equal(total[name], MOST_CLIENTS * array)


def test_names_shapes_and_types_come_back_whatever_their_order():
    values = {
        "update": np.linspace(-0.5, 0.5, 24, dtype=np.float32).reshape(2, 3, 4).T,
        "größe": np.array(7),
        LAYOUT: np.zeros((0, 3)),
        "chunk.0": np.arange(12).reshape(3, 4)[:, ::2],
    }
    before = {name: array.copy() for name, array in values.items()}
    total = summed([values, dict(reversed(values.items()))], [0.5, 0.5])
    assert total.keys() == values.keys()
    for name, array in values.items():
        np.testing.assert_array_equal(array, before[name])
        np.testing.assert_allclose(total[name], np.asarray(2 * array), atol=1e-6, strict=True)


def test_a_sum_of_nothing_is_empty():
    assert summed([{}, {}]) == {}


def test_plain_aggregation_takes_the_same_calls():
    site = PlainSealer()
    uploads = [site.seal({"n": np.array([n])}, topic=TOPIC, client=n, share=0.5) for n in (0, 1)]
    assert site.open(PlainAdder().add(uploads), topic=TOPIC)["n"].tolist() == [1]


def test_a_platform_without_memory_files_works_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert summed([{"n": np.array([2])}] * 2)["n"].tolist() == [4]
    assert not list(tmp_path.iterdir())


def test_an_upload_is_smaller_than_float32_and_a_sum_than_float64():
    site, size = sealer(2), 200_000
    uploads = [site.seal({"update": np.zeros(size)}, topic=TOPIC, client=n) for n in (0, 1)]
    assert sum(blob.nbytes for blob in uploads[0].values()) < 4 * size
    assert sum(blob.nbytes for blob in EncryptedAdder().add(uploads).values()) < 8 * size


def test_an_upload_shows_only_its_layout():
    def upload(value, client, share):
        values = {"update": np.full(9000, value * share), "rows": np.array([value * 12345])}
        return sealer().seal(values, topic=TOPIC, client=client, share=share)

    first, again, other = upload(0, 0, 0.0), upload(0, 0, 0.0), upload(1, 2, 0.9)
    np.testing.assert_array_equal(first[LAYOUT], other[LAYOUT])
    assert first.keys() == other.keys()
    for name in first.keys() - {LAYOUT}:
        assert first[name].dtype == np.uint8
        assert first[name].shape == other[name].shape
        assert np.mean(first[name] == again[name]) < 0.01  # fresh randomness each time
        assert abs(np.unpackbits(first[name]).mean() - 0.5) < 0.01


def test_the_adder_lets_go_of_each_upload_before_it_asks_for_the_next():
    site, earlier = sealer(), []

    def upload(client):
        gc.collect()
        assert not any(blob() is not None for blob in earlier)
        sealed = site.seal({"n": np.array([1])}, topic=TOPIC, client=client)
        earlier.extend(map(weakref.ref, sealed.values()))
        return sealed

    assert site.open(EncryptedAdder().add(map(upload, range(3))), topic=TOPIC)["n"] == 3


def test_the_adder_is_built_without_anything_that_holds_a_key(monkeypatch):
    site = sealer(2)
    uploads = [site.seal({"n": np.array([3])}, topic=TOPIC, client=n) for n in (0, 1)]
    for name in ("KeyGenerator", "SecretKey", "PublicKey", "Encryptor", "Decryptor"):
        monkeypatch.delattr(f"tenseal.sealapi.{name}")
    assert site.open(EncryptedAdder().add(uploads), topic=TOPIC)["n"] == 6


def test_the_public_constants_do_not_load_seal():
    script = "import sys, secure_dbfed.aggregation.parameters; print('tenseal' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": MOST_CLIENTS + 1}, f"2 to {MOST_CLIENTS} sites"),
        ({"clients": 1}, f"2 to {MOST_CLIENTS} sites"),
        ({"fewest_sites": 1}, "--fewest-sites"),
        ({"fewest_sites": 4}, "--fewest-sites"),
        *(({"bounds": {"w": bound}}, "bound of 'w'") for bound in (0, -1, np.inf, np.nan)),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        sealer(**settings)


@pytest.mark.parametrize(
    ("name", "value", "share", "message"),
    [
        *(
            (name, value, 1, "NaN or infinity")
            for name in ("update", "statistic")
            for value in (np.nan, np.inf, -np.inf)
        ),
        ("update", 0.2501, 0.25, "public bound"),
        ("update", -0.2501, 0.25, "public bound"),
        ("update", 1e-9, 0, "public bound"),
        ("statistic", -1e17, 1, "beyond ±"),
        ("statistic", np.float32(1e12), 1, "beyond ±"),
        ("statistic", np.nextafter(2.0**55, np.inf), 1, "beyond ±"),
        ("statistic", np.float32(2**39 + 2**16), 1, "beyond ±"),
        ("stepped", 2.0**39 + 1, 1, "beyond ±"),
        ("counts", 2**55 + 1, 1, "beyond ±"),
        ("counts", np.iinfo(np.int64).min, 1, "beyond ±"),
        ("flags", True, 1, "type bool"),
        *(("update", 0.0, share, "between 0 and 1") for share in (-0.1, 1.1, np.nan)),
    ],
)
def test_what_cannot_be_encoded_is_refused_before_any_encryption(
    name, value, share, message, monkeypatch
):
    site = sealer(steps=WHOLE)
    monkeypatch.delattr("secure_dbfed.aggregation.bfv.Cipher.encrypt")
    array = np.zeros(3 * CHUNK, np.array(value).dtype)
    array[-2] = value
    with pytest.raises(SecureDbfedError, match=message):
        site.seal({name: array}, topic=TOPIC, client=0, share=share)


@pytest.mark.parametrize("client", [-1, 3])
def test_a_client_outside_the_cohort_is_refused(client):
    with pytest.raises(SecureDbfedError, match="no site"):
        sealer(3).seal({}, topic=TOPIC, client=client)
