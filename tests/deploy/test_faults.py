"""One site's full disk or damaged files cost nobody any budget, and all are told the truth."""

import shlex

import pytest

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.deploy.coordinator import SilenceError
from secure_dbfed.deploy.events import Event, EventFile
from tests.cli.calling import refusal, succeeds
from tests.deploy.parties import PRIVATE, SITES, attempt, offer_in
from tests.deploy.test_recovery import before, break_off, charges
from tests.disks import Disk, file_size_limit
from tests.folders import file_of
from tests.runs.small_runs import contents

SUMMED = PRIVATE | {"local_epochs": None, "local_steps": 1, "rounds": 90}  # in blocks of three


@pytest.fixture
def disk(sites, monkeypatch):
    return Disk(sites / "run-west.private", monkeypatch)


@pytest.mark.parametrize("settings", [PRIVATE, SUMMED], ids=["rounds", "blocks"])
@pytest.mark.slow
def test_no_site_pays_while_one_has_a_full_disk(sites, disk, settings):
    def fill_as_west_saves(site, request):
        if before("west", "update", 3 if settings is SUMMED else 1, "receive")(site, request):
            disk.capacity = disk.used() - disk.held() // 3  # enough for this round alone

    offer = offer_in(sites, settings)
    with pytest.raises(SecureDbfedError, match="'west' stopped: It cannot write to its disk"):
        attempt(sites, cut=fill_as_west_saves).run(offer)
    spent = charges(sites)
    disk.fill()
    for _ in range(3):
        line = attempt(sites)
        with pytest.raises(SecureDbfedError, match="'west' stopped"):
            line.run(offer)
    assert charges(sites) == spent
    assert "run-west.private/checkpoint.safetensors: No space left" in line.failure_at("west")
    assert "'west' stopped: It cannot write" in line.told["north"][-1].text
    assert not any(str(sites) in reply.head for reply in line.replies)
    disk.free()
    assert attempt(sites).run(offer)["forfeited_rounds"] == []


@pytest.mark.parametrize("capacity", [0, 1500, 5000, 20_000])
def test_a_site_whose_start_failed_joins_again(sites, disk, capacity):
    offer, disk.capacity = offer_in(sites, PRIVATE), capacity
    with pytest.raises(SecureDbfedError, match="'west' stopped: It cannot write"):
        attempt(sites).run(offer)
    assert not any(charges(sites))
    disk.free()
    assert attempt(sites).run(offer)["forfeited_rounds"] == []


@pytest.mark.parametrize(
    ("settings", "round_", "finished", "lost"),
    [(PRIVATE, 2, [1], [2]), (SUMMED, 5, [3], [4, 5, 6]), (SUMMED, 6, [3], [4, 5, 6])],
)
@pytest.mark.slow
def test_no_party_calls_a_round_finished_that_is_then_lost(sites, settings, round_, finished, lost):
    offer, line = offer_in(sites, settings), attempt(sites)
    line.cut = before("west", "update", round_, "receive")
    with pytest.raises(SilenceError):
        line.run(offer)
    again = attempt(sites)
    assert again.run(offer)["forfeited_rounds"] == lost
    for party in (*SITES, "coordinator"):
        first, later = (
            [e.round for e in one.told[party] if e.kind == "round" and e.round]
            for one in (line, again)
        )
        assert first == finished and later[-1] == settings["rounds"]


def test_a_full_disk_loses_no_event_and_raises_nothing(tmp_path):
    events = EventFile(tmp_path / "events")
    with file_size_limit(10):
        events.tell(Event(kind="note", text="cut short"))
    events.tell(Event(kind="failed"))
    assert [event.kind for event in events.news()] == ["failed"]


def test_a_site_rebuilds_its_results_alone(sites):
    settings = PRIVATE | {"fair": "demographic-parity", "encrypt": True}
    attempt(sites).run(offer_in(sites, settings))
    folder = sites / "run-south"
    whole = contents(folder)
    names = ["report.json", "report.html", "predictions.csv", "model.safetensors"]
    for lost in (*([name] for name in names[1:]), names):
        for name in lost:
            file_of(folder, name).unlink()
        if lost == names:
            succeeds(*shlex.split(refusal("report", folder).partition("with: secure-dbfed ")[2]))
        else:
            secure_dbfed.resume(folder)
        assert contents(folder) == whole

    file_of(folder, "checksums.json").unlink()  # as an earlier release left it
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="Copy it from another site"):
        secure_dbfed.resume(folder)
    (folder / "model.safetensors").write_bytes((sites / "run-west/model.safetensors").read_bytes())
    file_of(folder, "predictions.csv").unlink()
    secure_dbfed.resume(folder)
    assert contents(folder) == whole


def test_an_unfinished_site_does_not_go_on_alone(sites):
    break_off(sites, offer_in(sites, PRIVATE), before("west", "evaluation", 4, "send"))
    with pytest.raises(InputError, match="cannot go on alone"):
        secure_dbfed.resume(sites / "run-north")
