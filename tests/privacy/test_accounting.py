import csv
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant

from secure_dbfed import TrainConfig
from secure_dbfed.core.accounting import calibrate, epsilon_of, history_of, single_release_noise
from secure_dbfed.core.plan import default_delta, make_plans
from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.errors import InputError
from secure_dbfed.methods.fairfed import FairFed
from secure_dbfed.stages.network.schedule import Schedule
from tests.privacy.kit import gaussian_epsilon, slow


def release(noise, count, rate=1.0):
    return Release(what="test", noise_multiplier=noise, sample_rate=rate, count=count)


def plans(client_rows, epsilon, delta, batch_size=32, rounds=2, sides=True):
    return make_plans(
        client_rows,
        epsilon=epsilon,
        delta=delta,
        clip_norm=1.0,
        sample_rate=Schedule(rounds, 1, batch_size, 1.0).sample_rate,
        steps=Schedule(rounds, 1, batch_size, 1.0).steps,
        rounds=rounds,
        side_releases=FairFed(TrainConfig(rounds=rounds)).side_releases if sides else (),
    )


def test_epsilon_matches_another_accountant_on_every_reference_row(real_data):
    with (real_data.parent / "reference" / "epsilon.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows
    for row in rows:
        steps = release(row["noise_multiplier"], row["steps"], row["sample_rate"])
        excess = epsilon_of([steps], float(row["delta"])) - float(row["eps_pld"])
        assert -0.001 <= excess <= 0.02, row["setting"]


@settings(max_examples=12)
@given(st.floats(0.5, 20), st.integers(1, 60), st.floats(3, 10))
def test_epsilon_lies_just_above_the_exact_gaussian_value(overall_noise, count, digits):
    noise, delta = overall_noise * math.sqrt(count), 10**-digits
    excess = epsilon_of([release(noise, count)], delta) - gaussian_epsilon(noise, count, delta)
    assert 0 <= excess <= 0.02


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:Optimal order")
@settings(max_examples=8)
@given(st.floats(0.6, 6), st.floats(0.002, 0.3), st.integers(1, 400), st.floats(3, 9))
def test_the_quicker_grid_gives_the_epsilon_of_stock_opacus(noise, rate, count, digits):
    releases, stock = [release(noise, count, rate), release(5, 2)], PRVAccountant()
    stock.history = list(history_of(releases))
    expected = stock.get_epsilon(10**-digits, eps_error=0.01)
    assert epsilon_of(releases, 10**-digits) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_accountant_loads_without_the_rest_of_opacus_and_leaves_it_whole():
    program = """
import sys
from secure_dbfed.core.accountants import PRVAccountant as Alone
assert not {"torch", "scipy.signal", "opacus"} & sys.modules.keys()
from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant
from scipy.signal import fftconvolve
for accountant in Alone(), PRVAccountant():
    accountant.history = [(1.1, 0.02, 300), (9.0, 1.0, 3), (4.0, 0.5, 2)]
    print(accountant.get_epsilon(1e-6))
"""
    alone, stock = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert alone == pytest.approx(stock, rel=1e-9)


def test_many_client_sizes_each_get_their_own_tight_plan():
    for plan in plans([3, 31, 33, 64, 65, 150, 160, 900], 8, 1e-5, sides=False):
        assert 0.985 * 8 <= epsilon_of(plan.releases, 1e-5, budget=8) <= 8


def test_releases_of_different_noise_compose():
    exact = gaussian_epsilon((4 / 3**2 + 20 / 9**2 + 1 / 2**2) ** -0.5, 1, 1e-5)
    assert 0 <= epsilon_of([release(3, 4), release(9, 20), release(2, 1)], 1e-5) - exact <= 0.02


def test_no_release_costs_nothing():
    assert epsilon_of([], 1e-5) == epsilon_of([release(1, 0)], 1e-5) == 0


def test_a_delta_within_rounding_error_is_refused_and_the_remedy_is_sound():
    with pytest.raises(InputError, match="--dp-delta of at least 1e-11"):
        epsilon_of([release(30, 1000)], 1e-13)  # Opacus alone answers 0.05 too low
    assert epsilon_of([release(30, 1000)], 1e-11) >= gaussian_epsilon(30, 1000, 1e-11)


@pytest.mark.parametrize(
    ("rows", "batch_size", "epsilon", "delta", "sides"),
    [
        (1, 32, 0.01, 1e-5, True),
        slow(1, 32, 100, 1e-5, True),
        (300, 32, 0.01, 0.1, False),
        (300, 32, 1, 1e-12, True),
        slow(300, 32, 1, 0.5, True),
        slow(200_000, 4096, 1, 5e-7, True),
        slow(300, 32, 100, 1e-5, True),
        slow(300, 32, 100, 0.5, False),
        slow(200_000, 4096, 0.01, 5e-7, True),
        slow(200_000, 4096, 100, 5e-7, True),
    ],
)
def test_a_plan_spends_nearly_all_of_the_request_and_never_more(
    rows, batch_size, epsilon, delta, sides
):
    (plan,) = plans([rows], epsilon, delta, batch_size, sides=sides)
    assert 0.95 * epsilon <= epsilon_of(plan.releases, delta, budget=epsilon) <= epsilon
    assert plan.release(DP_SGD).count == 2 * plan.steps_per_round


def test_a_request_that_no_noise_level_meets_is_refused():
    def jumping(noise):  # from far above the request to far below it
        return [release(2 if noise < 5 else 50, 1)]

    with pytest.raises(InputError, match="No noise level"):
        calibrate(jumping, 1, 1e-5, start=3)


def test_a_full_batch_plan_keeps_to_the_request_by_the_exact_formula():
    (plan,) = plans([20], 3, 1e-5, rounds=10)
    assert {one.sample_rate for one in plan.releases} == {1}
    noise = sum(one.count / one.noise_multiplier**2 for one in plan.releases) ** -0.5
    assert 0.95 * 3 <= gaussian_epsilon(noise, 1, 1e-5) <= 3


def test_each_client_gets_a_plan_for_its_own_size():
    large, small, twin = plans([300, 40, 300], 1, 1e-5, sides=False)
    assert (large.rows, small.rows, twin) == (300, 40, large)
    for plan in (large, small):
        assert plan.release(DP_SGD).sample_rate == pytest.approx(32 / plan.rows, rel=0.005)
        assert 0.95 <= epsilon_of(plan.releases, 1e-5) <= 1


@pytest.mark.parametrize("epsilon", [0.01, 1, 100])
def test_the_noise_of_a_single_release_is_exact(epsilon):
    assert gaussian_epsilon(single_release_noise(epsilon, 1e-6), 1, 1e-6) == pytest.approx(epsilon)


@pytest.mark.parametrize(("rows", "delta"), [(1, 1e-5), (10_000, 1e-5), (200_000, 5e-7)])
def test_the_default_delta_stays_well_below_one_in_the_rows(rows, delta):
    assert default_delta(rows) == pytest.approx(delta)
