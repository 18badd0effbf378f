"""A schema drafted with an ε of its own, apart from any run, so that sites may share it."""

import math
import secrets
from collections.abc import Sequence

from secure_dbfed.core.accounting import single_release_noise
from secure_dbfed.core.cell_queries import Units
from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.data import roles
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError
from secure_dbfed.stages.schema import draft_privately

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
