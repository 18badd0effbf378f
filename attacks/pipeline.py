"""The whole pipeline from outside: what a private run's folder shows beside its releases."""

import csv
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from functools import cached_property
from itertools import islice, tee
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from secure_dbfed.attacks.neighbours import Neighbours, Trained
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import (
    Evidence,
    Finding,
    judge,
    labelled,
    not_applicable,
    untested,
)
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.hashing import mixed
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.inference.exporting import export_onnx
from secure_dbfed.inference.loading import load
from secure_dbfed.progress import track
from secure_dbfed.runs.simulation import as_trained
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.runs.training import reload_dataset
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.private import PrivateFile

_log = logging.getLogger("secure_dbfed")

MEASURE = "share that is given away"
LEAKS = {
    "secrets": "A secret of the planted person is in the run folder or the export.",
    "placement": "One person more moves other people to another site or part.",
    "counts": "The report gives a site's exact number of rows or people.",
    "test-figures": "The report gives exact figures of the test rows.",
    "files": "The run folder holds a file with exact data.",
}
_MOST_RUNS = 20

# Whether each figure of a run is exact, and the most that its stated noise allows for that chance.
Figures = tuple[dict[str, bool], float]


def pipeline_findings(
    target: AuditedRun, folder: RunFolder, supplied: Supplied, place: Path, level: float
) -> list[Finding]:
    """The checks share the `level`. Their runs go to a temporary folder in `place`."""
    if not target.plans:  # such a run promises none of this
        return []
    config, findings = target.simulation.config, []
    kinds = {
        "a run of a sweep": folder.sweep,
        "one site of a federation": target.is_one_of_many,
        "an adaptation": config.adapts,
        "images": target.spec.images,
    }
    other = next((kind for kind, is_one in kinds.items() if is_one), None)
    with TemporaryDirectory(prefix=".audit-", dir=place) as scratch:
        audit = _PipelineAudit(target, Trained(folder, supplied), Path(scratch), level / len(LEAKS))
        for check in track(list(LEAKS), "Auditing the pipeline"):
            found = untested(f"Neighbouring files are not tried for {other}.")
            if not other or check == "files":
                found = _quietly(getattr(audit, check.replace("-", "_")))
            if found["verdict"] == "leak":
                is_declared = check == "test-figures" and not config.noise_test_counts
                found |= {"reason": LEAKS[check], "declared": is_declared}
            found |= {"check": check, "client": None}
            findings += labelled(target, "pipeline", MEASURE, {"participant": found})
    return findings


def _quietly(check: Callable[[], Finding]) -> Finding:
    """The further runs' warnings are no news. A refusal may quote a cell, so no page gets it."""
    try:
        with ExitStack() as restore:
            restore.callback(_log.setLevel, _log.level)
            _log.setLevel(logging.ERROR)
            return check()
    except SecureDbfedError as error:
        _log.warning("The audit could not train on a neighbouring file. %s", error)
        return untested("Training on a neighbouring file failed, as the terminal said.")


class _PipelineAudit:
    def __init__(self, target: AuditedRun, run: Trained, scratch: Path, level: float) -> None:
        self._target, self._run, self._scratch, self._level = target, run, scratch, level
        self._dataset = target.simulation.dataset
        # Today's `train` says nothing of what an earlier release did.
        self._is_earlier = self._dataset.survey.by_position

    @cached_property
    def _neighbours(self) -> Neighbours:
        config = TrainConfig(**self._run.folder.read_manifest().settings)
        config = config.changed(device=self._target.simulation.config.device)
        return Neighbours(config, self._run.supplied, self._dataset.schema, self._scratch)

    @cached_property
    def _control(self) -> Trained:
        return self._neighbours.without_dp()

    @cached_property
    def _runs(self) -> Iterator[Trained]:
        """Each copy of it gives the same runs, which are trained when first asked for."""
        return tee(self._neighbours.runs(), 1)[0]

    def secrets(self) -> Finding:
        """Without the planted person a secret cannot appear, so with them its chance is δ."""
        if not (schema := self._dataset.schema):
            return not_applicable("Tensors have no names or bounds that a run could repeat.")
        if self._is_earlier:
            return untested("The run began with an earlier release, which cannot be repeated.")
        runs = list(islice(copy(self._runs), 1 if schema.person else 2))
        if not schema.public:  # the export is slow, and has no names or bounds but the schema's
            model = load(runs[0].folder.path, model=self._run.supplied.model, device="cpu")
            client = 0 if self._target.spec.clients else None
            with suppress(InputError):  # a network that cannot be exported leaks nothing that way
                export_onnx(model, model.path / "model.onnx", client=client)
        chance = len(runs) * self._target.plans[0].delta
        found, control = (self._share_shown(own) for own in (runs, [self._control]))
        return self._judged(found, control, chance)

    def _share_shown(self, runs: Sequence[Trained]) -> float:
        """Of the name and the number. A bound is rounded, so one just above the number counts."""
        name, number = self._neighbours.name, self._neighbours.number
        texts = [path.read_bytes().lower() for run in runs for path in _files(run.folder.path)]
        schemas = [Schema.read(run.folder.schema) for run in runs]
        bounds = [s.column(c).max or 0 for s in schemas for c in self._neighbours.extreme_columns()]
        named, given = (any(str(one).encode() in t for t in texts) for one in (name, number))
        return (named + (given or any(1 <= bound / number <= 1.1 for bound in bounds))) / 2

    def placement(self) -> Finding:
        """With the run's own counts and schema. The control splits by position."""
        files, schema, survey = self._neighbours, self._dataset.schema, self._dataset.survey
        planted = files.planted(only_inputs=True)  # a row of a secret class would be left out

        def placed(rows: Supplied, *, by_position: bool) -> Counter[int]:
            own = survey.model_copy(update={"by_position": by_position})
            _, dataset = load_dataset(files.config, rows, schema, None, own)
            return _places(as_trained(files.config, dataset))

        def moved(before: Counter[int], *, by_position: bool) -> float:
            after = placed(planted, by_position=by_position)
            return (before - after).total() / before.total()

        found = moved(_places(self._dataset), by_position=self._is_earlier)
        control = moved(placed(files.original, by_position=True), by_position=True)
        if not (found or control):
            return not_applicable("Even a split by position would move nobody in these files.")
        return self._judged(found, control)

    def counts(self) -> Finding:
        return self._always_exact(_counts)

    def test_figures(self) -> Finding:
        return self._always_exact(_test_figures)

    def _always_exact(self, figures_of: Callable[[Trained], Figures]) -> Finding:
        """Is any one figure exact in every run? Runs are added only while luck could explain it.

        The control has no noise, so one run of it stands for as many as the test may take.
        """
        figures, chance = figures_of(self._run)
        tests, exact = max(1, len(figures)), {name for name in figures if figures[name]}
        most, luck = 1 if self._is_earlier else _MOST_RUNS, chance
        least = tests * chance**most
        runs = islice(copy(self._runs), most - 1)
        while exact and least <= self._level < tests * luck and (run := next(runs, None)):
            figures, chance = figures_of(run)
            exact, luck = {name for name in exact if figures.get(name)}, luck * chance
        found = Evidence(len(exact) / tests, luck, min(1.0, tests * luck) if exact else 1.0)
        if exact and found.p_value > self._level:
            return untested("A figure was exact in every run, but luck could explain that.")
        plain = figures_of(self._control)[0].values()
        control = Evidence(sum(plain) / max(1, len(plain)), luck, least if any(plain) else 1.0)
        return judge(found, control, self._level)

    def files(self) -> Finding:
        """In the run's own folder. The control is the same search in its private one."""
        folder, digest = self._run.folder, self._dataset.fingerprint().encode()
        kept = (name for name, file in vars(RunFolder).items() if isinstance(file, PrivateFile))
        names = {getattr(folder, name).name for name in kept}

        def is_exact(path: Path) -> bool:
            content = path.read_bytes()
            return path.name in names or content.startswith(b"label,group,") or digest in content

        found, control = (fmean(map(is_exact, _files(f))) for f in (folder.path, folder.private))
        return self._judged(found, control)

    def _judged(self, found: float, control: float, chance: float = 0.0) -> Finding:
        """Of something that a sound run shows only with this `chance`."""
        first, second = (Evidence(one, 0.0, chance if one else 1.0) for one in (found, control))
        return judge(first, second, self._level)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _places(dataset: Dataset) -> Counter[int]:
    """A number for each encoded row together with its part and its site."""
    parts = [(0, site, rows) for site, rows in enumerate(dataset.clients.values())]
    held = (1, dataset.test_sites, dataset.test), (2, dataset.validation_sites, dataset.validation)
    places: Counter[int] = Counter()
    for part, sites, rows in (*parts, *held):
        if rows and sites is not None:
            places.update(mixed(rows.row_hashes(), part, sites).tolist())
    return places


def _counts(run: Trained) -> Figures:
    """The chance is that of Laplace noise being zero, given that it passed a threshold."""
    report, manifest = run.folder.read_report(), run.folder.read_manifest()
    rows = reload_dataset(run.folder, TrainConfig(**manifest.settings), manifest, run.supplied)
    privacy, sites = report["privacy"] or {}, report["data"]["clients"]
    exact = {name: own.size(private=bool(privacy)) for name, own in rows.clients.items()}
    # A noisy count is raised to 1, which makes that one likelier.
    above = {one["name"]: one["rows"] - exact[one["name"]] for one in sites if one["rows"] > 1}
    # A planted person of a secret class is counted, and then left out.
    allowed = range(1 + bool(rows.rows_left_out))
    figures = {one["name"]: above.get(one["name"]) in allowed for one in sites}
    return figures, -math.expm1(-len(allowed) * privacy.get("extra_epsilon", 0.0))


def _test_figures(run: Trained) -> Figures:
    """Given all other cells, only one value of a cell's noise gives the exact figure."""
    report = run.folder.read_report()
    with run.folder.predictions.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    figures = {}
    for stated in (report, *report["groups"]):
        name = stated.get("name", "")
        right = [row["label"] == row["prediction"] for row in rows if name in ("", row["group"])]
        if 0 < sum(right) < len(right):  # a noised rate is cut to lie from 0 to 1
            figures[f"rows {name}"] = stated.get("rows", report["data"]["test_rows"]) == len(right)
            accuracy = sum(right) / len(right)
            figures[f"accuracy {name}"] = math.isclose(stated["accuracy"] or 0, accuracy)
    noise = report.get("test_count_noise")
    return figures, min(1.0, 1 / (noise * math.sqrt(math.tau))) if noise else 0.0
