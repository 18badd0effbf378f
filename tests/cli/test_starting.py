import subprocess
import sys

import pytest

from secure_dbfed import train
from tests.samples import patients

SCRIPT = """
import sys
from secure_dbfed.cli.main import app
for words in ["schema", "rows.csv", "--out", "schema.toml"], ["keygen", "--site", "north"]:
    assert not app(words, standalone_mode=False)
print("torch" in sys.modules)
app(["train", "--data", "rows.csv", "--schema", "schema.toml", "--rounds", "1", "--json",
     "--target", "outcome", "--sensitive", "sex"], standalone_mode=False)
print({"opacus", "scipy.stats", "torch._dynamo"} & sys.modules.keys())
"""


@pytest.mark.slow
def test_commands_import_no_slow_library_that_they_do_not_use(tmp_path):
    patients(200).to_csv(tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    lines = result.stdout.splitlines()
    assert (lines[1], lines[-1]) == ("False", "set()"), result.stderr
    assert (tmp_path / "runs").is_dir()


PREDICT = """
import sys
from secure_dbfed.cli.main import app
assert not app(["predict", "run", "--data", "rows.csv"], standalone_mode=False)
print({"scipy", "clevercsv", "secure_dbfed.federation.session"} & sys.modules.keys())
"""


def test_predict_on_plain_csv_imports_nothing_slow_that_it_does_not_use(tmp_path):
    patients(200).to_csv(tmp_path / "rows.csv", index=False)
    settings = {"target": "outcome", "sensitive": ["sex"], "rounds": 1}
    train(settings, data=patients(200), out=tmp_path / "run")
    command = [sys.executable, "-c", PREDICT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.stdout.splitlines()[-1:] == ["set()"], result.stderr


@pytest.mark.slow
def test_without_tenseal_encryption_is_refused_in_one_line(tmp_path):
    code = "import sys; sys.modules['tenseal'] = None; import secure_dbfed.__main__"
    command = [sys.executable, "-c", code, "train", "--encrypt", "--out", str(tmp_path / "run")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(
        "Error: Encryption needs TenSEAL"
    )
