"""What earlier releases wrote still opens. The archives hold made-up rows, and never change."""

import json
from collections import ChainMap

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.deploy.record import Record
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.membership import membership_of
from tests.cli.calling import document, refusal, succeeds, words


def expected(stored, name):
    known = (json.loads(path.read_text()) for path in stored.glob("expected*.json"))
    return ChainMap(*known)[name]


@pytest.mark.parametrize(
    ("name", "client"), [("finished", None), ("local", 1), ("site", None), ("adapted", None)]
)
def test_a_finished_run_predicts_as_it_did_and_is_shown(stored, name, client):
    run = secure_dbfed.load(stored / name)
    assert run.predict(stored / "new.csv", client=client).tolist() == expected(stored, name)
    assert run.evaluate(stored / "new.csv", client=client)["data"]["test_rows"] == 40
    shown = succeeds("report", run.path, "--out", stored / "again").stdout
    assert f"{run.report['accuracy']:.3f}" in words(shown)


def test_an_interrupted_run_goes_on_with_its_ledgers(stored):
    ledger = Ledger(stored / "interrupted/ledger/client-0.json")
    before = ledger.charges()
    run = secure_dbfed.resume(stored / "interrupted", data=pd.read_csv(stored / "patients.csv"))
    assert run.report["training"]["forfeited_rounds"] == [2]
    assert ledger.charges()[: len(before)] == before and run.report["privacy"]["epsilon"] <= 8
    uncovered = " ".join(run.report["privacy"]["not_covered"])
    assert all(one in uncovered for one in ("by position", "counts: ", "figures are exact"))


def test_a_config_and_a_schema_train_again(stored):
    files = ["--config", stored / "finished/config.toml"]
    data = ["--data", stored / "patients.csv", "--schema", stored / "finished/schema.toml"]
    assert "set public = true" in refusal("train", *files, *data, "--out", stored / "again")
    schema = stored / "finished/schema.toml"
    schema.write_text(schema.read_text().replace("public = false", "public = true"))
    succeeds("train", *files, *data, "--out", stored / "again")
    assert secure_dbfed.load(stored / "again").report["encryption"]


def test_a_federations_books_still_agree(stored):
    member, lifetime = (
        membership_of(RunFolder(stored / "site")),
        Policy.read(stored / "policy.toml").lifetime,
    )
    reported = secure_dbfed.load(stored / "site").report["federation"]["lifetime"]
    assert lifetime.holds(member.lifetime_entry) and lifetime.balance() == pytest.approx(reported)
    assert Record.read(stored / "coordinator").result["run"] == member.run


def test_an_audit_of_the_first_format_is_counted_as_a_new_one_is(stored):
    verdicts = document("report", stored / "audited")["audit"]
    stated = json.loads((stored / "audited/audit.json").read_text())
    assert stated["format_version"] == 1 and len(verdicts) == len(stated["findings"])
    assert {finding["client"] for finding in verdicts} == {stated["client"]}
    assert {f["same_as"] for f in verdicts if f["view"] == "colluding"} == {"coordinator"}


def test_an_adaptation_keeps_its_features_and_its_warning(stored):
    run = secure_dbfed.load(stored / "adapted")
    assert run.features(stored / "new.csv")["specific"].shape == (40, 32)
    shown = words(succeeds("report", run.path).stdout)
    assert "No ε and no encryption covers this run" in shown and "feature rows" in shown
