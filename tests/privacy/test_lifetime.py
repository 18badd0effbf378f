import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import RDPAccountant

from secure_dbfed import BudgetError, InputError
from secure_dbfed.core.accounting import epsilon_of, history_of
from secure_dbfed.core.lifetime import LifetimeLedger, best_order
from secure_dbfed.core.release import Release, with_extras

RUN = (
    Release(what="dp-sgd", noise_multiplier=1.5, sample_rate=0.05, count=300),
    Release(what="group-counts", noise_multiplier=12, sample_rate=1, count=1),
)


def filled(path, epsilon, run):
    """How many runs a ledger lets through, opened anew for each."""
    for number in range(1000):
        try:
            LifetimeLedger(path, epsilon, 1e-5).charge(f"key-{number}", "run", run)
        except BudgetError:
            return number
    raise AssertionError("it never refused")


def opacus_epsilon(releases, order):
    accountant = RDPAccountant()
    accountant.history = list(history_of(releases))
    return accountant.get_epsilon(0.8e-5, alphas=[order])


@pytest.mark.filterwarnings("ignore:Optimal order")
@given(st.floats(3, 12), st.floats(0.9, 2), st.floats(0.05, 0.5))
def test_it_admits_exactly_the_runs_that_opacus_finds_within_the_budget(
    tmp_path_factory, epsilon, noise, rate
):
    run = [Release(what="dp-sgd", noise_multiplier=noise, sample_rate=rate, count=200)]
    runs = filled(tmp_path_factory.mktemp("site") / "ledger.json", epsilon, run)
    order = best_order(epsilon, 0.8e-5)
    assert opacus_epsilon(run * (runs + 1), order) > epsilon
    assert runs == 0 or opacus_epsilon(run * runs, order) <= epsilon


def test_what_it_admits_is_within_the_budget_by_the_tight_accountant_and_not_far_below(tmp_path):
    runs = filled(tmp_path / "ledger.json", 10, RUN)
    assert 8 < epsilon_of(RUN * runs, 1e-5) <= 10


def test_a_key_is_charged_once_and_a_refusal_charges_nothing(tmp_path):
    ledger = LifetimeLedger(tmp_path / "ledger.json", 4, 1e-5)
    ledger.require_room(RUN)
    assert (ledger.balance()["counted_epsilon"], ledger.path.exists()) == (0, False)
    ledger.charge("first", "run", RUN)
    stored = ledger.path.read_bytes()
    ledger.charge("first", "run", RUN)
    with pytest.raises(BudgetError, match="lifetime budget of ε=4"):
        ledger.charge("second", "run", RUN)
    assert ledger.path.read_bytes() == stored
    assert epsilon_of(RUN, 1e-5) < ledger.balance()["counted_epsilon"] <= 4


def test_a_changed_budget_keeps_the_order_and_what_was_spent(tmp_path):
    path = tmp_path / "ledger.json"
    LifetimeLedger(path, 4, 1e-5).charge("first", "run", RUN)
    LifetimeLedger(path, 9, 1e-5).charge("second", "run", RUN)
    assert json.loads(path.read_text())["order"] == best_order(4, 8e-6) != best_order(9, 8e-6)
    with pytest.raises(BudgetError):
        LifetimeLedger(path, 1, 1e-5).require_room(RUN)


@pytest.mark.parametrize(
    "damage", [{"entries": []}, {"order": 30}, {"format_version": 4}, {"unit": "one person"}]
)
def test_a_damaged_ledger_is_refused(tmp_path, damage):
    ledger = LifetimeLedger(tmp_path / "ledger.json", 9, 1e-5)
    ledger.charge("first", "run", RUN)
    ledger.path.write_text(json.dumps(json.loads(ledger.path.read_text()) | damage))
    with pytest.raises(InputError, match=r"damaged|Upgrade"):
        ledger.require_room(RUN)


def test_noisy_counts_and_thresholds_are_charged_too(tmp_path):
    plain = filled(tmp_path / "plain.json", 10, RUN)
    assert filled(tmp_path / "counts.json", 10, with_extras(RUN, 0.8, 0)) < plain / 2
    assert filled(tmp_path / "names.json", 10, with_extras(RUN, 0, 0.9e-6)) == 2 < plain
