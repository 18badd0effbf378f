"""What a new private run spends before it is planned: on counting its rows, and on its schema."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.core.cell_queries import Values
from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.core.counts import common_names, noisy_counts
from secure_dbfed.core.plan import default_delta
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.preparation import DRAFTED_SCHEMA
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError
from secure_dbfed.stages.schema import as_declared, draft_privately, share_of

_COUNT_SHARE, _MOST_FOR_COUNTS = 0.04, 0.2  # of ε; at the most, a count is off by about 7
_NAME_FACTOR = 4  # a site must stand out from the noise to be named
_DELTA_OF_NAMES = 1e-9
_THRESHOLD_SHARE = 0.01  # of δ
# With nothing to train, the schema is a main result. A fixed share gives all sites one plan.
_DESCRIBED_SHARE, _DESCRIBED_THRESHOLD_SHARE = 0.4, 0.1


@dataclass(frozen=True)
class PrivateSurveyor:
    epsilon: float
    delta: float | None  # unless it is to follow from the counts
    describes: bool = False

    def count(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        counts = noisy_counts(sites, len(names), self.for_counts).clip(1).tolist()
        return Survey(sizes=dict(zip(names, counts, strict=True)), epsilon=self.for_counts)

    def find_sites(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        epsilon = _NAME_FACTOR * self.for_counts
        delta = min(_DELTA_OF_NAMES, (self.delta or 1) / 100)
        if not (sizes := common_names(names, sites, epsilon, delta)):
            raise InputError(
                f"Under this ε, a site needs about {math.log(1 / delta) / epsilon:,.0f} rows "
                "to be found, and none was. List the sites as their column's categories in a "
                "schema, or give each site a file of its own."
            )
        return Survey(sizes=sizes, epsilon=epsilon, delta=delta)

    def draft(
        self,
        survey: Survey,
        schema: Schema,
        tables: Sequence[Table],
        people: np.ndarray | None,
        notices: Notices,
    ) -> tuple[Survey, Schema]:
        if schema.is_from_exact_rows:  # that of an earlier run, whose weights need it
            notices.not_covered.append(DRAFTED_SCHEMA)
        if not (share := share_of(schema, self.epsilon, survey.total)):
            return survey, as_declared(schema)
        if self.describes and schema.private_draft:
            raise InputError(
                "The schema was drafted privately and has been opened again, but it can record "
                "the cost of only one draft. Complete it, or leave out --schema."
            )
        survey, cells = self.cells(survey, tables, people, share)
        return survey, self.with_cost(draft_privately(schema, cells, survey.total, notices))

    def with_cost(self, draft: Schema) -> Schema:
        """A description's schema stands for its whole ε in the runs that follow."""
        if not (self.describes and draft.private_draft):
            return draft
        spent = {"id": secrets.token_hex(8), "epsilon": self.epsilon, "delta": self.delta}
        cost = draft.private_draft.model_copy(update=spent)
        return draft.model_copy(update={"private_draft": cost})

    def find_shape(
        self, survey: Survey, labels: np.ndarray, groups: np.ndarray, people: np.ndarray | None
    ) -> Survey:
        names, columns = (
            ("label", "group"),
            [Cells.from_list(c.astype(str).tolist()) for c in (labels, groups)],
        )
        schema = Schema(columns=tuple(Column(name=name) for name in names))
        table = Table.of("tensors", names, columns, np.arange(len(labels)))
        share = share_of(schema, self.epsilon, survey.total) / 2
        survey, cells = self.cells(survey, [table], people, share)
        found = cells.common_values(Values(schema, names), 1.0, 1.0).counts
        # Two of each are taken for granted.
        classes, count = (1 + max([1, *map(int, found[name])]) for name in names)
        return survey.model_copy(update={"shape": (classes, count)})

    def cells(
        self, survey: Survey, tables: Sequence[Table], people: np.ndarray | None, share: float
    ) -> tuple[Survey, PrivateCells]:
        """With `share` of the run's 1/σ², which the survey then records as spent."""
        from secure_dbfed.core.accounting import single_release_noise  # slow to import

        delta = self.delta or default_delta(survey.total)
        whole = single_release_noise(self.epsilon - survey.epsilon, delta)
        threshold = (_DESCRIBED_THRESHOLD_SHARE if self.describes else _THRESHOLD_SHARE) * delta
        noise = float(f"{whole / math.sqrt(_DESCRIBED_SHARE if self.describes else share):.4g}")
        spent = {"schema_noise": noise, "delta": survey.delta + threshold}
        return survey.model_copy(update=spent), PrivateCells(tables, people, noise**-2, threshold)

    @property
    def for_counts(self) -> float:
        return float(f"{min(_COUNT_SHARE * self.epsilon, _MOST_FOR_COUNTS):.3g}")
