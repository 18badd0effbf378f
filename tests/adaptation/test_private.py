"""Adaptation under differential privacy, encryption and shared noise."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import secure_dbfed
from secure_dbfed.adaptation.networks import SharedNetwork, loss_weights
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.models.objective import Objective
from tests.adaptation.shifted import BRIEF, adapted, clinic, elsewhere, interrupted_in, overheard
from tests.folders import private as private_of
from tests.privacy.kit import gaussian_epsilon, ledgers_of
from tests.report.pages import Page

PRIVATE = {"dp_epsilon": 16, "batch_size": 200}  # every row is in every batch
SIDE_RELEASES = {"input-means": 1, "class-mix": 1, "one-class": 1, "harm-check": 1}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with overheard() as messages:
        return adapted(tmp_path_factory.mktemp("run"), sensitive="sex", **PRIVATE), messages


def test_whatever_leaves_a_site_is_zero_or_has_been_charged(private):
    run, messages = private
    for client in run.report["privacy"]["clients"]:
        sent = Counter(
            one.exchange.replace("update", "dp-sgd").removesuffix(".adapt")
            for one in messages
            if one.site == client["name"] and any(values.any() for values in one.payload.values())
        )
        charged = {release["what"]: release["count"] for release in client["releases"]}
        assert charged.pop("schema") == 1 and sent == charged
        assert sent == SIDE_RELEASES | {"dp-sgd": 8 if client["name"] == "source-0" else 2}


def test_what_leaves_a_site_has_the_noise_that_the_report_states(private):
    run, messages = private
    clients = run.report["privacy"]["clients"], run.report["data"]["clients"], (-1, 0)
    for client, counted, other_side in zip(*clients, strict=True):
        stated = {release["what"]: release["noise_multiplier"] for release in client["releases"]}
        own = {one.exchange: one.payload for one in messages if one.site == client["name"]}
        assert own["input-means"]["variance"] == pytest.approx(stated["input-means"] ** 2)
        assert own["input-means"]["values"][other_side].std() > stated["input-means"] / 4
        assert own["one-class"]["values"].std() == pytest.approx(stated["one-class"], rel=0.25)
        share = 0.67 if other_side else 0.33
        deviation = own["update"]["update/critic.0.weight"].std() * counted["rows"] / share / 0.5
        assert deviation == pytest.approx(stated["dp-sgd"], rel=0.2)


def test_an_exact_accountant_agrees_with_epsilon(private):
    privacy = private[0].report["privacy"]
    for client in privacy["clients"]:
        assert {release["sample_rate"] for release in client["releases"]} == {1}
        precision = sum(r["count"] / r["noise_multiplier"] ** 2 for r in client["releases"])
        delta = privacy["delta"] - privacy["extra_delta"]
        tested = sum(r["count"] / r["noise_multiplier"] ** 2 for r in client["test_releases"])
        exact = (
            gaussian_epsilon(max(precision, tested) ** -0.5, 1, delta) + privacy["extra_epsilon"]
        )
        assert exact <= client["epsilon"] <= min(16, exact + 0.3)


def test_the_report_has_no_exact_count_and_leaves_out_only_the_usual(private):
    run = private[0]
    for report in run.report, secure_dbfed.load(run.path / "source-only").report:
        assert [one["held_out_rows"] for one in report["data"]["clients"]] == [None, None]
        assert len(report["privacy"]["not_covered"]) == 5
        assert "test file" not in str(report["privacy"]["not_covered"])
    assert not {"probes", "reconstruction", "input_recovery"} & run.report.keys()
    assert run.report["fairness"] is None or not any(run.report["fairness"].values())  # few rows
    page = Page(run.path / "report.html")
    assert "img" not in page.tags and "ε does not cover" in page.text


@pytest.mark.parametrize("sensitive", ["sex", None])
def test_noised_figures_are_near_those_of_the_held_out_rows(tmp_path, sensitive):
    targets = {"east": elsewhere(4000), "west": elsewhere(3000, 2)}
    settings = {"dp_epsilon": 16, "rounds": 12, "batch_size": 500, "sensitive": sensitive}
    run = adapted(tmp_path, clinic(2000), targets, **settings)
    report, exact = run.report, private_of(run.path)
    rows = pd.read_csv(exact / "predictions.csv").join(
        pd.read_csv(exact / "scores.csv")["score:well"]
    )
    rows, both = rows.query("held_out == 1"), report["comparison"]["target"]
    columns = "prediction", "prediction:adapted", "prediction:source-only"
    served, after, before = (rows[name] == rows["label"] for name in columns)
    found = (
        report["accuracy"],
        report["source_only_accuracy"],
        both["gain"],
        report["scores"]["auc"],
    )
    auc = roc_auc_score(rows["label"] == "well", rows["score:well"])
    gain = after.mean() - before.mean()
    assert found == pytest.approx((served.mean(), before.mean(), gain, auc), abs=0.03)
    assert both["gain_interval"][0] < both["gain"] < both["gain_interval"][1]
    assert (
        report["accuracy"]
        == both["accuracy" if report["method"] == "adapt" else "source_only_accuracy"]
    )
    assert report["balanced_accuracy"] == pytest.approx(
        served.groupby(rows["label"]).mean().mean(), abs=0.02
    )
    assert report["data"]["test_rows"] == pytest.approx(len(rows), abs=30)
    if sensitive:
        rates = (rows["prediction"] == "well").groupby(rows["group"]).mean()
        gaps = [report[part]["demographic_parity_gap"] for part in ("fairness", "parity")]
        assert gaps == pytest.approx([np.ptp(rates)] * 2, abs=0.04)
    assert "from noised counts" in Page(run.path / "report.html").text


def test_exact_test_counts_rest_on_held_out_rows_and_are_owned_up_to(tmp_path):
    run = adapted(tmp_path, exact_test_counts=True, **PRIVATE)
    rows = pd.read_csv(private_of(run.path) / "predictions.csv").query("held_out == 1")
    assert run.report["accuracy"] == (rows["label"] == rows["prediction"]).mean()
    assert "the test rows, whose figures are exact" in run.report["privacy"]["not_covered"]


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
    held_out = pd.read_csv(private_of(run.path) / "predictions.csv")["held_out"]
    assert (held_out.groupby(target["patient"]).nunique() == 1).all()
    trained = 120 - held_out.sum() // 3
    assert trained in sampled and max(sampled) < 120
    assert run.report["data"]["clients"][1]["rows"] == pytest.approx(trained, abs=70)
    assert run.predict(target.drop(columns="patient")).shape == (360,)


def test_a_crash_in_the_round_of_the_estimate_spends_no_more(tmp_path):
    with interrupted_in(7), pytest.raises(KeyboardInterrupt):
        adapted(tmp_path, **PRIVATE)
    with overheard() as messages:
        run = secure_dbfed.adapt(resume=tmp_path, source=clinic(), target_domain=elsewhere())
    assert run.report["training"]["forfeited_rounds"] == [7]
    assert [m.round for m in messages if m.exchange == "class-mix" and m.payload] == [8, 8]
    for ledger in ledgers_of(run.path):
        spent = {release.what: release.count for release in ledger.spent()}
        assert spent.pop("dp-sgd") <= BRIEF["rounds"] and spent == SIDE_RELEASES | {"schema": 1}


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
    assert privacy["epsilon"] <= 16 < privacy["epsilon_alone"]
    first = next(m for m in messages if (m.site, m.exchange) == ("target-0", "update"))
    part = privacy["clients"][-1]["releases"][0]["noise_multiplier"] / 2**0.5
    rows = run.report["data"]["training_rows"]
    assert first.payload["update/critic.0.weight"].std() * rows / 0.5 == pytest.approx(
        part, rel=0.15
    )
    assert not any("colluding_sites" in one for one in privacy["clients"][-1]["test_releases"])
    assert np.isfinite(load_file(run.path / "model.safetensors")["centre"]).all()
