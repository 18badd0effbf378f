"""Fairness by each of several crossed attributes alone, from the counts of the crossed groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from secure_dbfed.data.roles import levels
from secure_dbfed.data.schema import Schema
from secure_dbfed.fairness.assessment import assess
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.groups import small_groups_by_test_rows
from secure_dbfed.fairness.withholding import NoisedTable, assess_noised
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.store.report import Attribute, Report

Attributes = Mapping[str, Sequence[str]]  # each sensitive column, and the names of its groups

_OF_ALL_ROWS = {"accuracy", "majority_class_accuracy", "one_class"}


def attributes_of(schema: Schema | None) -> Attributes:
    return {name: levels(schema.column(name)) for name in schema.sensitive} if schema else {}


def small_among(confusion: np.ndarray, groups: Sequence[str]) -> list[str]:
    """For groups whose training rows were never counted, the evaluated rows decide."""
    return small_groups_by_test_rows(confusion, groups, int(confusion.sum().clip(0)), None)


def add_attributes(report: Report, counts: CountedRows, attributes: Attributes) -> None:
    """Only crossed attributes are also reported alone."""
    if len(attributes) < 2:
        return
    sizes, names = [len(groups) for groups in attributes.values()], counts.names
    crossed = counts.confusion[0].reshape(*sizes, *counts.confusion.shape[2:])
    entries = []
    for axis, (column, groups) in enumerate(attributes.items()):
        others = tuple(other for other in range(len(sizes)) if other != axis)
        noise = counts.noise * math.sqrt(math.prod(sizes) / len(groups))
        table = crossed.sum(others)
        own, small = replace(names, groups=groups), small_among(table, groups)
        if noise:
            noised = NoisedTable(table, noise, counts.noised().totals, own)
            found = assess_noised(noised, small_groups=small)
        else:
            by_person = counts.by_person and _summed(counts.by_person, sizes, others)
            found = assess(table, own, small_groups=small, by_person=by_person)
        entries.append(
            Attribute(name=column, **found.model_dump(exclude_unset=True, exclude=_OF_ALL_ROWS))
        )
    report.by_attribute = entries


def _summed(resamples: Margins, sizes: Sequence[int], others: tuple[int, ...]) -> Margins:
    parts = resamples.actual, resamples.predicted, resamples.correct
    axes = tuple(1 + axis for axis in others)
    return Margins(*(one.reshape(len(one), *sizes, -1).sum(axes) for one in parts))
