"""Open a model that another party has sent. None of it is trusted.

A model that failed on some rows only would tell its sender, exactly, that a site has such a row.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import require_few_inputs, width_of
from secure_dbfed.data.examples import TensorInputs
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.fairness.rules import ThresholdRule
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.models.binning import column_bins
from secure_dbfed.models.predictor import confusion_tables, logits_of, predictor_of
from secure_dbfed.models.spec import ModelSpec, encoding_digest
from secure_dbfed.registry import ADAPT_TITLES
from secure_dbfed.store.model import StoredModel
from secure_dbfed.store.parcel import ONLY_TABLES, Parcel, is_of_a_table

_LARGEST_WEIGHT = 1e6  # with inputs within ±1, no output then overflows
_UNSOUND = "The model to validate is damaged, or is none that secure-dbfed wrote."
_OTHER_COLUMNS = (
    "The model was trained with other columns, bounds or categories than the site's schema has. "
    "Join with the schema.toml of the model's run."
)


@dataclass(frozen=True)
class Unpacked:
    parcel: Parcel
    model: StoredModel
    schema: Schema  # the site's own, with the model's knots


def unpack(parcel: Parcel, schema: Schema) -> Unpacked:
    """Every refusal follows from the parcel and the schema, and from no row."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.safetensors")).write_bytes(parcel.content)
            model = StoredModel.read(path)
        if parcel.method in ADAPT_TITLES or not is_of_a_table(model.spec):
            raise RefusedError(ONLY_TABLES)
        schema = _with_knots(schema, parcel)
        _require_fit(model.spec, schema)
        if not _is_sound(parcel, model, schema):
            raise RefusedError(_UNSOUND)
    except RefusedError:
        raise
    except Exception as error:  # whatever a library makes of a crafted file
        raise RefusedError(_UNSOUND) from error
    return Unpacked(parcel, model, schema)


def _with_knots(schema: Schema, parcel: Parcel) -> Schema:
    def changed(column: Column) -> Column:
        if column.name not in parcel.knots:
            return Column(name=column.name, type="ignore", reason="no input of the model")
        knots = dict(zip(("knots", "fine_knots"), parcel.knots[column.name], strict=True))
        Column(name=column.name, **knots)  # so that their limits hold
        return column.model_copy(update=knots)

    return schema.replacing(*map(changed, schema.inputs))


def _require_fit(spec: ModelSpec, schema: Schema) -> None:
    named = roles.described(schema)
    own = tuple(named["classes"]), tuple(named["groups"]), named["positive"]
    if encoding_digest(schema) != spec.encoding_digest:
        raise RefusedError(_OTHER_COLUMNS)
    if own != (spec.classes, spec.groups, spec.positive):
        raise RefusedError(_OTHER_COLUMNS)
    require_few_inputs(schema)


def _is_sound(parcel: Parcel, model: StoredModel, schema: Schema) -> bool:
    spec, (groups, classes) = model.spec, model.spec.vocabulary.shape
    calibrations = filter(None, (spec.calibration, getattr(spec.rule, "calibration", None)))
    if not (
        spec.input_shape == (sum(map(width_of, schema.inputs)),)
        and spec.slices in (1, groups)
        and spec.group_outputs in (0, groups)
        and all(np.abs(one).max(initial=0) <= _LARGEST_WEIGHT for one in model.arrays.values())
        and all(one.dtype == np.float32 for one in model.arrays.values())
        and all(len(one.curves) in (1, classes) for one in calibrations)
        and getattr(spec.rule, "positive", spec.positive) == spec.positive
        and not (isinstance(spec.rule, ThresholdRule) and classes > 2)
    ):
        return False
    if profile := parcel.profile:
        sizes = {name: own.stop - own.start for name, own in column_bins(schema).places.items()}
        each = {
            name: np.array([one.counts, one.variances]) for name, one in profile.columns.items()
        }
        if {name: own.shape[1] for name, own in each.items()} != sizes or not (
            profile.effect >= 1
            and all(np.isfinite(own).all() and own[1].min() >= 0 for own in each.values())
        ):
            return False
    # A made-up row of each group, and one without a group, must get scores and a decision.
    made_up = TensorInputs(torch.zeros(groups + 1, *spec.input_shape))
    logits, codes = logits_of(spec, model.network(None, None), made_up), np.arange(-1, groups)
    confusion_tables(spec, logits, 0 * codes, codes.clip(0), rule_groups=codes)
    return bool(np.isfinite(predictor_of(spec).predict_proba(logits)).all())
