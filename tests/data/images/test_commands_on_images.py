"""From the makers' layouts to predictions, through the command line."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from secure_dbfed.cli.main import app
from tests.data.images import layouts

pytestmark = pytest.mark.slow

TRAINING = [
    "--model",
    "cnn",
    "--image-size",
    "8",
    "--clients",
    "2",
    "--batch-size",
    "16",
    "--lr",
    "0.003",
    "--device",
    "cpu",
]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


def test_celeba_is_learned_from_its_official_layout(tmp_path):
    root, run = layouts.celeba(tmp_path / "CelebA", 160, 16, 32, nested=True), tmp_path / "run"
    arguments = ["--dataset", "celeba", "--data", root, "--rounds", 12, "--out", run, "--json"]
    report = json.loads(command("train", *arguments, *TRAINING).stdout)
    assert [(g["name"], g["rows"]) for g in report["groups"]] == [("not Male", 16), ("Male", 16)]
    assert report["accuracy"] >= 0.9

    command("predict", run, "--data", root / "Img", "--out", tmp_path / "all.csv")
    tested = pd.read_csv(tmp_path / "all.csv")["prediction"][-32:]
    assert tested.tolist() == pd.read_csv(run / "predictions.csv")["prediction"].tolist()


def test_predict_and_evaluate_leave_nothing_in_the_cache(tmp_path, monkeypatch):
    table, run = layouts.own_table(tmp_path), tmp_path / "run"
    roles = ["--target", "finding", "--sensitive", "sex"]
    command("train", "--data", table, *roles, "--rounds", 1, "--out", run, *TRAINING)
    monkeypatch.setenv("SECURE_DBFED_CACHE", str(tmp_path / "cache"))
    command("predict", run, "--data", tmp_path / "scans", "--out", tmp_path / "out.csv")
    command("evaluate", run, "--data", table)
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].notna().sum() == 40
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_missing_image_is_named_to_the_user_but_not_in_the_report(tmp_path):
    table, run = layouts.own_table(tmp_path), tmp_path / "run"
    (tmp_path / "scans/3.png").unlink()
    roles = ["--target", "finding", "--sensitive", "sex"]
    result = command("train", "--data", table, *roles, "--rounds", 1, "--out", run, *TRAINING)
    assert "scans/3.png" in result.stderr and "1 of 40 images" in result.stderr
    assert '"rows_left_out": 1' in (run / "report.json").read_text(encoding="utf-8")
    for report in run.glob("report.*"):
        assert "3.png" not in report.read_text(encoding="utf-8")

    command("predict", run, "--data", table, "--out", tmp_path / "out.csv")
    predictions = pd.read_csv(tmp_path / "out.csv")["prediction"]
    assert predictions.isna().tolist() == [row == 3 for row in range(40)]
