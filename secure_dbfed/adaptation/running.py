"""`adapt`: a run of the method of that name, on labelled sources and unlabelled targets."""

from pathlib import Path
from typing import Any

from secure_dbfed.adaptation.folder import ADAPT_GUIDE
from secure_dbfed.adaptation.loading import load_domains
from secure_dbfed.adaptation.results import keep_source_only, write_adaptation
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.config.stated import ConfigLike, adapt_settings
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError
from secure_dbfed.inference.run import Run
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.runs import sources, training
from secure_dbfed.runs.kinds import Kind
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.store.folder import RunFolder


class Adaptation(Kind):
    guide = ADAPT_GUIDE

    def load(
        self,
        config: TrainConfig,
        supplied: Supplied,
        schema: Schema | None = None,
        site: str | None = None,
        survey: Survey | None = None,
    ) -> tuple[TrainConfig, Dataset]:
        split = sources.split_of(config, site, survey)
        schema = sources.schema_of(config, schema, split)
        return load_domains(config, supplied.data, supplied.test, schema, split)

    def write_results(self, folder: RunFolder, outcome: Outcome, metrics: OwnMetrics) -> None:
        write_adaptation(folder, outcome)

    def salvage(self, outcome: Outcome) -> str:
        return keep_source_only(outcome)


def adapt(
    config: ConfigLike = None,
    *,
    source: Any = None,
    target_domain: Any = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    progress: bool = False,
) -> Run:
    """Learn from labelled sources for a target domain without labels, and write a run folder.

    `config` is a mapping of the command's options, such as {"target": "label"}, or the path of
    a TOML file. `source` and `target_domain` are each a data frame or a path, or a list or a
    dict of them with one for each client. `resume` finishes the run in that folder, and needs
    any data frames again.
    """
    settings = adapt_settings(config)
    if resume is None:
        return training.train(settings, out=out, data=source, test=target_domain, progress=progress)
    if out is not None and Path(out).resolve() != Path(resume).resolve():
        raise InputError("A resumed run stays in its folder. Leave out --out.")
    return training.resume(resume, settings, data=source, test=target_domain, progress=progress)
