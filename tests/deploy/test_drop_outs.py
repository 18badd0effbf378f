"""Sites leave and come back. Nothing is sent for two rosters, and all keep one model."""

import json

import pytest

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.deploy.coordinator import FINISHED_WITHOUT, RegroupError, SilenceError
from secure_dbfed.deploy.messages import Finish, Message, PassOn
from secure_dbfed.deploy.roll_call import RollCall
from secure_dbfed.federation.messages import Begin, SitesNeededError
from tests.cli.calling import succeeds, words
from tests.deploy.parties import (
    FIVE,
    PRIVATE,
    QUICK,
    SHARED,
    attempt,
    offer_in,
    write_sharing_sites,
)
from tests.deploy.test_recovery import before, before_a
from tests.folders import copy_run, private, remove_run
from tests.privacy.kit import slow

pytestmark = pytest.mark.slow

SIX = {"rounds": 6}
RUNS = {
    "shared-noise": SHARED,
    "own-noise": PRIVATE | SIX | {"encrypt": True, "method": "fairfed"},
    "encrypted": QUICK | SIX | {"encrypt": True},
    "plain": QUICK | SIX | {"fewest_sites": 3},
}


@pytest.fixture
def five(tmp_path):
    return write_sharing_sites(tmp_path)


def without(*absent):
    return [site for site in FIVE if site not in absent]


def run(folder, offer, *absent, stops=None, **options):
    line = attempt(folder, sites=without(*absent), **options)
    if stops is None:
        return line.run(offer)
    with pytest.raises(stops):
        line.run(offer)
    return line


def breaks(folder, offer, cut, *absent):
    return run(folder, offer, *absent, cut=cut, stops=SilenceError)


def ledger(folder, site):
    return Ledger(private(folder / f"run-{site}") / "ledger/client-0.json")


def one_model(folder, sites):
    return len({(folder / f"run-{site}/model.safetensors").read_bytes() for site in sites}) == 1


@pytest.mark.parametrize("kind", ["shared-noise", "plain", slow("own-noise"), slow("encrypted")])
def test_one_site_leaves_for_good_and_another_comes_back(five, kind):
    offer = offer_in(five, RUNS[kind], FIVE)
    breaks(five, offer, before("centre", "update", 2, "send"))
    run(five, offer, "centre", "west", back_after=4, stops=RegroupError)
    result = run(five, offer, "centre")

    stretches = [(1, 1, [*FIVE]), (3, 4, without("centre", "west")), (5, 6, without("centre"))]
    assert [tuple(entry.values()) for entry in result["attendance"]] == stretches
    assert result["forfeited_rounds"] == [2]  # without DP too, since the roster has changed
    assert one_model(five, without("centre"))
    report = secure_dbfed.load(five / "run-west").report
    assert report["federation"]["attendance"] == result["attendance"]
    assert [client["name"] for client in report["data"]["clients"]] == [*FIVE]
    said = " ".join(report["warnings"])
    assert "'west' was absent from rounds 3 to 4" in said and "ended without 'centre'" in said
    assert "Rounds 3 to 4 north, south, east" in words(succeeds("report", five / "run-west").stdout)
    assert "<th>Rounds 3 to 4</th>" in (five / "run-west/report.html").read_text("utf-8")
    if report["privacy"]:
        paid = {site: ledger(five, site).trained_rounds() for site in ("north", "west", "centre")}
        assert paid == {"north": [1, 2, 3, 4, 5, 6], "west": [1, 2, 5, 6], "centre": [1]}
        spent = {one["name"]: one["epsilon"] for one in report["privacy"]["clients"]}
        assert spent["west"] < spent["north"] < spent["centre"] == report["privacy"]["epsilon"] == 8
        gone = report["privacy"]["clients"][-1]["releases"]  # totals over runs are made of these
        assert gone == ledger(five, "centre").plan.model_dump(mode="json")["releases"]


def test_a_site_that_saved_a_round_which_the_others_lost_catches_up(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("south", "update", 2, "receive"))  # north has saved it
    run(five, offer, "north", back_after=3, stops=RegroupError)
    assert run(five, offer)["forfeited_rounds"] == [2] and one_model(five, FIVE)


def test_the_coordinator_cannot_read_the_model_that_is_passed_on(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("north", "update", 3, "send"))
    run(five, offer, "west", back_after=4, stops=RegroupError)
    weights = (private(five / "run-north") / "checkpoint.safetensors").read_bytes()[-64:]
    line = breaks(five, offer, before_a(Begin, "north"))
    dealt = line.replies[-1].body
    assert len(dealt) > 30_000 and weights[:16] not in dealt and b"weights/" not in dealt


@pytest.mark.parametrize("kind", ["shared-noise", "own-noise"])
def test_closing_sums_for_a_second_roster_are_fresh_and_charged(five, kind):
    offer = offer_in(five, RUNS[kind] | {"fair": "demographic-parity"}, FIVE)
    breaks(five, offer, before("centre", "evaluation", 7, "send"))
    first = ledger(five, "north").spent()
    run(five, offer, "centre")

    spares = {r.what: r for r in ledger(five, "north").spent() if r not in first}
    closing = [r for r in first if r.what.startswith(("calibration", "fair-", "proxy-"))]
    assert len(closing) == len(spares) == 5
    for release in closing:
        again = spares[f"spare-{release.what}"]
        assert again.noise_multiplier == pytest.approx(2 * release.noise_multiplier, 1e-3)
    report = secure_dbfed.load(five / "run-north").report
    assert 7.85 < report["privacy"]["clients"][0]["epsilon"] <= 8
    assert one_model(five, without("centre")) and report["fair_target"]


@pytest.mark.parametrize("kind", ["plain", "encrypted"])
def test_without_noise_closing_sums_are_never_repeated_with_a_site_fewer(five, kind):
    offer = offer_in(five, RUNS[kind], FIVE)
    breaks(five, offer, before("south", "evaluation", 7, "send"))
    with pytest.raises(SitesNeededError, match="needs 'centre', since closing sums"):
        attempt(five, sites=without("centre")).run(offer)
    assert run(five, offer)["closing_sites"] == [*FIVE]


def test_a_third_roster_waits_for_one_of_the_first_two(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("south", "evaluation", 7, "send"))
    breaks(five, offer, before("south", "evaluation", 7, "send"), "centre")
    paid = ledger(five, "north").charges()
    with pytest.raises(SitesNeededError, match="needs 'east', since closing sums"):
        attempt(five, sites=without("centre", "east")).run(offer)
    run(five, offer, "centre")
    assert ledger(five, "north").charges() == paid


def test_a_site_that_returns_during_the_closing_sums_is_left_out_of_them(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("north", "update", 5, "send"))
    breaks(five, offer, before("south", "evaluation", 7, "send"), "centre")
    line = attempt(five, sites=FIVE)
    assert line.run(offer)["closing_sites"] == without("centre")
    assert line.told["centre"][-1].text == FINISHED_WITHOUT
    assert not any(r.what.startswith("spare") for r in ledger(five, "north").spent())


def test_sites_that_have_finished_need_nobody(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before_a(Finish, "centre"))
    assert run(five, offer, "centre")["closing_sites"] == without("centre")


def test_sites_that_missed_the_end_are_told_who_has_the_model(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before_a(Finish, "south"))
    with pytest.raises(SitesNeededError, match="'north' can give the others a copy"):
        attempt(five, sites=without("centre")).run(offer)


def test_the_opening_needs_every_site_and_no_sum_has_too_few(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("south", "group-counts", 0, "send"))
    with pytest.raises(SitesNeededError, match="needs 'centre', since every site"):
        attempt(five, sites=without("centre")).run(offer)
    with pytest.raises(SitesNeededError, match="too few"):
        attempt(five, sites=FIVE[:2]).run(offer)


@pytest.mark.parametrize(
    ("absent", "lie", "cause"),
    [
        (FIVE[2:], {}, "needs 3 sites, and only 2"),
        (["centre"], {"closing": 0}, "begun those closing sums with other sites"),
        (["centre"], {"closing": None}, "begun those closing sums with other sites"),
    ],
)
def test_a_site_holds_to_the_rule_whatever_the_coordinator_says(
    five, monkeypatch, absent, lie, cause
):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("south", "evaluation", 7, "send"))
    monkeypatch.setattr("secure_dbfed.deploy.coordinator.fewest_sites", lambda offer: 2)
    monkeypatch.setattr("secure_dbfed.federation.driver._closing", lambda *_: lie["closing"])
    with pytest.raises(InputError, match=cause):
        attempt(five, sites=without(*absent)).run(offer)


def test_the_ledger_alone_stops_a_repeat_for_another_roster(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("south", "evaluation", 7, "send"))
    for site in FIVE:
        (private(five / f"run-{site}") / "attendance.json").unlink()
    line = run(five, offer, "centre", stops=SecureDbfedError)
    assert "for a sum with other sites" in line.failure_at("north")


def test_a_site_cannot_catch_up_from_a_restored_folder(five):
    offer = offer_in(five, SHARED, FIVE)
    breaks(five, offer, before("north", "update", 2, "send"))
    copy_run(five / "run-west", five / "backup")
    breaks(five, offer, before("north", "update", 4, "send"))
    run(five, offer, "west", back_after=5, stops=RegroupError)
    remove_run(five / "run-west")
    copy_run(five / "backup", five / "run-west")
    assert "understates" in run(five, offer, stops=SecureDbfedError).failure_at("west")


def test_a_run_that_needs_all_sites_passes_on_no_model(sites):
    line = attempt(sites, cut=before_a(Begin, "north"))
    line.participants["north"].close = lambda: None
    with pytest.raises(SilenceError):
        line.run(offer_in(sites, QUICK))
    reply = line.participants["north"].answer(Message.of(PassOn(after_round=-1)))
    assert "passes on its model" in json.loads(reply.head)["content"]["reason"] and not reply.body


def test_whom_the_coordinator_waits_for():
    call = RollCall(FIVE, fewest=3, wait=600, patience=60, note=[].append)
    assert call.take(FIVE, 0) == FIVE
    assert call.take(FIVE[:4], 10) is None and call.take(FIVE[:4], 71) == FIVE[:4]
    assert call.take(FIVE[:2], 1000) is None  # the one that left long ago is no reason to give up
    assert call.take(FIVE[:3], 1100) == FIVE[:3]
    call.slow.add("north")
    assert call.take(FIVE[:3], 1101) == FIVE[:3] and call.take(FIVE[:4], 1102) == FIVE[1:4]
    call.needed.add("east")
    assert call.take(FIVE[:3], 1200) is None and call.take(FIVE[:3], 1700) is None
    with pytest.raises(SilenceError, match="'east', 'centre' left the run"):
        call.take(FIVE[:3], 1801)


def test_a_run_never_goes_on_without_a_site_that_has_the_newest_model():
    call = RollCall(FIVE, fewest=2, wait=600, patience=60, note=[].append, newest=FIVE[:2])
    assert call.take(FIVE[2:], 0) is None and call.take(FIVE[2:], 100) is None
    call.slow.add("south")
    assert call.take(FIVE[1:], 101) == FIVE[1:]
    assert call.take(FIVE[2:], 102) is None
    with pytest.raises(SilenceError, match="'north', 'south'"):
        call.take(FIVE[2:], 703)
