"""A user's own table, from `schema` through `train` to `predict` and `evaluate`."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from secure_dbfed.cli.main import app
from secure_dbfed.data.schema import Schema
from tests.data.tables import write
from tests.samples import patients

ROLES = ["--target", "outcome", "--sensitive", "sex"]
QUICK = ["--rounds", 1, "--device", "cpu", "--json"]


def call(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == code, (result.output, result.exception)
    return result


def save(path, frame):
    return write(path, frame.to_csv(index=False))


def predictions(run, path):
    return json.loads(call("predict", run, "--data", path, "--json").stdout)["predictions"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on a table in which one person has a rare value in every column."""
    folder, frame = tmp_path_factory.mktemp("own"), patients(300).astype(object)
    frame.loc[0] = [987654, 4321.987, "secret-ward", "secret-sex", "secret-outcome"]
    frame["name"] = [f"secret person {n}" for n in range(300)]
    learn = ["--lr", 0.05, "--batch-size", 8, "--local-epochs", 3]
    call(
        "train",
        "--data",
        save(folder / "t.csv", frame),
        *ROLES,
        *QUICK,
        *learn,
        "--out",
        folder / "run",
    )
    return folder / "run"


def test_rare_values_reach_no_file_that_may_be_shared(run):
    for path in run.iterdir():
        if path.is_file() and path.name != "run.json":
            for rare in (b"secret", b"987654", b"4321.987"):
                assert rare not in path.read_bytes(), path.name
    assert Schema.read(run / "schema.toml").column("age").max <= 90
    assert str(run.parent) not in (run / "report.json").read_text()


def test_evaluate_names_a_new_group_but_pools_a_rare_one(run, tmp_path):
    frame = patients(100)
    frame.loc[:9, "sex"], frame.loc[10, "sex"] = "Diverse", "secret"
    report = call("evaluate", run, "--data", save(tmp_path / "t.csv", frame), "--json").stdout
    rows = {group["name"]: group["rows"] for group in json.loads(report)["groups"]}
    assert (rows["Diverse"], rows["(other)"]) == (10, 1)
    assert "secret" not in report


def test_predict_prepares_new_files_as_training_did(run, tmp_path):
    frame = patients(60, seed=2)
    expected = predictions(run, save(tmp_path / "a.csv", frame))
    assert set(expected) == {"no", "yes"}
    other = frame[["ward", "dose", "age"]].rename(columns=str.title).assign(extra="x")
    other.loc[60] = ["unseen", 99.0, -5, "x"]
    other.loc[61] = [None, None, None, "x"]
    found = predictions(run, save(tmp_path / "b.csv", other))
    assert (found[:60], len(found)) == (expected, 62)
    lacking = call(
        "predict", run, "--data", save(tmp_path / "c.csv", frame[["age", "ward"]]), code=2
    )
    assert "'dose'" in lacking.stderr


def test_a_draft_declared_public_serves_several_sites(tmp_path):
    sites = [save(tmp_path / f"{name}.csv", patients(100, seed)) for seed, name in enumerate("ab")]
    path = tmp_path / "schema.toml"
    assert "outside ε" in call("schema", *sites, *ROLES, "--out", path).stderr
    assert call("schema", *sites, *ROLES).stdout == path.read_text(encoding="utf-8")
    call("schema", *sites, "--out", path, code=2)
    write(path, path.read_text(encoding="utf-8").replace("public = false", "public = true"))
    data = ["--data", sites[0], "--data", sites[1], "--schema", path]
    result = call("train", *data, *QUICK, "--dp-epsilon", 8, "--out", tmp_path / "run")
    privacy = json.loads(result.stdout)["privacy"]
    assert [client["name"] for client in privacy["clients"]] == ["a", "b"]
    assert "came from the data" not in " ".join(privacy["not_covered"])


FRAME = patients(100)
IN_THE_CELLS = {"only one value", "1 have the 5 rows", "continuous", "only one group"}


@pytest.mark.parametrize("command", ["train", "schema"])
@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (FRAME, ["--drop", "wrad"], "Did you mean 'ward'?"),
        (FRAME.rename(columns={"outcome": "outcomes"}), [], "Did you mean 'outcomes'?"),
        (FRAME.assign(outcome="yes"), [], "only one value"),
        (FRAME.assign(outcome=["no", *["yes"] * 99]), [], "1 have the 5 rows"),
        (FRAME.assign(outcome=FRAME.dose), [], "continuous"),
        (FRAME.assign(sex="Male"), [], "only one group"),
        (FRAME[:0], [], "is empty"),
        (FRAME.rename(columns={"dose": "age"}), [], "repeated column name: 'age'"),
        (FRAME, ["--positive-label", "yse"], "Did you mean 'yes'?"),
        (FRAME, ["--drop", "sex"], "cannot be dropped"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_its_cause(tmp_path, command, frame, options, cause):
    data = [*["--data"] * (command == "train"), save(tmp_path / "t.csv", frame)]
    drafts = command == "schema" and cause in IN_THE_CELLS
    out = ["--out", tmp_path / "out"]
    assert cause in call(command, *data, *ROLES, *options, *out, code=0 if drafts else 2).stderr
    assert (tmp_path / "out").exists() == drafts


def test_a_rare_value_never_names_a_client(tmp_path):
    path = save(tmp_path / "t.csv", FRAME.assign(ward=["secret", *FRAME.ward[1:]]))
    options = ["--partition", "column:ward", "--out", tmp_path / "run"]
    assert "fewer than 5 rows" in call("train", "--data", path, *ROLES, *options, code=2).stderr


def test_users_text_stays_text(tmp_path):
    frame = FRAME.replace({"yes": "=1+1", "no": "@SUM(A1)", "Male": "[/b]\x1b[31m"})
    path, run = save(tmp_path / "t.csv", frame), tmp_path / "run"
    shown = call("train", "--data", path, *ROLES, "--rounds", 1, "--out", run).output
    assert "[/b]" in shown
    assert "\x1b[31m" not in shown + call("schema", path).output
    call("predict", run, "--data", path, "--out", tmp_path / "p.csv")
    for written in (run / "predictions.csv", tmp_path / "p.csv"):
        assert set(pd.read_csv(written).prediction) <= {"'=1+1", "'@SUM(A1)"}


HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "options", "clients", "left_out"),
    [
        (
            "heart_disease/*.data",
            f"--columns {HEART} --target num --bins num=0 --sensitive sex "
            "--accept processed.switzerland:values",
            4,
            0,
        ),
        ("bank_marketing/*.csv", "--target y --sensitive marital --drop duration", 5, 0),
        (
            "acs/national2019.csv",
            "--target PINCP --bins PINCP=50000 --sensitive SEX --partition column:PUMA",
            20,
            4247,
        ),
        ("digits_shift/*.csv", "--target digit --sensitive p120 --bins p120=0", 2, 0),
    ],
    ids=["heart", "bank", "acs", "digits"],
)
def test_real_files_train(real_data, tmp_path, files, options, clients, left_out):
    data = [part for path in sorted(real_data.glob(files)) for part in ("--data", path)]
    result = call("train", *data, *options.split(), *QUICK, "--out", tmp_path / "run")
    described = json.loads(result.stdout)["data"]
    assert (len(described["clients"]), described["rows_left_out"]) == (clients, left_out)
