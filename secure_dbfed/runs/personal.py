"""What joining gave each site, and a calibration of its own. Nothing here leaves the site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.groups import NetworkSettings, names_in
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.assessment import number
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.measurable import FEWEST_RELIABLE_ROWS, Measurable
from secure_dbfed.fairness.person_bootstrap import design_effect
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.fairness.site_offsets import fit_offsets
from secure_dbfed.federation.driver import drive
from secure_dbfed.inference.run import Run
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.predictor import logits_of, predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.registry import ADDITIVE
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.specifying import spec_of
from secure_dbfed.runs.training import reload_dataset
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.model import StoredModel
from secure_dbfed.store.personal import (
    Comparison,
    Decision,
    Figures,
    Personal,
    PersonalSite,
    model_digest,
    personalized,
    read_personal,
    shared_calibration,
)

_MODELS = "alone", "federation", "personalized"
_KEPT_ALONE = {*names_in(NetworkSettings), "image_column", "seed", "device"}


def personalize(
    run: Run | str | Path,
    *,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    device: str | None = None,
    private_out: str | Path | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Fit each site's own calibration, and compare with a model that the site trains alone.

    The result is written to personal.json in the run folder, or under DP in its private folder,
    where `client=` finds it. It spends no ε, and no ε covers it. A second call returns what the
    first wrote. Pass the `data`, `test` and `model` that the run was given in Python.
    """
    if isinstance(run, Run):
        model, device = run._model if model is None else model, device or run._device
        run = run.path
    folder, device = RunFolder(Path(run), private_out), device or "auto"
    method = folder.read_report()["method"]
    if method in ("local", "pooled", "adapt", "source-only"):
        raise InputError(
            f"{run} is a run of {method}, and personalize compares a federation's shared model "
            "with its sites' own. Give a run of train or join with a method such as dbfed."
        )
    folder.require_private()
    stored = StoredModel.read(folder.model)
    if not folder.personal.exists():
        with showing_progress(progress):
            found = _personalize(folder, stored, Supplied(data, test, model), device)
        write_atomically(folder.personal, to_json(found.model_dump()))
    return read_personal(folder, stored.spec).model_dump(mode="json")


@dataclass(frozen=True)
class _Judged:
    figures: Figures
    right: np.ndarray  # for each test row
    unmeasured: Sequence[str] = ()  # the groups that the gap leaves out


def _personalize(
    folder: RunFolder, stored: StoredModel, supplied: Supplied, device: str
) -> Personal:
    manifest, spec = folder.read_manifest(), stored.spec
    network = stored.network(supplied.model, None).to(choose_device(device))
    # The method is not run again, so a plug-in need not be installed.
    config = TrainConfig(**manifest.settings | {"method": "fedavg", "device": device})
    if config.test_site:
        raise InputError(
            "personalize judges each site on its own test rows, and with --test-site those that "
            "train have none. Train without it."
        )
    try:
        dataset = reload_dataset(folder, config, manifest, supplied)
    except InputError as error:
        raise InputError(f"personalize needs the rows that the run trained on. {error}") from error
    owners, sites, hits, left_out = dataset.ownership(), [], [], []
    people = np.arange(len(dataset.test)) if dataset.test.people is None else dataset.test.people
    whose = [people[owners.rows_of(site)] for site in range(len(owners.sites))]
    for site in track(range(len(owners.sites)), "Training each site alone"):
        name, own = owners.sites[site], owners.rows_of(site)
        rows = dataset.clients[name]
        offsets = _own_offsets(spec, network, rows)
        judged = [_Judged(Figures(), np.zeros(0, bool))] * len(_MODELS)
        if len(own):
            test = dataset.test.select(own)
            shared = Scored(
                logits_of(spec, network, test.inputs), test.labels, test.groups, people=test.people
            )
            alone = replace(
                dataset,
                clients={name: rows},
                test=test,
                test_owners=None,
                test_sites=None,
                validation=None,
                held_back={},
            )
            judged = [
                _judge(*_train_alone(config, alone, supplied.model)),
                _judge(spec, shared),
                _judge(personalized(spec, offsets), shared),
            ]
        if groups := dict.fromkeys(group for one in judged for group in one.unmeasured):
            left_out.append(f"{listing(groups)} at {name!r}")
        hits.append(np.stack([one.right for one in judged]))
        compared = _comparison([one.figures for one in judged], hits[-1], whose[site])
        sites.append(
            PersonalSite(name=name, training_rows=len(rows), offsets=offsets, **dict(compared))
        )
    warnings = _warnings(spec, sites, own_test_rows=owners.known)
    if left_out:
        warnings.append(f"The gaps leave out groups with too few test rows: {'; '.join(left_out)}.")
    return Personal(
        model_digest=model_digest(folder),
        positive_label=spec.classes[spec.positive],
        decided_by=_decision(spec),
        sites_own_test_rows=owners.known,
        sites=tuple(sites),
        overall=_overall(sites, np.concatenate(hits, 1), np.concatenate(whose)),
        warnings=tuple(warnings),
    )


def _own_offsets(spec: ModelSpec, network: nn.Module, rows: Examples) -> tuple[float, ...]:
    scores = predictor_of(spec, network).scores(rows.inputs)
    return tuple(fit_offsets(shared_calibration(spec), scores.classes, rows.labels))


def _train_alone(
    federated: TrainConfig, dataset: Dataset, model: CustomModel | None
) -> tuple[ModelSpec, Scored]:
    """The same network with the defaults for these rows. It is never shared, so it needs no DP."""
    kept = {name: value for name, value in federated.settings().items() if name in _KEPT_ALONE}
    if federated.model == ADDITIVE:  # which is made for sums over all sites
        kept |= {"model": "linear", "monotone": None}
    if federated.freeze_backbone:  # older runs state no depths, and have one
        kept.setdefault("feature_depths", 1)
    sizes, images = [len(*dataset.clients.values())], len(dataset.test.inputs.shape) == 3
    config = resolve(TrainConfig(**kept, method="local"), sizes, images=images)
    site = LocalSites(config, dataset, spec_of(config, dataset), model)
    session = site.session()
    drive(session, session.adder)
    return site.scored()[0]


def _judge(spec: ModelSpec, rows: Scored) -> _Judged:
    right = rows.predictions(spec) == rows.labels
    scores, outcomes = rows.probabilities(spec)[:, spec.positive], rows.labels == spec.positive
    counted = CountedRows.exact(spec, rows)
    measurable = Measurable.of(Margins.of(counted.confusion[0]), spec.positive, counted.by_person)
    gaps = measurable.fairness()
    figures = Figures(
        accuracy=right.mean(),
        auc=auc_of(scores, outcomes),
        brier=np.mean((scores - outcomes) ** 2),
        demographic_parity_gap=number(gaps["demographic_parity_gap"]),
    )
    return _Judged(figures, right, measurable.unmeasured(Target("demographic-parity"), spec.groups))


def _comparison(figures: Sequence[Figures], right: np.ndarray, people: np.ndarray) -> Comparison:
    """`right[model, row]` says whether each of the three models is right."""
    rows, gain, interval = right.shape[1], None, None
    if rows:
        gains = right[2].astype(int) - right[0]
        # As many independent rows as would vary like these people's.
        counts = np.array([(gains > 0).sum(), (gains < 0).sum(), rows])
        won, lost, size = counts / design_effect(people, gains)
        # Half a row in each of the four cells, so that models that always agree are not sure to.
        middle, differing = (won - lost) / (size + 2), (won + lost + 1) / (size + 2)
        reach = 1.96 * np.sqrt((differing - middle**2) / (size + 2))
        gain, interval = gains.mean(), (max(middle - reach, -1), min(middle + reach, 1))
    models = dict(zip(_MODELS, figures, strict=True))
    return Comparison(test_rows=rows, gain=gain, gain_interval=interval, **models)


def _overall(sites: Sequence[PersonalSite], right: np.ndarray, people: np.ndarray) -> Comparison:
    """Accuracy and Brier score are over all rows. The AUC is the mean of those within a site."""
    sizes = [site.test_rows for site in sites]

    def mean(values: Sequence[float | None], weights: Sequence[int]) -> float | None:
        pairs = [(v, w) for v, w in zip(values, weights, strict=True) if v is not None]
        return sum(v * w for v, w in pairs) / sum(w for _, w in pairs) if pairs else None

    figures = [
        Figures(
            accuracy=mean([one.accuracy for one in own], sizes),
            auc=mean([one.auc for one in own], [1] * len(own)),
            brier=mean([one.brier for one in own], sizes),
        )
        for own in ([getattr(site, model) for site in sites] for model in _MODELS)
    ]
    return _comparison(figures, right, people)


def _decision(spec: ModelSpec) -> Decision:
    return (
        "fairness rule" if spec.applied_rule else "cut-off" if spec.cut_off else "likeliest class"
    )


def _warnings(spec: ModelSpec, sites: Sequence[PersonalSite], *, own_test_rows: bool) -> list[str]:
    warnings = []
    if not own_test_rows:
        warnings.append(
            "The data does not say whose each test row is, so the sites' test rows are random "
            "shares. They cannot show what a site's own calibration does for its own people. "
            "Train with one --data file for each site and no --test, or with --partition "
            "column:NAME."
        )
    if (what := _decision(spec)) != "likeliest class":
        warnings.append(
            f"The run's {what} still decides, so a site's own calibration moves only the scores. "
            f"A model trained alone has no {what}, so compare the AUC and not the accuracy."
        )
    else:
        warnings.append(
            "A site's own calibration changes who is selected, so the fairness figures in the "
            "run's report do not hold for it. Measure them with evaluate --client."
        )
    if few := [site.name for site in sites if site.test_rows < FEWEST_RELIABLE_ROWS]:
        warnings.append(
            f"Sites with fewer than {FEWEST_RELIABLE_ROWS} test rows have unreliable figures: "
            f"{listing(few)}."
        )
    return warnings
