"""A site: it puts a stage's queries to its rows, and packs what the stage sends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.answers import Answer, SharedAnswer, Total
from secure_dbfed.core.queries import Histogram, Model, Query
from secure_dbfed.core.rows import Occasion, Rows
from secure_dbfed.errors import InputError
from secure_dbfed.federation.stage import Contribution, RowsRead, SiteView, State

_UPDATE, _PART, _VALUES, _VARIANCE = "update/", "part/", "values", "variance"


@dataclass
class Site:
    name: str
    index: int  # its place in the federation
    rows: Rows
    test: Rows
    memory: dict[str, np.ndarray] = field(default_factory=dict)
    tested: Model | None = None  # for the test rows, if it is not the shared model
    held_back: Rows | None = None  # if the run holds none back, the training rows answer for them

    def view(
        self, state: State, model: Model, round_: int, part: RowsRead = "training"
    ) -> SiteView:
        rows, idle, most = self.rows, state.idle_in_training, state.people.most
        if part == "test":
            rows, idle, model = self.test, state.idle_in_testing, self.tested or model
        elif part == "held-back" and self.held_back:
            rows = self.held_back

        def ask(query: Query) -> Answer:
            if most > 1 and isinstance(query, Histogram):
                query = replace(query, rows_each=most)
            answer = rows.answer(query, Occasion(model, round_, self.index, view.share))
            return _as_zeros(answer) if self.name in idle else answer

        def planned_variance(name: str) -> float:
            # Sites share one ε and δ, and so one level of noise for each side release.
            return rows.variance(name, round_) * (len(state.site_rows) - len(idle)) * most**2

        view = SiteView(self.name, round_, state, self.memory, ask, planned_variance)
        return view


def _as_zeros(answer: Answer) -> Answer:
    """Without rows it is only noise, which would blur the sum and protect nobody."""
    if isinstance(answer.values, Mapping):
        return replace(answer, values={n: np.zeros_like(one) for n, one in answer.values.items()})
    return replace(answer, values=np.zeros_like(answer.values), variance=0.0)


def update_name(weight: str) -> str:
    return _UPDATE + weight


@dataclass
class Upload:
    """A site's part of one sum."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # they add up across sites
    share: float = 1.0  # that an update was multiplied by
    shared: dict[str, str] = field(default_factory=dict)  # releases with shared noise, by array
    counts: list[str] = field(default_factory=list)  # the arrays whose totals are whole numbers

    @classmethod
    def of(cls, contribution: Contribution) -> Upload:
        upload = cls()
        if isinstance(contribution, Answer):
            upload._add(contribution, _VALUES)
            upload.share = 1.0 if contribution.share is None else contribution.share
        elif not isinstance(contribution, Mapping):
            upload._add(Answer(contribution, None), _VALUES)
        else:
            for name, part in contribution.items():
                answer = part if isinstance(part, Answer) else Answer(np.asarray(part), None)
                if answer.share is not None:
                    raise InputError("The answer to Train must be sent alone, in a sum of its own.")
                upload._add(answer, _PART + name)
        return upload

    def total(self, summed: Payload, contributors: tuple[str, ...]) -> Total:
        """The sum of this upload and the other sites', in the form that was contributed."""
        arrays = {**summed, **{n: np.rint(summed[n]).astype(np.int64) for n in self.counts}}
        parts = {
            n.partition("/")[2]: a for n, a in arrays.items() if n.startswith((_PART, _UPDATE))
        }
        variance = float(summed[_VARIANCE][0]) if _VARIANCE in summed else None
        is_update = any(name.startswith(_UPDATE) for name in summed)
        return Total(arrays.get(_VALUES, parts), variance, contributors, is_update)

    def _add(self, answer: Answer, name: str) -> None:
        values = answer._values if isinstance(answer, SharedAnswer) else answer.values
        if values is None or isinstance(values, Mapping):
            prefix = _PART if answer.share is None else _UPDATE
            arrays = {prefix + part: np.asarray(array) for part, array in (values or {}).items()}
        else:
            arrays = {name: np.asarray(values)}
        self.arrays |= arrays
        if isinstance(answer, SharedAnswer):
            self.shared[name] = answer.release
            self.counts += [name] * answer.is_count
        if answer.variance is not None:  # of several answers, the first states it
            self.arrays.setdefault(_VARIANCE, np.array([answer.variance], float))
