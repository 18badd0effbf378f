"""The config.toml that a run writes. Cut short, it would still parse, and could lack its ε."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from secure_dbfed.errors import InputError

_log = logging.getLogger(__name__)

# Comments, so that the file stays a plain config that every release reads.
END = "# End of the settings."
_START = "# Written by secure-dbfed. Keep the closing comment, which shows that nothing is lost."


def config_text(settings: Mapping[str, Any]) -> str:
    return f"{_START}\n{_as_toml(settings)}{END}\n"


def require_whole(path: Path) -> None:
    if is_cut(path):
        raise InputError(
            f"{path} was written by a run and has lost its end, where settings such as dp_epsilon "
            "may have been. Restore it from a copy. In the folder of a run or a sweep, --resume "
            f"writes it again. If you shortened it on purpose, end it with the line: {END}"
        )
    if path.is_file() and not path.stat().st_size:
        _log.warning("%s is empty, so it sets nothing, and no dp_epsilon either.", path)


def is_cut(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        text = path.read_text("utf-8-sig", errors="ignore")
    except OSError:  # reading the settings explains that
        return False
    lines = [line.strip() for line in text.splitlines()]
    if any(line.startswith(END) for line in lines):
        return False
    if _START in lines or (text and _START.startswith(text)):
        return True
    return _is_less_than_its_folder_says(path, text)


def _is_less_than_its_folder_says(path: Path, text: str) -> bool:
    if path.name != "config.toml":
        return False
    for manifest in ("run.json", "sweep.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            whole = _as_toml(json.loads(path.with_name(manifest).read_bytes())["settings"])
            return whole.startswith(text) and text.rstrip() != whole.rstrip()
    marks = ("report.json", "adapt.json")
    return not text and any(path.with_name(mark).exists() for mark in marks)


def _as_toml(settings: Mapping[str, Any]) -> str:
    return tomli_w.dumps({name: v for name, v in settings.items() if v not in ([], {})})
