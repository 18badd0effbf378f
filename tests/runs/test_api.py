import numpy as np
import pytest
import torch

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from tests.runs.small_runs import QUICK
from tests.samples import COLUMNS, patients, triple


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sites = {"north": patients(300, seed=1), "south": patients(100, seed=2)}
    config, out = TrainConfig(**QUICK, **COLUMNS), tmp_path_factory.mktemp("frames")
    return secure_dbfed.train(config, out=out, data=sites, test=patients(seed=3))


def test_every_public_name_loads():
    assert all(callable(getattr(secure_dbfed, name)) for name in secure_dbfed.__all__)
    assert not hasattr(secure_dbfed, "no_such_name")


def test_a_frame_for_each_client(run):
    clients = [(client["name"], client["rows"]) for client in run.report["data"]["clients"]]
    assert clients == [("north", 300), ("south", 100)]
    assert run.report["accuracy"] > 0.8


def test_predictions_ignore_the_group_the_target_and_the_order_of_columns(run):
    rows = patients(seed=4)
    expected = run.predict(rows).tolist()
    assert set(expected) == {"no", "yes"}
    assert run.predict(rows.assign(sex="Male")).tolist() == expected
    assert secure_dbfed.load(run.path).predict(rows[["ward", "dose", "age"]]).tolist() == expected


def test_evaluating_the_test_rows_gives_the_report(run):
    again = run.evaluate(patients(seed=3))
    for field in ("accuracy", "fairness", "intervals", "groups", "true_labels"):
        assert again[field] == run.report[field], field


def test_a_group_unseen_in_training_is_measured_and_named(run):
    rows = patients(seed=3)
    rows.loc[:49, "sex"] = "Other"
    report = run.evaluate(rows)
    assert {group["name"]: group["rows"] for group in report["groups"]}["Other"] == 50
    assert any("not seen in training" in text for text in report["warnings"])


@pytest.mark.parametrize("spelling", [{"no": 3, "yes": 7}, {"no": False, "yes": True}])
def test_labels_come_back_in_their_own_type(tmp_path, spelling):
    rows = patients()
    rows["outcome"] = rows.outcome.map(spelling)
    predicted = secure_dbfed.train(QUICK | COLUMNS, out=tmp_path, data=rows).predict(rows)
    assert predicted.dtype == rows.outcome.dtype
    assert (predicted == rows.outcome).mean() > 0.8


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["tensors", "arrays"])
def test_tensors_and_arrays(tmp_path, convert, device):
    clients = [tuple(map(convert, triple(seed=seed))) for seed in (1, 2)]
    run = secure_dbfed.train(QUICK | {"device": device}, out=tmp_path, data=clients)
    inputs, labels, groups = triple(seed=3)
    accuracy = np.mean(run.predict(convert(inputs)) == labels.numpy())
    assert run.evaluate((inputs, labels, groups))["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.85
    with pytest.raises(InputError, match="shape"):
        run.predict(inputs[:, :3])
    with pytest.raises(InputError, match="tensors"):
        run.predict(patients())


def test_the_library_is_quiet_and_leaves_the_callers_state_alone(tmp_path, capsys):
    rows, random_state, threads = patients(), torch.get_rng_state(), torch.get_num_threads()
    secure_dbfed.train(QUICK | COLUMNS, out=tmp_path, data=rows).predict(rows)
    assert capsys.readouterr() == ("", "")
    assert rows.equals(patients())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"round": 2}, triple(), "Did you mean 'rounds'"),
        ({}, [], "empty"),
        ({}, patients(), "--target"),
        ({"data": "other.csv"}, triple(), "given twice"),
        ({}, (triple()[0] / 0, *triple()[1:]), "NaN or infinity"),
        ({}, (triple(10)[0], *triple()[1:]), "each of its 10 rows"),
        ({}, [triple(), triple(features=3)], "one shape"),
    ],
)
def test_a_wrong_call_is_explained_before_anything_is_written(tmp_path, settings, data, message):
    with pytest.raises(InputError, match=message):
        secure_dbfed.train(settings, out=tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()


def test_a_label_that_a_spreadsheet_turned_into_a_date_is_refused_with_that_cause(tmp_path):
    rows = patients().replace({"outcome": {"no": "3-9", "yes": "10-19"}})
    run = secure_dbfed.train(COLUMNS | {"rounds": 1}, data=rows, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"'09-Mar'.* is none of .* saved '3-9' as a date"):
        run.evaluate(rows.replace({"3-9": "09-Mar"}))
