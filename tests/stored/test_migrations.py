"""Earlier forms become today's as they are read, and their damage is still noticed."""

import json

import pytest
import tomli_w

from secure_dbfed import InputError, TrainConfig
from secure_dbfed.config.stated import settings_of
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.deploy.record import Record
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.model import StoredModel
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan
from tests.stored.version_2 import unpacked

SWITCHES = [{"rounds": 7}, {"batch_size": 7}, {"lr": 0.5}, {"optimizer": "sgd"}]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def trainings_of_an_earlier_sweep(folder, **settings):
    shared = {"format_version": 1, "method": ["fedavg"], "dp_epsilon": ["none"], "seed": [0]}
    manifest = {"format_version": 2, "settings": shared | settings, "data_fingerprint": ""}
    (folder / "sweep.json").write_text(json.dumps(manifest))
    plan = SweepPlan(SweepFolder(folder).read_manifest().settings)
    assert SweepPlan(plan.settings()).trainings == plan.trainings
    return [training.config for training in plan.trainings]


@pytest.mark.parametrize("named", SWITCHES, ids=str)
def test_what_began_with_local_training_goes_on_with_it(tmp_path, stored, named):
    (config,) = trainings_of_an_earlier_sweep(tmp_path, **named)
    assert config.local_epochs == 1

    earlier = {"format_version": 1, "method": "dbfed", "encrypt": True, "key": "a.key"} | named
    (tmp_path / "config.toml").write_text(tomli_w.dumps(earlier))
    assert TrainConfig(**settings_of(tmp_path / "config.toml")).local_epochs == 1

    coordinator = stored / "federation/coordinator"
    assert "local_epochs" not in Record.read(coordinator).offer.settings
    edit(coordinator / "coordinator.json", lambda record: record["offer"]["settings"].update(named))
    assert Record.read(coordinator).offer.settings["local_epochs"] == 1


@pytest.mark.parametrize("named", [{}, {"rounds": 7, "local_steps": 1}, {"optimizer": "adam"}])
def test_what_began_with_summed_steps_goes_on_with_them(tmp_path, named):
    (config,) = trainings_of_an_earlier_sweep(tmp_path, **named)
    assert config.local_epochs is None


def test_an_earlier_sweep_of_optimizers_keeps_the_schedule_of_each(tmp_path):
    configs = trainings_of_an_earlier_sweep(tmp_path, optimizer=["adam", "sgd"])
    assert [config.local_epochs for config in configs] == [None, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda book: book["charges"].pop(),
        lambda book: book["plan"].update(epsilon=9.0),
        lambda book: book.pop("checksum"),
        lambda book: book.update(charges=7),
        lambda book: book.update(format_version=3),
    ],
)
def test_damage_to_an_earlier_ledger_is_refused(tmp_path, stored, damage):
    second = unpacked("interrupted", tmp_path / "2") / "shared-noise"
    for path in (run / "ledger/client-0.json" for run in (stored / "audited", second)):
        assert Ledger(path).charges()
        edit(path, damage)
        with pytest.raises(InputError, match="changed or damaged"):
            Ledger(path)


def test_damage_to_an_earlier_lifetime_ledger_is_refused(stored):
    ledger = LifetimeLedger(stored / "lifetime-ledger.json", 20, 1e-5)
    assert ledger.balance()["runs"]
    edit(ledger.path, lambda book: book["entries"][0].update(cost=0.0))
    with pytest.raises(InputError, match="changed or damaged"):
        ledger.balance()


def test_only_a_first_description_says_that_its_run_counts_groups_alone(tmp_path, stored):
    first = StoredModel.read(stored / "audited/model.safetensors").spec
    assert first.format_version == 2 and first.model_dump()["counts_groups_only"]
    path = next(unpacked("seeded", tmp_path / "2").rglob("model.safetensors"))
    second = StoredModel.read(path)
    write_arrays(tmp_path / "again", second.arrays, second.spec)
    assert not second.spec.counts_groups_only
    assert (tmp_path / "again").read_bytes() == path.read_bytes()  # so a site can rebuild it
