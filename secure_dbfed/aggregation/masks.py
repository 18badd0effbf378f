"""Pairwise masks (Bonawitz et al., CCS 2017). They hide an upload from whoever holds the key."""

from collections.abc import Mapping

import numpy as np

from secure_dbfed.aggregation.primitives import Stream


class Masks:
    """One site's masks for one upload. Of each pair, one site adds what the other subtracts.

    They cancel only if both derive them from the same `context`. So sites that were told different
    things produce no sum at all (Pasquini et al., CCS 2022).
    """

    def __init__(self, site: int, pair_secrets: Mapping[int, bytes], context: bytes) -> None:
        self._streams = [
            (site < other, Stream(secret, b"mask " + context))
            for other, secret in pair_secrets.items()
        ]

    def hide(self, words: np.ndarray) -> None:
        """In place, modulo 2**64. Each call goes on in the streams, so no word comes twice."""
        for adds, stream in self._streams:
            (np.add if adds else np.subtract)(words, stream.words(words.size), out=words)

    def limbs(self, count: int, bits: int) -> np.ndarray:
        """Whole numbers that cancel over the sites, and are uniform in their lowest `bits`."""
        total = np.zeros(count, np.int64)
        for adds, stream in self._streams:
            drawn = (stream.words(count) >> 64 - bits).view(np.int64)
            (np.add if adds else np.subtract)(total, drawn, out=total)
        return total

    def number(self, size: int) -> int:
        """A number of about `size` bytes that cancels over the sites."""
        drawn = ((adds, int.from_bytes(stream.bytes(size))) for adds, stream in self._streams)
        return sum(number if adds else -number for adds, number in drawn)
