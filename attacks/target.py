"""A finished run, opened for an audit. Nothing here writes to its folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from secure_dbfed.adaptation.networks import CENTRE
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.errors import InputError, suggestion
from secure_dbfed.methods.dbfed import PRIORS
from secure_dbfed.models.devices import choose_device, is_convolutional
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.runs.assembly import method_of
from secure_dbfed.runs.reopening import first_spec, open_ledgers, require_same_data
from secure_dbfed.runs.simulation import as_trained
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.training import reload_dataset
from secure_dbfed.stages.additive.trainer import AdditiveTrainer
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.arrays import read_arrays, under
from secure_dbfed.store.checkpoint import Checkpoint, read_round_starts
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.sweeps.dropping import without_inputs
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan
from secure_dbfed.sweeps.redrawing import dealt_for
from secure_dbfed.sweeps.running import trained_rows


@dataclass(frozen=True)
class AuditedRun:
    simulation: LocalSites  # as the run began, and in clear
    held: dict[str, Examples]  # by site; one without rows has nothing to leak, and is left out
    encrypted: bool
    plans: list[PrivacyPlan]
    claims: list[float]  # each site's ε, as the report gives it
    starts: dict[int, Weights]  # by round; a local run has none
    finals: list[Weights]  # one for all sites, or in a local run each site's own
    client: int
    masked: bool = False  # then even colluding sites see only the sum of the others
    is_one_of_many: bool = False  # the folder of one site of a real federation
    # What an adaptation's source rows were trained with, in place of the final model's own.
    at_sources: Weights = field(default_factory=dict)
    stopped_after: int | None = None  # by early stopping
    fewest_sites: int = 0  # that an encrypted sum may have

    def at(self, client: int) -> "AuditedRun":
        return replace(self, client=client)

    @property
    def epsilon(self) -> float | None:
        return self.claims[self.client] if self.claims else None

    @property
    def is_convolutional(self) -> bool:
        return is_convolutional(self.trainer.network)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, _BatchNorm) for layer in self.trainer.network.modules())

    @property
    def trainer(self) -> Trainer:
        return self.simulation.learner.trainer

    @property
    def sends_nothing(self) -> bool:
        return not self.simulation.config.is_federated

    @property
    def rounds(self) -> int:
        return self.stopped_after or self.trainer.schedule.rounds

    @property
    def first(self) -> Weights:
        return self.starts.get(1, self.simulation.state.weights)

    @property
    def final(self) -> Weights:
        return self.finals[self.client if self.spec.clients else 0]

    @property
    def name(self) -> str:
        return list(self.held)[self.client]

    @property
    def spec(self) -> ModelSpec:
        return self.simulation.learner.spec

    @property
    def sites(self) -> list[Examples]:
        return list(self.held.values())

    @property
    def rows(self) -> Examples:
        return self.sites[self.client]

    @property
    def unlabelled(self) -> list[int]:
        """The targets of an adaptation."""
        names = self.simulation.config.unlabelled_site or ()
        return [n for n, name in enumerate(self.held) if name in names]

    @property
    def bystanders(self) -> list[int]:
        """Who else is in the sum, once the largest other clients have taken their parts out.

        That is one client, or as many as shared noise assumes to collude.
        """
        colluders = self.simulation.config.colluding_sites or 1
        sizes = {index: len(rows) for index, rows in enumerate(self.sites) if index != self.client}
        return sorted(sizes, key=sizes.__getitem__)[:-colluders]

    @property
    def fewest_bystanders(self) -> list[int]:
        """Those that are left if the coordinator declares as many sites absent as it may."""
        colluders = self.simulation.config.colluding_sites or 1
        return self.bystanders[: max(0, self.fewest_sites - colluders - 1)]

    def rows_in_an_update(self, client: int) -> int:
        """Without DP. A summed step sends the gradient of one batch, and not of the whole site."""
        rows, schedule = len(self.sites[client]), self.trainer.schedule
        return max(1, round(schedule.sample_rate(rows) * rows)) if schedule.is_summed else rows

    def replay(self, round_: int, start: Weights | None = None) -> Replay:
        """By default from the weights that the round really began with."""
        method, start = self.simulation.method, start or self.starts[round_]
        if self.trainer.objective.offsets is not None:  # the run's priors, and not a few rows' own
            method = method_of(self.simulation.config.model_copy(update={"group_priors": None}))
        return Replay(method, self.spec, self.trainer, self.plans, start, round_, len(self.sites))


def open_target(
    run: RunFolder | Path,
    supplied: Supplied,
    client: str | None,
    device: str,
    swept: Dataset | None = None,
) -> AuditedRun:
    """`swept` are the rows of the run's sweep, if they have been loaded already."""
    run = run if isinstance(run, RunFolder) else RunFolder(run)
    run.require_private()
    folder = _where_trained(run)
    report, manifest = folder.read_report(), folder.read_manifest()
    choose_device(device)
    config = TrainConfig(**manifest.settings)
    try:
        if folder.sweep:
            sweep = SweepFolder(folder.sweep)
            begun, rows = sweep.read_manifest(), swept or trained_rows(sweep, supplied)
            rows = without_inputs(rows, config.drop)
            rows = dealt_for(SweepPlan(begun.settings), config.seed, rows, begun.recounts)
            dataset = as_trained(config, rows)
            require_same_data(folder, manifest, dataset)
            dataset = replace(dataset, survey=manifest.survey)
        else:
            dataset = reload_dataset(folder, config, manifest, supplied)
    except InputError as error:
        raise InputError(f"The audit needs the rows that the run trained on. {error}") from error
    places = {name: place for place, (name, rows) in enumerate(dataset.clients.items()) if rows}
    names = list(places)
    if client is not None and client not in names:
        raise InputError(f"There is no site {client!r} with rows. {suggestion(client, names)}")
    index = names.index(client or min(names, key=lambda name: len(dataset.clients[name])))

    private = config.dp_epsilon is not None
    plans = [
        ledger.plan for ledger in open_ledgers(folder, config, dataset) if ledger.client in places
    ]
    try:
        stated = {one["name"]: one for one in report["privacy"]["clients"]} if private else {}
        claims = [float(stated[name]["epsilon"]) for name in names] if private else []
    except (LookupError, TypeError, ValueError) as error:
        remedy = folder.remedy(folder.report)
        raise InputError(f"{folder.report} lacks or garbles 'privacy'. {remedy}") from error

    # A decrypted sum is the plain one to within rounding, so the replay needs no key.
    in_clear = {"encrypt": False, "fewest_sites": None, "device": device}
    spec = first_spec(folder, manifest)
    simulation = LocalSites(config.model_copy(update=in_clear), dataset, spec, supplied.model)
    final = read_arrays(folder.model, ModelSpec, folder.remedy(folder.model))[0]
    if isinstance(trainer := simulation.learner.trainer, AdditiveTrainer) or config.group_priors:
        _tell_opening_sums(trainer, spec, folder)
    finals = [under(f"client-{n}", final) for n in places.values()] if spec.clients else [final]
    starts = {} if spec.clients else read_round_starts(folder)
    for weights in (*finals, *starts.values()):
        for name, values in simulation.state.weights.items():
            if name not in weights or weights[name].shape != values.shape:
                remedy = DAMAGED if supplied.model is None else "Pass the model that it used."
                raise InputError(f"The weights in {run.path} do not fit the network. {remedy}")
    masked = (report.get("encryption") or {}).get("keys", "unmasked") != "unmasked"
    is_site = folder.membership.exists()
    at_sources = {}
    if spec.adaptation and CENTRE in final:
        model = RunFolder(folder.source_only).model
        at_sources[CENTRE] = read_arrays(model, ModelSpec, DAMAGED)[0][CENTRE]
    return AuditedRun(
        simulation,
        {name: simulation.rows[name] for name in names},
        config.encrypt,
        plans,
        claims,
        starts,
        finals,
        index,
        masked,
        is_site,
        at_sources,
        report.get("early_stopping", {}).get("last_round"),
        (report.get("encryption") or {}).get("fewest_sites", 0),
    )


def _tell_opening_sums(trainer: Trainer, spec: ModelSpec, folder: RunFolder) -> None:
    """Every replay takes the run's own for given, as an attacker could."""
    sums = under("sums", read_arrays(folder.checkpoint, Checkpoint, DAMAGED)[0])
    if isinstance(trainer, AdditiveTrainer):
        trainer.tell(spec, sums)
    if PRIORS in sums:
        priors = torch.tensor(sums[PRIORS], dtype=torch.float32, device=trainer.device)
        trainer.objective = replace(trainer.objective, offsets=priors)


def _where_trained(folder: RunFolder) -> RunFolder:
    """In a sweep, the runs that differ only in their fairness rule share one training."""
    if not folder.sweep:
        return folder
    sweep = SweepFolder(folder.sweep)
    training = SweepPlan(sweep.read_manifest().settings).training_of(folder.path.resolve().name)
    return sweep.run(training.name) if training else folder
