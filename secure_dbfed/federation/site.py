"""A site: it lets a method put queries to its mechanism, and packs what the method sends."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.queries import Answer, SharedAnswer, Total
from secure_dbfed.core.rows import Mechanism
from secure_dbfed.errors import InputError
from secure_dbfed.federation.stage import Contribution, SiteView, State

_UPDATE, _PART, _VALUES, _VARIANCE = "update/", "part/", "values", "variance"
_SHARED, _SHARED_COUNTS = "shared: ", "shared counts: "


@dataclass
class Site:
    name: str
    mechanism: Mechanism
    memory: dict[str, np.ndarray] = field(default_factory=dict)

    def view(self, state: State, round_: int) -> SiteView:
        view = SiteView(
            self.name,
            round_,
            state,
            self.memory,
            ask=lambda query: self.mechanism.answer(query, state, round_, view.share),
            # Sites share one ε and δ, and so one level of noise for each side release.
            planned_variance=lambda name: self.mechanism.variance(name) * len(state.site_rows),
        )
        return view


def update_name(weight: str) -> str:
    return _UPDATE + weight


def is_update(payload: Payload) -> bool:
    return any(name.startswith(_UPDATE) for name in payload)


def packed(contribution: Contribution) -> tuple[Payload, float]:
    """Named arrays that add up across sites, and the share that an update was multiplied by."""
    if isinstance(contribution, Answer):
        return _packed(
            contribution, _VALUES
        ), 1.0 if contribution.share is None else contribution.share
    if not isinstance(contribution, Mapping):
        return _packed(Answer(contribution, None), _VALUES), 1.0
    payload: dict[str, np.ndarray] = {}
    for name, part in contribution.items():
        answer = part if isinstance(part, Answer) else Answer(np.asarray(part), None)
        if answer.share is not None:
            raise InputError("The answer to Train must be sent alone, in a sum of its own.")
        payload = _packed(answer, _PART + name) | payload  # the first states the variance
    return payload, 1.0


def _packed(answer: Answer, name: str) -> dict[str, np.ndarray]:
    values = answer._values if isinstance(answer, SharedAnswer) else answer.values
    if values is None or isinstance(values, Mapping):
        prefix = _PART if answer.share is None else _UPDATE
        payload = {prefix + part: np.asarray(array) for part, array in (values or {}).items()}
    else:
        payload = {name: np.asarray(values)}
    if isinstance(answer, SharedAnswer):
        # Names are part of the layout, and so of what the masks are derived from.
        kind = _SHARED_COUNTS if answer.is_count else _SHARED
        payload[kind + json.dumps([[] if answer.share else [*payload], answer.release])] = np.zeros(
            0
        )
    if answer.variance is not None:
        payload[_VARIANCE] = np.array([answer.variance], float)
    return payload


def unpacked(payload: Payload, contributors: tuple[str, ...]) -> Total:
    arrays = dict(payload)
    for mark in (name for name in payload if name.startswith(_SHARED_COUNTS)):
        for name in json.loads(mark.removeprefix(_SHARED_COUNTS))[0]:
            arrays[name] = np.rint(arrays[name]).astype(np.int64)
    parts = {n.partition("/")[2]: a for n, a in arrays.items() if n.startswith((_PART, _UPDATE))}
    variance = float(payload[_VARIANCE][0]) if _VARIANCE in payload else None
    return Total(arrays.get(_VALUES, parts), variance, contributors)
