"""The package as a user installs it, outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import tomllib
import venv
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from tests.runs.albums import dinov2_weights, timm_weights, write_album
from tests.samples import patients

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = PYPROJECT["tool"]["setuptools"]
SOURCES = [name for name in ("secure_dbfed", "cli", "attacks") if (ROOT / name).is_dir()]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]

# It leaves a note as well, since a caller might swallow the error.
NO_NETWORK = """
import sys

def refuse(event, arguments):
    if event in {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}:
        open("network-was-tried", "w").close()
        raise OSError("the network is off")

sys.addaudithook(refuse)
"""
WHAT_IS_INSTALLED = """
import importlib.util, json, secure_dbfed.cli.main
strays = [name for name in ("cli", "attacks") if importlib.util.find_spec(name)]
print(json.dumps([secure_dbfed.__file__, secure_dbfed.cli.main.__file__, strays]))
"""


def source_files(root):
    """Each file of the source, as its path in an installation."""
    for name in SOURCES:
        for folder, _, files in os.walk(root / name):  # it does not follow the symlinks
            inside = Path(folder).relative_to(root)
            if name != "secure_dbfed":
                inside = "secure_dbfed" / inside
            if inside.name != "__pycache__":
                yield from (inside / file for file in files if not file.startswith("."))


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_package_is_listed():
    found = {".".join(path.parent.parts) for path in source_files(ROOT) if path.suffix == ".py"}
    assert set(SETUPTOOLS["packages"]) == found


def test_every_data_file_is_listed():
    patterns = [
        f"{package.replace('.', '/')}/{pattern}"
        for package, own in SETUPTOOLS["package-data"].items()
        for pattern in own
    ]
    data = [path for path in source_files(ROOT) if path.suffix != ".py"]
    assert [path for path in data if not any(map(path.match, patterns))] == []


@pytest.fixture
def repository(tmp_path):
    """A new repository of the working tree, so that no build touches the checkout."""
    folder = tmp_path / "repository"
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="assumes the layout of a POSIX environment")
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job_runs_from_an_installation(repository, tmp_path, route):
    environment, work = tmp_path / "environment", tmp_path / "work"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    # A folder named in a .pth file lends its packages, but its own .pth files are not run,
    # so the editable installation of the checkout stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = environment / "bin/python"

    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(python, "-m", "pip", "wheel", *OFFLINE, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", source, cwd=tmp_path)
    assert [path for path in source_files(repository) if not (packages / path).is_file()] == []
    shutil.rmtree(repository)

    work.mkdir()
    *imported, strays = json.loads(run(python, "-c", WHAT_IS_INSTALLED, cwd=work))
    assert all(Path(path).is_relative_to(packages) for path in imported)
    assert {path.name.partition("-")[0] for path in packages.iterdir() if path.is_dir()} == {
        "secure_dbfed"
    }
    assert strays == []

    (packages / "sitecustomize.py").write_text(NO_NETWORK)
    hook = run(python, "-c", "import sys; print(sys.modules['sitecustomize'].__file__)", cwd=work)
    assert Path(hook.strip()).parent == packages
    (work / "cli.py").write_text("raise SystemExit('the cli.py of the user was imported')")
    command = environment / "bin/secure-dbfed"
    report = json.loads(
        run(command, "train", "--dp-epsilon", "8", "--rounds", "2", "--json", cwd=work)
    )
    assert 0.95 * 8 <= report["privacy"]["epsilon"] <= 8
    assert report["accuracy"] > report["majority_class_accuracy"]
    # Unlike the script, `python -m` puts the user's folder on the path.
    assert "train" in run(python, "-m", "secure_dbfed", "--help", cwd=work)
    assert not (work / "network-was-tried").exists()


@pytest.fixture
def empty_environment(tmp_path):
    if shutil.disk_usage(tmp_path).free < 12e9:
        pytest.skip("needs 12 GB of free disk for another torch")
    venv.create(tmp_path / "oldest", symlinks=True, with_pip=True)
    yield tmp_path / "oldest"
    shutil.rmtree(tmp_path / "oldest")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="assumes the layout of a POSIX environment")
def test_the_stated_minimum_versions_train_and_export(repository, empty_environment, tmp_path):
    def install(requirements, *more):
        assert all(">=" in one or "==" in one for one in requirements)
        oldest = [one.replace(">=", "==") for one in requirements]
        pip = empty_environment / "bin/pip"
        run(pip, "install", "--no-cache-dir", "--no-compile", *oldest, *more, cwd=tmp_path)

    def command(*arguments):
        return run(empty_environment / "bin/secure-dbfed", *arguments, cwd=tmp_path)

    def exported(name, inputs):
        command("export", name, "--out", f"{name}.onnx")
        session = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx")
        return session.run(["scores"], {one.name: inputs(one) for one in session.get_inputs()})[0]

    install(PYPROJECT["project"]["dependencies"], repository)
    rows = patients(3000)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    table = "--data", "rows.csv", "--target", "outcome", "--sensitive", "sex", "--rounds", "20"
    protected = "--dp-epsilon", "8", "--encrypt", "--fair", "demographic-parity"
    report = json.loads(command("train", *table, *protected, "--out", "table", "--json"))
    assert report["privacy"]["epsilon"] <= 8
    command("predict", "table", "--data", "rows.csv", "--scores", "--out", "scores.csv")
    kinds = {"tensor(string)": object, "tensor(float)": np.float32, "tensor(double)": np.float64}
    scores = exported("table", lambda one: rows[one.name].to_numpy(kinds[one.type]))[:, 1]
    np.testing.assert_allclose(scores, pd.read_csv(tmp_path / "scores.csv")["score:yes"], atol=1e-4)
    assert np.mean((scores > 0.5) == (rows.outcome == "yes")) > 0.7

    # The extras may need newer releases of the libraries above, so they come second.
    extras = PYPROJECT["project"]["optional-dependencies"]
    install([*extras["deploy"], *extras["transformers"]])
    assert "kits" in command("provision", "--host=127.0.0.1", "--site=a", "--site=b", "--json")
    album = "--data", write_album(tmp_path), "--image-column", "file", "--target", "shade"
    small = (
        "--image-size",
        "16",
        "--clients",
        "2",
        "--rounds",
        "2",
        "--freeze-backbone",
        "--sensitive=site",
    )
    pixels = np.stack([np.zeros((3, 16, 16), np.float32), np.ones((3, 16, 16), np.float32)])
    for _, chosen in dinov2_weights(tmp_path / "dino"), timm_weights(tmp_path / "vit", "test_vit"):
        out = f"{chosen['pretrained'].name}-run"
        command("train", *album, *small, *(f"--{k}={v}" for k, v in chosen.items()), "--out", out)
        np.testing.assert_allclose(exported(out, lambda _: pixels).sum(1), 1, atol=1e-5)
