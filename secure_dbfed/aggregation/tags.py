"""A linear authentication tag (Wegman and Carter, 1981), so that the tags of uploads add up too.

A tag is the inner product of the words with a secret vector, plus a one-time pad, modulo a prime.
It is taken of the signed integers: modulo 2**48, a flipped top bit would pass half of the time.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.aggregation.masks import Masks
from secure_dbfed.aggregation.parameters import DEGREE, WORD_BITS
from secure_dbfed.aggregation.primitives import Stream

TAG_WORDS = 2

_PRIME = 2**80 - 65
_TAG_LIMB_BITS = 40  # the word's other bits hold the carries of a sum
_PAD_BYTES = 24  # so far above the prime that the remainder is as good as uniform
# A half word times a limb of the vector, summed over a chunk, fits an int64. The vector's entries
# have 78 bits, so a changed sum passes with a probability of 2**-78.
_HALF_BITS, _LIMB_BITS, _LIMBS = WORD_BITS // 2, 26, 3


class TagKey:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        drawn = Stream(secret, b"tag vector").words(_LIMBS * DEGREE) >> 64 - _LIMB_BITS
        self._vector = drawn.view(np.int64).reshape(_LIMBS, DEGREE)

    def pads(self, context: bytes, site: int) -> Stream:
        """A site's pads for one sum, a chunk at a time."""
        return Stream(self._secret, b"tag pads %d %b" % (site, context))

    def tag(self, words: np.ndarray, pads: Stream, masks: Masks) -> tuple[int, int]:
        """Masked modulo the prime. Else the carries of a sum would tell about its parts."""
        masked = (self._of(words, [pads]) + masks.number(_PAD_BYTES)) % _PRIME
        return divmod(masked, 1 << _TAG_LIMB_BITS)

    def accepts(self, words: np.ndarray, tag: Sequence[int], pads: Sequence[Stream]) -> bool:
        """Whether these are the sums of what all the sites with `pads` have sent."""
        high, low = tag
        return ((high << _TAG_LIMB_BITS) + low) % _PRIME == self._of(words, pads)

    def _of(self, words: np.ndarray, pads: Sequence[Stream]) -> int:
        total = sum(int.from_bytes(pad.bytes(_PAD_BYTES)) for pad in pads)
        vector = self._vector[:, : words.size]
        for shift, half in (0, words & (1 << _HALF_BITS) - 1), (_HALF_BITS, words >> _HALF_BITS):
            products = enumerate(np.einsum("ij,j->i", vector, half).tolist())
            total += sum(product << shift + limb * _LIMB_BITS for limb, product in products)
        return total % _PRIME
