"""The two guides run as printed."""

import json
import shlex
import shutil
from contextlib import ExitStack, chdir

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from tests.deploy.parties import SITES
from tests.manual import blocks, command, follow, manual
from tests.samples import patients

pytestmark = pytest.mark.slow


def applications(rows, seed):
    generator = np.random.default_rng(seed)
    who = generator.integers(rows * 2, size=rows)
    is_woman = who % 2 == 0
    income = (generator.lognormal(4.2, 0.5, rows) * np.where(is_woman, 0.7, 1)).round()
    debt = generator.normal(38, 10, rows).round()
    merit = 2 * np.log(income / 60) - (debt - 38) / 8
    days = pd.to_timedelta(generator.integers(730, size=rows), unit="D")
    return pd.DataFrame(
        {
            "customer": [f"c{seed}{number}" for number in who],
            "applied": (pd.Timestamp("2024-01-01") + days).strftime("%Y-%m-%d"),
            "income": income,
            "debt": debt,
            "housing": generator.choice(["rent", "own", "other"], rows),
            "sex": np.where(is_woman, "F", "M"),
            "approved": np.where(generator.logistic(size=rows) < merit, "yes", "no"),
        }
    )


def test_a_lender_goes_from_files_to_reasons_and_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    applications(9000, 1).to_csv("east.csv", index=False)
    applications(6000, 2).to_csv("west.csv", index=False)
    (new := applications(500, 3).drop(columns=["approved", "sex"])).to_csv("new.csv", index=False)
    names = follow(manual("guide-lender.md"))

    written, run = pd.read_csv("decisions.csv").fillna(""), secure_dbfed.load("model")
    assert list(written["customer"]) == list(new["customer"])
    assert list(names["decisions"]) == list(written["prediction"])
    assert names["reasons"].tolist() == written[["reason:1", "reason:2"]].to_numpy().tolist()
    assert written["reason:1"].isin(["income", "debt"]).mean() > 0.9
    richer = run.predict_proba(new.assign(income=new["income"] * 1.1))[:, 1]
    assert (richer >= written["score:yes"] - 1e-4).all()
    assert run.report["tested_on"]["kind"] == "later" and run.report["scores"]["auc"] > 0.75
    assert run.report["fairness"]["demographic_parity_ratio"] < 0.9
    assert [one["column"] for one in run.report["proxies"]] == ["income"]
    entries = json.loads((tmp_path / "budget.json").read_text())["entries"]
    assert sum(one["cost"] > 0 for one in entries) == 2  # the schema is not paid for again


def test_three_hospitals_go_from_files_to_a_validated_model(tmp_path):
    """Each party has a folder of its own, and only kits and public keys are copied."""
    pytest.importorskip("nvflare")
    from tests.deploy.processes import Party, free_port

    page, hub = manual("guide-hospitals.md"), tmp_path / "hub"
    provision, keygen, roster, *steps = (block.splitlines() for block in blocks("sh", page))
    hub.mkdir()
    with chdir(hub):
        command(f"{provision[0].replace('hub.example.org', '127.0.0.1')} --port {free_port()}")
    for seed, (site, rows) in enumerate(zip(SITES, (2500, 1800, 2000), strict=True)):
        shutil.move(hub / "kits" / site, tmp_path / site / site)
        with chdir(home := tmp_path / site):
            patients(rows, seed).to_csv("patients.csv", index=False)
            patients(600, seed + 10).to_csv("recent.csv", index=False)
            (home / "policy.toml").write_text(*blocks("toml", page))
            command(keygen[0].replace("north", site))
    for site in SITES:
        for other in {*SITES} - {site}:
            shutil.copy(tmp_path / other / f"{other}.public", tmp_path / site)
        with chdir(tmp_path / site):
            command(*roster)

    for first, *join in steps:
        lines = {"hub": first} | {s: line.replace("north", s) for s in SITES for line in join}
        with ExitStack() as exits:
            parties = []
            for name, line in lines.items():
                parties.append(Party(tmp_path / name, name, shlex.split(line)[1:]))
                exits.callback(parties[-1].kill)
            for party in parties:
                party.ends_with(0)

    assert (hub / "plan/report.html").exists() and not list(hub.rglob("*.safetensors"))
    assert "Cohort table" in (hub / "described/report.html").read_text()
    report = json.loads((tmp_path / "west/validated/report.json").read_text())
    assert set(report["tested_on"]["rows_are"].values()) == {"new"}
    assert report["scores"]["auc"] > 0.75 and report["tested_on"]["drift"]
    trained = secure_dbfed.load(tmp_path / "north/trained").report
    assert report["card"]["model_sha256"] == trained["card"]["model_sha256"]
