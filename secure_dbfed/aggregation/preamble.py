"""The words that open each plaintext of one sum. They add up with the data, and vouch for it."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.aggregation.keyring import Keyring
from secure_dbfed.aggregation.masks import Masks
from secure_dbfed.aggregation.parameters import CHECK_WORDS, DEGREE, MOST_CLIENTS, WORD_BITS
from secure_dbfed.aggregation.tags import TAG_WORDS, TagKey

# How far the shares of a sum may be from 1.
SHARE_TOLERANCE = 1e-5

# A count of senders, and marks of the sender and of the place. They depend on no data and prove
# nothing, so they are not masked: they only tell why a sum has failed.
PUBLIC_WORDS = 3
_TAGGED = PUBLIC_WORDS + TAG_WORDS  # from here: the contributors, their shares and the data

_MODULUS = (1 << WORD_BITS) - 1
_WHOLE_SHARE = 1 << 39  # every site may state a whole share, and the sum is read as signed


class Preamble:
    def __init__(self, keyring: Keyring, tags: TagKey, context: bytes) -> None:
        self._keyring, self._tags = keyring, tags
        self.context = hashlib.sha256(context).digest()

    def masks(self, site: int) -> Masks:
        return Masks(site, self._keyring.pair_secrets[site], self.context)

    def apply(
        self, chunks: Iterable[np.ndarray], site: int, share: float, masks: Masks
    ) -> Iterator[np.ndarray]:
        """Whole plaintexts, each from at most DATA_WORDS signed words."""
        pads = self._tags.pads(self.context, site)
        for place, data in enumerate(chunks):
            words, end = np.zeros(DEGREE, np.int64), CHECK_WORDS + data.size
            words[:PUBLIC_WORDS] = 1, _mark(b"site", site), _mark(self.context, place)
            words[_TAGGED:CHECK_WORDS] = share > 0, round(share * _WHOLE_SHARE)
            words[CHECK_WORDS:end] = data
            words[PUBLIC_WORDS:_TAGGED] = self._tags.tag(words[_TAGGED:end], pads, masks)
            unsigned = words.view(np.uint64)
            masks.hide(unsigned[PUBLIC_WORDS:end])  # the zeros after the data hide nothing
            unsigned &= _MODULUS
            yield unsigned

    def verify(
        self, chunks: Iterable[np.ndarray], *, fewest: int, weighted: bool
    ) -> Iterator[np.ndarray]:
        """The signed data words of each decrypted chunk of a sum."""
        pads = [self._tags.pads(self.context, site) for site in self._keyring.roster]
        spare = 64 - WORD_BITS
        for place, words in enumerate(chunks):
            self._require_all_in_place(place, *words[:PUBLIC_WORDS].tolist())
            signed = (words[_TAGGED:] << spare).view(np.int64) >> spare
            if not self._tags.accepts(signed, words[PUBLIC_WORDS:_TAGGED].tolist(), pads):
                raise IntegrityError(
                    "the sum is not what the sites sent, so it was altered, or it overflowed"
                )
            contributors, shares = signed[:2].tolist()
            if contributors < fewest:
                raise IntegrityError(
                    f"only {contributors} of the sites contributed to the sum, and with fewer than "
                    f"{fewest} it would reveal too much about each"
                )
            if weighted and abs((whole := shares / _WHOLE_SHARE) - 1) > SHARE_TOLERANCE:
                raise IntegrityError(f"the sites' shares add up to {whole:.6g}, not 1")
            yield signed[CHECK_WORDS - _TAGGED :]

    def _require_all_in_place(self, place: int, senders: int, sites: int, places: int) -> None:
        roster = self._keyring.roster
        if senders > MOST_CLIENTS:
            raise IntegrityError(
                "the sum does not decrypt, so a site holds another key or a ciphertext was altered"
            )
        if senders != len(roster):
            cause = "is missing" if senders < len(roster) else "was counted twice"
            raise IntegrityError(
                f"the sum holds {senders} uploads instead of {len(roster)}, so a site {cause}"
            )
        if sites != sum(_mark(b"site", site) for site in roster) & _MODULUS:
            raise IntegrityError("one site was counted twice and another is missing")
        if places != senders * _mark(self.context, place) & _MODULUS:
            raise IntegrityError(
                "part of the sum was replayed from another round, is out of order, or was made "
                "with another model, roster, layout or bound"
            )


def _mark(prefix: bytes, number: int) -> int:
    return int.from_bytes(hashlib.sha256(b"%b%d" % (prefix, number)).digest()) & _MODULUS
