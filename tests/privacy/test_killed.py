"""The real command, ended by a real signal in the middle of a round."""

import json
import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from secure_dbfed.cli.main import app
from tests.privacy.kit import ledgers_of
from tests.samples import patients

# The command, held in the middle of round 2, so that the signal cannot miss.
HELD_COMMAND = """
import signal, sys
from secure_dbfed.cli.main import main
from secure_dbfed.core.guard import PrivacyGuard

add_noise = PrivacyGuard._add_noise

def held(guard, *arguments):
    if (guard.ledger.client, guard.ledger.trained_rounds()) == ("client-1", [1, 2]):
        print("held", flush=True)
        sys.stdin.read()
    add_noise(guard, *arguments)

PrivacyGuard._add_noise = held
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit "ignore"
main()
"""
OPTIONS = (
    "--target outcome --sensitive sex --clients 2 --rounds 3 --local-epochs 1 --batch-size 120 "
    "--dp-epsilon 2 --device cpu"
)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_killed_run_resumes_within_epsilon_and_forfeits_its_round(tmp_path, name, status):
    data, out = tmp_path / "patients.csv", tmp_path / "run"
    patients(900).to_csv(data, index=False)
    arguments = ["train", "--data", data, "--out", out, *OPTIONS.split()]
    resuming = ["train", "--resume", str(out), "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HELD_COMMAND, *arguments], **pipes) as process:
        try:
            assert process.stdout.readline() == b"held\n", process.stderr.read()
            rival = CliRunner().invoke(app, resuming)
            assert rival.exit_code == 2 and "Another process" in rival.stderr
            process.send_signal(getattr(signal, name))
            assert process.wait(120) == status
            complaint = process.stderr.read()
        finally:
            process.kill()
    assert b"Traceback" not in complaint
    assert name == "SIGKILL" or b"--resume" in complaint
    assert [one.trained_rounds() for one in ledgers_of(out)] == [[1, 2], [1, 2]]

    result = CliRunner().invoke(app, resuming)
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["training"]["forfeited_rounds"] == [2]
    assert [one.trained_rounds() for one in ledgers_of(out)] == [[1, 2, 3], [1, 2, 3]]
    assert 0.95 * 2 <= report["privacy"]["epsilon"] <= 2
