import numpy as np
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.models.custom import adopt
from secure_dbfed.models.objective import Objective
from tests.methods.reference import assert_close, network, weights
from tests.runs.small_runs import QUICK
from tests.samples import COLUMNS, patients, triple


def built(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def lazy():
    return nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.LazyLinear(2))


@pytest.mark.parametrize("model", [built, lazy()], ids=["function", "lazy"])
def test_a_table_trains_the_users_model_which_is_needed_to_load_it(tmp_path, model, device):
    settings = QUICK | COLUMNS | {"device": device, "rounds": 5}
    run = secure_dbfed.train(settings, out=tmp_path, data=patients(), model=model)
    assert run.report["accuracy"] > 0.75
    again = secure_dbfed.load(tmp_path, model=model)
    np.testing.assert_array_equal(again.predict(patients()), run.predict(patients()))
    with pytest.raises(InputError, match="model="):
        secure_dbfed.load(tmp_path).predict(patients())
    with pytest.raises(InputError, match="trained with"):
        secure_dbfed.load(tmp_path, model=nn.Linear).predict(patients())


def test_the_users_module_is_not_changed(tmp_path):
    model = network()
    secure_dbfed.train(QUICK, out=tmp_path, data=triple(), model=model)
    assert_close(weights(model), weights(network()), tolerance=0)
    assert model.training


def test_a_widened_head_starts_with_the_users_predictions():
    objective, inputs = Objective(classes=2, slices=3), triple()[0]
    scores = objective.scores(adopt(network(), (6,), objective)(inputs))
    torch.testing.assert_close(scores, network()(inputs).softmax(1))


@pytest.mark.parametrize(("frozen", "free"), [(0, 2), (2, 0)])
def test_frozen_layers_stay_frozen(tmp_path, frozen, free):
    model = network()
    model[frozen].requires_grad_(False)
    trained = weights(secure_dbfed.train(QUICK, out=tmp_path, data=triple(), model=model))

    def moved(layer):
        start = weights(model)[f"{layer}.weight"]
        return (trained[f"{layer}.weight"][: len(start)] != start).any()

    assert moved(free) and not moved(frozen)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(3, 2), r"rows of shape \(6,\)"),
        (nn.Linear(6, 3), r"nn.Linear\(..., 2\)"),
        (nn.LSTM(6, 2), "one tensor of logits"),
        (nn.Sequential(nn.Linear(6, 2), nn.Softmax(1)), "raw logits"),
        (nn.Linear(6, 2).requires_grad_(False), "requires a gradient"),
        ("mlp", "in the config"),
        (lambda: nn.Linear(6, 2), r"function \(inputs, outputs\)"),
        (lambda inputs, outputs: None, "returned NoneType"),
    ],
)
def test_an_unfit_model_is_explained_before_anything_is_written(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        secure_dbfed.train(QUICK, out=tmp_path / "run", data=triple(), model=model)
    assert not (tmp_path / "run").exists()
