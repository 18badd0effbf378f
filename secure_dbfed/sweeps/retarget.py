"""Another rule for a finished run, among those that it has already paid for."""

import shutil
from pathlib import Path

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.criteria import BOUNDS, Target
from secure_dbfed.inference.run import Run
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.results.by_attribute import add_attributes
from secure_dbfed.results.by_site import SiteResults, add_noised_sites
from secure_dbfed.results.findings import CountedRows, findings_of, fit_section, report_of
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.results.writing import write_predictions, write_report
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.arrays import read_arrays, write_arrays
from secure_dbfed.store.fit import StoredFit
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import RunReport

_OF_TRAINING = {"training", "learning_curves", "early_stopping", "training_mix", "test_count_noise"}
_OF_TRAINING |= {"proxies_sought", "proxies", "tested_on", "site_checks", "sites_compared"}
_OF_TRAINING |= {"sites_unchecked"}


def retarget(
    run: Run,
    out: Path | RunFolder,
    target: Target | None,
    metrics: OwnMetrics | None = None,
) -> Run:
    """A copy of a --fair run with another rule, or none. It reads no data and spends no ε."""
    source, folder = RunFolder(run.path), out if isinstance(out, RunFolder) else RunFolder(out)
    arrays, spec = read_arrays(source.model, ModelSpec)
    if not spec.group_outputs:
        raise InputError(
            f"The run in {run.path} has no counts to fit a rule to. Train with --fair."
        )
    first = RunReport.model_validate(run.report)
    stored, manifest = StoredFit.read(run.path), source.read_manifest()
    config, rule = TrainConfig(**manifest.settings), None
    if target is None:
        config = config.changed(fair=None, fair_also=(), known_group=False, **dict.fromkeys(BOUNDS))
    elif fit := stored.rules.fits.get(str(target)):
        rule, others = fit.rule, [str(other) for other in config.targets if other != target]
        config = config.changed(
            fair=target.criterion, fair_also=others, known_group=spec.known_group, **target.bounds
        )
    else:
        raise InputError(
            f"The run in {run.path} keeps no rule for this target, and each needs counts of its "
            f"own. Train again with --fair-also {target}."
        )
    spec = spec.with_rule(rule)
    by_site, noised = SiteResults(spec, stored.test, stored.owners), None
    if first.test_count_noise:
        noised = _noised_counts(stored, target)
    counted = (
        CountedRows.of(spec.vocabulary, noised) if noised else CountedRows.exact(spec, stored.test)
    )
    findings = findings_of(
        spec,
        counted,
        fit_section(spec, stored.rules),
        small_groups=first.small_groups,
        aim=config.aim,
    )
    notices = list(stored.warnings)
    own_metrics = (
        metrics.values([(spec, stored.test)], [] if noised else notices) if metrics else {}
    )
    report = report_of(RunReport, first.provenance(), spec, findings, notices)
    report.derived_from = run.path.name
    add_attributes(report, counted, run._reader.attributes())
    if noised:
        add_noised_sites(report, noised, spec.vocabulary, stored.owners)
    else:
        by_site.add_to(report)
    for name in _OF_TRAINING & first.model_fields_set:
        setattr(report, name, getattr(first, name))
    if own_metrics and not noised:
        report.metrics = own_metrics

    if folder is not out:
        folder.prepare(split=source.is_split)
        folder.make_like(source)
    with folder.locked():
        copies = {source.schema: folder.path, run.path / "README.txt": folder.path}
        copies |= dict.fromkeys([source.checkpoint, source.curves], folder.private)
        for path, to in copies.items():
            if path.exists():
                shutil.copy(path, to)
        if first.privacy:
            shutil.copytree(source.ledgers, folder.ledgers)
        stored.write(folder.path)
        if own_metrics and noised:
            write_atomically(folder.metrics, to_json(own_metrics))
        write_atomically(folder.config, config.to_toml())
        write_arrays(folder.model, arrays, spec)
        predictions = {"prediction": stored.test.predictions(spec)}
        write_predictions(folder, spec, stored.test, predictions)
        write_atomically(folder.scores, by_site.scores_csv())
        write_report(folder, report, config)
        # After the report, so that a copy that was cut short is never resumed as a training run.
        stated = manifest.model_dump(mode="json") | {"settings": config.settings()}
        write_atomically(folder.manifest, to_json(stated))
    return Run(folder.path, run._model, run._device)


def _noised_counts(stored: StoredFit, target: Target | None) -> Evaluated:
    """Protected test rows were counted for the rules that the run had planned, and for none."""
    if str(target) not in stored.tables:
        raise InputError(
            "The test rows were counted with noise, and not for this rule. Train again with "
            f"--fair-also {target}, or with --exact-test-counts."
        )
    tables = dict.fromkeys(stored.tables.index(str(one)) for one in (target, None))
    return Evaluated.of(stored.counts, list(tables), stored.owners.sites)
