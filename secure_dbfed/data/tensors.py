"""A federation's rows from the user's own tensors, which need no preparation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from secure_dbfed.data.examples import Dataset, Examples, Notices, TensorInputs, Units
from secure_dbfed.data.hashing import hashes, mixed, numbered
from secure_dbfed.data.partitions import Owners, Split
from secure_dbfed.data.positive import positive_class
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.data.schema import MOST_CLASSES, MOST_GROUPS, POOLED
from secure_dbfed.errors import InputError

_MOST_LEFT_OUT = 0.05


def is_triple(data: Any) -> bool:
    """Whether `data` is (inputs, labels, groups), with or without people as a fourth."""
    return isinstance(data, tuple | list) and len(data) in (3, 4) and is_array(data[0])


def is_array(data: Any) -> bool:
    return isinstance(data, torch.Tensor | np.ndarray)


def tensor_inputs(name: str, inputs: Any) -> TensorInputs:
    try:
        # torch cannot share an array that is read-only or runs backwards.
        with np.errstate(over="ignore"):  # refused below
            given = np.array(inputs, np.float32) if isinstance(inputs, np.ndarray) else inputs
        values = torch.as_tensor(given).detach().cpu().float()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The inputs of {name} are not all numbers. Pass a data frame, whose text is encoded."
        ) from error
    if values.ndim < 2 or not len(values):
        raise InputError(f"The inputs of {name} need rows and columns, not {tuple(values.shape)}.")
    if not (finite := values.isfinite().flatten(1).all(1)).all():
        row = int(finite.int().argmin())
        own = inputs[row].tolist() if is_array(inputs) else inputs[row]
        if np.isfinite(np.asarray(own, np.float64)).all():
            raise InputError(
                f"Row {row} of {name} holds a number that is too large for single precision, "
                "whose limit is 3.4e38. Scale the inputs down."
            )
        raise InputError(
            f"Row {row} of {name} holds NaN or infinity. Replace it, or "
            "pass a data frame, whose missing values are encoded."
        )
    return TensorInputs(values)


def tensor_examples(name: str, triple: Any) -> Examples:
    if not is_triple(triple):
        raise InputError(f"{name} must be three tensors: (inputs, labels, groups).")
    inputs, codes = tensor_inputs(name, triple[0]), []
    groups = np.full(len(inputs), ABSENT) if triple[2] is None else triple[2]
    for what, given, least, most in (
        ("labels", triple[1], 0, MOST_CLASSES),
        ("groups", groups, ABSENT, MOST_GROUPS),
    ):
        values = _column(given)
        if values.shape != (len(inputs),) or not np.isin(values, np.arange(least, most)).all():
            raise InputError(
                f"The {what} of {name} must be one whole number from 0 to {most - 1} for each of "
                f"its {len(inputs):,} rows{', or -1 for a row without one' * (least < 0)}."
            )
        codes.append(values.astype(np.int64))
    for given in triple[3:]:
        people = _column(given)
        if people.shape != (len(inputs),) or people.dtype.kind not in "iu":
            raise InputError(
                f"The people of {name} must be one whole number for each of its {len(inputs):,} "
                "rows, which says whose row it is. Use lasting ids, and leave none missing."
            )
        codes.append(people.astype(np.int64))
    return Examples(inputs, *codes)


def _column(given: Any) -> np.ndarray:
    """One value for each row, which may come as [rows, 1]."""
    values = np.asarray(given.detach().cpu() if isinstance(given, torch.Tensor) else given)
    return values[:, 0] if values.shape[1:] == (1,) else values


def tensor_dataset(
    sites: Mapping[str, Any],
    test: Any,
    positive_label: str | None,
    split: Split,
    *,
    classes: int | None = None,
    groups: int | None = None,
) -> Dataset:
    """A private run finds the numbers of `classes` and `groups` with noise, if they are open."""
    parts = [tensor_examples(name, triple) for name, triple in sites.items()]
    held = None if test is None else tensor_examples("the test data", test)
    everything = [*parts, held] if held else parts
    if len(shapes := {part.inputs.shape for part in everything}) > 1:
        raise InputError(f"All inputs need rows of one shape, not {sorted(shapes)}.")
    people = [part.people for part in everything if part.people is not None]
    if 0 < len(people) < len(everything):
        raise InputError("Some of the tensors say whose each row is. Give people for all, or none.")
    if len(np.unique(np.concatenate([part.labels for part in parts]))) < 2:
        raise InputError("The labels have only one value, so there is nothing to learn.")
    pooled = Examples(
        TensorInputs(torch.cat([part.inputs.take(torch.arange(len(part))) for part in parts])),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.groups for part in parts]),
        np.concatenate(people[: len(parts)]) if people else None,
    )
    codes = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    owners = Owners(list(sites), codes) if len(parts) > 1 else None
    keys = np.concatenate([_units(part).keys for part in parts])
    units, usable = _units(pooled, keys), np.ones(len(pooled), bool)
    placed = split.place(units, usable, owners, holds_out=held is None)
    if split.surveyor and not (classes and groups):
        rows = pooled.select(np.flatnonzero(placed.trained))
        survey = split.surveyor.find_shape(placed.survey, rows.labels, rows.groups, rows.people)
        placed = replace(placed, survey=survey)
    seen = [
        1 + max(int(getattr(p, name).max()) for p in everything) for name in ("labels", "groups")
    ]
    found = placed.survey.shape or seen
    class_names = [str(label) for label in range(classes or found[0])]
    group_names = [str(group) for group in range(groups or found[1] or 1)]
    if placed.survey.shape and not groups:
        group_names.append(POOLED)
    elif seen[1] > len(group_names):
        raise InputError(f"The groups go up to {seen[1] - 1}, and groups={groups}. Raise it.")
    notices = Notices()

    def known(rows: Examples) -> tuple[Examples, np.ndarray]:
        kept = np.flatnonzero(rows.labels < len(class_names))
        if left_out := len(rows) - len(kept):
            found = f"{left_out:,} rows have a label from {len(class_names)} up"
            if classes or left_out > _MOST_LEFT_OUT * len(rows):
                raise InputError(f"{found}. State the number of classes, as in classes={seen[0]}.")
            notices.private.append(f"{found}, too rare to be found under this ε, and are left out.")
            rows = rows.select(kept)
        return replace(rows, groups=rows.groups.clip(max=len(group_names) - 1)), kept

    examples, kept = known(pooled)
    test = None if held is None else (tested := known(held)[0], _units(tested), None)
    return placed.dataset(
        examples,
        kept,
        test,
        notices,
        name="tensors",
        classes=class_names,
        groups=group_names,
        positive=positive_class(class_names, positive_label),
        schema=None,
    )


def _units(rows: Examples, keys: np.ndarray | None = None) -> Units:
    strata = mixed(rows.labels, 0, rows.groups)
    if keys is None and rows.people is not None:
        keys = mixed(rows.people, 0)
    elif keys is None:
        values = rows.inputs.take(torch.arange(len(rows))).flatten(1).numpy() + 0.0  # -0 is 0
        keys = mixed(hashes(row.data for row in values), strata)
        keys = numbered(keys, keys)
    return Units(keys, strata, are_people=rows.people is not None)
