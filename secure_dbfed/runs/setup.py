"""The files that a run has before its first round: writing them, and opening them again."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from secure_dbfed.adaptation.folder import ADAPT_GUIDE
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.data.examples import Dataset
from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError
from secure_dbfed.federation.messages import NOT_STARTED
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.runs import assembly
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.storage import parse_document, to_json, write_atomically
from secure_dbfed.store.folder import DAMAGED, GUIDE, Manifest, RunFolder
from secure_dbfed.store.report import Training
from secure_dbfed.store.starting import starting


def set_up(
    folder: RunFolder,
    local: LocalSites,
    plans: Sequence[PrivacyPlan],
    *,
    data_in_python: bool,
    further: Mapping[Path, str] | None = None,
    earlier: Sequence[Training] = (),
) -> None:
    """The caller holds the folder's lock. `further` are texts to write beside the usual ones."""
    folder.claim()
    config, dataset = local.config, local.dataset
    manifest = Manifest(
        id=secrets.token_hex(8) if plans else None,
        earlier_runs=tuple(earlier),
        settings=config.settings(),
        data_fingerprint=dataset.fingerprint(),
        data_in_python=data_in_python,
        model=local.session.state.spec.model_dump(mode="json"),
        warnings=dataset.notices.warnings,
        private_warnings=dataset.notices.private,
        not_covered=dataset.notices.not_covered,
    )
    guide = GUIDE + ADAPT_GUIDE * config.adapts
    texts = {folder.path / "README.txt": guide, folder.config: config.to_toml(), **(further or {})}
    if dataset.schema:
        texts[folder.schema] = dataset.schema.to_toml()
    paths = [folder.ledger(place) for place in range(len(plans))]
    locks = [path.with_suffix(".lock") for path in paths]
    with starting(folder.path, texts, [*paths, *locks, folder.checkpoint, folder.manifest]):
        ledgers = []
        for path, client, plan in zip(paths, dataset.clients, plans, strict=False):
            with errors_for(path):
                ledgers.append(Ledger.create(path, client, plan))
        local.attach(folder, ledgers)
        local.session.save(NOT_STARTED)
        local.session.hold_room([1])  # without room for a round, the start has failed
        write_atomically(folder.manifest, to_json(manifest.model_dump(mode="json")))


def open_ledgers(folder: RunFolder, config: TrainConfig, dataset: Dataset) -> list[Ledger]:
    if config.dp_epsilon is None:
        return []
    ledgers = [Ledger(folder.ledger(i)) for i in range(len(dataset.clients))]
    for ledger, (name, size) in zip(ledgers, dataset.sizes(private=True).items(), strict=True):
        if ledger.client != name or not assembly.follows(
            ledger.plan, config, size, len(dataset.classes)
        ):
            raise InputError(f"The ledger of {name} belongs to another plan. {DAMAGED}")
    return ledgers


def require_same_data(folder: RunFolder, manifest: Manifest, dataset: Dataset) -> None:
    if dataset.fingerprint() != manifest.data_fingerprint:
        raise InputError(
            f"The data or the schema has changed since the run in {folder.path} began. "
            "Restore it, or start a new run."
        )


def first_spec(folder: RunFolder, manifest: Manifest) -> ModelSpec:
    return parse_document(manifest.model, ModelSpec, str(folder.manifest), DAMAGED)
