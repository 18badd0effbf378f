"""A damaged or misplaced message ends in an error, never in a crash or a wrong sum."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.aggregation.bfv import new_secret
from secure_dbfed.aggregation.encrypted import LAYOUT, EncryptedAdder
from secure_dbfed.aggregation.integrity import IntegrityError, with_crc, without_crc
from secure_dbfed.aggregation.parameters import MOST_CLIENTS
from tests.aggregation.cohort import TOPIC, sealer, summed

VALUES = {"update": np.linspace(-0.3, 0.3, 9000, dtype=np.float32), "rows": np.array([5, -2])}
PARTS = [LAYOUT, "chunk.0", "chunk.1"]


def upload(client, topic=TOPIC, values=VALUES, **settings):
    return sealer(**settings).seal(values, topic=topic, client=client, share=1 / 3)


def add(uploads):
    return EncryptedAdder().add(uploads)


def refused(cause):
    return pytest.raises(IntegrityError, match=f"({cause}).*Find out why")


@pytest.fixture(scope="module")
def uploads():
    return [upload(client) for client in range(3)]


@pytest.fixture(scope="module", params=["upload", "total"])
def deliver(request, uploads):
    """Runs a sum in which one message is changed on its way."""
    site, adder = sealer(), EncryptedAdder()
    total = adder.add(uploads)

    def run(change):
        if request.param == "total":
            return site.open(change(total), topic=TOPIC)
        return site.open(adder.add([uploads[0], change(uploads[1]), uploads[2]]), topic=TOPIC)

    return run


def changing(part, change):
    return lambda payload: {**payload, part: change(payload[part])}


def with_a_fitting_crc(change):
    return lambda blob: with_crc(change(without_crc(blob, "a part")))


def flipped(blob, bit):
    copy = np.frombuffer(bytes(blob), np.uint8).copy()
    copy[bit // 8 % copy.size] ^= 1 << bit % 8
    return copy


def test_an_untouched_sum_opens(deliver):
    assert deliver(dict)["rows"].tolist() == [15, -6]


def test_uploads_may_arrive_in_any_order(uploads):
    assert sealer().open(add(reversed(uploads)), topic=TOPIC)["rows"].tolist() == [15, -6]


def test_a_reader_with_the_wrong_key(uploads):
    with refused("another key"):
        sealer(key=new_secret()).open(add(uploads), topic=TOPIC)


def test_a_sender_with_the_wrong_key(uploads):
    with refused("another key"):
        sealer().open(add([*uploads[:2], upload(2, key=new_secret())]), topic=TOPIC)


@pytest.mark.parametrize("part", PARTS)
@given(bit=st.integers(-64, 500_000))
def test_a_flipped_bit(deliver, part, bit):
    with refused("damaged on its way"):
        deliver(changing(part, lambda blob: flipped(blob, bit)))


def test_a_bit_that_flips_before_the_crc_is_taken_never_changes_the_sum(deliver):
    expected, caught = deliver(dict), 0
    for bit in np.random.default_rng(0).integers(0, 500_000, 150).tolist():
        change = with_a_fitting_crc(lambda content, bit=bit: flipped(content, bit).tobytes())
        try:
            total = deliver(changing("chunk.0", change))
        except IntegrityError:
            caught += 1
        else:  # the flip was smaller than the encryption's noise
            np.testing.assert_equal(total, expected)
    assert caught > 100


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    "change",
    [
        lambda blob: blob[:0],
        lambda blob: blob[:3],
        lambda blob: blob[:-1],
        lambda blob: blob[: blob.size // 2],
        lambda blob: np.append(blob, np.uint8(0)),
        lambda blob: np.resize(blob, 1_000_000),
        lambda blob: blob.astype(np.float32),
        lambda blob: blob[None],
    ],
)
def test_a_cut_oversized_or_mistyped_blob(deliver, part, change):
    with refused("cut, padded|damaged|not an array of bytes"):
        deliver(changing(part, change))


@pytest.mark.parametrize("byte", [b"\x00", b"\xff", b"\x5e"])
def test_a_blob_of_the_right_length_that_is_no_ciphertext(deliver, byte):
    with refused("not valid|does not decrypt|instead of 3"):
        deliver(changing("chunk.1", with_a_fitting_crc(lambda content: byte * len(content))))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"rows"', b'"rowz"'),
        (b"[2]", b"[1,2]"),
        (b"[2]", b"[-2]"),
        (b"[2]", b"[999999999999]"),
        (b"[2]", b"[0,999999999999,999999999999]"),
        (b"int64", b"float64"),
        (b"int64", b"object"),
        (b'"format_version":1', b'"format_version":2'),
        (b"{", b"\xff"),
    ],
)
def test_a_rewritten_layout(deliver, old, new):
    with refused("layout|do not match|cut or padded"):
        deliver(changing(LAYOUT, with_a_fitting_crc(lambda content: content.replace(old, new))))


@pytest.mark.parametrize("part", PARTS)
def test_a_missing_part(deliver, part):
    with refused("lacks one of its parts|cut or padded"):
        deliver(lambda payload: {name: blob for name, blob in payload.items() if name != part})


def test_a_surplus_chunk(deliver):
    with refused("cut or padded"):
        deliver(lambda payload: {**payload, "chunk.2": payload["chunk.1"]})


def test_chunks_out_of_order(deliver):
    with refused("out of order"):
        deliver(lambda p: {**p, "chunk.0": p["chunk.1"], "chunk.1": p["chunk.0"]})


@pytest.mark.parametrize("payload", [{}, VALUES])
def test_a_message_that_was_not_encrypted(deliver, payload):
    with refused("not encrypted"):
        deliver(lambda _: payload)


ELSEWHERE = [{"topic": "update@0"}, {"bounds": {"update": 2.0}}]


@pytest.mark.parametrize("origin", ELSEWHERE)
@pytest.mark.parametrize("stale", [{1}, {0, 1, 2}])
def test_uploads_of_another_round_or_bound(origin, stale):
    total = add(upload(client, **origin if client in stale else {}) for client in range(3))
    with refused("replayed"):
        sealer().open(total, topic=TOPIC)


@pytest.mark.parametrize("stale", [{1}, {0, 1, 2}])
def test_uploads_of_another_attempt(stale):
    total = add(upload(client, attempt="two" if client in stale else "one") for client in range(3))
    with refused("not what the sites sent"):
        sealer().open(total, topic=TOPIC)


def test_one_chunk_of_an_earlier_sum(uploads):
    earlier = add(upload(client, "update@0") for client in range(3))
    with refused("replayed"):
        sealer().open({**add(uploads), "chunk.1": earlier["chunk.1"]}, topic=TOPIC)


@pytest.mark.parametrize(
    ("clients", "cause"),
    [
        ([], "missing"),
        ([1], "1 uploads instead of 3, so a site is missing"),
        ([0, 2], "a site is missing"),
        ([0, 1, 2, 2], "a site was counted twice"),
        ([1, 1, 1], "twice and another is missing"),
        ([0] * (MOST_CLIENTS + 1), f"more than {MOST_CLIENTS}"),
    ],
)
def test_a_missing_or_duplicate_client(uploads, clients, cause):
    with refused(cause):
        sealer().open(add(uploads[client] for client in clients), topic=TOPIC)


def test_an_upload_passed_off_as_the_sum(uploads):
    with refused("wrong party"):
        sealer().open(uploads[0], topic=TOPIC)


def test_sites_with_different_models(uploads):
    with refused("share a schema and a model"):
        add([*uploads[:2], upload(2, values={**VALUES, "rows": np.array([1, 2, 3])})])


def test_even_an_empty_sum_is_checked():
    with refused("missing"):
        sealer().open(add([upload(0, values={})]), topic=TOPIC)


@pytest.mark.parametrize("shares", [[0.5, 0.4, 0.0], [0.5, 0.5, 0.001], [1, 1, 1]])
def test_shares_that_do_not_add_up_to_one(shares):
    with refused("shares add up to"):
        summed([{"update": np.full(10, share / 4)} for share in shares], shares)


def test_a_sum_that_overflows_its_words():
    with refused("overflowed"):
        summed([{"update": np.ones(10)}] * 3, [1, 1, 1])


@pytest.mark.parametrize("name", ["update", "unbounded"])
def test_only_clients_with_a_share_count_towards_the_fewest_sites(name):
    shares = [0.5, 0.0, 0.5, 0.0]
    contributions = [{name: np.array([share])} for share in shares]
    assert summed(contributions, shares, fewest_sites=2)[name] == pytest.approx(1)
    with refused("only 2 of the sites"):
        summed(contributions, shares, fewest_sites=3)
