"""A run is stopped in every phase, and tampered with, and must still keep to its ε."""

import json
import shutil
from collections import Counter

import pytest

from secure_dbfed import InputError, resume, train
from secure_dbfed.core import counts, guard, ledger
from secure_dbfed.federation.session import Session
from secure_dbfed.runs import kinds
from tests.folders import private
from tests.privacy.kit import PRIVATE, STEPS_PER_ROUND, ledgers_of, slow, two_clients


@pytest.fixture(autouse=True)
def exact_counts(monkeypatch):
    """The phases below count steps, whose number follows from the sites' noisy sizes."""
    monkeypatch.setattr(counts, "laplace", lambda exact, _: exact)


def interrupt(patch, owner, name, call, after=False):
    """Press Ctrl-C just before, or just after, a function's `call`-th call."""
    original, calls = getattr(owner, name), []

    def interrupting(*args, **kwargs):
        # Only the checkpoints of rounds count, since not every method has opening sums.
        if name == "save" and args[1] < 1:
            return original(*args, **kwargs)
        calls.append(name)
        if len(calls) == call and not after:
            raise KeyboardInterrupt
        result = original(*args, **kwargs)
        if len(calls) == call:
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, name, interrupting)


def stopped_run(path, *where, **settings):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, *where)
        train(PRIVATE | settings, out=path, **two_clients())
    return path


@pytest.fixture
def steps_taken(monkeypatch):
    """The gradients that really left each site's guard."""
    taken, gradients = Counter(), guard.PrivacyGuard.gradients

    def counted(self, *args):
        for gradient in gradients(self, *args):
            taken[self.ledger.client] += 1
            yield gradient

    monkeypatch.setattr(guard.PrivacyGuard, "gradients", counted)
    return taken


def assert_within_budget(report, steps_taken):
    for client in report["privacy"]["clients"]:
        charged = {one["what"]: one["count"] for one in client["releases"]}.get("dp-sgd", 0)
        assert steps_taken[client["name"]] <= charged <= 3 * STEPS_PER_ROUND
        assert client["epsilon"] <= PRIVATE["dp_epsilon"]


# Two clients take three steps each in every round.
PHASES = {
    "before-any-exchange": ((Session, "ask", 1), []),
    "before-a-charge": ((ledger.Ledger, "charge_training", 3), []),
    "just-after-a-charge": ((ledger.Ledger, "charge_training", 3, True), [2]),
    "between-steps": ((guard, "poisson_sample", 8), [2]),
    "between-clients": ((ledger.Ledger, "charge_training", 4), [2]),
    "before-the-checkpoint": ((Session, "save", 2), [2]),
    "after-the-checkpoint": ((Session, "save", 2, True), []),
    "first-round": ((guard, "poisson_sample", 2), [1]),
    "last-round": ((guard, "poisson_sample", 18), [3]),
    "before-the-report": ((kinds, "write_results", 1), []),
}


@pytest.mark.parametrize("method", ["fairfed", slow("dbfed"), slow("local")])
@pytest.mark.parametrize("phase", PHASES)
def test_an_interruption_forfeits_exactly_the_round_that_was_paid_for(
    tmp_path, steps_taken, method, phase
):
    where, forfeited = PHASES[phase]
    path = stopped_run(tmp_path / "run", *where, method=method)
    before = [one.charges() for one in ledgers_of(path)]
    report = resume(path, **two_clients()).report

    assert report["training"]["forfeited_rounds"] == forfeited
    assert any("budget stays spent" in one for one in report["warnings"]) == bool(forfeited)
    assert_within_budget(report, steps_taken)
    for earlier, now in zip(before, ledgers_of(path), strict=True):
        assert now.charges()[: len(earlier)] == earlier
        assert {*now.trained_rounds(), *forfeited} == {1, 2, 3}


@pytest.mark.parametrize(("method", "call"), [("dbfed", 1), ("fairfed", 1), ("fairfed", 6)])
def test_a_histogram_sent_before_an_interruption_is_not_drawn_again(tmp_path, method, call):
    path = stopped_run(tmp_path / "run", guard.PrivacyGuard, "histogram", call, True, method=method)
    sent = {charge for one in ledgers_of(path) for charge in one.charges()}
    resume(path, **two_clients())
    assert sent <= {charge for one in ledgers_of(path) for charge in one.charges()}
    for one in ledgers_of(path):
        assert max(Counter((c.what, c.round) for c in one.charges()).values()) == 1


def test_interrupting_every_round_never_buys_another(tmp_path, steps_taken):
    path = stopped_run(tmp_path / "run", Session, "save", 1)
    for _ in range(2):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, Session, "save", 1)
            resume(path, **two_clients())
    report = resume(path, **two_clients()).report
    assert report["training"]["forfeited_rounds"] == [1, 2, 3]
    assert report["privacy"]["epsilon"] >= 0.95 * PRIVATE["dp_epsilon"]
    assert_within_budget(report, steps_taken)


@pytest.fixture
def stopped(tmp_path):
    """Stopped after round 2, with `early` beside it: a copy from after round 1."""
    path = stopped_run(tmp_path / "run", Session, "save", 1, True)
    shutil.copytree(private(path), tmp_path / "early")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, Session, "save", 1, True)
        resume(path, **two_clients())
    return path


def assert_refused(path, message, config=None, **data):
    def ledger_files():
        return {file: file.read_bytes() for file in private(path).glob("ledger/*.json")}

    before = ledger_files()
    with pytest.raises(InputError, match=message):
        resume(path, config, **two_clients() | data)
    assert ledger_files() == before
    assert not (path / "report.json").exists()


def test_an_old_checkpoint_does_not_rewind_the_budget(stopped, tmp_path):
    shutil.copy(tmp_path / "early" / "checkpoint.safetensors", private(stopped))
    assert resume(stopped, **two_clients()).report["training"]["forfeited_rounds"] == [2]
    assert [one.trained_rounds() for one in ledgers_of(stopped)] == [[1, 2, 3]] * 2


def test_resuming_a_finished_run_spends_nothing(stopped, steps_taken):
    privacy = resume(stopped, **two_clients()).report["privacy"]
    steps_taken.clear()
    assert resume(stopped, **two_clients()).report["privacy"] == privacy
    (stopped / "report.json").unlink()
    assert resume(stopped, **two_clients()).report["privacy"] == privacy
    assert not steps_taken


def test_a_missing_ledger_refuses(stopped):
    (private(stopped) / "ledger" / "client-1.json").unlink()
    assert_refused(stopped, "Without its ledger")
    shutil.rmtree(private(stopped) / "ledger")
    assert_refused(stopped, "Without its ledger")


def test_a_rewound_ledger_refuses(stopped, tmp_path):
    shutil.copy(tmp_path / "early" / "ledger" / "client-1.json", private(stopped) / "ledger")
    assert_refused(stopped, "older than the checkpoint")


def test_a_damaged_ledger_refuses(stopped):
    file = private(stopped) / "ledger" / "client-1.json"
    file.write_text(file.read_text().replace('"round":2', '"round":7'))
    assert_refused(stopped, "changed or damaged")


def test_another_clients_ledger_refuses(stopped):
    shutil.copy(
        private(stopped) / "ledger" / "client-0.json", private(stopped) / "ledger" / "client-1.json"
    )
    assert_refused(stopped, "another plan")


def test_the_ledgers_of_a_run_with_other_noise_refuse(stopped, tmp_path):
    other = stopped_run(tmp_path / "other", Session, "save", 2, True, rounds=6)
    shutil.copytree(private(other) / "ledger", private(stopped) / "ledger", dirs_exist_ok=True)
    assert_refused(stopped, "another plan")


def test_a_changed_plan_refuses(stopped):
    privacy = {"dp_epsilon": 8, "dp_delta": 1e-3, "dp_clip_norm": 2}
    others = {"rounds": 4, "local_epochs": 2, "batch_size": 60, "method": "fedavg", "seed": 1}
    for name, value in (privacy | others).items():
        assert_refused(stopped, "--" + name.replace("_", "-"), {name: value})


def test_privacy_cannot_be_edited_out_of_the_config(stopped):
    file = stopped / "config.toml"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(line for line in lines if not line.startswith("dp_")))
    assert_refused(stopped, "--dp-epsilon")


def test_more_rounds_written_into_every_setting_are_still_not_granted(stopped):
    config, manifest = stopped / "config.toml", private(stopped) / "run.json"
    config.write_text(config.read_text().replace("rounds = 3", "rounds = 5"))
    content = json.loads(manifest.read_text())
    content["settings"]["rounds"] = 5
    manifest.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"used up|another plan"):
        resume(stopped, **two_clients())
    assert all(len(one.trained_rounds()) <= 3 for one in ledgers_of(stopped))


def test_one_changed_input_label_or_group_refuses(stopped):
    for part in range(3):
        data = two_clients()["data"]
        data[1][part][17] = 1 - data[1][part][17]
        assert_refused(stopped, "has changed", data=data)


def test_one_row_less_refuses(stopped):
    first, second = two_clients()["data"]
    assert_refused(stopped, "has changed", data=[first, tuple(part[1:] for part in second)])
