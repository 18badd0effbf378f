"""Inputs that alone give the target away, as one does that is filled in after the outcome."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.quantities import quantities_or_nan
from secure_dbfed.data.roles import ABSENT, read_labels
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import listing
from secure_dbfed.notices import Code

_ERRORS_LEFT = 0.15  # of those of guessing, which is a Goodman and Kruskal's lambda of 0.85
_FEWEST_ERRORS = 20  # of guessing; fewer can be avoided by luck
_BINS = 16  # for each class
_MOST_CELLS, _LEAST_SAMPLE = 5_000_000, 5000


def warn_of_giveaways(
    tables: Sequence[Table], schema: Schema, notices: Notices, *, private: bool
) -> None:
    """It looks at exact rows, so in a `private` run only the terminal gets the warning."""
    if not (names := giveaways(tables, schema)):
        return
    each = "Each of the columns" if len(names) > 1 else "The column"
    text = (
        f"{each} {listing(names, 10)} alone gives {schema.target!r} away. If it is filled in after "
        "the outcome, or derived from it, the test figures flatter the model, which will fail in "
        "use. Leave it out with --drop, unless it is known when a prediction is needed."
    )
    if private:
        notices.private.append(text)
    else:
        notices.add(Code.TARGET_GIVEN_AWAY, text)


def giveaways(tables: Sequence[Table], schema: Schema) -> list[str]:
    """A rule on one column is fitted on each half of the rows, and tried on the other."""
    labels = np.concatenate([read_labels(table, schema) for table in tables])
    sample = max(_LEAST_SAMPLE, _MOST_CELLS // max(1, len(schema.inputs)))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels != ABSENT))[:sample]
    labels, halves = labels[rows], (slice(0, None, 2), slice(1, None, 2))
    if (guessing := len(labels) - np.bincount(labels, minlength=1).max()) < _FEWEST_ERRORS:
        return []

    def errors(column: Column) -> int:
        values = np.concatenate([_values(table, schema, column) for table in tables])[rows]
        wrong = 0
        for fit, tried in halves, halves[::-1]:
            bins = _binned(values, fit, labels) if column.is_quantity else values
            counts = np.zeros((bins.max() + 1, labels.max() + 1))
            np.add.at(counts, (bins[fit], labels[fit]), 1)
            # The commonest class of all breaks a tie, as in a bin without rows.
            likeliest = (counts + counts.sum(0) / len(labels)).argmax(1)
            wrong += int((likeliest[bins[tried]] != labels[tried]).sum())
        return wrong

    return [column.name for column in schema.inputs if errors(column) <= _ERRORS_LEFT * guessing]


def _values(table: Table, schema: Schema, column: Column) -> np.ndarray:
    """A number or NaN. For a category, a code of all that the model can tell apart."""
    missing, cells = schema.missing_keys(column), table[column.name]
    if column.is_quantity:
        return quantities_or_nan(table, schema, column)
    places = dict.fromkeys(missing, -2) | column.places
    codes = np.array([2 + places.get(key, -1) for key in cells.value_keys(places)])
    return np.asarray(codes[cells.codes])


def _binned(values: np.ndarray, fit: slice, labels: np.ndarray) -> np.ndarray:
    """Bins are centred on each class's quantiles, so a rare class and a sharp threshold show."""
    own, present = values[fit], ~np.isnan(values[fit])
    ordered = own[present][np.lexsort((own[present], labels[fit][present]))]
    sizes = np.bincount(labels[fit][present])
    sizes = sizes[sizes > 0, None]
    places = sizes.cumsum(0) - sizes + (sizes - 1) * np.arange(_BINS + 1) // _BINS
    centres = np.unique(ordered[places])
    bins = 1 + np.searchsorted(centres[:-1] / 2 + centres[1:] / 2, values)
    return np.where(np.isnan(values), 0, bins)
