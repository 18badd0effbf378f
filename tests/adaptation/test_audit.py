"""The audit of an adaptation says what it tried, and gives no clean bill for the rest."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed.attacks import final_model, layer_canary
from secure_dbfed.attacks.target import open_target
from secure_dbfed.clipping import bookkeeping
from secure_dbfed.runs.sources import Supplied
from tests.adaptation.shifted import adapted, clinic, elsewhere
from tests.report.pages import Page

pytestmark = pytest.mark.slow


def test_a_sources_members_are_found_in_its_updates(tmp_path):
    run = adapted(tmp_path, sensitive="sex", rounds=12, batch_size=96, invariance_weight=0.02)
    found = secure_dbfed.audit(run, data=clinic(), test=elsewhere())

    def verdicts(attack, client):
        own = (f for f in found["findings"] if (f["attack"], f["client"]) == (attack, client))
        return {finding["verdict"] for finding in own}

    assert verdicts("membership-over-rounds", "source-0") == {"leak"}
    for attack in ("membership", "reconstruction", "group-inference"):
        assert verdicts(attack, "target-0") == {"inconclusive"}
    assert "Leaks found" in Page(run.path / "report.html").text


def test_the_final_model_is_attacked_around_the_sources_centre(tmp_path):
    run = adapted(tmp_path, dp_epsilon=4, batch_size=96)
    target = open_target(run.path, Supplied(clinic(), elsewhere()), None, "cpu")
    target = replace(target, finals=[load_file(run.path / "adapted/model.safetensors")])
    plain = load_file(run.path / "source-only/model.safetensors")
    assert not np.allclose(plain["centre"], target.final["centre"])
    found, expected = (
        final_model._log_likelihoods(one, weights, target.sites[0])
        for one, weights in (
            (target, target.final),
            (replace(target, at_sources={}), target.final | {"centre": plain["centre"]}),
        )
    )
    np.testing.assert_array_equal(found, expected)


def test_a_canary_finds_a_critic_that_escapes_the_clipping(tmp_path, monkeypatch):
    run = adapted(tmp_path, dp_epsilon=4, batch_size=96)
    target = open_target(run.path, Supplied(clinic(), elsewhere()), None, "cpu")

    def verdict():
        return layer_canary.layer_canary_finding(target, np.random.default_rng(0))["verdict"]

    assert verdict() == "no-leak-found"
    terms = bookkeeping.BookkeepingClipper._terms

    def understated(self, inputs, losses):
        for term in terms(self, inputs, losses):
            if term.parameter is target.simulation.learner.trainer.network.critic[2].weight:
                term.squared_norms.zero_()
            yield term

    monkeypatch.setattr(bookkeeping.BookkeepingClipper, "_terms", understated)
    assert verdict() == "leak"
