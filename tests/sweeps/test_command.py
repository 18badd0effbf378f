"""One sweep over every axis, looked at from all sides, and a few with odd data."""

from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from PIL import Image

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Schema
from secure_dbfed.report.drawing import image
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.sweeps.report import plots
from secure_dbfed.sweeps.report.sections import SweepReport
from tests.cli.calling import call, document, refusal, succeeds, words
from tests.folders import copy_run, private, remove_run
from tests.report.pages import HOSTILE, Page
from tests.samples import COLUMNS, patients
from tests.sweeps.sweeps import command, ledgers, read_csv, read_json, repeated

pytestmark = pytest.mark.slow

ONE_TRAINING = ["--method", "dbfed", "--dp-epsilon", "none", "--seeds", 1]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("swept"), patients(1800)
    rows["sex"] = [HOSTILE[index % 3] for index in rows.index]
    # Errors of both kinds in every group, or the page would hide its plot of them.
    rows.loc[::4, "outcome"] = rows["outcome"].map({"yes": "no", "no": "yes"})
    axes = [*repeated("--dp-epsilon", 8, "none"), *repeated("--max-gap", 0.05, 0.2), "--seeds", 2]
    return folder / "sweep", document(*command(folder, "--method", "dbfed", *axes, rows=rows))


def test_every_combination_is_a_whole_report_in_a_folder_of_its_own(swept):
    folder, report = swept
    assert report == read_json(folder / "report.json")
    assert (len(report["runs"]), len(report["settings"]), report["failures"]) == (12, 6, [])
    for run in report["runs"]:
        own = read_json(folder / "runs" / run["name"] / "report.json")
        assert run == own | {"name": run["name"], "validation": run["validation"]}
        assert any("part of a sweep" in warning for warning in own["warnings"])


def test_only_the_rule_differing_takes_no_training(swept):
    assert sum("derived_from" not in run for run in swept[1]["runs"]) == 4


def test_all_seeds_share_the_split_and_the_partition_but_not_the_model(swept):
    runs = swept[0] / "runs"
    assert (
        len({read_json(private(run) / "run.json")["data_fingerprint"] for run in runs.iterdir()})
        == 1
    )
    models = runs.glob("dbfed-eps-none-seed-?/model.safetensors")
    assert len({path.read_bytes() for path in models}) == 2


def test_validation_rows_come_out_of_the_training_rows(swept):
    data = swept[1]["data"]
    sizes = data["training_rows"], data["validation_rows"], data["test_rows"]
    assert sizes == pytest.approx((1296, 144, 360), abs=50)


def test_no_row_is_both_trained_and_validated_on():
    _, whole = load_dataset(TrainConfig(**COLUMNS), Supplied(patients()))
    rest = load_dataset(TrainConfig(**COLUMNS, validation=0.25), Supplied(patients()))[1]

    def rows(*parts):
        numbers = (part.inputs.take(torch.arange(len(part))) for part in parts)
        return sorted(tuple(row) for part in numbers for row in part.tolist())

    assert rows(rest.test) == rows(whole.test)
    assert rows(*rest.clients.values(), rest.validation) == rows(*whole.clients.values())
    assert len(rest.validation) == pytest.approx(80, abs=25)


def test_validation_figures_are_those_of_the_saved_model_and_rule(swept):
    folder, report = swept
    config = TrainConfig(**COLUMNS, data=folder.parent / "rows.csv", clients=2)
    schema = Schema.read(folder / "schema.toml")
    rows = load_dataset(config.changed(validation=0.1), Supplied(), schema)[1].validation
    for run in report["runs"]:
        saved = secure_dbfed.load(folder / "runs" / run["name"])
        predicted = saved.predict(rows.inputs.take(torch.arange(len(rows))))
        right = sum(predicted == [run["classes"][label] for label in rows.labels])
        slack = 0.12 if run["privacy"] else 1e-9
        assert run["validation"]["accuracy"] == pytest.approx(right / len(rows), abs=slack)


def test_one_run_without_dp_leaves_no_guarantee(swept):
    folder, report = swept
    assert report["privacy"] is None
    assert "2 of its 4 trainings had no differential privacy" in report["no_guarantee"]
    assert "has no privacy guarantee" in Page(folder / "report.html").text


def test_the_tables_agree_with_the_report(swept):
    folder, report = swept
    runs = pd.read_csv(folder / "runs.csv", dtype={"dp_epsilon": str}, keep_default_na=False)
    assert runs["accuracy"].tolist() == pytest.approx([run["accuracy"] for run in report["runs"]])
    assert {*runs["name"][runs["recommended"]]} == {r["run"] for r in report["recommendations"]}
    accuracies = runs.groupby(["dp_epsilon", "max_gap"])["accuracy"]
    for row in read_csv(folder / "summary.csv"):
        own = accuracies.get_group((row["dp_epsilon"], row["max_gap"]))
        assert float(row["accuracy_mean"]) == pytest.approx(own.mean())
        assert float(row["accuracy_deviation"]) == pytest.approx(own.std())


def test_names_stay_text_in_the_page_the_plots_and_the_tables(swept):
    folder, report = swept
    page = Page(folder / "report.html")
    assert page.is_inert
    assert (page.headings[0], page.tags.count("img")) == ("Verdict", 6)
    assert all(name in page.text for name in HOSTILE)
    drawing = ElementTree.fromstring(
        image(plots.figures(SweepReport(**report))["accuracy-lost"], "svg")
    )
    assert set(HOSTILE) <= set(drawing.itertext())
    names = {row["group"] for row in read_csv(folder / "groups.csv")}
    assert names == {HOSTILE[0], "'" + HOSTILE[1], HOSTILE[2], "(other)"}
    for name in ("tradeoff", "accuracy", "gap", "accuracy-lost"):
        with Image.open(folder / "plots" / f"{name}.png") as picture:
            assert picture.width > 1000


def test_error_bars_span_one_deviation(swept):
    report = swept[1]
    bars = (
        plots.figures(SweepReport(**report))["accuracy"]
        .axes[0]
        .containers[0]
        .lines[2][0]
        .get_segments()
    )
    mean, deviation = report["settings"][0]["accuracy"].values()
    assert bars[0][:, 1] == pytest.approx([mean - deviation, mean + deviation])


def test_a_finished_sweep_is_never_overwritten_and_resumes_for_nothing(swept, tmp_path):
    folder = copy_run(swept[0], tmp_path / "moved")
    derived = (
        folder / "runs/dbfed-eps-8-seed-0"
    )  # it is made again for free, with copies of ledgers
    remove_run(derived)
    spent = ledgers(folder)
    assert "--resume" in refusal("sweep", "--out", folder)
    assert "'--dp-epsilon', '--rounds'" in refusal(
        "sweep", "--resume", folder, "--rounds", 3, "--dp-epsilon", 1
    )
    shown = words(succeeds("sweep", "--resume", folder, "--device", "cpu", "--seeds", 2).stdout)
    assert read_json(folder / "report.json") == swept[1] and derived.exists()
    assert ledgers(folder).items() >= spent.items()
    assert all(part in shown for part in ("Pareto front", "validation rows", "no privacy guar"))


def test_its_config_file_repeats_it_and_options_override_that(swept, tmp_path):
    config = ["--config", swept[0] / "config.toml"]
    schema = ["--schema", swept[0] / "schema.toml"]  # a private draft never comes out the same
    again = document("sweep", *config, *schema, *ONE_TRAINING, "--out", tmp_path)
    before = [run for run in swept[1]["runs"] if run["name"].startswith("dbfed-eps-none-seed-0")]
    for name in ("name", "accuracy", "fairness", "validation"):
        assert [run[name] for run in again["runs"]] == [run[name] for run in before]


def test_own_rows_need_their_budgets_named(tmp_path):
    assert "--dp-epsilon none" in refusal(*command(tmp_path))
    with pytest.raises(secure_dbfed.InputError, match="name the budgets"):
        secure_dbfed.sweep(COLUMNS | {"dp_epsilon": None}, data=patients(), out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_without_validation_rows_nothing_is_recommended(tmp_path):
    report = document(*command(tmp_path, *ONE_TRAINING, "--method", "local", "--validation", 0))
    data = report["data"]
    assert (report["recommendations"], data["training_rows"] + data["test_rows"]) == ([], 400)
    assert [run["method"] for run in report["runs"]] == ["dbfed", "local"]
    assert "No run is recommended" in Page(tmp_path / "sweep/report.html").text


def test_bad_data_or_a_wrong_folder_leaves_nothing_behind(tmp_path):
    assert "outcome" in refusal(*command(tmp_path, *ONE_TRAINING, "--drop", "outcom"))
    assert "no sweep" in refusal("sweep", "--resume", tmp_path)
    assert not (tmp_path / "sweep").exists()


def test_encrypted_images_with_many_classes_and_two_criteria(tmp_path):
    criteria = repeated("--fair", "demographic-parity", "equal-opportunity")
    options = ["--dataset", "digits", "--rounds", 1, "--encrypt", "--method", "local", *criteria]
    report = document("sweep", *ONE_TRAINING, *options, "--max-gap", 0.2, "--out", tmp_path)
    assert report["failures"] == []
    assert [bool(run["encryption"]) for run in report["runs"]] == [True, True, True, False]
    assert "Updates are encrypted" in Page(tmp_path / "report.html").text


def test_report_shows_a_sweep_again(tmp_path):
    options = "--method", "fedavg", "--dp-epsilon", "none", "--seeds", 1
    call(*command(tmp_path, *options))
    call("report", tmp_path / "sweep", "--out", tmp_path / "copy")
    for name in ("report.json", "report.html"):
        assert (tmp_path / "copy" / name).read_bytes() == (tmp_path / "sweep" / name).read_bytes()
