"""Whole runs over FLARE."""

import base64
import json
import zipfile
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed.aggregation.identities import Identity
from secure_dbfed.core.accounting import epsilon_of
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema
from tests.cli.calling import refusal
from tests.deploy.parties import FIVE, SITES, set_policy, simulated, write_sharing_sites
from tests.deploy.processes import Deployment
from tests.folders import private

pytestmark = pytest.mark.slow


def all_finish(coordinator, *sites):
    for party in (coordinator, *sites):
        party.ends_with(0)
    assert "Warning" not in coordinator.stderr  # FLARE too counts the job as completed


def test_three_sites_give_the_simulations_model(sites, deployment):
    (sites / "config.toml").write_text("rounds = 5\nseed = 3\n")
    coordinator = deployment.serve("--config", "config.toml", "--json")
    joined = [deployment.join(site, "--json") for site in SITES]
    coordinator.says("Round 1 of 5")
    listening = [
        connection.laddr.ip
        for party in (coordinator, *joined)
        for process in party.family()
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    all_finish(coordinator, *joined)
    assert set(listening) == {"127.0.0.1"}

    expected = secure_dbfed.train(simulated(sites, {"rounds": 5, "seed": 3}), out=sites / "whole")
    assert json.loads(coordinator.stdout)["metrics"]["accuracy"] == expected.report["accuracy"]
    for site, party in zip(SITES, joined, strict=True):
        assert json.loads(party.stdout)["fairness"] == expected.report["fairness"]
        found = load_file(sites / f"run-{site}/model.safetensors")
        for name, values in load_file(expected.path / "model.safetensors").items():
            np.testing.assert_allclose(found[name], values, atol=1e-5)
    assert "coordinator's folder" in refusal("report", sites / "coordinator")
    assert "already finished" in deployment.serve("--config", "config.toml").ends_with(0).stderr


def deal_adult(folder):
    schema = Schema.read(adult.SCHEMA)
    (folder / "schema.toml").write_text(schema.to_toml())
    for source, ending in ((adult.TRAIN, ""), (adult.TEST, "-test")):
        rows = pd.read_csv(source, names=schema.names, comment="|", skipinitialspace=True)
        rows[schema.target] = rows[schema.target].str.rstrip(".")
        for start, site in enumerate(SITES):
            rows.iloc[start::3].to_csv(folder / f"{site}{ending}.csv", index=False)


def unpacked(path):
    if not zipfile.is_zipfile(path):
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist()]


def test_adult_with_privacy_encryption_and_a_target(sites, deployment):
    deal_adult(sites)
    for site in SITES:
        rules = {"lifetime_epsilon": 10, "ledger": f"{site}.json", "fewest_sites": 3}
        set_policy(sites, site, require_encryption=True, **rules)
    options = ["--dp-epsilon", 8, "--fair", "demographic-parity"]
    coordinator = deployment.serve(*options, "--encrypt")
    all_finish(coordinator, *[deployment.join(site) for site in SITES])

    run = secure_dbfed.load(sites / "run-south")
    settings = {"dp_epsilon": 8, "encrypt": True, "fair": "demographic-parity"}
    expected = secure_dbfed.train(simulated(sites, settings), out=sites / "whole").report
    for report in (run.report, run.evaluate(sites / "test.csv")):
        assert report["accuracy"] == pytest.approx(expected["accuracy"], abs=0.01)
        assert report["fairness"]["demographic_parity_gap"] < 0.05
    assert 7.85 < run.report["privacy"]["epsilon"] <= 8

    # All that the coordinator stores is text, and holds no piece of a secret or of the weights.
    homes = sites / "coordinator", deployment.kits["coordinator"]
    files = [c for home in homes for p in home.rglob("*") if p.is_file() for c in unpacked(p)]
    files += [ascii(coordinator.stdout + coordinator.stderr).encode()]
    largest = max(load_file(run.path / "model.safetensors").values(), key=np.size).ravel()
    secret = Identity.read(sites / "north.identity").seed
    pieces = [secret[-32:], base64.b64encode(secret)[-64:], largest[:4].tobytes()]
    pieces += [f"{abs(weight):.12f}"[:9].encode() for weight in np.sort(largest)[-3:]]
    assert len(files) > 10 and all(content.isascii() for content in files)
    assert not any(piece in content for piece in pieces for content in files)

    for more, cause in (["--encrypt"], "over its lifetime budget"), ([], "requires encryption"):
        set_policy(
            sites, "north", lifetime_epsilon=10, ledger="north.json", require_encryption=True
        )
        set_policy(sites, "south")
        out = f"refused{len(more)}"
        coordinator = deployment.serve(
            *options, *more, "--site", "north", "--site", "south", out=out
        )
        north, south = (deployment.join(site, out=out) for site in ("north", "south"))
        assert cause in coordinator.ends_with(2).stderr and "'north' refused" in coordinator.stderr
        assert cause in north.ends_with(2).stderr
        assert "The coordinator stopped the run" in south.ends_with(1).stderr
        assert not list(sites.glob(f"{out}-*"))


def test_a_run_outlives_a_killed_site_a_killed_coordinator_and_a_deadline(sites, deployment):
    def charges(site):
        return Ledger(private(sites / f"run-{site}") / "ledger/client-0.json").charges()

    def in_a_round(site):
        """Just after the site has paid for one."""
        from tests.deploy.processes import until

        paid = len(charges(site))
        until(lambda: len(charges(site)) > paid, "a round to begin")
        seen.append({one: charges(one) for one in SITES})

    (sites / "config.toml").write_text("rounds = 14\nlocal_epochs = 20\ndp_epsilon = 8\n")
    seen, options = [], ["--config", "config.toml", "--encrypt"]
    coordinator = deployment.serve(*options)
    joined = {site: deployment.join(site) for site in SITES}
    coordinator.says("Round 1 of")

    in_a_round("south")
    joined["south"].kill()
    joined["south"] = deployment.join("south")
    coordinator.says("Taking the run up again")
    coordinator.says("Round 5 of")

    in_a_round("north")
    coordinator.kill()
    coordinator = deployment.serve(*options, "--wait", 30)
    coordinator.says("Round 8 of")

    in_a_round("west")
    joined["west"].freeze()
    assert "Error: 'west' left the run" in coordinator.ends_with(1).stderr
    joined["west"].kill()
    coordinator = deployment.serve("--resume", "coordinator", "--json", out=None)
    joined["west"] = deployment.join("west")
    all_finish(coordinator, *joined.values())

    forfeited = json.loads(coordinator.stdout)["forfeited_rounds"]
    assert 1 <= len(forfeited) <= 3
    for site in SITES:
        assert all(charges(site)[: len(then[site])] == then[site] for then in seen)
        trained = [charge.round for charge in charges(site) if charge.what == "dp-sgd"]
        assert len(trained) == len(set(trained))
        assert set(trained) | set(forfeited) == set(range(1, 15))
        report = secure_dbfed.load(sites / f"run-{site}").report
        assert report["training"]["forfeited_rounds"] == forfeited
        assert report["privacy"]["epsilon"] <= 8
    assert len({(sites / f"run-{site}/model.safetensors").read_bytes() for site in SITES}) == 1


def test_the_sites_learn_which_one_left(sites, deployment):
    options = ["--rounds", 200, "--local-epochs", 20, "--site", "north", "--site", "west"]
    north, west = deployment.join("north", "--wait", 30), deployment.join("west")
    west.says("Waiting up to")
    coordinator = deployment.serve(*options, "--wait", 30)
    coordinator.says("Round 1 of")
    west.kill()
    cause = "'west' left the run, and did not come back within 30 s"
    assert cause in coordinator.ends_with(1).stderr
    error = north.ends_with(1).stderr.splitlines()[-1]
    assert cause in error and "port" not in error


def test_of_five_sites_one_is_killed_for_good_and_another_comes_back(tmp_path):
    pytest.importorskip("nvflare")
    folder = write_sharing_sites(tmp_path)
    for site in FIVE:
        rules = {"allow_shared_noise": True, "colluding_sites": 1, "lifetime_epsilon": 20}
        set_policy(folder, site, ledger=f"{site}.json", **rules)
    options = ["--dp-epsilon", 8, "--encrypt", "--noise", "shared", "--local-steps", 1]
    with closing(Deployment(folder, FIVE)) as deployment:
        coordinator = deployment.serve(*options, "--rounds", 300, "--go-on-after", 10, "--json")
        joined = {site: deployment.join(site) for site in FIVE}
        coordinator.says("Round 20 of")
        joined.pop("centre").kill()
        joined["west"].kill()
        coordinator.says("Going on without 'west', 'centre'")
        joined["north"].says("Going on without 'west', 'centre'")
        joined["west"] = deployment.join("west")
        all_finish(coordinator, *joined.values())

    result = json.loads(coordinator.stdout)
    assert [len(entry["sites"]) for entry in result["attendance"]] == [5, 3, 4]
    assert len({(folder / f"run-{site}/model.safetensors").read_bytes() for site in joined}) == 1
    lost = set(result["forfeited_rounds"])
    assert len(lost) <= 10
    for site in FIVE:
        ledger = Ledger(private(folder / f"run-{site}") / "ledger/client-0.json")
        own = (entry for entry in result["attendance"] if site in entry["sites"])
        took_part = {r for one in own for r in range(one["first_round"], one["last_round"] + 1)}
        paid = ledger.trained_rounds()
        assert len(paid) == len(set(paid)) and took_part <= set(paid) <= took_part | lost
        assert (folder / f"{site}.json").read_text().count('"cost"') == 2  # its count and its run
        if site in joined:
            report = json.loads((folder / f"run-{site}/report.json").read_text())
            (own,) = (one for one in report["privacy"]["clients"] if one["name"] == site)
            trained = epsilon_of(ledger.spent(), 1e-5) + report["privacy"]["extra_epsilon"]
            assert trained - 0.02 <= own["epsilon"] <= 8  # its test rows may have spent more
            assert report["federation"]["attendance"] == result["attendance"]
