"""A site: it lets a method put queries to its mechanism, and packs what the method sends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.protocol.mechanism import Mechanism
from secure_dbfed.protocol.method import Contribution, SiteView, State
from secure_dbfed.protocol.queries import Answer, Total

_UPDATE, _PART, _VALUES, _VARIANCE = "update/", "part/", "values", "variance"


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
    answer = contribution if isinstance(contribution, Answer) else Answer(contribution, None)
    values = {} if answer.values is None else answer.values
    if isinstance(values, Mapping):
        prefix = _PART if answer.share is None else _UPDATE
        payload = {prefix + name: np.asarray(array) for name, array in values.items()}
    else:
        payload = {_VALUES: np.asarray(values)}
    if answer.variance is not None:
        payload[_VARIANCE] = np.array([answer.variance], float)
    return payload, 1.0 if answer.share is None else answer.share


def unpacked(payload: Payload, contributors: tuple[str, ...]) -> Total:
    parts = {name.partition("/")[2]: array for name, array in payload.items() if "/" in name}
    variance = float(payload[_VARIANCE][0]) if _VARIANCE in payload else None
    return Total(payload.get(_VALUES, parts), variance, contributors)
