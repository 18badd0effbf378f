"""Another rule for a finished run, from the sums that it has already paid for."""

import shutil
from pathlib import Path

from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import assess, collapse_first
from secure_dbfed.fairness.criteria import DEFAULT_GAP, Target
from secure_dbfed.methods.fair import fitter_of
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.runs.arrays import read_arrays, write_arrays
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.folder import RunFolder
from secure_dbfed.runs.results import write_predictions, write_report
from secure_dbfed.runs.run import Run
from secure_dbfed.runs.targets import Kept
from secure_dbfed.storage import to_json, write_atomically


def retarget(run: Run, out: Path, criterion: str | None, max_gap: float = DEFAULT_GAP) -> Run:
    """A copy of a --fair run with another rule, or none. It reads no data and spends no ε."""
    source, folder = RunFolder(run.path), RunFolder(out)
    arrays, spec = read_arrays(source.model, ModelSpec)
    if not spec.group_outputs:
        raise InputError(
            f"The run in {run.path} has no counts to fit a rule to. Train with --fair."
        )
    if run.report.get("test_count_noise"):
        raise InputError("Another rule would be judged on exact test counts. Train again instead.")
    kept, manifest = Kept.read(run.path), source.read_manifest()
    config, rule = TrainConfig(**manifest.settings), None
    if criterion is None:
        config = config.changed(
            fair=None, max_gap=None, fair_also=(), known_group=False, select_share=None
        )
    else:
        target, fitter = Target.parse(f"{criterion}:{max_gap}"), fitter_of(spec, kept.sums)
        if not fitter.can_fit(target):
            raise InputError(
                f"With more than two classes each target needs counts of its own. Train again "
                f"with --fair-also {target}."
            )
        rule = fitter.fit(target).rule
        others = [str(other) for other in config.targets if other != target]
        config = config.changed(
            fair=criterion,
            max_gap=max_gap,
            fair_also=others,
            known_group=spec.known_group,
            select_share=fitter.select_share,
        )
    spec = spec.model_copy(update={"rule": rule})
    names, small = spec.vocabulary, fitter_of(spec, kept.sums).small_groups()
    assessment = assess(kept.test.counts(spec, names), names, small_groups=small)
    section, warnings = kept.section(spec) if rule else (None, [])
    warnings = collapse_first(assessment, [*kept.warnings, *warnings])
    changed = {"fair_target": section, "derived_from": run.path.name, "warnings": warnings}

    folder.require_unused()
    with folder.locked():
        for path in (source.schema, source.checkpoint, run.path / "README.txt"):
            if path.exists():
                shutil.copy(path, out)
        if run.report["privacy"]:
            shutil.copytree(source.ledger(0).parent, folder.ledger(0).parent)
        kept.write(out)
        write_atomically(folder.config, config.to_toml())
        write_arrays(folder.model, arrays, spec)
        predictions = {"prediction": kept.test.predictions(spec)}
        write_predictions(folder, spec, kept.test.labels, kept.test.groups, predictions)
        write_report(folder, run.report | assessment | changed, config)
        # After the report, so that a copy that was cut short is never resumed as a training run.
        stated = manifest.model_dump() | {"settings": config.settings()}
        write_atomically(folder.manifest, to_json(stated))
    return Run(out, run._model, run._device)
