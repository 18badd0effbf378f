"""What a coordinator sees that has the key and the secrets of all but two sites."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from secure_dbfed import SecureDbfedError
from secure_dbfed.aggregation.bfv import Cipher
from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.aggregation.masks import Masks
from secure_dbfed.aggregation.parameters import CHECK_WORDS, DATA_WORDS, WORD_BITS
from secure_dbfed.aggregation.preamble import PUBLIC_WORDS
from secure_dbfed.aggregation.scratch import scratch_file
from secure_dbfed.aggregation.tags import TagKey
from tests.aggregation.cohort import TOPIC, keyring, sealer, shared_key

VALUES = {"update": np.full(6 * DATA_WORDS, 0.01, np.float32)}  # three full chunks


def decrypted(*uploads):
    total, cipher = EncryptedAdder().add(uploads), Cipher(shared_key())
    with scratch_file() as scratch:
        chunks = (blob for name, blob in total.items() if name.startswith("chunk"))
        return np.stack([cipher.decrypt(blob, scratch) for blob in chunks])


def without_colluders_masks(sites, site, topic=TOPIC, values=VALUES):
    """The words of an upload, less every mask that sites 2 and up can work out."""
    upload = sealer(sites).seal(values, topic=topic, client=site, share=1 / sites)
    own = keyring(sites).pair_secrets[site]
    # The colluders' own software gives their masks: seal with those alone, and with none.
    parts = []
    for known in ({other: own[other] for other in range(2, sites)}, {}):
        theirs = replace(keyring(sites), pair_secrets={site: known})
        partial = EncryptedSealer(theirs, bounds={"update": 1.0}, fewest_sites=2)
        parts.append(decrypted(partial.seal(values, topic=topic, client=site, share=1 / sites)))
    words = decrypted(upload) - parts[0] + parts[1]
    return words % 2**WORD_BITS


def looks_uniform(words):
    """Each of a word's six bytes, by a chi-squared test that fails by chance once in a million."""
    places = (words.ravel() >> shift & 255 for shift in range(0, WORD_BITS, 8))
    counts = (np.bincount(place.astype(int), minlength=256) for place in places)
    return all(stats.chisquare(one).pvalue > 1e-7 for one in counts)


@pytest.mark.parametrize("sites", [2, 3, 5, 20])
def test_an_honest_upload_decodes_to_uniform_words(sites):
    assert looks_uniform(without_colluders_masks(sites, 0)[:, PUBLIC_WORDS:])


def test_without_masks_it_does_not(monkeypatch):
    monkeypatch.setattr(Masks, "hide", lambda masks, words: None)
    assert not looks_uniform(without_colluders_masks(5, 0)[:, PUBLIC_WORDS:])


def test_the_colluders_did_remove_their_masks():
    both = without_colluders_masks(5, 0) + without_colluders_masks(5, 1)
    assert len(np.unique(both[:, CHECK_WORDS:] % 2**WORD_BITS)) == 1


def test_the_tag_and_the_share_are_masked_too():
    values = {"update": np.zeros(2, np.float32)}
    uploads = (without_colluders_masks(3, 0, f"update@{n}", values) for n in range(30))
    words = np.concatenate(list(uploads))[:, PUBLIC_WORDS : CHECK_WORDS + 1]
    assert all(stats.kstest(column / 2**WORD_BITS, "uniform").pvalue > 1e-7 for column in words.T)


@pytest.mark.parametrize("other", [{"topic": "update@2"}, {"attempt": "two"}])
def test_two_uploads_of_the_same_values_share_no_mask(other):
    def words(topic=TOPIC, attempt="one"):
        return decrypted(sealer(attempt=attempt).seal(VALUES, topic=topic, client=0, share=0.5))

    first = words()
    assert looks_uniform((first - words(**other))[:, PUBLIC_WORDS:] % 2**WORD_BITS)
    assert looks_uniform((first[0] - first[1])[PUBLIC_WORDS:] % 2**WORD_BITS)  # nor do two chunks


def summed_words(parts, dtype, draws):
    """The sum of two honest sites' uploads as a key holder reads it, in many attempts."""
    site = EncryptedSealer(keyring(2), bounds={}, fewest_sites=2)
    for draw in range(draws):
        uploads = (
            site.seal({"x": np.full(50, part, dtype)}, topic=f"x@{draw}", client=client)
            for client, part in enumerate(parts)
        )
        yield (decrypted(*uploads)[0] % 2**WORD_BITS).astype(np.int64)


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
def test_the_limbs_of_a_sum_do_not_show_how_it_was_split(dtype):
    splits = [(3, 4), (-20, 27)] if dtype == "int64" else [(0.25, 0.25), (-2.25, 2.75)]
    limbs = 3 if dtype == "float64" else 2
    one, other = (
        np.stack([*summed_words(parts, dtype, 8)])[:, CHECK_WORDS:][:, : 50 * limbs]
        .reshape(8, limbs, 50)
        .swapaxes(0, 1)
        .reshape(limbs, -1)
        for parts in splits
    )
    for ours, theirs in zip(one, other, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-7


def test_a_key_holder_cannot_foresee_the_carries_of_a_tag():
    """If it could, each sum would tell it which of its guesses at an upload are wrong."""
    tags, words = TagKey(keyring(2).secret), np.arange(9)

    def tag(secret):
        return tags.tag(words, tags.pads(b"sum", 0), Masks(0, {1: secret}, b"sum"))

    highs = [tag(bytes([n]) * 32)[0] / 2**40 for n in range(100)]
    assert stats.kstest(highs, "uniform").pvalue > 1e-7


def test_a_site_never_seals_one_sum_twice():
    site = sealer()
    site.seal(VALUES, topic=TOPIC, client=0)
    with pytest.raises(SecureDbfedError, match="already"):
        site.seal(VALUES, topic=TOPIC, client=0)


@pytest.mark.parametrize("differing", ["model", "roster"])
def test_sites_that_were_told_different_things_make_no_sum_even_for_a_key_holder(differing):
    def upload(site, is_misled=False):
        ring, topic = keyring(4), f"{TOPIC} on model {is_misled and differing == 'model'}"
        roster = (0, 1, 2, 3) if is_misled and differing == "roster" else (0, 1, 2)
        pairs = {other: s for other, s in ring.pair_secrets[site].items() if other < 3}
        own = replace(ring, roster=roster, pair_secrets={site: pairs})
        sealing = EncryptedSealer(own, bounds={"update": 1.0}, fewest_sites=2)
        return sealing, sealing.seal(VALUES, topic=topic, client=site, share=1 / 3), topic

    (reader, first, topic), (_, second, _) = upload(0), upload(1)
    assert not looks_uniform(decrypted(first, second, upload(2)[1])[:, CHECK_WORDS:])
    uploads = first, second, upload(2, is_misled=True)[1]
    assert looks_uniform(decrypted(*uploads)[:, CHECK_WORDS:])
    with pytest.raises(IntegrityError, match="another model, roster"):
        reader.open(EncryptedAdder().add(uploads), topic=topic)
