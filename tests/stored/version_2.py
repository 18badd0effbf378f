"""The archives in version-2, which hold made-up rows and throwaway keys, and never change.

Each has an expected.json with the predictions of the release that wrote it. Most seeded runs keep
only their model, settings, schema and report. The ResNet's weights repeat, to pack small.
"""

import json
from pathlib import Path

from safetensors.numpy import load_file

from tests.methods.reference import assert_close
from tests.stored.archives import unpack

TOLERANCE = 1e-4  # processors round apart
NO_EXTRAS = {"extra_epsilon": 0, "extra_delta": 0}  # a plan that no noisy count came before


def unpacked(name, folder):
    return unpack(Path(__file__).parent / f"version-2/{name}.tar.xz", folder) / name


def read(path):
    return json.loads(path.read_text("utf-8"))


def ledgers(folder):
    paths = folder.rglob("ledger/*.json")
    return {path.relative_to(folder).as_posix(): read(path) for path in paths}


def assert_same_weights(folder, released):
    now, then = (load_file(path / "model.safetensors") for path in (folder, released))
    assert_close(now, then, TOLERANCE)
