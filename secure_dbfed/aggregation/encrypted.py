"""Aggregation under encryption: the coordinator adds what it cannot read.

A payload is the public layout and numbered ciphertexts, each as bytes that end in a CRC.
"""

import json
import math
from collections.abc import Iterable, Mapping

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.bfv import Cipher, Ciphertext, Evaluator
from secure_dbfed.aggregation.fixed_point import Encoding, Packed, Stepped, require_encodable
from secure_dbfed.aggregation.integrity import IntegrityError, with_crc, without_crc
from secure_dbfed.aggregation.keyring import Keyring
from secure_dbfed.aggregation.layout import ArrayLayout, Packing
from secure_dbfed.aggregation.parameters import MOST_CLIENTS
from secure_dbfed.aggregation.preamble import SHARE_TOLERANCE, Preamble
from secure_dbfed.aggregation.scratch import scratch_file
from secure_dbfed.aggregation.tags import TagKey
from secure_dbfed.errors import InputError, SecureDbfedError

LAYOUT = "layout"


class EncryptedSealer:
    """The sites' half. Every site must give the same arguments.

    Float arrays named in `bounds` are updates, already multiplied by the client's share.
    Those in `steps` are too, and are rounded to that step where packing would be too coarse.
    """

    def __init__(
        self,
        keyring: Keyring,
        *,
        bounds: Mapping[str, float],
        fewest_sites: int,
        steps: Mapping[str, float] | None = None,
    ) -> None:
        require_fewest(fewest_sites, len(keyring.roster))
        for name, bound in bounds.items():
            if not 1e-300 < bound < math.inf:  # the scale is its inverse, and must be finite
                raise InputError(f"The bound of {name!r} is {bound}. It must be finite and over 0.")
        self._cipher, self._tags = Cipher(keyring.key), TagKey(keyring.secret)
        self._keyring, self._fewest_sites = keyring, fewest_sites
        self._sealed: set[tuple[bytes, int]] = set()
        self._last_form: dict[object, tuple[bytes, Packing, Preamble]] = {}
        self._updates: dict[str, Encoding] = {
            **{name: Packed(float(bound)) for name, bound in bounds.items()},
            **{name: Stepped(float(step)) for name, step in (steps or {}).items()},
        }

    def seal(self, values: Payload, *, topic: str, client: int, share: float = 1.0) -> Payload:
        share = float(share)
        if client not in self._keyring.pair_secrets:
            raise SecureDbfedError(f"There is no site {client} among the sites here.")
        if not 0 <= share <= 1 + SHARE_TOLERANCE:
            raise SecureDbfedError(f"The share of site {client} is not between 0 and 1.")
        description, packing, preamble = self._form_of(values, topic)
        for name, encoding in packing.encodings.items():
            require_encodable(name, values[name], encoding, share)
        if (preamble.context, client) in self._sealed:  # two uploads would differ by unmasked words
            raise SecureDbfedError(f"Site {client} has sent its part of this sum already.")
        self._sealed.add((preamble.context, client))
        sealed = {LAYOUT: with_crc(description)}
        masks = preamble.masks(client)
        plaintexts = preamble.apply(packing.split(values, masks), client, share, masks)
        with scratch_file() as scratch:
            for chunk, words in enumerate(plaintexts):
                sealed[_chunk_name(chunk)] = self._cipher.encrypt(words, scratch)
        return sealed

    def open(self, total: Payload, *, topic: str) -> Payload:
        """The sum, once every chunk of it has passed every check."""
        description, blobs = _parts(total)
        layout = ArrayLayout.parse(description)
        packing = Packing(layout, self._updates)
        if len(blobs) != packing.chunks:
            raise IntegrityError(
                f"the sum has {len(blobs)} ciphertexts instead of {packing.chunks}, "
                "so it was cut or padded, or made with other bounds"
            )
        preamble = self._preamble(topic, layout)
        weighted = any(isinstance(encoding, Packed) for encoding in packing.encodings.values())
        with scratch_file() as scratch:
            decrypted = (self._cipher.decrypt(blob, scratch) for blob in blobs)
            verified = preamble.verify(decrypted, fewest=self._fewest_sites, weighted=weighted)
            return packing.join(verified)

    def _form_of(self, values: Payload, topic: str) -> tuple[bytes, Packing, Preamble]:
        """Simulated sites send alike, so it is worked out once a sum."""
        key = topic, *((name, array.dtype, array.shape) for name, array in values.items())
        if key not in self._last_form:
            layout = ArrayLayout.of(values)
            description = layout.model_dump_json().encode()
            form = description, Packing(layout, self._updates), self._preamble(topic, layout)
            self._last_form = {key: form}
        return self._last_form[key]

    def _preamble(self, topic: str, layout: ArrayLayout) -> Preamble:
        encodings = [repr(self._updates.get(entry.name)) for entry in layout.arrays]
        context = json.dumps([self._keyring.roster, topic, layout.model_dump(), encodings])
        return Preamble(self._keyring, self._tags, context.encode())


def require_fewest(fewest_sites: int, sites: int) -> None:
    if not 2 <= fewest_sites <= sites:
        raise InputError(f"--fewest-sites is {fewest_sites}. Choose from 2 to the {sites} sites.")


class EncryptedAdder:
    """The coordinator's half. It is built from public constants, and never meets a key."""

    def __init__(self) -> None:
        self._evaluator = Evaluator()

    def add(self, payloads: Iterable[Payload]) -> Payload:
        layout = b""
        sums: list[Ciphertext | None] = []
        senders = 0
        with scratch_file() as scratch:
            for payload in payloads:
                description, blobs = _parts(payload)
                senders += 1
                if senders == 1:
                    layout, sums = description, [None] * len(blobs)
                if senders > MOST_CLIENTS:
                    raise IntegrityError(f"more than {MOST_CLIENTS} uploads arrived for one sum")
                if description != layout or len(blobs) != len(sums):
                    raise IntegrityError(
                        "the uploads do not match, so one was cut or padded, "
                        "or the sites do not share a schema and a model"
                    )
                sums = [self._evaluator.add(sums[n], blob, scratch) for n, blob in enumerate(blobs)]
                del payload, blobs  # free this upload before the next one is made
            if not senders:
                raise IntegrityError("no upload arrived, so every site is missing")
            saved = {_chunk_name(n): self._evaluator.save(s, scratch) for n, s in enumerate(sums)}
        return {LAYOUT: with_crc(layout), **saved}


def _chunk_name(chunk: int) -> str:
    return f"chunk.{chunk}"


def _parts(payload: Payload) -> tuple[bytes, list[np.ndarray]]:
    """The layout, and the ciphertexts in order."""
    names = [_chunk_name(chunk) for chunk in range(len(payload) - 1)]
    if not names or payload.keys() != {LAYOUT, *names}:
        raise IntegrityError("a message lacks one of its parts, or was not encrypted")
    return without_crc(payload[LAYOUT], "the layout"), [payload[name] for name in names]
