"""Simulated sites are clipped and charged in batches, which must change nothing but the time."""

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed import Method
from secure_dbfed.aggregation.plain import PlainSealer
from secure_dbfed.core import guard
from secure_dbfed.core.rows import PrivateRows
from secure_dbfed.stages.network.together import SitesTogether
from tests.conftest import repeatable_noise
from tests.methods.reference import assert_close, weights
from tests.privacy.kit import ledgers_of
from tests.samples import COLUMNS, patients

SUMMED = COLUMNS | {"clients": 4, "rounds": 3, "local_steps": 1, "dp_epsilon": 8, "device": "cpu"}


def table(folder, person=None, **settings):
    rows = patients(600)
    rows = rows.assign(**{person: rows.index // 3}) if person else rows
    rows.to_csv(folder / "patients.csv", index=False)
    return SUMMED | {"data": folder / "patients.csv", "person": person} | settings


def trained(out, settings, *, in_batches):
    """With the same samples and noise each time. It also gives the size of each batch."""
    sizes, clip = [], PrivateRows.clip_together

    def noting(sites, *others):
        sizes.append(len(sites))
        clip(sites, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "secure_generator", repeatable_noise("alike"))
        patch.setattr(guard, "seed_torch_secretly", lambda generator: None)
        patch.setattr(PrivateRows, "clip_together", noting)
        if not in_batches:
            patch.setattr(SitesTogether, "suits", lambda trainer: False)
        return weights(secure_dbfed.train(settings, out=out)), sizes


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "additive"},
        {"model": "mlp", "person": "person"},
        {"model": "mlp", "micro_batch_size": 90, "batch_size": 40},
    ],
)
def test_batches_train_the_model_of_sites_that_take_turns(tmp_path, settings):
    settings = table(tmp_path, **settings)
    together, sizes = trained(tmp_path / "together", settings, in_batches=True)
    apart, none = trained(tmp_path / "apart", settings, in_batches=False)
    assert sum(sizes) == 4 * 3 and max(sizes) > 1 and not none
    assert_close(together, apart, 2e-4)


def test_a_site_that_asks_otherwise_gets_its_own_answer(tmp_path, register, monkeypatch):
    class Uneven(Method):
        def train(self, site):
            weight = 0.0 if site.name == list(site.state.site_rows)[-1] else 1.0
            return site.ask(
                secure_dbfed.Train(cell_weights=np.full((len(site.state.spec.groups), 2), weight))
            )

    # That site is sampled twice, which would give it other noise. All rows are taken anyway.
    monkeypatch.setattr(guard, "poisson_sample", lambda _, rows, rate: np.arange(rows))
    settings = table(tmp_path, model="mlp", rounds=1, **register(Uneven))
    settings |= {"batch_size": 1000, "optimizer": "sgd", "lr": 0.5}
    together, sizes = trained(tmp_path / "together", settings, in_batches=True)
    assert sizes == [4]
    assert_close(together, trained(tmp_path / "apart", settings, in_batches=False)[0], 2e-4)


def test_nothing_is_sealed_before_its_charge_is_on_disk(tmp_path, monkeypatch):
    on_disk, seal = [], PlainSealer.seal

    def sealing(self, values, *, topic, client, share):
        charges = ledgers_of(tmp_path / "run")[client].charges()
        on_disk.append((topic.partition("@")[0], [charge.what for charge in charges]))
        return seal(self, values, topic=topic, client=client, share=share)

    monkeypatch.setattr(PlainSealer, "seal", sealing)
    secure_dbfed.train(table(tmp_path, model="additive"), out=tmp_path / "run")
    for name in ("column-histogram", "column-correlations", "group-counts"):
        assert [name in charged for topic, charged in on_disk if topic == name] == [True] * 4
    steps = [charged.count("dp-sgd") for topic, charged in on_disk if topic == "update"]
    assert steps == [1] * 4 + [2] * 4 + [3] * 4
