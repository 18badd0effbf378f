"""Identities and rosters: no secret passes between sites, and the coordinator can pose as none."""

import stat

import pytest

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.aggregation import masks
from secure_dbfed.aggregation.identities import Identity, Roster
from secure_dbfed.aggregation.primitives import Stream, derive
from secure_dbfed.deploy.coordinator import SilenceError
from secure_dbfed.deploy.messages import Message, Prepare
from secure_dbfed.federation.messages import Begin, Turn
from tests.cli.calling import document, refusal, succeeds
from tests.deploy.parties import (
    QUICK,
    SHARED,
    SITES,
    attempt,
    offer_in,
    set_policy,
    settings_at,
    write_sharing_sites,
)
from tests.deploy.test_recovery import before
from tests.folders import copy_run

ENCRYPTED = QUICK | {"encrypt": True}


@pytest.fixture
def known(tmp_path):
    return write_sharing_sites(tmp_path, SITES)


def tampering(line, kind, change):
    """`change(content, payload)` alters each such request on its way to the sites."""
    broadcast = line.broadcast

    def tampered(request, sites, **options):
        if isinstance(content := request.content(), kind):
            request = Message.of(*change(content, dict(request.payload())))
        return broadcast(request, sites, **options)

    line.broadcast = tampered
    return line


def test_the_commands_make_one_roster_in_any_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for site in SITES:
        succeeds("keygen", "--site", site)
    public = [f"{site}.public" for site in SITES]
    made = document("roster", *public, "--out", "roster.toml")
    assert made == document("roster", *public[::-1]) == document("roster", "roster.toml")
    assert made != document("roster", *public[:2]) and made["sites"] == [*SITES]
    assert stat.S_IMODE((tmp_path / "north.identity").stat().st_mode) == 0o600
    assert "never overwritten" in refusal("keygen", "--site", "north")
    assert "is a secret" in refusal("roster", "north.identity")
    assert "cannot name a site" in refusal("keygen", "--site", "../north")
    succeeds("keygen", "--site", "north", "--out", "again.identity")
    assert "second key for 'north'" in refusal("roster", "north.public", "again.public")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('="', '"', "is damaged"),
        ("sites.west", "sites.north", "Cannot read"),
        ("sites.", "", "sites"),
    ],
)
def test_a_damaged_roster_is_refused(known, old, new, cause):
    path = known / "roster.toml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        Roster.read(path)


def test_one_key_under_two_names_is_refused(tmp_path):
    key = Identity.generate("north").public_key
    (tmp_path / "roster.toml").write_text(Roster(sites={"north": key, "twin": key}).to_toml())
    with pytest.raises(InputError, match="have the same key"):
        Roster.read(tmp_path / "roster.toml")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"identity": "south.identity"}, "identity of 'south'"),
        ({"identity": "schema.toml"}, "is not an identity file"),
        ({"identity": "roster.toml"}, "holds public keys"),
        ({"identity": None}, "--identity with --roster"),
    ],
)
def test_files_that_are_mixed_up_are_named(known, changed, cause):
    with pytest.raises(InputError, match=cause):
        settings_at(known, "north", **{n: name and known / name for n, name in changed.items()})


def test_the_report_says_how_the_sites_knew_each_other(sites):
    attempt(sites).run(offer_in(sites, ENCRYPTED))
    encryption = secure_dbfed.load(sites / "run-west").report["encryption"]
    assert encryption["keys"] == "roster" and "weaker" not in encryption["threat_model"]


def test_sites_with_different_rosters_send_nothing(known):
    keys = Roster.read(known / "roster.toml").sites | {"west": Identity.generate("west").public_key}
    (known / "other.toml").write_text(Roster(sites=keys).to_toml())
    with pytest.raises(InputError, match="is not that of 'north'"):
        attempt(known, north={"roster": known / "other.toml"}).run(offer_in(known, ENCRYPTED))
    assert not list(known.glob("run-*"))


def test_a_site_that_is_not_in_the_roster_is_refused(known):
    with pytest.raises(InputError, match="roster does not know 'ghost'"):
        attempt(known).run(offer_in(known, ENCRYPTED, (*SITES, "ghost")))


@pytest.mark.parametrize("forged", [{"fresh_key": "A" * 42 + "E="}, {"rows": 10**6}])
def test_the_coordinator_cannot_change_a_sites_key_or_size(sites, forged):
    def forge(request, payload):
        west = request.acceptances["west"].model_copy(update=forged)
        return (Prepare(acceptances=request.acceptances | {"west": west}),)

    line = tampering(attempt(sites), Prepare, forge)
    with pytest.raises(InputError, match="answers of 'west' do not bear their signatures"):
        line.run(offer_in(sites, ENCRYPTED))


@pytest.mark.parametrize(("kind", "part"), [(Begin, "parcel"), (Begin, "1"), (Turn, "chunk.0")])
def test_what_the_coordinator_alters_ends_the_run(known, kind, part):
    def alter(request, payload):
        return request, payload | ({part: payload[part][::-1]} if part in payload else {})

    with pytest.raises(SecureDbfedError, match="failed its checks"):
        tampering(attempt(known), kind, alter).run(offer_in(known, ENCRYPTED))
    attempt(known, "again").run(offer_in(known, ENCRYPTED))  # the next attempt has another key


def test_a_site_with_another_model_makes_no_sum(known):
    def mislead(request, payload):
        if (request.round, request.phase) == (2, "send"):
            state = line.participants["west"]._run._attempt.local.state
            next(iter(state.weights.values()))[0] += 1e-3
        return request, payload

    line = tampering(attempt(known), Turn, mislead)
    with pytest.raises(SecureDbfedError, match="failed its checks"):
        line.run(offer_in(known, ENCRYPTED))
    assert "another model" in line.failure_at("north")


def test_no_mask_comes_again_after_a_crash_or_a_restored_folder(known, monkeypatch):
    used = []

    def noted(secret, purpose):
        used.append(derive(secret, purpose))
        return Stream(secret, purpose)

    monkeypatch.setattr(masks, "Stream", noted)
    offer = offer_in(known, ENCRYPTED)
    with pytest.raises(SilenceError):
        attempt(known, cut=before("north", "update", 2, "receive")).run(offer)
    for site in SITES:
        copy_run(known / f"run-{site}", known / f"restored-{site}")
    for folder in "run", "restored":  # both send round 2 again, with the very same update
        attempt(known, folder).run(offer)
    assert len(used) > 50 and all(used.count(key) == 2 for key in used)  # once by each of a pair


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({}, "does not allow shared noise"),
        ({"allow_shared_noise": True, "colluding_sites": 2}, "Give --colluding-sites 2"),
        ({"allow_shared_noise": True}, "belong together"),
    ],
)
def test_a_policy_must_allow_shared_noise_by_name(known, policy, cause):
    set_policy(known, "south", **policy)
    with pytest.raises(InputError, match=cause):
        attempt(known).run(offer_in(known, SHARED))
