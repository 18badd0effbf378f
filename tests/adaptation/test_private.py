"""Adaptation under differential privacy, encryption and shared noise."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed.adaptation.networks import SharedNetwork, loss_weights
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.models.objective import Objective
from tests.adaptation.shifted import BRIEF, adapted, clinic, elsewhere, interrupted_in, overheard
from tests.folders import private as private_of
from tests.privacy.kit import gaussian_epsilon, ledgers_of
from tests.report.pages import Page

PRIVATE = {"dp_epsilon": 4, "batch_size": 96}  # every row is in every batch
SIDE_RELEASES = {"input-means": 1, "class-mix": 1, "one-class": 1}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with overheard() as messages:
        return adapted(tmp_path_factory.mktemp("run"), sensitive="sex", **PRIVATE), messages


def test_whatever_leaves_a_site_is_zero_or_has_been_charged(private):
    run, messages = private
    for client in run.report["privacy"]["clients"]:
        sent = Counter(
            one.exchange.replace("update", "dp-sgd")
            for one in messages
            if one.site == client["name"] and any(values.any() for values in one.payload.values())
        )
        assert sent == {release["what"]: release["count"] for release in client["releases"]}
        assert sent == SIDE_RELEASES | {"dp-sgd": 8 if client["name"] == "source-0" else 5}


def test_what_leaves_a_site_has_the_noise_that_the_report_states(private):
    run, messages = private
    for client, other_side in zip(run.report["privacy"]["clients"], (-1, 0), strict=True):
        stated = {release["what"]: release["noise_multiplier"] for release in client["releases"]}
        own = {one.exchange: one.payload for one in messages if one.site == client["name"]}
        assert own["input-means"]["variance"] == pytest.approx(stated["input-means"] ** 2)
        assert own["input-means"]["values"][other_side].std() > stated["input-means"] / 4
        assert own["one-class"]["values"].std() == pytest.approx(stated["one-class"], rel=0.25)
        share = 0.67 if other_side else 0.33
        deviation = own["update"]["update/critic.0.weight"].std() * 96 / share / 0.5
        assert deviation == pytest.approx(stated["dp-sgd"], rel=0.2)


def test_an_exact_accountant_agrees_with_epsilon(private):
    privacy = private[0].report["privacy"]
    for client in privacy["clients"]:
        assert {release["sample_rate"] for release in client["releases"]} == {1}
        precision = sum(r["count"] / r["noise_multiplier"] ** 2 for r in client["releases"])
        exact = gaussian_epsilon(precision**-0.5, 1, privacy["delta"])
        assert exact <= client["epsilon"] <= min(4, exact + 0.1)


def test_no_exact_figure_of_a_training_row_is_in_the_report(private):
    run = private[0]
    rows = pd.read_csv(private_of(run.path) / "predictions.csv").query("held_out == 1")
    assert run.report["accuracy"] == (rows["label"] == rows["prediction"]).mean()
    for report in run.report, secure_dbfed.load(run.path / "source-only").report:
        assert report["data"]["test_rows"] == len(rows) == 24
        assert sum(group["rows"] for group in report["parity"]["groups"]) == 24
        assert "local.safetensors" in str(report["privacy"]["not_covered"])
    assert not {"probes", "reconstruction", "input_recovery"} & run.report.keys()
    page = Page(run.path / "report.html")
    assert "img" not in page.tags and "ε does not cover" in page.text


def test_the_private_model_predicts_and_exports_its_parts(private):
    run = private[0]
    stored = pd.read_csv(private_of(run.path) / "scores.csv").filter(like="score:")
    np.testing.assert_allclose(run.predict_proba(elsewhere()), stored, atol=1e-5)
    assert run.features(elsewhere())["specific"].shape == (120, 32)


def test_one_row_moves_the_gradient_of_network_and_critic_by_one_clip_norm():
    torch.manual_seed(0)
    network = SharedNetwork("mlp", (6,), 2, "group", "narrow", 2).train()
    network.neck[0].p = 0.0
    terms = 100 * loss_weights(1, 2, task=1, self_training=1, critic=1, invariance=1)
    objective = Objective(2, terms=torch.tensor(terms).float())
    clipper, rows = choose_clipper(network, torch.randn(4, 6)), torch.randn(9, 6)

    def total(inputs):
        labels = torch.zeros(len(inputs), dtype=torch.long)
        sums = clipper.clipped_sum(inputs, lambda out: objective.losses(out, labels, labels), 0.5)
        return torch.cat([part.flatten() for part in sums])

    assert (total(rows) - total(rows[1:])).norm() == pytest.approx(0.5, rel=1e-3)


def test_epsilon_and_the_split_go_by_person(tmp_path, monkeypatch):
    sampled, gradients = set(), PrivacyGuard.gradients

    def noting(self, round_, units, clipped_sum):
        sampled.add(len(units))
        return gradients(self, round_, units, clipped_sum)

    monkeypatch.setattr(PrivacyGuard, "gradients", noting)
    source, target = (
        frame.assign(patient=np.arange(360) // 3 + first)
        for frame, first in ((clinic(360), 0), (elsewhere(360), 1000))
    )
    run = adapted(tmp_path, source, target, person="patient", **PRIVATE)
    assert run.report["privacy"]["unit"] == "one person, added or removed"
    assert sampled == {client["rows"] for client in run.report["data"]["clients"]} == {96}
    assert run.report["data"]["test_rows"] == 24
    held_out = pd.read_csv(private_of(run.path) / "predictions.csv")["held_out"]
    assert (held_out.groupby(target["patient"]).nunique() == 1).all()
    assert run.predict(target.drop(columns="patient")).shape == (360,)


def test_a_crash_in_the_round_of_the_estimate_spends_no_more(tmp_path):
    with interrupted_in(4), pytest.raises(KeyboardInterrupt):
        adapted(tmp_path, **PRIVATE)
    with overheard() as messages:
        run = secure_dbfed.adapt(resume=tmp_path, source=clinic(), target_domain=elsewhere())
    assert run.report["training"]["forfeited_rounds"] == [4]
    assert [m.round for m in messages if m.exchange == "class-mix" and m.payload] == [5, 5]
    for ledger in ledgers_of(run.path):
        spent = {release.what: release.count for release in ledger.spent()}
        assert spent.pop("dp-sgd") <= BRIEF["rounds"] and spent == SIDE_RELEASES


def test_encryption_gives_the_plain_model(tmp_path):
    plain, sealed = (adapted(tmp_path / str(on), encrypt=on, rounds=4) for on in (False, True))
    assert sealed.report["encryption"]["upload_bytes"] > 0
    assert sealed.report["encryption"]["fewest_sites"] == 1
    assert any("only the sources or only the targets" in w for w in sealed.report["warnings"])
    np.testing.assert_allclose(*(r.predict_proba(elsewhere()) for r in (plain, sealed)), atol=0.01)


@pytest.mark.slow
def test_under_shared_noise_a_waiting_target_adds_its_part(tmp_path):
    sources = {"north": clinic(), "south": clinic(seed=2)}
    with overheard() as messages:
        run = adapted(tmp_path, sources, encrypt=True, noise="shared", **PRIVATE)
    privacy = run.report["privacy"]
    assert privacy["epsilon"] <= 4 < privacy["epsilon_alone"]
    first = next(m for m in messages if (m.site, m.exchange) == ("target-0", "update"))
    part = privacy["clients"][-1]["releases"][0]["noise_multiplier"] / 2**0.5
    assert first.payload["update/critic.0.weight"].std() * 3 * 96 / 0.5 == pytest.approx(
        part, rel=0.15
    )
    assert np.isfinite(load_file(run.path / "model.safetensors")["centre"]).all()
