"""Schemas drafted apart from any training, so that sites may share them."""

import math
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.accounting import single_release_noise
from secure_dbfed.core.cell_queries import Units
from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.core.release import COUNTS, Release, with_extras
from secure_dbfed.data import roles
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.runs.survey import PrivateSurveyor
from secure_dbfed.stages.schema import draft_privately, share_of

_FOR_COUNT = 0.02  # of the allowance


def draft_to_share(
    tables: Sequence[Table], choices: ColumnChoices, epsilon: float, delta: float, notices: Notices
) -> Schema:
    if not choices.target:
        # In a file without a header, the first person's cells would become the columns' names.
        raise InputError("A private draft needs --target, which also shows that there is a header.")
    given = settle_schema(tables, None, choices, notices, private=True)
    # The formula is exact for one release. Rounding up covers the error in solving it.
    noise = math.ceil(single_release_noise(epsilon, delta / 2) * 1.0001e6) / 1e6
    cells = PrivateCells(tables, read_people(tables, given), noise**-2, delta / 2)
    units = cells.histogram(Units(), _FOR_COUNT).counts["units"]["all"]
    draft = roles.with_positive_label(draft_privately(given, cells, units, notices))
    spent = {"id": secrets.token_hex(8), "epsilon": epsilon, "delta": delta}
    cost = draft.private_draft and draft.private_draft.model_copy(update=spent)
    return draft.model_copy(update={"private_draft": cost})


def draft_at_site(
    config: TrainConfig,
    site: str,
    table: Table,
    given: Schema,
    choices: ColumnChoices,
    pay: Callable[[Sequence[Release]], None],
) -> tuple[Survey, Schema]:
    """One site's part of `serve --describe`, with all of the noise. It is paid for first."""
    notices = Notices()  # what they say of one site's draft may not hold for the merged one
    if config.dp_epsilon is None:
        faults = Faults(tolerated=True)
        return Survey(), _bare(settle_schema([table], given, choices, notices, faults=faults))
    schema = settle_schema([table], given, choices, notices, private=True)
    if not (share := share_of(schema, config.dp_epsilon, 1)):
        raise RefusedError("The schema leaves nothing to draft. Join with it as --schema.")
    rows = np.flatnonzero(roles.are_present(table, schema, may_be_empty=True))
    people = read_people([table], schema)
    people = None if people is None else people[rows]
    units = len(rows if people is None else np.unique(people))
    surveyor = PrivateSurveyor(config.dp_epsilon, config.dp_delta, describes=True)
    survey = surveyor.count([site], np.zeros(units, np.int64))
    survey, cells = surveyor.cells(survey, [table.select(rows)], people, share)
    assert survey.schema_noise is not None
    pay(_before_the_plan(survey.schema_noise, survey.epsilon, survey.delta))
    try:
        draft = draft_privately(schema, cells, survey.total, notices, alone=False)
    except InputError as error:  # it follows from releases alone
        raise RefusedError(str(error)) from error
    return survey, _bare(surveyor.with_cost(draft))


def whole_cost(epsilon: float, delta: float) -> Sequence[Release]:
    """About what a description will count against a lifetime budget."""
    counts = PrivateSurveyor(epsilon, delta).for_counts
    return _before_the_plan(single_release_noise(epsilon - counts, 0.9 * delta), counts, delta / 10)


def _before_the_plan(noise: float, epsilon: float, delta: float) -> Sequence[Release]:
    """A lifetime ledger takes these for counts, and not for a run of their own."""
    cells = Release(what=COUNTS, noise_multiplier=noise, sample_rate=1, count=1)
    return with_extras([cells], epsilon, delta)


def _bare(draft: Schema) -> Schema:
    """Without the shares of filled and listed cells, which are a site's own figures."""
    blank = {"filled": None, "known": None}
    return draft.replacing(*(column.model_copy(update=blank) for column in draft.columns))
