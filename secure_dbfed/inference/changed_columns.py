"""Refuse new rows in which an input no longer holds what the model learnt from."""

from collections.abc import Sequence

from secure_dbfed.data.coverage import Coverage, Covered, covered
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing, quoted
from secure_dbfed.notices import Code, Notice

ALL = "all"
_FEW = 0.1  # of the cells that training leads one to expect
_CHANCE = 1e-3
_MOSTLY = 0.5
_MOST_TOLD = 5
_MOST_GAPS = 20


def check_columns(
    table: Table,
    schema: Schema,
    coverage: Coverage,
    scaling: Scaling | None,
    accept: Sequence[str],
    notes: list[str] | None = None,
) -> list[Notice]:
    """`coverage` is that of training, where the report has it. What passes gives a notice.

    `notes` gets the counts of empty cells in inputs that had none in training.
    """
    names = [accept] if isinstance(accept, str) else accept
    accepted = {schema.column(name).name for name in names if name != ALL}
    if ALL in names:
        accepted |= set(schema.names)
    faults, gaps, rows = {}, [], table.rows_in_file
    for column in schema.inputs:
        found = covered(table, schema, column, scaling)
        usual = column.model_copy(update=coverage.get(column.name))
        # Unless more is known, a pooled column may always have had mostly unlisted values.
        known = 1.0 if usual.known is None and not column.pooled else usual.known
        if _are_too_few(found.known, found.filled, known):
            faults[column.name] = _strange(column, found)
            if column.type == "date":  # new rows come later than those of training
                accepted.add(column.name)
        elif _are_too_few(found.filled, rows, usual.filled):
            faults[column.name] = f"is empty in {rows - found.filled:,} of {rows:,} rows"
            if usual.filled is not None and usual.filled < _MOSTLY:  # the model is used to that
                accepted.add(column.name)
        elif usual.filled == 1 and found.filled < rows:
            gaps.append(f"{column.name!r} in {rows - found.filled:,}")
    if gaps and notes is not None:
        more = f", and {len(gaps) - _MOST_GAPS:,} more columns" * (len(gaps) > _MOST_GAPS)
        notes.append(
            f"Of the {rows:,} rows of {table.name}, some lack an input that was as good as always "
            f"filled in training: {', '.join(gaps[:_MOST_GAPS])}{more}. The model has not learnt "
            "what an empty cell means there, so fill them in, or check those rows' predictions."
        )
    if refused := [name for name in faults if name not in accepted]:
        told = "; ".join(f"{name!r} {faults[name]}" for name in refused[:_MOST_TOLD])
        options = " ".join(f"--accept {quoted(name)}" for name in refused)
        if len(refused) > _MOST_TOLD:
            told, options = f"{told}; and {len(refused) - _MOST_TOLD:,} more", f"--accept {ALL}"
        raise InputError(
            f"{table.name} does not hold what the model was trained on: the column {told}. That "
            f"would change the decisions. Correct the file, or use it as it is with {options} "
            "(in Python, accept=)."
        )
    text = (
        f"In {table.base_name}, nearly all cells of {listing(faults)} are empty or unlike those of "
        "training. The scores may be off, and the model card does not hold for these rows."
    )
    return [Notice.of(Code.CHANGED_COLUMNS, text)] * bool(faults)


def _are_too_few(count: int, among: int, usual: float | None) -> bool:
    """If the usual share is not known, only none at all are too few."""
    share, most = (1.0, 0.0) if usual is None else (usual, _FEW * usual * among)
    if count > most:
        return False
    from scipy.special import bdtr  # slow to import

    # Odd cells come in runs, so chance is reckoned with half the share. That takes ten cells.
    return bool(bdtr(count, among, share / 2) < _CHANCE)


def _strange(column: Column, found: Covered) -> str:
    strange = f"has {found.filled - found.known:,} of its {found.filled:,} values outside"
    if column.is_quantity:
        return f"{strange} {column.written_range}"
    return f"{strange} the categories {listing(column.categories or (), 4)}"
