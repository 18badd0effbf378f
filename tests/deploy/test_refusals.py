"""The site is in charge, and says no more than it must."""

import json

import pandas as pd
import pytest

from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.deploy import coordinator
from secure_dbfed.deploy.messages import Message, PassOn, Prepare, Refusal
from secure_dbfed.federation.messages import Begin, Turn
from secure_dbfed.stages.network.trainer import Trainer
from tests.deploy.parties import PRIVATE, QUICK, SITES, Attempt, attempt, offer_in, set_policy
from tests.folders import private, remove_run

ENCRYPTED = QUICK | {"encrypt": True}


def refused(folder, offer, **changed_at):
    """The coordinator's message. No site has written or spent anything."""
    line = attempt(folder, **changed_at)
    with pytest.raises(InputError) as caught:
        line.run(offer)
    assert not list(folder.glob("run-*"))
    assert not any(reply.body for reply in line.replies)
    return str(caught.value)


@pytest.mark.parametrize(
    ("rules", "settings", "cause"),
    [
        ({"max_epsilon": 4}, PRIVATE, "allows ε=4 for a run, not 8"),
        ({"max_epsilon": 8}, QUICK, "requires differential privacy"),
        ({"lifetime_epsilon": 50}, QUICK, "requires differential privacy"),
        ({"lifetime_epsilon": 4}, PRIVATE, "over its lifetime budget of ε=4"),
        ({"max_epsilon": 8}, PRIVATE | {"dp_delta": 0.5}, "allows δ=1e-05, not 0.5"),
        ({"max_epsilon": 8, "max_delta": 1e-7}, PRIVATE, "allows δ=1e-07, not 1e-05"),
        ({"max_epsilon": 8}, PRIVATE | {"noise_test_counts": False}, "noise on test counts"),
        ({"require_encryption": True}, QUICK, "requires encryption"),
        ({"fewest_sites": 4}, QUICK, "at least 4 sites, not 3"),
        ({"fewest_sites": 3}, ENCRYPTED | {"fewest_sites": 2}, "3 sites in every sum"),
        ({"models": ["linear"]}, QUICK, "allows the models 'linear', not 'mlp'"),
    ],
)
def test_a_job_against_the_policy_is_refused_by_name(sites, rules, settings, cause):
    set_policy(sites, "south", **rules)
    message = refused(sites, offer_in(sites, settings))
    assert message.startswith("'south' refused: ") and cause in message


@pytest.mark.parametrize(
    ("smuggled", "cause"),
    [
        ({"data": ["other.csv"]}, "may not set 'data'"),
        ({"sensitive": ["ward"]}, "may not set 'sensitive'"),
        ({"device": "cpu"}, "may not set 'device'"),
        ({"pretrained": "someone/weights"}, "may not name a file or a hub"),
        ({"model": "custom"}, "allows the models"),
        ({"method": "local"}, "needs no federation"),
        ({"method": "pooled"}, "needs no federation"),
        ({"method": "os:system"}, "allows the methods"),
    ],
)
def test_a_coordinator_chooses_no_path_column_or_code(sites, smuggled, cause):
    offer = offer_in(sites, QUICK)
    assert cause in refused(sites, offer.model_copy(update={"settings": QUICK | smuggled}))


def test_the_lifetime_budget_holds_across_runs_and_a_reused_name(sites):
    set_policy(sites, "north", lifetime_epsilon=12)
    offer = offer_in(sites, PRIVATE)
    attempt(sites).run(offer)
    report = json.loads((sites / "run-north/report.json").read_text())
    assert report["privacy"]["epsilon"] < report["federation"]["lifetime"]["counted_epsilon"] < 12
    for site in SITES:
        remove_run(sites / f"run-{site}")
    assert "runs (2 in all) would count" in refused(sites, offer)


def test_another_schema_is_refused_and_only_the_site_sees_how(sites):
    other = sites / "other.toml"
    other.write_text((sites / "schema.toml").read_text().replace("max = 90", "max = 95"))
    line = attempt(sites, west={"schema": other})
    with pytest.raises(InputError, match="'west' refused: The site's schema differs"):
        line.run(offer_in(sites, QUICK))
    offered, difference, *_ = line.told["west"]
    assert "of north, south, west: DBFed, no differential privacy, not encrypted." in offered.text
    assert "'column age'" in difference.text
    assert "'west' refused" in line.told["north"][-1].text


def test_a_site_without_an_identity_is_found_before_round_one(sites):
    offer, west = offer_in(sites, ENCRYPTED), {"identity": None, "roster": None}
    assert "'west' refused: The run is encrypted" in refused(sites, offer, west=west)


def test_another_version_is_named_on_both_sides(sites):
    def from_release_9(message):
        return Message(json.dumps(json.loads(message.head) | {"version": "9.0"}))

    line = attempt(sites)
    reply = line.participants["north"].answer(from_release_9(Message.of(offer_in(sites, QUICK))))
    assert "The coordinator runs secure-dbfed 9.0" in line.failure_at("north")
    line.broadcast = lambda request, sites, briefly=False: {"north": from_release_9(reply)}
    with pytest.raises(InputError, match=r"'north' runs secure-dbfed 9\.0"):
        coordinator.coordinate(line, offer_in(sites, QUICK), print)


def test_a_cell_that_the_site_cannot_read_stays_there(sites):
    rows = pd.read_csv(sites / "south.csv").astype(str)
    rows.loc[17, "outcome"] = "SECRET-17"
    line = attempt(sites)
    rows.to_csv(sites / "south.csv", index=False)  # after join has checked the file
    with pytest.raises(SecureDbfedError, match="'south' stopped: It could not read its data"):
        line.run(offer_in(sites, QUICK))
    assert "SECRET-17" in line.failure_at("south")
    assert not any("SECRET" in reply.head or str(sites) in reply.head for reply in line.replies)


def test_a_crash_in_training_sends_no_word_of_its_own(sites, monkeypatch):
    def crash(*_, **__):
        raise ValueError("SECRET-17")

    monkeypatch.setattr(Trainer, "train", crash)
    line = attempt(sites)
    with pytest.raises(SecureDbfedError, match="Its training failed"):
        line.run(offer_in(sites, QUICK))
    assert "SECRET-17" in line.failure_at("north")
    assert not any("SECRET" in reply.head or "ValueError" in reply.head for reply in line.replies)


def begun(folder, settings):
    line = attempt(folder)
    answers = line.broadcast(Message.of(offer_in(folder, settings)), SITES)
    acceptances = {site: answer.content() for site, answer in answers.items()}
    line.broadcast(Message.of(Prepare(acceptances=acceptances)), SITES)
    dealt = None
    if settings.get("encrypt"):
        dealt = line.broadcast(Message.of(PassOn(after_round=-1)), ["north"])["north"].payload()
    begins = line.broadcast(Message.of(Begin(after_round=-1, forfeited=()), dealt), SITES)
    assert not isinstance(begins["north"].content(), Refusal)
    return line.participants["north"]


@pytest.mark.parametrize(
    "request_",
    [
        Turn(exchange="evaluation", round=4, phase="send"),
        Turn(exchange="group-counts", round=0, phase="receive"),
        Begin(after_round=-1, forfeited=(1,)),
    ],
)
def test_a_site_keeps_to_the_order_and_then_answers_nothing(sites, request_):
    site = begun(sites, QUICK)
    for one in (request_, Turn(exchange="group-counts", round=0, phase="send")):
        reply = site.answer(Message.of(one))
        assert isinstance(reply.content(), Refusal) and not reply.body


def test_a_request_that_arrives_twice_gets_the_same_reply(sites):
    site = begun(sites, ENCRYPTED)
    request = Message.of(Turn(exchange="site-profiles", round=0, phase="send"))
    first = site.answer(request)
    assert first.body and site.answer(request) == first
    site.close()


def test_one_call_of_join_takes_part_in_one_run(sites):
    by_run = {"named_by_run": True}
    site_settings = {
        site: own.model_copy(update=by_run) for site, own in attempt(sites).site_settings.items()
    }
    Attempt(site_settings).run(offer_in(sites, QUICK))
    with pytest.raises(InputError, match="joins for one run only"):
        Attempt(site_settings).run(offer_in(sites, QUICK))
    assert len(list((sites / "run-north").iterdir())) == 1


def test_a_run_that_was_finished_early_trains_no_further(sites):
    class Hurried(Attempt):
        def broadcast(self, request, sites, *, briefly=False):
            if isinstance(request.content(), Begin):
                request = Message.of(Begin(after_round=1, forfeited=(2, 3)))
            return super().broadcast(request, sites)

    offer, second_round = offer_in(sites, PRIVATE), Turn(exchange="update", round=2, phase="send")
    with pytest.raises(coordinator.SilenceError):
        attempt(sites, cut=lambda site, request: request == second_round).run(offer)
    Hurried(attempt(sites).site_settings).run(offer)
    ledger = private(sites / "run-north") / "ledger/client-0.json"
    reported = ledger.read_bytes()
    with pytest.raises(InputError, match="trains no further"):
        attempt(sites).run(offer)
    assert ledger.read_bytes() == reported


def test_a_run_goes_on_under_a_new_key_after_a_sum_failed(sites):
    class Replaying(Attempt):
        def broadcast(self, request, sites, *, briefly=False):
            if request.body and isinstance(request.content(), Turn):
                # One site's upload, in place of the sum.
                request = request._replace(body=self.replies[-1].body)
            return super().broadcast(request, sites)

    offer = offer_in(sites, ENCRYPTED)
    with pytest.raises(SecureDbfedError, match="failed its checks"):
        Replaying(attempt(sites).site_settings).run(offer)
    assert attempt(sites).run(offer)["forfeited_rounds"] == []
