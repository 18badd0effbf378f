import json
import subprocess
import sys

import pytest
import torch

from secure_dbfed.runs import training as library
from tests.cli.calling import call, document, refusal, succeeds, training, words
from tests.runs.small_runs import contents, interrupt_at
from tests.samples import patients

FAIRNESS = {
    "demographic_parity_ratio",
    "lowest_group_recall",
    "skewed_error_ratio",
    "equal_opportunity_variance",
    "bias_amplification",
    "demographic_parity_variance",
    "demographic_parity_gap",
    "equal_opportunity_gap",
    "equalized_odds_gap",
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return training(tmp_path)


@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed", "local"])
def test_json_is_the_saved_report_and_keeps_its_contract(train, tmp_path, method):
    report = document(*train, "--method", method, "--out", "run")
    assert report == json.loads((tmp_path / "run/report.json").read_text())
    assert (report["format_version"], report["method"]) == (1, method)
    assert (report["privacy"], report["encryption"]) == (None, None)
    assert report["fairness"].keys() == FAIRNESS
    assert [group["name"] for group in report["groups"]] == ["Female", "Male"]
    right = sum(group["rows"] * group["accuracy"] for group in report["groups"])
    assert report["accuracy"] == pytest.approx(right / report["data"]["test_rows"])
    assert report["warnings"] and all(isinstance(text, str) for text in report["warnings"])


def test_a_private_run_reports_fairness_and_privacy_together(train):
    result = succeeds(*train, "--dp-epsilon", 8, "--dp-delta", 0.01, "--out", "run")
    privacy = document("report", "run")["privacy"]
    assert privacy["epsilon"] == max(client["epsilon"] for client in privacy["clients"]) <= 8
    assert (privacy["delta"], privacy["unit"]) == (0.01, "one record, added or removed")
    assert [client["name"] for client in privacy["clients"]] == ["client-0", "client-1"]
    for client in privacy["clients"]:
        releases = {release["what"]: release for release in client["releases"]}
        assert releases["dp-sgd"].keys() >= {"noise_multiplier", "sample_rate", "count"}
        assert releases["group-counts"]["sample_rate"] == 1
    for shown in ("Demographic parity gap", "δ = 0.01", *privacy["not_covered"]):
        assert shown in words(result.stdout)
    assert "above 1/rows" in result.stderr


def test_the_default_is_adult_with_five_clients_in_a_new_folder(train, tmp_path):
    result = succeeds("train", "--rounds", 1)
    (folder,) = (tmp_path / "runs").iterdir()
    assert "DBFed on adult: income by sex. 5 sites, 32,561 training rows" in words(result.stdout)
    assert "majority class scores 0.764" in words(result.stdout)
    assert "Training rounds" in result.stderr and folder.name in result.stderr


def test_undefined_metrics_are_null(train, tmp_path):
    patients().query("sex == 'Male'").to_csv(tmp_path / "men.csv", index=False)
    assert document(*train, "--test", "men.csv")["fairness"] == dict.fromkeys(FAIRNESS)


def test_options_override_the_config(train):
    first = document(*train, "--method", "fedavg", "--seed", 5, "--out", "first")
    second = document("train", "--config", "first/config.toml", "--rounds", 1)
    assert second["method"] == "fedavg"
    assert second["training"] == first["training"] | {
        "rounds": 1,
        "sums": first["training"]["sums"] - 1,
    }


@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        ("--dp-epsilon 0", "--dp-epsilon", "Try 8"),
        ("--dp-epsilon -1", "--dp-epsilon", "Try 8"),
        ("--dp-epsilon nan", "--dp-epsilon", "Try 8"),
        ("--dp-epsilon 8 --dp-delta 0", "--dp-delta", "between 0 and 1"),
        ("--dp-epsilon 8 --dp-delta 1", "--dp-delta", "between 0 and 1"),
        ("--dp-delta 1e-5", "--dp-delta", "--dp-epsilon"),
        ("--clients 500", "more sites", "Lower --clients"),
        ("--clients 40 --partition dirichlet:0.001", "empty", "Raise the Dirichlet alpha"),
        ("--partition random", "--partition", "Use iid"),
        ("--device cuda", "GPU", "--device cpu"),
        ("--config absent.toml", "absent.toml", "TOML"),
        ("--resume absent", "no run folder", "Check the path"),
        ("--resume one --out another", "resumed", "Leave out --out"),
        ("--out rows.csv", "already exists", "another --out"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(
    train, tmp_path, monkeypatch, options, cause, remedy
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = refusal(*train, *options.split(), "--json")
    assert cause in message and remedy in message
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


@pytest.mark.parametrize("rate", [1e6, 1e300])
def test_a_diverging_loss_keeps_what_was_saved(train, tmp_path, rate):
    message = refusal(*train, "--lr", rate, "--out", "run")
    assert "diverged" in message and "--lr" in message
    saved = contents(tmp_path / "run")
    assert "checkpoint.safetensors" in saved and "report.json" not in saved


def test_ctrl_c_prints_the_command_that_finishes_the_run(train):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 3)
        result = call(*train, "--out", "run")
    assert (result.exit_code, result.stdout) == (130, "")
    command = result.stderr.partition("secure-dbfed ")[2].split()
    assert document(*command) == document(*train)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (OSError(28, "No space left on device"), "No space"),
        (MemoryError(), "Out of memory"),
        (torch.OutOfMemoryError("CUDA"), "Out of memory"),
    ],
)
def test_a_failure_of_the_machine_exits_with_1(train, monkeypatch, failure, cause):
    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(library, "train", fail)
    assert cause in refusal(*train, code=1)


def test_a_wrong_call_exits_with_2():
    assert [call(*wrong).exit_code for wrong in (["train", "--nope"], ["predict"])] == [2, 2]


def test_help_imports_no_heavy_library():
    script = """
import sys
from typer.main import get_command
from secure_dbfed.cli.main import app
for arguments in [[], *([name] for name in get_command(app).commands)]:
    app([*arguments, "--help"], standalone_mode=False)
print({"torch", "numpy", "pandas", "scipy"} & sys.modules.keys(), file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert result.stderr == "set()\n"
    assert "epsilon" in result.stdout
