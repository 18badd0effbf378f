"""What a run's folder holds of its start, checked against the rows and the config."""

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import is_spare
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError
from secure_dbfed.federation.journal import HeldOut
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.runs.plans import follows, held_out_releases
from secure_dbfed.storage import parse_document
from secure_dbfed.store.folder import DAMAGED, Manifest, Part, RunFolder


def open_ledgers(folder: RunFolder, config: TrainConfig, dataset: Dataset) -> list[Ledger]:
    if config.dp_epsilon is None:
        return []
    ledgers = [Ledger(folder.ledger(i)) for i in range(len(dataset.clients))]
    for ledger, (name, size) in zip(ledgers, dataset.sizes(private=True).items(), strict=True):
        if ledger.client != name or not follows(ledger.plan, config, size, dataset):
            raise InputError(f"The ledger of {name} belongs to another plan. {DAMAGED}")
        ledger.is_closed = folder.is_finished
    return ledgers


def open_held_out(folder: RunFolder, config: TrainConfig, dataset: Dataset) -> HeldOut:
    found: dict[Part, list[Ledger]] = {}
    for part, sides in held_out_releases(config, dataset).items():
        names = dataset.test_holders if part == "test" else [*dataset.clients][:1]
        found[part] = [Ledger(folder.ledger(place, part)) for place in range(len(names))]
        for ledger, name in zip(found[part], names, strict=True):
            plan, planned = ledger.plan, {(side.what, side.count) for side in sides}
            own = {(one.what, one.count) for one in plan.releases if not is_spare(one)}
            budget = plan.epsilon, plan.delta
            if (ledger.client, budget, own) != (
                name,
                (config.dp_epsilon, config.dp_delta),
                planned,
            ):
                raise InputError(f"The {part} ledger of {name} belongs to another plan. {DAMAGED}")
            ledger.is_closed = folder.is_finished
    return found


def require_same_data(folder: RunFolder, manifest: Manifest, dataset: Dataset) -> None:
    # Runs of earlier releases have no digest of all rows.
    if dataset.fingerprint() != manifest.data_fingerprint.removesuffix(dataset.all_rows_digest):
        raise InputError(
            f"The data or the schema has changed since the run in {folder.path} began. "
            "Restore it, or start a new run."
        )


def first_spec(folder: RunFolder, manifest: Manifest) -> ModelSpec:
    return parse_document(manifest.model, ModelSpec, str(folder.manifest), DAMAGED)
