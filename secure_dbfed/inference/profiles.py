"""Drift in rows that need no protection, counted as the training rows were."""

import numpy as np
import torch

from secure_dbfed.core.units import row_weights, rows_of_person
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.schema import Schema
from secure_dbfed.fairness.drift import Profile
from secure_dbfed.models.binning import column_bins
from secure_dbfed.models.inference import rows_at_once
from secure_dbfed.results.validation import add_drift
from secure_dbfed.store.report import TestedOn


def tested_on_file(rows: Examples, schema: Schema, trained: Profile) -> TestedOn:
    people = np.arange(len(rows)) if rows.people is None else rows.people
    weights = row_weights(people, 1) if trained.of_people else np.ones(len(rows))
    bins, batches = column_bins(schema), torch.arange(len(rows)).split(rows_at_once(rows.inputs))
    inputs = np.sum([weights[own.numpy()] @ rows.inputs.take(own).numpy() for own in batches], 0)
    profile, found = Profile.of(bins.places, inputs @ bins.matrix, 0.0), TestedOn(kind="file")
    if not trained.of_people:
        profile.effect = float(rows_of_person(people).mean())
    add_drift(found, schema, trained, profile)
    return found
