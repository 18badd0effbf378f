import json
import re
import shutil

import pytest

import secure_dbfed
from secure_dbfed.attacks.reconstruction import attack
from secure_dbfed.report.audit.findings import counted
from secure_dbfed.report.audit.summary import read_graded, severities
from tests.attacks.audited import pick, small_run, verdicts
from tests.cli.calling import call, document, refusal, succeeds, training, words
from tests.runs.small_runs import QUICK, contents
from tests.samples import patients, triple

HOSTILE = "<script>[red]east"
FIELDS = {"attack", "view", "scenario", "score", "null_score", "control_score", "verdict"}
FIELDS |= {"client", "same_as"}


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """A run without DP, its files before the audit, and the audit's output."""
    folder = tmp_path_factory.mktemp("audited")
    rows = patients().replace({"east": HOSTILE, "Female": HOSTILE})
    succeeds(*training(folder, rows), "--rounds", 1, "--out", folder / "run")
    before = contents(folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(attack.DEFAULT_ITERATIONS, attack.Rows, 150)
        return folder / "run", before, succeeds("attack", folder / "run", "--batch-size", 2)


def test_the_findings_have_the_promised_shape(audited):
    audit = json.loads((audited[0] / "audit.json").read_text())
    assert audit["format_version"] == 3 and audit["batch_size"] == 2
    assert all(finding.keys() >= FIELDS for finding in audit["findings"])
    for name in ("group-inference", "reconstruction"):
        assert {(f["view"], f["scenario"]) for f in pick(audit, attack=name)} == {
            (view, scenario)
            for view in ("coordinator", "participant", "colluding")
            for scenario in ("as-trained", "single-batch")
        }
    assert verdicts(audit, scenario="single-batch") == {"leak"}
    assert pick(audit, attack="canary")[0]["epsilon_lower_bound"] > 1
    assert len(pick(audit, attack="membership", scenario="as-trained")[0]["groups"]) == 2
    assert 0.002 < sum(finding.get("level", 0) for finding in counted(audit["findings"])) <= 0.01


def test_every_site_is_attacked_and_the_most_exposed_is_named(audited):
    audit = json.loads((audited[0] / "audit.json").read_text())
    found = pick(audit, attack="membership-over-rounds", view="coordinator")
    assert (
        sorted(f["client"] for f in found) == sorted(audit["clients"]) == ["client-0", "client-1"]
    )
    assert audit["client"] == found[0]["client"] and found[0]["verdict"] == "leak"
    assert found[0]["score"] >= found[1]["score"]
    assert audit["clients_in_depth"] == [audit["client"]]


def test_a_finding_is_counted_once_and_one_that_cannot_apply_not_at_all(audited):
    audit = json.loads((audited[0] / "audit.json").read_text())
    # Of two sites in clear, the other site and the colluders see what the coordinator sees.
    assert {f["view"] for f in counted(pick(audit, attack="reconstruction"))} == {"coordinator"}
    assert verdicts(audit, attack="canary") == {"not-applicable"}
    page = (audited[0] / "report.html").read_text("utf-8")
    stated = {entry["what"]: entry["severity"] for entry in audit["summary"]}
    assert severities(read_graded(audited[0] / "audit.json")) == stated
    assert "at least one is serious" in page


def test_the_summary_comes_first_and_names_a_remedy(audited):
    summary = json.loads((audited[0] / "audit.json").read_text())["summary"]
    assert all(entry.keys() >= {"what", "who", "severity", "remedy"} for entry in summary)
    assert summary[0]["severity"] == "high" and "--dp-epsilon" in summary[0]["remedy"]
    # Of two sites, each reads the other's update in the sum, which encryption cannot prevent.
    (members,) = (entry for entry in summary if "known person is in" in entry["what"])
    assert "any other site" in members["who"] and "not from the other sites" in members["remedy"]
    shown = words(audited[2].stdout)
    assert (
        shown.index("Summary") < shown.index(words(summary[0]["remedy"])) < shown.index("Details")
    )


def test_the_terminal_lists_each_finding_and_each_reason_once(audited):
    findings = json.loads((audited[0] / "audit.json").read_text())["findings"]
    shown = words(audited[2].stdout)
    rows = re.findall(r"(coordinator|participant|colluding|All rows) (no leak|leak|inconc)", shown)
    assert len(rows) == len(counted(findings)) and f"{len(rows)} findings:" in shown
    assert {shown.count(words(f["reason"]) + " (") for f in findings if f["reason"]} == {1}


def test_the_page_to_share_has_the_summary_and_no_record_or_group(audited):
    page = (audited[0] / "audit-shareable.html").read_text("utf-8")
    assert "it is serious" in page and "--encrypt" in page
    assert not re.search(r'dose|\beast|Male|class="original"|data:image', page)


def test_the_audit_adds_three_files_and_changes_only_the_page(audited):
    run, before, _ = audited
    after = contents(run)
    assert after.keys() - before.keys() == {"audit.json", "audit.html", "audit-shareable.html"}
    changed = {name for name in before if after[name] != before[name]}
    assert changed == {"report.html", "checksums.json"}  # which holds that of the page
    assert b"Leakage audit" in after["report.html"]
    assert all(name in after["README.txt"].decode() for name in after.keys() - {"README.txt"})


def test_the_terminal_shows_verdicts_progress_and_no_proof(audited):
    result = audited[2]
    assert "single-batch 1 coordinator leak" in words(result.stdout)
    assert "no proof of privacy" in words(result.stdout) and HOSTILE in result.stdout
    assert "Auditing" in result.stderr and "real records" in result.stderr


def test_the_page_is_escaped_self_contained_and_says_what_it_holds(audited):
    page = (audited[0] / "audit.html").read_text(encoding="utf-8")
    assert "holds real records" in page and ">dose<" in page
    assert "<script" not in page and "&lt;script&gt;[red]east" in page
    assert not re.search(r"(src|href)=\"(?!data:)|url\(|@import", page)


def test_report_shows_the_verdicts_without_the_scores(audited, tmp_path):
    run = audited[0]
    assert "Reconstruction, single-batch leak leak leak" in words(succeeds("report", run).stdout)
    shown = document("report", run)["audit"]
    assert shown[0].keys() == {
        "attack",
        "view",
        "scenario",
        "round",
        "verdict",
        "client",
        "same_as",
    }

    other = shutil.copytree(run, tmp_path / "other", ignore=shutil.ignore_patterns("audit.*"))
    assert "audit" not in document("report", other)
    assert "Trap weights leak not tested" in words(succeeds("report", run, other).stdout)
    (other / "audit.json").write_text('{"format_version": 1, "findings": [{"verdict": "safe"}]}')
    assert "attack` again" in refusal("report", other)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-size", 100_000], "rows of client-"),
        (["--batch-size", 0], "from 1 up"),
        (["--time-budget", -1], "from 0 up"),
        (["--client", "client-9"], "There is no site"),
    ],
)
def test_a_wrong_option_is_refused(audited, arguments, message):
    assert message in refusal("attack", audited[0], *arguments)


def test_out_is_never_overwritten(audited):
    assert "never overwritten" in refusal("attack", audited[0], "--out", audited[0])


def test_a_run_whose_data_changed_or_moved_is_refused(tmp_path):
    run = small_run(tmp_path, rounds=1).path
    patients(seed=1).to_csv(tmp_path / "patients.csv", index=False)
    assert "has changed" in refusal("attack", run)
    (tmp_path / "patients.csv").unlink()
    assert re.search("needs the rows.*patients.csv", refusal("attack", run))
    assert not (run / "audit.json").exists()


@pytest.mark.parametrize("name", ["round-first.safetensors", "model.safetensors", "report.json"])
def test_a_damaged_or_unfinished_run_is_refused(audited, tmp_path, name):
    run = shutil.copytree(audited[0], tmp_path / "copy")
    (run / name).unlink()
    assert name in refusal("attack", run)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    assert "not a run folder" in refusal("attack", tmp_path)


def test_a_run_on_data_from_python_says_so(tmp_path):
    secure_dbfed.train(QUICK, data=triple(), out=tmp_path)
    assert "Pass the same data=" in refusal("attack", tmp_path)


def test_a_local_run_has_a_model_to_attack_and_no_updates(tmp_path):
    run = small_run(tmp_path, method="local").path
    audit = document("attack", run, "--out", tmp_path / "audit")
    assert audit == json.loads((tmp_path / "audit" / "audit.json").read_text())
    assert not (run / "audit.json").exists()
    assert {f["reason"] for f in pick(audit, attack="reconstruction")} == {
        "A local or pooled run sends no update."
    }
    models = pick(audit, attack="membership", scenario="as-trained")
    sites = json.loads((run / "report.json").read_text())["data"]["clients"]
    assert {f["client"]: f["members"] for f in models} == {s["name"]: s["rows"] for s in sites}


@pytest.mark.slow
def test_without_a_run_it_audits_a_quick_one_on_adult(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = call("attack", "--json")
    audit = json.loads(result.stdout)
    assert len(list(tmp_path.glob("runs/*.private/audit.html"))) == 1
    (rows,) = pick(
        audit, attack="reconstruction", scenario="single-batch", round=1, view="colluding"
    )
    assert rows["control_score"] >= 0.85 and rows["score"] < rows["null_score"] + 0.1
    assert len(pick(audit, attack="reconstruction", scenario="as-trained")) == 6
    assert verdicts(audit, attack="group-counts") == {"leak"}
    assert verdicts(audit, attack="pipeline") == {"no-leak-found"}
    (canary,) = pick(audit, attack="canary")
    assert canary["epsilon_lower_bound"] < audit["epsilon"] <= 8 < canary["control_score"]
