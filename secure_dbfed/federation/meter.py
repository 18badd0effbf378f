"""Count the bytes and the time that an aggregation takes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload, Sealer

_TOTALS = ("seconds", "upload_bytes", "download_bytes", "update_up", "update_down", "updates")


class Meter:
    """Both halves of an aggregation, wrapped. Bytes are the `metered` client's.

    Time is every site's sealing, the adding, and the one opening that simulated sites share.
    """

    def __init__(self, sealer: Sealer, adder: Adder, sites: int, metered: int = 0) -> None:
        self.sites = sites  # in the roster that the masks are bound to
        self._sealer, self._adder, self._metered = sealer, adder, metered
        # Arrays that change in place, so that a checkpoint can hold them.
        self.totals = {name: np.zeros(1) for name in _TOTALS}

    def seal(self, values: Payload, *, topic: str, client: int, share: float = 1.0) -> Payload:
        with self._timed():
            sealed = self._sealer.seal(values, topic=topic, client=client, share=share)
        if client == self._metered:
            self.totals["upload_bytes"] += _size(sealed)
            if topic.startswith("update@"):
                self.totals["update_up"] += _size(sealed)
                self.totals["updates"] += sum(array.size for array in values.values())
        return sealed

    def open(self, total: Payload, *, topic: str) -> Payload:
        self.totals["download_bytes"] += _size(total)
        if topic.startswith("update@"):
            self.totals["update_down"] += _size(total)
        with self._timed():
            return self._sealer.open(total, topic=topic)

    def add(self, payloads: Iterable[Payload]) -> Payload:
        with self._timed():
            return self._adder.add(self._without_waiting(iter(payloads)))

    def summary(self) -> dict[str, float | None]:
        totals = {name: float(values[0]) for name, values in self.totals.items()}
        sent = totals["updates"]
        return {
            "upload_bytes": int(totals["upload_bytes"]),
            "download_bytes": int(totals["download_bytes"]),
            "upload_bytes_per_parameter": totals["update_up"] / sent if sent else None,
            "download_bytes_per_parameter": totals["update_down"] / sent if sent else None,
            "seconds": totals["seconds"],
        }

    def _without_waiting(self, payloads: Iterator[Payload]) -> Iterator[Payload]:
        """Sites train while the adder waits for their replies. That is not its time."""

        def reply() -> Payload | None:
            with self._timed(sign=-1):
                return next(payloads, None)

        return iter(reply, None)

    @contextmanager
    def _timed(self, sign: int = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.totals["seconds"] += sign * (time.perf_counter() - start)


def _size(payload: Payload) -> int:
    return sum(array.nbytes for array in payload.values())
