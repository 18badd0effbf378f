"""A run that breaks anywhere goes on from the last round that every site finished."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.deploy.coordinator import SilenceError
from secure_dbfed.deploy.messages import Dismiss, Finish
from secure_dbfed.federation.messages import Begin, Turn
from tests.deploy.parties import PRIVATE, QUICK, SITES, attempt, offer_in, set_policy, simulated
from tests.folders import private, remove_run
from tests.samples import patients


def before(site, exchange, round_, phase):
    turn = Turn(exchange=exchange, round=round_, phase=phase)
    return lambda at, request: (at, request) == (site, turn)


def before_a(kind, site):
    return lambda at, request: at == site and isinstance(request, kind)


# Where the line breaks, and the rounds that are then paid for and lost.
BREAKS = {
    "while-setting-up": (before_a(Begin, "south"), []),
    "between-opening-sums": (before("west", "group-counts", 0, "receive"), []),
    "before-any-site-trains": (before("north", "update", 2, "send"), []),
    "after-one-site-trained": (before("south", "update", 2, "send"), [2]),
    "after-one-site-saved": (before("south", "update", 2, "receive"), [2]),
    "in-the-last-round": (before("south", "update", 3, "send"), [3]),
    "in-the-evaluation": (before("west", "evaluation", 4, "send"), []),
    "after-one-site-finished": (before_a(Finish, "south"), []),
}


def break_off(folder, offer, cut):
    with pytest.raises(SilenceError):
        attempt(folder, cut=cut).run(offer)


def charges(folder):
    paths = (private(folder / f"run-{site}") / "ledger/client-0.json" for site in SITES)
    return [Ledger(path).charges() if path.exists() else () for path in paths]


@pytest.mark.parametrize("where", BREAKS)
@pytest.mark.slow
def test_a_private_run_forfeits_what_was_paid_for_and_rewinds_no_ledger(sites, where):
    cut, forfeited = BREAKS[where]
    for site in SITES:
        set_policy(sites, site, lifetime_epsilon=12, ledger=f"{site}.json")
    offer = offer_in(sites, PRIVATE | {"encrypt": where.endswith("saved")})
    break_off(sites, offer, cut)
    earlier = charges(sites)
    assert attempt(sites).run(offer)["forfeited_rounds"] == forfeited

    for then, now in zip(earlier, charges(sites), strict=True):
        assert now[: len(then)] == then
        trained = [charge.round for charge in now if charge.what == "dp-sgd"]
        assert len(set(trained)) == len(trained) and set(trained) | set(forfeited) == {1, 2, 3}
    runs = [secure_dbfed.load(sites / f"run-{site}") for site in SITES]
    assert len({(run.path / "model.safetensors").read_bytes() for run in runs}) == 1
    assert all(run.report["privacy"]["epsilon"] <= 8 for run in runs)
    assert all((private(run.path) / "round-last.safetensors").exists() for run in runs)
    # The noisy count and the plan are each paid once.
    assert all((sites / f"{site}.json").read_text().count('"cost"') == 2 for site in SITES)


@pytest.mark.parametrize("where", ["after-one-site-trained", "after-one-site-saved"])
@pytest.mark.parametrize("method", ["dbfed", "fairfed"])
def test_without_privacy_the_broken_round_is_done_again(sites, where, method):
    offer = offer_in(sites, QUICK | {"method": method})
    break_off(sites, offer, BREAKS[where][0])
    assert attempt(sites).run(offer)["forfeited_rounds"] == []
    unbroken = secure_dbfed.train(simulated(sites, QUICK | {"method": method}), out=sites / "whole")
    for name, values in load_file(unbroken.path / "model.safetensors").items():
        found = load_file(sites / "run-north/model.safetensors")[name]
        np.testing.assert_allclose(found, values, atol=1e-6)


def test_the_result_is_told_before_the_sites_are_sent_home(sites):
    result = attempt(sites, cut=before_a(Dismiss, "north")).run(offer_in(sites, QUICK))
    assert result["metrics"]["accuracy"] > 0.7


@pytest.fixture
def broken(sites):
    set_policy(sites, "north", lifetime_epsilon=20)
    offer = offer_in(sites, PRIVATE)
    break_off(sites, offer, before("south", "update", 3, "send"))
    return offer


def test_a_site_that_lost_its_folder_is_named_and_pays_nothing(sites, broken):
    remove_run(sites / "run-west")
    with pytest.raises(InputError, match="'west' has lost its part"):
        attempt(sites).run(broken)
    assert not (sites / "run-west").exists()


def test_a_site_that_lost_its_folder_in_round_one_does_not_start_afresh(sites):
    offer = offer_in(sites, PRIVATE)
    break_off(sites, offer, before("south", "update", 1, "send"))
    remove_run(sites / "run-north")
    with pytest.raises(InputError, match="'north' has lost its part"):
        attempt(sites).run(offer)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("run-north.private/ledger/client-0.json", "Without its ledger"),
        ("run-north.private/run.json", "lost its run.json"),
        ("lifetime-ledger.json", "lacks the run"),
    ],
)
def test_a_site_does_not_go_on_without_its_books(sites, broken, lost, cause):
    (sites / lost).unlink()
    line = attempt(sites)
    with pytest.raises(SecureDbfedError, match="'north' stopped"):
        line.run(broken)
    assert cause in line.failure_at("north")


def test_changed_rows_or_a_changed_plan_end_the_run(sites, broken):
    cheaper = broken.model_copy(update={"settings": broken.settings | {"rounds": 9}})
    with pytest.raises(InputError, match="keeps its plan, but this changes 'rounds'"):
        attempt(sites).run(cheaper)
    patients(300, seed=99).to_csv(sites / "south.csv", index=False)
    line = attempt(sites)
    with pytest.raises(SecureDbfedError, match="'south' stopped"):
        line.run(broken)
    assert "has changed since the run" in line.failure_at("south")


def test_another_run_never_overwrites_a_sites_folder(sites, broken):
    with pytest.raises(InputError, match="holds another run"):
        attempt(sites).run(offer_in(sites, PRIVATE))
