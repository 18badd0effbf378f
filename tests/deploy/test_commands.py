"""What provision, serve and join refuse, each with its cause and before any process starts."""

import socket
import stat
import threading
from datetime import UTC, datetime, timedelta
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest

pytest.importorskip("nvflare")

from secure_dbfed.cli import deploying
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.release import Release
from secure_dbfed.deploy import kit
from secure_dbfed.deploy.provisioning import provision
from secure_dbfed.deploy.record import Record, offer_of, record_for
from secure_dbfed.errors import InputError
from tests.cli.calling import call, document, refusal
from tests.deploy.parties import QUICK, SCHEMA, SITES, offer_in, set_policy, write_sites
from tests.deploy.processes import Deployment, free_port
from tests.samples import patients

THREE = [word for site in SITES for word in ("--site", site)]


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return Deployment(write_sites(tmp_path_factory.mktemp("kits"))).kits


@pytest.fixture
def joining(sites, kits):
    set_policy(sites, "north", max_epsilon=8)
    files = ["--data", sites / "north.csv", "--schema", sites / "schema.toml"]
    own = ["--policy", sites / "north-policy.toml", "--out", sites / "run", "--wait", 1]
    return ["join", "--kit", kits["north"], *files, *own]


@pytest.fixture
def serving(sites, kits):
    where = ["--schema", sites / "schema.toml", "--out", sites / "coordinator"]
    return ["serve", "--kit", kits["coordinator"], *where]


def test_kits_are_private_and_the_authoritys_key_is_gone(tmp_path):
    made = document("provision", "--host", "hub.example.org", *THREE, "--out", tmp_path / "kits")
    assert list(made["kits"]) == ["coordinator", *SITES]
    paths = list((tmp_path / "kits").rglob("*"))
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)
    keys = [path for path in paths if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(path.name for path in keys) == ["admin.key", *["own.key"] * 4]
    assert len({path.read_bytes() for path in keys}) == 5
    assert "already exists" in refusal("provision", "--host", "a", *THREE, "--out", tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "https://hub:8002", *THREE], "not a host name"),
        (["--host", "hub", "--site", "north"], "2 to 128 sites"),
        (["--host", "hub", *THREE, "--site", "St Mary"], "'St Mary' cannot name a site"),
        (["--host", "hub", *THREE, "--site", "a\n"], "cannot name a site"),
        (["--host", "hub", *THREE, "--site", "North"], "named twice"),
        (["--host", "hub", *THREE, "--site", "server"], "reserved"),
        (["--host", "hub", *THREE, "--port", 70000], "--port"),
        (["--host", "hub", *THREE, "--days", 999], "--days"),
    ],
)
def test_provision_names_a_bad_option(tmp_path, options, cause):
    assert cause in refusal("provision", *options, "--out", tmp_path / "kits")
    assert not (tmp_path / "kits").exists()


def test_without_flare_each_command_says_what_to_install(monkeypatch, joining, serving):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(deploying, "version", absent)
    for command in (joining, serving, ["provision", "--host", "hub", *THREE]):
        assert 'pip install "secure-dbfed[deploy]"' in refusal(*command)
    monkeypatch.setattr(deploying, "version", lambda name: "2.8.1")
    assert "2.9.0, not 2.8.1" in refusal(*joining)


def test_a_wrong_kit_is_named(sites, kits, joining, serving):
    assert "kit of a coordinator" in refusal(*joining, "--kit", kits["coordinator"])
    assert "kit of a site" in refusal(*serving, "--kit", kits["north"])
    assert "secure-dbfed provision" in refusal(*joining, "--kit", sites)
    (sites / "mixed").mkdir()
    for path in kits["north"].glob("[!.]*.*"):
        source = kits["south"] / path.name if path.name == "own.key" else path
        (sites / "mixed" / path.name).write_bytes(source.read_bytes())
    assert "from different kits" in refusal(*joining, "--kit", sites / "mixed")


@pytest.mark.parametrize(("days", "cause"), [(2, "expired on"), (-1, "Check this machine's clock")])
def test_a_kit_outside_its_dates_is_named(monkeypatch, joining, serving, days, cause):
    then = datetime.now(UTC) + timedelta(days=days)
    monkeypatch.setattr(kit, "datetime", SimpleNamespace(now=lambda zone: then))
    assert cause in refusal(*joining) and cause in refusal(*serving)


@pytest.mark.parametrize(("life", "age", "warns"), [(360, 329, 0), (360, 331, 1), (8, 5, 0)])
def test_a_warning_comes_before_a_kit_expires(tmp_path, monkeypatch, joining, life, age, warns):
    made = provision(tmp_path / "aged", "127.0.0.1", free_port(), SITES, life)
    then = datetime.now(UTC) + timedelta(days=age)
    monkeypatch.setattr(kit, "datetime", SimpleNamespace(now=lambda zone: then))
    serving = "serve", "--kit", made["coordinator"]
    for command in ((*joining, "--kit", made["north"], "--data", "absent.csv"), serving):
        assert call(*command).stderr.count("expires") == warns


def test_a_port_in_use_is_named_by_both_sides(sites, kits, joining, serving):
    port = kit.Kit.read(kits["north"], "site").card.port
    with socket.create_server(("127.0.0.1", port)) as listener:
        assert f"Port {port} is in use" in refusal(*serving)
        assert not (sites / "coordinator").exists()

        def greet():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

        threading.Thread(target=greet).start()
        assert "does not speak TLS" in kit.Kit.read(kits["north"], "site").why_unreachable()


def test_an_unreachable_coordinator_ends_join_by_its_deadline(joining):
    result = call(*joining)
    assert result.exit_code == 1
    assert "Could not reach the coordinator at 127.0.0.1" in result.stderr
    assert "(connection refused) within 1 s" in result.stderr


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("max_epsilom = 8", "Did you mean 'max_epsilon'?"),
        ("max_epsilon = true", "max_epsilon"),
        ("max_epsilon = 8,5", "Cannot read"),
        ('require_encryption = "no"', "require_encryption"),
        ("max_epsilon = 8", 'waive it with lifetime_epsilon = "none"'),
        ("lifetime_epsilon = 9", "--identity"),
        ('models = ["gpt"]', "models"),
        ('ledger = "spent.json"', "Add lifetime_epsilon"),
        (
            'lifetime_epsilon = 9\nrequire_encryption = false\nledger = "nowhere/spent.json"',
            "does not exist",
        ),
        ("lifetime_epsilon = 9\nallow_exact_test_counts = true", "would void"),
        ("format_version = 2", "Upgrade"),
    ],
)
def test_a_policy_that_could_be_misread_is_refused(sites, joining, policy, cause):
    (sites / "north-policy.toml").write_text(policy)
    assert cause in refusal(*joining)


def test_join_says_what_the_lifetime_ledger_holds_or_will_miss(sites, joining):
    run = [Release(what="dp-sgd", noise_multiplier=1, sample_rate=0.05, count=400)]
    LifetimeLedger(sites / "lifetime-ledger.json", 20, 1e-5).charge("first", "run", run)
    assert "will not count this run" in call(*joining).stderr
    set_policy(sites, "north", lifetime_epsilon=20)
    assert "1 run counts as ε = " in call(*joining).stderr
    set_policy(sites, "north", lifetime_epsilon=3)
    assert "leaves nothing for another run" in refusal(*joining)


def test_join_checks_its_files_before_it_connects(sites, kits, joining):
    assert "inside the kit" in refusal(*joining, "--out", kits["north"] / "run")
    assert "No such option" in call(*joining, "--key", sites / "sites.key").stderr
    assert "not an empty folder" in refusal(*joining, "--out", sites)
    patients().replace({"Female": "F"}).to_csv(sites / "north.csv", index=False)
    assert "is none of 'Female', 'Male'" in refusal(*joining)
    patients().assign(dose="2 mg").to_csv(sites / "north.csv", index=False)
    assert "'2 mg'" in refusal(*joining)
    patients().drop(columns="dose").to_csv(sites / "north.csv", index=False)
    assert "lacks 'dose'" in refusal(*joining)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('encrypt = true\nkey = "sites.key"', "'key' is not a known setting"),
        ('method = "local"', "needs no federation"),
        ('target = "ward"', "differ in 'target'"),
        ('drop = ["dose"]', "differ in 'drop'"),
        ('pretrained = "someone/weights"', "pretrained = true"),
    ],
)
def test_serve_refuses_a_config_that_sites_could_not_follow(sites, serving, config, cause):
    (sites / "config.toml").write_text(config)
    assert cause in refusal(*serving, "--config", sites / "config.toml")


def test_serve_needs_a_whole_schema_and_known_sites(sites, serving):
    assert "Did you mean 'north'?" in refusal(*serving, "--site", "nort")
    assert "too few" in refusal(*serving, "--site", "north")
    (sites / "schema.toml").write_text(SCHEMA.to_toml().replace("max = 90.0\n", ""))
    assert "'age' open" in refusal(*serving)


def test_a_simulations_own_config_can_be_served(sites, caplog):
    own = {"data": sites / "north.csv", "target": "Outcome", "sensitive": "sex", "clients": 2}
    offer = offer_of(QUICK | own | {"schema": sites / "schema.toml", "dp_epsilon": 2}, SITES, ())
    assert offer.settings["noise_test_counts"] and "data" not in offer.settings
    assert "not used: 'data', 'clients'" in caplog.text


def test_the_same_command_continues_a_run_and_another_is_refused(sites):
    first = offer_in(sites, QUICK)
    Record(offer=first).write(sites / "coordinator")
    after_a_refusal = offer_in(sites, QUICK | {"rounds": 4})
    assert record_for(after_a_refusal, sites / "coordinator").offer == after_a_refusal
    Record(offer=first, begun=True).write(sites / "coordinator")
    assert record_for(offer_in(sites, QUICK), sites / "coordinator").offer == first
    with pytest.raises(InputError, match="another '--rounds'"):
        record_for(offer_in(sites, QUICK | {"rounds": 4}), sites / "coordinator")
