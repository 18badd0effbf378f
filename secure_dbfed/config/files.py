"""The config.toml that a run writes. Cut short, it would still parse, and could lack its ε."""

import json
import logging
import tomllib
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

# The first release wrote no such comments, but always these keys in this order.
_OLD_TRAIN = (
    *("format_version", "all_races", "method", "model", "pretrained", "freeze_backbone"),
    *("slice_rule", "fairfed_beta", "reweigh", "partition", "known_group", "rounds"),
    *("local_epochs", "batch_size", "lr", "lr_schedule", "optimizer", "weight_decay", "dp_engine"),
    *("encrypt", "device", "seed"),
)
_OLD_ADAPT = (
    *("scaling", "invariance_weight", "specificity_weight", "one_class_weight"),
    *("reconstruction_weight", "self_training_weight", "format_version", "model", "pretrained"),
    *("freeze_backbone", "rounds", "batch_size", "lr", "device", "seed"),
)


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
    return _is_less_than_its_folder_says(path, text) or _is_cut_in_the_old_order(text)


def _is_less_than_its_folder_says(path: Path, text: str) -> bool:
    if path.name != "config.toml":
        return False
    for manifest in ("run.json", "sweep.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            whole = _as_toml(json.loads(path.with_name(manifest).read_bytes())["settings"])
            return whole.startswith(text) and text.rstrip() != whole.rstrip()
    marks = ("report.json", "adapt.json")
    return not text and any(path.with_name(mark).exists() for mark in marks)


def _is_cut_in_the_old_order(text: str) -> bool:
    """It has that release's keys up to some point, and none of the last. Nobody types that."""
    try:
        stated = tomllib.loads(text)
    except (ValueError, RecursionError):
        return False
    # Only UTKFace gives a person cause to write all_races, the first key that gives a run away.
    fewest = _OLD_TRAIN.index("slice_rule") + 1 if stated.get("dataset") == "utkface" else 2
    for order, least, last in (_OLD_TRAIN, fewest, "encrypt"), (_OLD_ADAPT, 7, "device"):
        found = tuple(name for name in stated if name in order)
        if least <= len(found) <= order.index(last) and found == order[: len(found)]:
            return True
    return False


def _as_toml(settings: Mapping[str, Any]) -> str:
    return tomli_w.dumps({name: v for name, v in settings.items() if v not in ([], {})})
