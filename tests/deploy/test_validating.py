"""`serve --validate`, `--test-site` and `--test-after`."""

import base64
import json
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.deploy.messages import Message, Validated
from secure_dbfed.deploy.record import Record, offer_of
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.fairness.drift import Counts
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.store.arrays import read_arrays, write_arrays
from tests.deploy.parties import (
    FIVE,
    SITES,
    Attempt,
    change,
    offer_in,
    set_policy,
    settings_at,
    write_sites,
)
from tests.report.pages import Page
from tests.samples import patients

pytestmark = pytest.mark.slow

FOUR = FIVE[:4]
PRIVATE = {"dp_epsilon": 8, "encrypt": True}
TRAINING = PRIVATE | {"rounds": 4, "model": "additive", "fair": "demographic-parity"}


def line(folder, out, sites=SITES, cut=None, everywhere=None, **changed_at):
    each = {site: {"test": None} | (everywhere or {}) | changed_at.get(site, {}) for site in sites}
    return Attempt({site: settings_at(folder, site, out, **each[site]) for site in sites}, cut)


def validation(folder, run="hub", sites=SITES, **settings):
    return offer_of((settings or PRIVATE) | {"job": "validate"}, sites, (), folder / run)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def with_two_faults(rows):
    return rows.assign(outcome=rows.outcome.map({"yes": "no", "no": "yes"}), dose=rows.dose / 5)


def warnings_at(attempt, site):
    return " ".join(event.text for event in attempt.told[site] if event.kind == "warning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """North, south and west have trained, and east has not."""
    folder = write_sites(tmp_path_factory.mktemp("trained"), (1500, 1500, 1500, 1500))
    offer = offer_in(folder, TRAINING)
    Record(offer=offer, result=line(folder, "run").run(offer)).write(folder / "hub")
    return folder


@pytest.fixture
def folder(trained):
    """A run knows its files by their paths, so the tests share one folder and restore it."""
    kept = {path: path.read_bytes() for path in trained.iterdir() if path.is_file()}
    yield trained
    for path in trained.glob("checked*"):
        shutil.rmtree(path)
    for path, content in kept.items():
        path.write_bytes(content)


def test_a_new_site_gets_the_model_encrypted_and_is_told_of_its_faults(folder):
    change(folder, "east", with_two_faults)
    set_policy(folder, "east", lifetime_epsilon=30, ledger="east-ledger.json")
    attempt = line(folder, "checked", FOUR)
    assert attempt.run(validation(folder, sites=FOUR))["metrics"] is None
    north, east = (report_in(folder / f"checked-{site}") for site in ("north", "east"))
    assert east["tested_on"]["rows_are"] == dict.fromkeys(SITES, "held-out") | {"east": "outside"}
    assert north["sites"][0]["test_rows"] == pytest.approx(300, abs=70)
    assert north["scores"] == east["scores"] and east["fair_target"]["verdict"]
    assert east["sites"][0]["auc"] < 0.3 and north["sites"][0]["auc"] > 0.8
    assert east["tested_on"]["drift_by_site"] == {"east": ["dose"]}
    assert north["tested_on"]["drift_by_site"] == {}
    assert "worse than chance" in warnings_at(attempt, "east")
    assert "worse than chance" not in warnings_at(attempt, "north")
    assert east["card"] == {"model_sha256": report_in(folder / "run-north")["card"]["model_sha256"]}
    assert east["privacy"]["epsilon"] <= 8 and east["federation"]["lifetime"]["runs"] == 1
    assert "Only partly external" in Page(folder / "checked-east/report.html").text
    model = base64.b64encode((folder / "run-north/model.safetensors").read_bytes())[:200]
    assert not any(model in reply.body + reply.head.encode() for reply in attempt.replies)


def test_exact_sums_over_the_held_out_rows_give_the_sites_own_figures(folder):
    line(folder, "checked").run(validation(folder, "run-north", encrypt=True))
    rows = pd.concat(pd.read_csv(folder / f"run-{site}.private/predictions.csv") for site in SITES)
    report = report_in(folder / "checked-south")
    assert report["data"]["test_rows"] == len(rows)
    assert report["accuracy"] == pytest.approx((rows.label == rows.prediction).mean())
    assert not any(one["shift"] > 0.1 for one in report["tested_on"]["drift"])
    assert "Not external" in Page(folder / "checked-south/report.html").text


def test_an_interrupted_validation_with_shared_noise_pays_once(folder):
    def at_the_scores(site, request):
        return site == "west" and getattr(request, "exchange", "") == "evaluation-scores"

    for site in SITES:
        rules = {"allow_shared_noise": True, "colluding_sites": 1, "ledger": f"{site}-shared.json"}
        set_policy(folder, site, lifetime_epsilon=30, **rules)
    offer = validation(folder, **PRIVATE, noise="shared")
    with pytest.raises(SecureDbfedError, match="gone"):
        line(folder, "checked", cut=at_the_scores).run(offer)
    line(folder, "checked").run(offer)
    report = report_in(folder / "checked-north")
    assert report["federation"]["lifetime"]["runs"] == 1 and report["scores"]["auc"] > 0.8


def test_training_rows_are_never_passed_off_as_new_ones(folder):
    offer, rows = validation(folder), pd.read_csv(folder / "north.csv")
    pd.concat([rows, patients(1500, 7)]).to_csv(longer := folder / "longer.csv", index=False)
    attempt = line(folder, "checked", north={"data": longer})
    with pytest.raises(SecureDbfedError, match="'north' stopped"):
        attempt.run(offer)
    assert "holds rows that the model was trained on" in attempt.failure_at("north")
    # Rows that are not measured count too, so no choice of classes makes one person decide.
    pd.concat([rows.assign(outcome=None), patients(1500, 7)]).to_csv(longer, index=False)
    with pytest.raises(SecureDbfedError, match="'north' stopped"):
        line(folder, "checked", north={"data": longer}).run(offer)
    shutil.copy(longer, folder / "north.csv")
    with pytest.raises(SecureDbfedError, match="'north' stopped"):
        (attempt := line(folder, "checked")).run(offer)
    assert "has changed since" in attempt.failure_at("north")

    patients(500, 8).to_csv(new := folder / "new.csv", index=False)
    attempt = line(folder, "checked", north={"data": new})
    forgetful = attempt.site_settings["west"].model_copy(update={"notes": folder / "east-notes"})
    forgetful.notes.mkdir(exist_ok=True)
    forgetful.pinned_run.unlink(missing_ok=True)
    (attempt := Attempt(attempt.site_settings | {"west": forgetful})).run(offer)
    assert "The training file has changed" in warnings_at(attempt, "north")
    report = report_in(folder / "checked-south")
    assert list(report["tested_on"]["rows_are"].values()) == ["new", "held-out", "unchecked"]
    assert "tested-on-training-rows" in [one["code"] for one in report["notices"]]


def test_the_policy_holds_and_no_model_travels_in_the_clear(folder):
    with pytest.raises(InputError, match="That takes --encrypt"):
        line(folder, "checked", FOUR).run(validation(folder, sites=FOUR, dp_epsilon=8))
    for rules, told in ({"models": ["mlp"]}, "the models 'mlp'"), ({"max_epsilon": 1}, "ε=1"):
        set_policy(folder, "south", **rules)
        with pytest.raises(InputError, match=f"'south' refused.*{told}"):
            line(folder, "checked").run(validation(folder))


def doubled_curves(spec):
    calibration = spec.calibration.model_copy(update={"curves": spec.calibration.curves * 3})
    return {"calibration": calibration}


CRAFTED = {
    "code": lambda spec: {"network": "timm/resnet50"},
    "a vast network": lambda spec: {"slices": 10**9},
    "other columns": lambda spec: {"encoding_digest": "0"},
    "a third class": doubled_curves,
    "a rule for one group": lambda spec: {
        "rule": spec.rule.model_copy(update={"shifts": ((0.0, 1.0),)})
    },
}


@pytest.mark.parametrize("fault", [*CRAFTED, "weights", "profile", "bytes"])
def test_a_crafted_model_is_refused_before_anything_is_counted(folder, tmp_path, fault):
    offer = validation(folder, "run-north")
    arrays, spec = read_arrays(folder / "run-north/model.safetensors", ModelSpec)
    arrays = {
        name: own * np.float32(np.nan if fault == "weights" else 1) for name, own in arrays.items()
    }
    changes = CRAFTED[fault](spec) if fault in CRAFTED else {}
    write_arrays(path := tmp_path / "model", arrays, spec.model_copy(update=changes))
    content = path.read_bytes()[: 100 if fault == "bytes" else None]
    parcel = offer.validates.model.model_copy(update={"file": base64.b64encode(content).decode()})
    if fault == "profile":
        parcel.profile.columns["age"] = Counts(counts=[1], variances=[1])
    offer = offer.model_copy(update={"validates": Validated(model=parcel)})
    reply = line(folder, "checked").participants["north"].answer(Message.of(offer)).content()
    assert reply.by_choice and "model" in reply.reason
    assert not (folder / f"north-notes/.count-{offer.run}.json").exists()


@pytest.mark.parametrize(
    "privacy",
    [PRIVATE, PRIVATE | {"model": "mlp"}, PRIVATE | {"noise": "shared"}, {"encrypt": True}],
    ids=["additive", "network", "shared", "exact"],
)
def test_a_site_that_is_left_out_trains_nothing_and_is_tested_on(tmp_path, privacy):
    change(write_sites(tmp_path, (1500, 1500, 1500)), "west", with_two_faults)
    for site in SITES:
        set_policy(tmp_path, site, allow_shared_noise=True, colluding_sites=1)
    offer = offer_in(tmp_path, privacy | {"test_site": "west"})
    attempt = line(tmp_path, "run")
    Record(offer=offer, result=attempt.run(offer)).write(tmp_path / "hub")
    for site in SITES:
        report = report_in(tmp_path / f"run-{site}")
        assert report["scores"]["auc"] < 0.25
        assert [one["name"] for one in report["data"]["clients"]] == ["north", "south"]
        assert report["data"]["training_rows"] == pytest.approx(3000, abs=80)
        assert report["data"]["test_rows"] == pytest.approx(1500, abs=40)
        assert [one["column"] for one in report["tested_on"]["drift"] if one["drifted"]] == ["dose"]
        assert ("worse than chance" in warnings_at(attempt, site)) == (site == "west")
        assert "alone in their sum" in Page(tmp_path / f"run-{site}/report.html").text
    line(tmp_path, "checked").run(validation(tmp_path, **privacy))
    checked = report_in(tmp_path / "checked-north")
    assert checked["tested_on"]["rows_are"] == {"north": "none", "south": "none", "west": "outside"}
    assert checked["scores"]["auc"] < 0.25


def test_a_site_of_people_can_be_left_out(tmp_path):
    write_sites(tmp_path)
    for site in SITES:
        change(tmp_path, site, lambda rows: rows.assign(patient=rows.index // 2 + 5000))
    offer = offer_in(tmp_path, {"dp_epsilon": 8, "rounds": 2, "test_site": "west"})
    line(tmp_path, "run", everywhere={"person": "patient"}).run(offer)
    assert report_in(tmp_path / "run-west")["data"]["person"] == "patient"


def test_a_policy_counts_only_the_sites_with_rows_in_a_sum(tmp_path):
    offer = offer_in(write_sites(tmp_path), {"test_site": "west", "encrypt": True})
    for site, rules in ("north", {"fewest_sites": 3}), ("west", {"require_encryption": True}):
        set_policy(tmp_path, site, **rules)
        reply = line(tmp_path, "run").participants[site].answer(Message.of(offer)).content()
        assert "policy" in reply.reason


def test_sites_consent_to_later_rows_by_naming_the_same_value(tmp_path):
    write_sites(tmp_path, (900, 900, 900))
    for site, last in zip(SITES, (2022, 2022, 2021), strict=True):
        change(tmp_path, site, lambda rows, last=last: rows.assign(year=last - rows.index % 3))
    stated = {"test_after": "year=2021"}
    offer = offer_in(tmp_path, PRIVATE | stated | {"rounds": 4})
    for own in ({}, {"test_after": "year=2020"}):
        with pytest.raises(InputError, match="only with the --test-after"):
            line(tmp_path, "run", everywhere=own).run(offer)
    line(tmp_path, "run", everywhere=stated).run(offer)
    report = report_in(tmp_path / "run-west")
    assert report["data"]["test_rows"] == pytest.approx(600, abs=50)
    assert report["tested_on"]["after"] == "2021" and report["tested_on"]["drift"]


def test_real_processes_go_from_three_files_and_no_schema_to_a_validated_model(tmp_path):
    pytest.importorskip("nvflare")
    from tests.deploy.processes import Deployment

    folder = write_sites(tmp_path, (1500, 900, 1200))
    (folder / "schema.toml").unlink()
    for site in SITES:
        (folder / f"{site}-policy.toml").write_text(
            f'lifetime_epsilon = 12\nledger = "{site}.json"'
        )
    roles = "--target", "outcome", "--sensitive", "sex"
    training = "--schema", "described/schema.toml", "--site", "north", "--site", "south"
    with closing(Deployment(folder)) as deployment:
        for out, sites, options in (
            ("described", SITES, ("--describe", *roles)),
            ("run", SITES[:2], (*training, "--fair", "demographic-parity")),
            ("checked", SITES, ("--validate", "run")),
        ):
            hub = deployment.serve(*options, "--dp-epsilon", 3, "--encrypt", "--out", out, out=None)
            joined = [deployment.join(site, out=out, test=False, schema=False) for site in sites]
            for party in (hub, *joined):
                party.ends_with(0)
                # The noise decides which warnings there are. A whole report has over 1,500 words.
                assert len((party.stdout + party.stderr).split()) < 600
            assert f"Open {folder / f'{out}-north/report.html'}" in joined[0].stderr
            assert "Privacy: ε" in joined[0].stdout
            assert sum("Round " in line for line in joined[0].stderr.splitlines()) == (out == "run")
    assert "Cohort table" in (folder / "described/report.html").read_text()
    assert "Validation: Only partly external" in joined[2].stdout and "Drift: " in joined[2].stdout
    report = report_in(folder / "checked-west")
    assert list(report["tested_on"]["rows_are"].values()) == ["held-out", "held-out", "outside"]
    assert report["sites"][0]["auc"] > 0.75 and report["fair_target"]["verdict"]
    model = secure_dbfed.load(folder / "run-north").report["card"]["model_sha256"]
    assert report["card"]["model_sha256"] == model and report["federation"]["lifetime"]["runs"] == 2
