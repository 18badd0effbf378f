"""`adapt`: a run of the method of that name, on labelled sources and unlabelled targets."""

from pathlib import Path
from typing import Any

from secure_dbfed.config.settings import ConfigLike, adapt_settings
from secure_dbfed.errors import InputError
from secure_dbfed.inference.run import Run
from secure_dbfed.runs import training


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
