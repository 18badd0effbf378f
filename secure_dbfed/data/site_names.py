"""The names of clients, from their files or from how a caller passed their rows."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from secure_dbfed.data.tensors import is_triple
from secure_dbfed.errors import InputError


def name_sites(data: Any) -> dict[str, Any]:
    """One source, a list of them or a mapping by name, as a mapping by name."""
    if isinstance(data, Mapping):
        sites = {str(name): source for name, source in data.items()}
    elif not isinstance(data, list | tuple) or is_triple(data):
        sites = {"the data": data}
    elif data and all(isinstance(source, str | Path) for source in data):
        sites = dict(zip(_file_names([Path(path) for path in data]), data, strict=True))
    else:
        sites = {f"client-{i}": source for i, source in enumerate(data)}
    if not sites:
        raise InputError("The data is empty. Pass at least one data frame.")
    return sites


def _file_names(paths: Sequence[Path]) -> list[str]:
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(
            "One file is given twice, so its rows would be in two sites and lose twice the ε. "
            "Give each --data file once."
        )
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    common = os.path.commonpath([path.absolute() for path in paths])
    return [path.absolute().relative_to(common).as_posix() for path in paths]
