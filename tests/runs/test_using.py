"""A finished model on new rows: scores, kept columns, other attributes and scikit-learn."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.utils import get_tags

import secure_dbfed
from tests.adaptation.shifted import adapted, elsewhere
from tests.cli.calling import document, refusal, succeeds, words
from tests.data.images import layouts
from tests.deploy.parties import SCHEMA
from tests.runs.hospitals import SETTINGS
from tests.samples import patients, triple, with_older_men

NEW = patients(500, seed=1)


def trained(factory, rows=None, **settings):
    out = factory.mktemp("run")
    return secure_dbfed.train(
        SETTINGS | {"clients": 2} | settings, data=patients() if rows is None else rows, out=out
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return trained(
        tmp_path_factory, with_older_men(patients()), fair="demographic-parity", known_group=True
    )


@pytest.fixture
def rows(tmp_path):
    NEW.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def test_scores_and_kept_columns_stay_beside_their_records(run, tmp_path):
    file, ids = tmp_path / "new.csv", ["007", "1e3", "", "NA", "=1+1", "a,\nb"]
    file.write_text(
        "Case ID,age,dose,ward\n007,30,1,east\n\n1e3,80,4,west\n,,,\nNA,,,\n"
        '=1+1,50,2,north\n"a,\nb",85,5,west\n'
    )
    frame = pd.read_csv(file)
    arguments = "predict", run.path, "--data", file, "--scores", "--keep", "case_id"
    header, *printed = csv.reader(io.StringIO(succeeds(*arguments).stdout))
    assert header == ["Case ID", "prediction", "score:no", "score:yes"]
    kept, labels, *scores = zip(*printed, strict=True)
    assert list(kept) == [*ids[:4], "'=1+1", ids[5]]
    assert list(labels) == run.predict(frame).tolist()
    np.testing.assert_allclose(np.array(scores, float).T, run.predict_proba(frame), atol=1e-9)
    result = document(*arguments)
    assert result["kept"] == {"Case ID": ids} and result["predictions"] == list(labels)
    assert result["scores"]["yes"] == list(map(float, scores[1]))


@given(st.lists(st.sampled_from(["30,1,east", "85,5,west", ",,", '"", ,', ",2,", ""]), max_size=8))
def test_a_file_gives_what_its_data_frame_gives(run, tmp_path_factory, lines):
    file = tmp_path_factory.mktemp("rows") / "new.csv"
    file.write_text("\n".join([",,", "age,dose,ward", "50,2,north", *lines, ""]))
    frame = pd.read_csv(file, skiprows=1)
    np.testing.assert_allclose(run.predict_proba(file), run.predict_proba(frame), atol=1e-6)


def test_blank_rows_inside_a_sheet_or_a_single_column_are_records(tmp_path_factory, tmp_path):
    run, book = trained(tmp_path_factory, drop=["dose", "ward"]), openpyxl.Workbook()
    for cell in "age", 30, None, 85, None:
        book.active.append([cell])
    book.save(tmp_path / "new.xlsx")
    (tmp_path / "new.csv").write_text("age\n30\n\n85\n\n")
    expected = run.predict_proba(pd.DataFrame({"age": [30, None, 85]}))
    for name in "new.xlsx", "new.csv":
        np.testing.assert_array_equal(run.predict_proba(tmp_path / name), expected)


def test_a_rule_that_reads_the_group_gives_a_blank_record_no_prediction(known, tmp_path):
    (tmp_path / "new.csv").write_text("age,dose,ward,sex\n20,0,east,Male\n,,,\n89,5,west,Male\n")
    result = document("predict", known.path, "--data", tmp_path / "new.csv", "--scores")
    assert result["predictions"] == ["no", None, "yes"] and result["scores"]["no"][1] is None


def test_bad_options_are_refused(run, rows):
    NEW.assign(prediction="old").to_csv(rows, index=False)
    predicting, evaluating = ((verb, run.path, "--data", rows) for verb in ("predict", "evaluate"))
    assert "Did you mean 'ward'" in refusal(*predicting, "--keep", "wart")
    assert "would replace" in refusal(*predicting, "--keep", "prediction")
    assert "Did you mean 'ward'" in refusal(*evaluating, "--sensitive", "wart")
    assert "--bins age=" in refusal(*evaluating, "--sensitive", "age")
    assert "is the target" in refusal(*evaluating, "--sensitive", "outcome")
    assert "Name it with --sensitive" in refusal(*evaluating, "--bins", "age=50")
    assert "only one group" in refusal(*evaluating, "--sensitive", "prediction")


@pytest.mark.parametrize("which", ["run", "known"])
def test_fairness_by_other_columns_judges_the_same_predictions(request, which):
    run, rows = request.getfixturevalue(which), NEW.assign(shift=["day", "night"] * 250)
    rows.loc[:19, "shift"] = None
    selected = pd.Series(run.predict(rows) == "yes")[20:]
    given = rows if which == "known" else rows.drop(columns="sex")
    report = run.evaluate(given, sensitive=["age", "shift"], bins={"age": [40, 60]})
    bands = pd.cut(rows.age, [0, 40, 60, 100], labels=["<=40", ">40 to 60", ">60"]).astype(str)
    columns = bands + " & " + rows["shift"], bands, rows["shift"]
    for found, column in zip([report, *report["by_attribute"]], columns, strict=True):
        rates = selected.groupby(column).mean()
        assert {g["name"]: g["selection_rate"] for g in found["groups"]} == rates.to_dict()
        assert found["fairness"]["demographic_parity_gap"] == pytest.approx(np.ptp(rates))
    assert (report["data"]["sensitive"], report["without_group"]["rows"]) == (["age", "shift"], 20)
    assert report["fair_target"] is None
    assert any("promises nothing" in text for text in report["warnings"]) == (which == "known")


def test_naming_the_runs_own_column_keeps_its_verdict(known):
    assert known.evaluate(NEW, sensitive="Sex") == known.evaluate(NEW)


def test_the_runs_own_crossed_attributes_are_each_shown_alone(tmp_path_factory, rows):
    run = trained(tmp_path_factory, sensitive=["sex", "ward"])
    for alone in run.evaluate(NEW)["by_attribute"]:
        assert alone["fairness"] == run.evaluate(NEW, sensitive=alone["name"])["fairness"]
    printed = words(succeeds("evaluate", run.path, "--data", rows, "--importance").stdout)
    assert "By 'sex' alone" in printed and "By 'ward' alone" in printed and "Importance" in printed


@pytest.mark.parametrize("which", ["run", "known"])
def test_importance_agrees_with_scikit_learn(request, which):
    run = request.getfixturevalue(which)
    estimator, ranked = run.estimator(), run.evaluate(NEW, importance=True)["importance"]
    inputs, metrics = NEW[estimator.feature_names_in_], {"auc": "roc_auc", "accuracy": "accuracy"}
    theirs = permutation_importance(estimator, inputs, NEW.outcome, scoring=metrics, random_state=0)
    assert [entry["column"] for entry in ranked] == ["age", "dose", "ward"]
    for metric in metrics:
        drops = [entry[f"{metric}_drop"] for entry in ranked]
        np.testing.assert_allclose(drops, theirs[metric].importances_mean[:3], atol=0.03)


def test_scorers_are_right_whatever_the_schemas_order_of_classes(tmp_path_factory, tmp_path):
    backwards = SCHEMA.column("outcome").model_copy(update={"categories": ("yes", "no")})
    (tmp_path / "schema.toml").write_text(SCHEMA.replacing(backwards).to_toml())
    run = trained(tmp_path_factory, schema=tmp_path / "schema.toml")
    estimator = clone(run.estimator()).fit(NEW, NEW.outcome)
    assert is_classifier(estimator) and run.classes_.tolist() == ["yes", "no"]
    expected = roc_auc_score(NEW.outcome == "yes", run.predict_proba(NEW)[:, 0])
    assert get_scorer("roc_auc")(estimator, NEW, NEW.outcome) == pytest.approx(expected)
    assert get_scorer("neg_log_loss")(estimator, NEW, NEW.outcome) > -0.5
    inputs = NEW[estimator.feature_names_in_]
    assert estimator.score(inputs.to_numpy(), NEW.outcome) == run.evaluate(NEW)["accuracy"]
    curve = partial_dependence(estimator, inputs, ["dose"], grid_resolution=2)["average"][0]
    assert curve[0] < curve[1]
    takes = get_tags(estimator).input_tags
    assert takes.string and takes.allow_nan
    assert np.isfinite(estimator.predict_proba(inputs.assign(dose=inputs.dose.shift()))).all()


def test_tensors_have_numbered_columns(tmp_path):
    inputs, labels, _ = data = triple(400, classes=3)
    run = secure_dbfed.train({"rounds": 5, "lr": 0.03}, data=data, out=tmp_path)
    ranked = run.evaluate(data, importance=True)["importance"]
    assert {entry["column"] for entry in ranked[:3]} == {"0", "1", "2"}
    found = permutation_importance(run.estimator(), inputs.numpy(), labels.numpy(), random_state=0)
    assert not get_tags(run.estimator()).input_tags.allow_nan
    assert set(found.importances_mean.argsort()[-3:]) == {0, 1, 2}
    with pytest.raises(secure_dbfed.InputError, match="third tensor"):
        run.evaluate(data, sensitive="sex")


def test_a_run_on_images(tmp_path):
    table = layouts.own_table(tmp_path)
    pd.read_csv(table).assign(site=["a"] * 20 + ["b"] * 20).to_csv(table, index=False)
    settings = {"target": "finding", "sensitive": "sex", "partition": "column:site"}
    run = secure_dbfed.train(
        settings | {"data": table, "rounds": 1, "image_size": 8}, out=tmp_path / "run"
    )
    tested = [site["test_rows"] for site in secure_dbfed.personalize(run)["sites"]]
    assert len(tested) == 2 and sum(tested) == run.report["data"]["test_rows"]
    (tmp_path / "scans/3.png").unlink()
    result = document("predict", run.path, "--data", table, "--scores", "--keep", "site")
    assert {own.index(None) for own in result["scores"].values()} == {3}
    groups = run.evaluate(table, sensitive="site", client="a")["groups"]
    assert [group["rows"] for group in groups] == [19, 20]
    assert "takes images" in refusal("evaluate", run.path, "--data", table, "--importance")


def test_a_run_of_adapt(tmp_path):
    run, rows = adapted(tmp_path / "run"), tmp_path / "rows.csv"
    elsewhere().to_csv(rows, index=False)
    crossed = "--sensitive", "sex", "--sensitive", "ward", "--importance"
    printed = words(succeeds("evaluate", run.path, "--data", rows, *crossed).stdout)
    assert "By 'ward' alone" in printed and "Importance" in printed
    assert "no calibration" in succeeds("predict", run.path, "--data", rows, "--scores").stderr
    assert "is a run of adapt" in refusal("personalize", run.path)


@pytest.mark.cuda
def test_a_gpu_predicts_what_the_cpu_does(tmp_path):
    run = secure_dbfed.train({"dataset": "digits", "rounds": 2, "device": "cpu"}, out=tmp_path)
    pixels = torch.rand(50, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    on_gpu = secure_dbfed.load(tmp_path, device="cuda").predict_proba(pixels)
    np.testing.assert_allclose(on_gpu, run.predict_proba(pixels), atol=2e-6)
