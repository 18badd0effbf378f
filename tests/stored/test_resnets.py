"""Runs of the release that had ResNets of its own. Their weights repeat, to pack small."""

import json
from pathlib import Path

import pytest
import torch

import secure_dbfed
from secure_dbfed.core.ledger import Ledger
from tests.stored.archives import unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(Path(__file__).parent / "images/resnets-1.tar.xz", tmp_path_factory.mktemp("old"))


@pytest.mark.parametrize("name", ["frozen", "locked", "group"])
def test_a_stored_resnet_computes_what_it_did(stored, name):
    run = secure_dbfed.load(stored / name)
    expected = json.loads((stored / "expected.json").read_text())[name]
    pixels = torch.linspace(0, 1, 2 * 3 * 40 * 40).view(2, 3, 40, 40).mul(37).frac()
    with torch.no_grad():
        logits = run._network(None).cpu().eval()(pixels)
    assert torch.allclose(logits, torch.tensor(expected["logits"]), atol=1e-4)
    assert run.predict(stored / "album.csv").tolist() == expected["labels"]


def test_a_private_run_on_frozen_features_goes_on_as_it_was_planned(stored):
    plan = Ledger(stored / "stopped/ledger/client-0.json").plan
    run = secure_dbfed.resume(stored / "stopped")
    assert run.report["training"]["forfeited_rounds"] == [2]
    assert run._stored.arrays["1.weight"].shape == (4, 512)
    spent = run.report["privacy"]["clients"][0]["releases"]
    assert {one["what"] for one in spent} == {one.what for one in plan.releases}


def test_a_run_on_the_last_layer_alone_can_be_trained_further(stored, tmp_path):
    settings = {"data": stored / "album.csv", "target": "shade", "sensitive": "site", "clients": 2}
    run = secure_dbfed.train(settings | {"init_from": stored / "frozen"}, out=tmp_path / "run")
    assert run._stored.arrays["1.weight"].shape == (4, 512)
    assert run.report["accuracy"] == 1
