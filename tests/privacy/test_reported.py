"""What a report claims, against what a whole run really did."""

from collections import Counter

import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from safetensors.numpy import load_file

from secure_dbfed import train
from secure_dbfed.core import guard
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.report.wording import epsilon_text
from secure_dbfed.results.privacy import privacy_warnings
from tests.privacy.kit import PLAIN, PRIVATE, guard_of, slow, two_clients
from tests.samples import triple

CALIBRATION = {"calibration-scores": 1, "calibration-labels": 1}
SIDE_RELEASES = {
    "dbfed": {"group-counts": 1} | CALIBRATION,
    "fedavg": CALIBRATION,
    "fedprox": CALIBRATION,
    "fairfed": {"confusion-counts": 3, "reweighing-counts": 1} | CALIBRATION,
    "local": {},
}


def recomputed(privacy, client):
    def epsilon(releases):
        accountant = PRVAccountant()
        accountant.history = [
            (r["noise_multiplier"], r["sample_rate"], r["count"]) for r in releases
        ]
        delta = privacy["delta"] - privacy["extra_delta"]
        return accountant.get_epsilon(delta, eps_error=privacy["accountant_error"])

    parts = (client[part] for part in ("releases", "test_releases", "validation_releases"))
    return max(map(epsilon, filter(None, parts))) + privacy["extra_epsilon"]


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:Optimal order")
@pytest.mark.parametrize("method", SIDE_RELEASES)
def test_the_report_lists_every_release_and_epsilon_follows_from_them(
    tmp_path, monkeypatch, method
):
    draws, sample = Counter(), guard.poisson_sample

    def counted(generator, rows, rate):
        draws[rows, rate] += 1
        return sample(generator, rows, rate)

    monkeypatch.setattr(guard, "poisson_sample", counted)
    sizes = {"large": 60, "single": 1}
    data = {name: triple(rows, seed=rows) for name, rows in sizes.items()}
    run = train(PRIVATE | {"method": method}, out=tmp_path / "run", data=data, test=triple(40))

    privacy = run.report["privacy"]
    assert privacy["epsilon"] == max(client["epsilon"] for client in privacy["clients"])
    assert [client["name"] for client in privacy["clients"]] == list(sizes)
    for client in privacy["clients"]:
        assert 0.95 * 2 <= client["epsilon"] <= 2
        assert client["epsilon"] == pytest.approx(recomputed(privacy, client), abs=1e-6)
        releases = {one["what"]: one for one in client["releases"]}
        steps, _ = releases.pop(DP_SGD), releases.pop("schema")
        assert draws.pop((sizes[client["name"]], steps["sample_rate"])) == steps["count"]
        assert {what: one["count"] for what, one in releases.items()} == SIDE_RELEASES[method]
    assert not draws


@pytest.mark.slow
@pytest.mark.parametrize("method", SIDE_RELEASES)
@pytest.mark.parametrize("epsilon", [0.01, 100])
def test_every_method_keeps_to_an_extreme_request(tmp_path, method, epsilon):
    config = PRIVATE | {"method": method, "dp_epsilon": epsilon}
    privacy = train(config, out=tmp_path / "run", **two_clients()).report["privacy"]
    assert 0.95 * epsilon <= privacy["epsilon"] <= epsilon


@pytest.mark.parametrize("method", ["dbfed", slow("fedavg"), slow("fairfed"), slow("local")])
def test_one_seed_repeats_a_plain_run_and_never_a_private_one(tmp_path, method):
    def equal_tensors(config, name):
        paths = tmp_path / f"{name}-first", tmp_path / f"{name}-second"
        for path in paths:
            train(config | {"method": method, "seed": 7}, out=path, **two_clients())
        first, second = (load_file(path / "model.safetensors") for path in paths)
        return {np.array_equal(first[name], second[name]) for name in first}

    assert equal_tensors(PLAIN, "plain") == {True}
    assert equal_tensors(PRIVATE, "private") == {False}


def test_a_delta_above_one_in_the_rows_is_warned_of(tmp_path):
    run = train(PRIVATE | {"dp_delta": 0.05}, out=tmp_path / "run", **two_clients())
    assert any("above 1/rows" in warning for warning in run.report["warnings"])


def test_the_largest_client_decides_the_delta_warning(tmp_path):
    small, large = (guard_of(tmp_path / f"{n}.json", rows=n).ledger for n in (99_000, 101_000))
    assert not list(privacy_warnings([small], []))
    assert "101,000 rows" in next(privacy_warnings([small, large], [])).text


@pytest.mark.parametrize(("epsilon", "text"), [(7.9301, "7.94"), (8, "8.00"), (0.00991, "0.0100")])
def test_a_printed_epsilon_is_rounded_up(epsilon, text):
    assert epsilon_text(epsilon) == text
