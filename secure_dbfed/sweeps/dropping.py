"""Trainings that leave out further inputs. They keep the sweep's rows, split and schema."""

from collections.abc import Sequence
from dataclasses import replace

from secure_dbfed.data.encoding import require_few_inputs, without_columns
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.data.schema import Column
from secure_dbfed.data.spelling import name_key
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code
from secure_dbfed.sweeps.plan import SweepPlan


def require_droppable(plan: SweepPlan, dataset: Dataset) -> None:
    """Before any budget is spent on a training that would only repeat another."""
    for names in filter(None, dict.fromkeys(one.dropped for one in plan.trainings)):
        if not (dataset.schema and dataset.schema.inputs):
            raise InputError("Only the columns of a table can be dropped. Leave out --drop none.")
        inputs = dataset.schema.inputs
        if others := [name for name in names if dataset.schema.column(name) not in inputs]:
            raise InputError(
                f"The model does not take {listing(others)}, so dropping it is no alternative. "
                f"Its inputs are {listing((column.name for column in inputs), 20)}."
            )
        require_few_inputs(without_inputs(dataset, names).schema or dataset.schema)


def without_inputs(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Names that are no inputs change nothing."""
    if (schema := dataset.schema) is None:
        return dataset
    columns, keys = schema.inputs, set(map(name_key, names))
    if not (dropped := [column.name for column in columns if name_key(column.name) in keys]):
        return dataset

    def fewer(rows: Examples) -> Examples:
        kept = [*(column.name not in dropped for column in columns), True]
        bins = None if rows.bins is None else rows.bins[:, kept]
        return replace(rows, inputs=without_columns(rows.inputs, columns, dropped), bins=bins)

    left = [column.name for column in columns if column.name not in dropped]
    warnings = [
        one
        for one in dataset.notices.warnings
        if one.code != Code.TARGET_GIVEN_AWAY or any(repr(name) in one.text for name in left)
    ]
    return replace(
        dataset,
        schema=schema.replacing(
            *(Column(name=n, type="ignore", reason="dropped") for n in dropped)
        ),
        clients={name: fewer(rows) for name, rows in dataset.clients.items()},
        test=fewer(dataset.test),
        validation=dataset.validation and fewer(dataset.validation),
        coverage=dataset.coverage and {name: dataset.coverage[name] for name in left},
        notices=replace(dataset.notices, warnings=warnings),
    )
