import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from secure_dbfed import registry
from secure_dbfed.core import counts, guard, noise
from secure_dbfed.core.counts import laplace
from tests.gpu.pretend.device import pretend_gpu
from tests.methods import plugin

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that docs/development.md describes."""
    folder = os.environ.get("SECURE_DBFED_DATA")
    if not folder:
        pytest.skip("SECURE_DBFED_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECURE_DBFED_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def repeatable_noise(name):
    """Generators that differ from each other, and are the same on every run of a test."""
    source = np.random.default_rng(list(name.encode()))
    return lambda: source.spawn(1)[0]


def repeatable_counts(exact, epsilon):
    """The same rows get the same noisy count, and so a plan that has been calibrated before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "secure_generator", lambda: np.random.default_rng([0, *exact]))
        return laplace(exact, epsilon)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # The privacy tests keep the real generator. Elsewhere its luck would only make tests flaky.
    real = item.path.parent.name in ("privacy", "clipping")
    guard.secure_generator = noise.secure_generator if real else repeatable_noise(item.name)
    counts.laplace = laplace if real or item.path.parent.name == "attacks" else repeatable_counts


def needs_pretending(item):
    return item.get_closest_marker("cuda") and not torch.cuda.is_available()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(needs_pretending, items):
        item.add_marker(pytest.mark.slow)  # each operation goes through Python


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with pretend_gpu() if needs_pretending(item) else nullcontext():
        return (yield)


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    return plugin.install(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def installed_plugin(plugin_folder, monkeypatch):
    """Gives this process, and any that it starts, the method `balanced`."""
    monkeypatch.syspath_prepend(plugin_folder)
    monkeypatch.setenv("PYTHONPATH", str(plugin_folder), prepend=os.pathsep)
    yield "balanced"
    sys.modules.pop("balanced", None)


@pytest.fixture
def register(monkeypatch):
    """Registers a method for one test, and gives the settings that choose it."""
    monkeypatch.setattr(registry, "_registered", {})

    def register(method):
        registry.register_method("mine", method)
        return {"method": "mine"}

    return register
