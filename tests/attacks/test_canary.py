import numpy as np
import pytest
import torch

from secure_dbfed.attacks.canary import canary_finding
from secure_dbfed.clipping import bookkeeping, whole_rows
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.plan import make_plans
from secure_dbfed.stages.network.schedule import Schedule


@pytest.fixture(scope="module")
def plan():
    steps = Schedule(3, 1, 100, 1.0)
    schedule = {"sample_rate": steps.sample_rate, "steps": steps.steps, "rounds": steps.rounds}
    return make_plans([400], epsilon=1, delta=1e-5, clip_norm=2.0, **schedule)[0]


def canaries(plan, claimed=1.0, device="cpu", **options):
    generator, device = np.random.default_rng(0), torch.device(device)
    return canary_finding(plan, claimed, level=1e-4, generator=generator, device=device, **options)


def test_the_real_step_stays_below_its_claim(plan, device):
    finding = canaries(plan, device=device)
    assert finding["epsilon_lower_bound"] < 1 < finding["control_score"]
    assert finding["verdict"] == "no-leak-found"


def test_a_step_without_noise_is_caught(plan, monkeypatch):
    monkeypatch.setattr(PrivacyGuard, "_add_noise", lambda *_: None)
    finding = canaries(plan)
    assert finding["epsilon_lower_bound"] > 1 > finding["null_score"]
    assert finding["verdict"] == "leak"


def test_a_step_with_a_tenth_of_its_noise_is_caught(plan, monkeypatch):
    add = PrivacyGuard._add_noise
    monkeypatch.setattr(PrivacyGuard, "_add_noise", lambda g, total, s: add(g, total, s / 10))
    assert canaries(plan)["verdict"] == "leak"


@pytest.mark.parametrize("engine", [bookkeeping, whole_rows])
def test_a_step_without_clipping_is_caught_in_either_engine(plan, monkeypatch, engine):
    monkeypatch.setattr(engine, "clip_factors", lambda norms, _: torch.ones_like(norms))
    # The check before training would stop this fault first, and the canaries must see it too.
    monkeypatch.setattr("secure_dbfed.clipping.engine._verified", lambda clipper, *_: clipper)
    finding = canaries(plan, force_opacus=engine is whole_rows)
    assert finding["epsilon_lower_bound"] > 1 and finding["verdict"] == "leak"


def test_a_claim_that_no_canary_could_refute_is_inconclusive(plan):
    assert canaries(plan, claimed=50.0)["verdict"] == "inconclusive"


def test_without_dp_the_canaries_are_found_and_refute_nothing():
    finding = canaries(None, claimed=None)
    assert finding["verdict"] == "not-applicable" and finding["claimed_epsilon"] is None
    assert finding["epsilon_lower_bound"] > 1


@pytest.mark.parametrize(("by_person", "verdict"), [(True, "no-leak-found"), (False, "leak")])
def test_canaries_of_twenty_rows_keep_to_the_claim_only_by_person(plan, by_person, verdict):
    finding = canaries(plan, rows_each=20, by_person=by_person)
    assert finding["verdict"] == verdict
    assert (finding["epsilon_lower_bound"] <= 1) == by_person
