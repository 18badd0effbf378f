"""Agree on a schema and describe the cohort, for sites whose files are all on this machine."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.config.stated import ConfigLike, description_settings, settings_of
from secure_dbfed.runs.kinds import kind_of
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.training import start
from secure_dbfed.store.folder import RunFolder, fresh_path

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Description:
    path: Path
    report: dict[str, Any]  # the content of report.json

    @property
    def schema(self) -> Path:
        """The file to give as `schema` to the training that follows."""
        return RunFolder(self.path).schema


def describe(
    config: ConfigLike = None, *, out: str | Path | None = None, data: Any = None
) -> Description:
    """Draft a schema, check the sites and make the cohort table. Nothing is trained.

    `config` and `data` are as for `train`, whose settings for a model are passed over. The results
    go to `out`, which is by default a new folder under `runs/`.
    """
    given = TrainConfig(**settings_of(config))  # so that a misspelt setting is not passed over
    stated = TrainConfig(**description_settings(settings_of(given)))
    folder = RunFolder(fresh_path("describe") if out is None else Path(out), stated.private_out)
    folder.prepare(split=stated.dp_epsilon is not None)
    supplied = Supplied(data)
    stated, dataset = kind_of(stated).load(stated, supplied)
    for warning in dataset.notices.private:
        _log.warning("%s", warning)
    start(folder, stated, dataset, supplied)
    return Description(folder.path, folder.read_report())
