"""From a table's encoded inputs to a few bins for each column. It reads the schema alone."""

import numpy as np

from secure_dbfed.data.encoding import width_of
from secure_dbfed.data.roles import group_names, levels
from secure_dbfed.data.schema import Schema
from secure_dbfed.fairness.proxies import ColumnBins

_BINS_OF_A_NUMBER = 8
_MOST_CELLS = 50_000  # of bins by groups, which every ledger keeps


def column_bins(schema: Schema) -> ColumnBins:
    """Neighbouring knots share a bin, and so do categories if there are very many."""
    from scipy.sparse import csr_array  # slow to import

    columns = schema.inputs
    most = max(4, _MOST_CELLS // len(group_names(schema)) // len(columns))
    slots, bins, places, width, count = [], [], {}, 0, 0
    for column in columns:
        if knots := column.is_quantity and column.knots:
            own = np.array([0, *range(2, 2 + knots)])  # missing, and the first set of bumps
            shared = min(knots, _BINS_OF_A_NUMBER, most - 1)
            into = np.array([0, *(1 + np.arange(knots) * shared // knots)])
        else:
            own = np.arange(width_of(column))
            into = own % most
        slots += (width + own).tolist()
        bins += (count + into).tolist()
        places[column.name] = slice(count, count := count + int(into.max()) + 1)
        width += width_of(column)
    matrix = csr_array((np.ones(len(slots)), (slots, bins)), (width, count))
    return ColumnBins(matrix, places, _sides(schema))


def _sides(schema: Schema) -> dict[str, np.ndarray]:
    """Crossed attributes are taken one by one, since their groups are small."""
    each = [levels(schema.column(name)) for name in schema.sensitive]
    codes = np.indices([len(names) for names in each]).reshape(len(each), -1)
    return {
        name if len(each) == 1 else f"{column}: {name}": own == place
        for column, names, own in zip(schema.sensitive, each, codes, strict=True)
        for place, name in enumerate(names)
    }
