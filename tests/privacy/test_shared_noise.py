"""Each site adds a part of the noise. The honest sites' sum must have all that ε assumes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from secure_dbfed import (
    ClippedSum,
    Exchange,
    Histogram,
    InputError,
    Method,
    SecureDbfedError,
    SideRelease,
    Train,
    TrainConfig,
    register_method,
    registry,
    sweep,
    train,
)
from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
from secure_dbfed.aggregation.fixed_point import Packed, Stepped
from secure_dbfed.attacks.canary import canary_finding
from secure_dbfed.attacks.replay import replayed_guard
from secure_dbfed.config.defaults import resolve
from secure_dbfed.core import guard, sharing
from secure_dbfed.core.accounting import epsilon_of
from secure_dbfed.core.gradients import GradientSum
from secure_dbfed.core.release import Release
from secure_dbfed.runs.plans import plans_of
from tests.aggregation.cohort import keyring
from tests.cli.calling import succeeds, words
from tests.deploy import parties
from tests.deploy.test_drop_outs import breaks, run
from tests.deploy.test_recovery import before
from tests.privacy.kit import COUNTS, ledgers_of, plan_of
from tests.samples import COLUMNS, patients, triple

SHARED = {"dp_epsilon": 2, "encrypt": True, "noise": "shared", "device": "cpu"}
SHORT = SHARED | {"local_steps": 1, "rounds": 4}


def shared_plan(colluders, **plan):
    own = plan_of(**plan)
    releases = [r.model_copy(update={"colluding_sites": colluders}) for r in own.releases]
    return own.model_copy(update={"releases": tuple(releases)})


def unequal(sizes=(40, 90, 200, 400)):
    return {"data": [triple(n, seed=n) for n in sizes], "test": triple(60, seed=1)}


@pytest.mark.parametrize("colluders", [1, 3])
@pytest.mark.slow
def test_the_honest_sum_has_all_the_noise_at_every_size_of_roster(colluders):
    plan, values, ratios = shared_plan(colluders, steps=1, rate=1), 2000, []
    for sites in range(2, 129):
        honest = [replayed_guard(plan, sites) for _ in range(max(1, sites - colluders))]
        steps = (next(one.gradients(1, 100, lambda *_: torch.zeros(values))) for one in honest)
        counts = sum(one.histogram(COUNTS, 0, np.zeros(values, np.int64)) for one in honest)
        ratios.append((float(sum(steps).std()) * 100 / (1.5 * 0.7), counts.std() / 12))
    # Each deviation is measured to 1.6%, and their mean to 0.14%.
    assert np.abs(np.array(ratios) - 1).max() < 0.09
    assert np.mean(ratios, 0) == pytest.approx([1, 1], abs=0.008)


@pytest.mark.slow
def test_so_it_has_in_what_real_sites_send_as_others_leave(tmp_path, monkeypatch):
    """With every gradient and count zero, an upload is its noise."""
    sent, seal = {}, EncryptedSealer.seal

    def noted(sealer, values, *, topic, client, share):
        sent.setdefault(topic.split()[0], []).append(values)
        return seal(sealer, values, topic=topic, client=client, share=share)

    monkeypatch.setattr(EncryptedSealer, "seal", noted)
    monkeypatch.setattr(GradientSum, "of", lambda own, _: lambda *_: torch.zeros(own.layout.size))
    total = Histogram.total
    monkeypatch.setattr(
        Histogram,
        "total",
        lambda own, *of: np.zeros(4000, int) if own.name == COUNTS else total(own, *of),
    )
    settings = parties.SHARED | {"model": "mlp", "method": "noted", "calibrate": False, "rounds": 7}

    class Noted(Method):
        side_releases = (SideRelease(COUNTS, 7, 0.1),)

        def exchanges(self, round_):
            counts = Exchange(COUNTS, lambda site: site.ask(Histogram(COUNTS, ["group"])))
            return counts, *super().exchanges(round_)

    monkeypatch.setattr(registry, "_registered", {"noted": Noted})
    folder = parties.write_sharing_sites(tmp_path)
    for site in parties.FIVE:
        rules = {"allow_shared_noise": True, "colluding_sites": 1, "methods": ["noted"]}
        parties.set_policy(folder, site, **rules)
    offer = parties.offer_in(folder, settings, parties.FIVE)
    breaks(folder, offer, before("north", COUNTS, 3, "send"))
    breaks(folder, offer, before("north", COUNTS, 5, "send"), "west")
    rows = [site["rows"] for site in run(folder, offer, "west", "east")["sites"]]

    plan = ledgers_of(folder / "run-north")[0].plan
    step, side = plan.release("dp-sgd"), plan.release(COUNTS)
    for first, there in (1, rows), (3, [*rows[:2], *rows[3:]]), (5, [*rows[:2], rows[4]]):
        for colluder in range(len(there)):

            def honest(name, rounds=(first, first + 1), colluder=colluder):
                flat = [
                    [
                        np.concatenate([a.ravel() for n, a in one.items() if n != "variance"])
                        for one in sent[f"{name}@{r}"]
                    ]
                    for r in rounds
                ]
                return np.delete(flat, colluder, 1).sum(1).std()

            claimed = step.noise_multiplier * plan.clip_norm / (step.sample_rate * sum(there))
            assert honest("update") == pytest.approx(claimed, rel=0.07)
            assert honest(COUNTS) == pytest.approx(side.noise_multiplier, rel=0.04)


@pytest.mark.parametrize(("sites", "colluders"), [(3, 1), (12, 2)])
def test_canaries_stay_within_epsilon_and_catch_thinner_noise(sites, colluders, monkeypatch):
    plan = shared_plan(colluders, rate=0.5, noise=4.0, steps=1, rounds=4)
    claimed = epsilon_of([plan.release("dp-sgd")], plan.delta)

    def verdict():
        given = {"level": 0.001, "generator": np.random.default_rng(0), "sites": sites}
        return canary_finding(plan, claimed, device=torch.device("cpu"), **given)["verdict"]

    assert verdict() == "no-leak-found"
    monkeypatch.setattr(
        guard, "own_part", lambda release, sites: release.noise_multiplier / sites**2
    )
    assert verdict() == "leak"


def test_the_report_states_the_assumption_and_what_is_left(tmp_path):
    settings = SHORT | {"colluding_sites": 2, "noise_test_counts": True, "fair": "equalized-odds"}
    trained = train(settings, out=tmp_path / "run", **unequal())
    privacy = trained.report["privacy"]
    assert (privacy["noise"], privacy["colluding_sites"]) == ("shared", 2)
    trains, releases = (
        [Release(**r) for r in privacy["clients"][0][part]]
        for part in ("releases", "test_releases")
    )

    def epsilon(part):
        thin = (
            [
                r.model_copy(update={"noise_multiplier": r.noise_multiplier * part})
                if r.colluding_sites
                else r
                for r in own
            ]
            for own in (trains, releases)
        )
        return max(epsilon_of(own, 1e-5) for own in thin) + privacy["extra_epsilon"]

    assert privacy["epsilon"] == pytest.approx(epsilon(1), abs=0.02)
    assert privacy["epsilon_alone"] == pytest.approx(epsilon(2**-0.5), abs=0.02)
    assert privacy["noise_in_rounding_steps"] >= sharing.LEAST_NOISE_IN_STEPS
    assert isinstance(trained.report["data"]["test_rows"], int | None)
    # Four sites add half of the variance each.
    noise = next(r.noise_multiplier for r in releases if r.what == "test-counts")
    assert trained.report["test_count_noise"] == pytest.approx(noise * 2**0.5)
    for shown in (
        (trained.path / "report.html").read_text("utf-8"),
        succeeds("report", trained.path).stdout,
    ):
        assert "if at most 2 sites collude" in words(shown) and "own upload is read" in words(shown)


def test_own_noise_is_the_default_and_needs_no_assumption(tmp_path):
    privacy = train(SHORT | {"noise": None}, out=tmp_path, **unequal()).report["privacy"]
    assert (privacy["noise"], privacy["epsilon_alone"]) == ("own", privacy["epsilon"])
    assert "collude" not in succeeds("report", tmp_path).stdout


def test_totals_over_runs_carry_the_assumption(tmp_path):
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 10}
    first = train(SHORT | budget, out=tmp_path / "first", **unequal())
    settings = SHORT | budget | {"noise": "own", "init_from": first.path}
    privacy = train(settings, out=tmp_path / "second", **unequal()).report["privacy"]
    assert privacy["total"]["colluding_sites"] == privacy["lifetime"]["colluding_sites"] == 1
    assert words(succeeds("report", tmp_path / "second").stdout).count("1 site colludes") == 2


@pytest.mark.slow
def test_a_sweep_shares_noise_where_it_can(tmp_path):
    settings = SHORT | COLUMNS | {"method": ["fedavg", "pooled"], "seed": [0], "clients": 3}
    report = sweep(settings, out=tmp_path, data=patients(300)).report
    assert {run["method"]: run["privacy"]["noise"] for run in report["runs"]} == {
        "fedavg": "shared",
        "pooled": "own",
    }
    assert report["privacy"]["epsilon_alone"] > report["privacy"]["epsilon"]
    assert "if at most 1 site colludes" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"encrypt": False}, "needs --encrypt"),
        ({"dp_epsilon": None}, "needs --dp-epsilon"),
        ({"local_steps": 2}, "only with one step"),
        ({"local_epochs": 1}, "only with one step"),
        ({"preset": "paper"}, "only with one step"),
        ({"method": "fairfed"}, "own counts"),
        ({"method": "fedprox"}, "local steps"),
        ({"method": "pooled", "encrypt": False}, "makes no sums"),
        ({"noise": "own", "colluding_sites": 1}, "needs --noise shared"),
    ],
)
def test_it_is_refused_where_it_would_be_unsound(changed, cause):
    with pytest.raises(InputError, match=cause):
        TrainConfig(**SHARED | changed)


def test_some_site_must_be_honest(tmp_path):
    with pytest.raises(InputError, match="none is left to add noise"):
        train(SHARED | {"colluding_sites": 4}, out=tmp_path / "run", **unequal())


def count(site, index=0):
    return site.ask(Histogram(COUNTS, ["group"], index=index))


def total_input(site, norm):
    return site.ask(ClippedSum(COUNTS, lambda inputs, *_: inputs, norm))


@pytest.mark.parametrize(
    ("contribute", "cause"),
    [
        (lambda site: count(site).values, "reads a site's own answer"),
        (lambda site: replace(site.ask(Train()), share=0.25), "reads a site's own answer"),
        (lambda site: site.ask(Train(share=0.25)), "cannot choose a share"),
        (lambda site: site.ask(Train(penalty=lambda *_: 0)), "share or a penalty"),
        (lambda site: count(site, int(site.share > 0.5)), "aggregation stopped"),
        (lambda site: count(site) if site.share > 0.5 else np.zeros(2), "uploads do not match"),
        (lambda site: total_input(site, site.share), "aggregation stopped"),
    ],
)
def test_a_method_cannot_use_thin_noise_but_in_a_sum_of_like_answers(
    tmp_path, monkeypatch, contribute, cause
):
    class Careless(Method):
        side_releases = (SideRelease(COUNTS, 4, 0.1),)

        def exchanges(self, round_):
            return [Exchange("careless", contribute)]

    monkeypatch.setattr(registry, "_registered", {})
    register_method("careless", Careless)
    with pytest.raises(SecureDbfedError, match=cause):
        train(SHORT | {"method": "careless"}, out=tmp_path, **unequal())


def test_thin_noise_is_never_cut_and_never_rounded_coarsely(tmp_path):
    plan = shared_plan(1, rate=0.25, noise=1.0, steps=1)
    assert sharing.gradient_bound(plan, [40, 4000]) > plan.clip_norm / 0.25  # all 40 rows, alike
    few, many = [1000] * 5, [50, *[200_000] * 99]
    assert isinstance(sharing.update_encoding(plan, few), Packed)
    assert isinstance(sharing.update_encoding(plan, many), Stepped)
    for rows in few, many:
        assert sharing.noise_in_steps(plan, rows) >= sharing.LEAST_NOISE_IN_STEPS


def test_a_sum_in_whole_steps_has_no_lower_bits():
    step, parts = 0.003, np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    site = EncryptedSealer(keyring(), bounds={}, steps={"x": step}, fewest_sites=2)
    uploads = (site.seal({"x": part}, topic="x", client=n) for n, part in enumerate(parts))
    total = site.open(EncryptedAdder().add(uploads), topic="x")["x"]
    assert total == pytest.approx(np.rint(parts.astype(float) / step).sum(0) * step, abs=1e-6)


def test_a_clipped_sum_lies_on_a_grid_that_floats_hold_exactly():
    answer = replayed_guard(shared_plan(1), 5).clipped_sum(COUNTS, 0, np.zeros(500), 0.3)
    assert np.all(answer * 2**18 % 1 == 0) and np.any(answer * 2**17 % 1)


def test_a_site_that_claims_a_vast_table_cannot_thin_the_noise_into_the_rounding():
    config = resolve(TrainConfig(**SHARED), [500] * 3, images=False)
    assert plans_of(config, {"a": 500, "b": 500, "c": 500}, ["a"], 2)
    with pytest.raises(InputError, match="rounding"):
        sharing.require_noise_above_rounding(shared_plan(1, rate=0.25), [500, 500, 10**8])
    with pytest.raises(InputError, match="rounding"):
        plans_of(config.changed(batch_size=10**8), {"a": 500, "b": 500, "c": 10**8}, ["a"], 2)
