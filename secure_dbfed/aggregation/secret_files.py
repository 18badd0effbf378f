"""Files that hold a secret: private from their first byte, never overwritten and never quoted."""

import logging
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from secure_dbfed.errors import InputError, quoted
from secure_dbfed.storage import require_known_version

_MOST_BYTES = 100_000

log = logging.getLogger(__name__)

S = TypeVar("S")


def read_secret(
    path: Path | str, kind: str, newest: int, parse: Callable[[dict[str, Any]], S], remedy: str
) -> S:
    try:
        with Path(path).open("rb") as file:
            content, mode = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}. {remedy}") from error
    try:
        fields = tomllib.loads(content.decode("utf-8-sig"))
        require_known_version(fields, newest, str(path))
        secret = parse(fields)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):  # not chained: these may quote the secret
        article = "an" if kind[0] in "aeiou" else "a"
        raise InputError(f"{path} is damaged, or is not {article} {kind} file. {remedy}") from None
    if os.name == "posix" and mode & 0o077:
        log.warning(
            "Other users have access to the %s %s. Run: chmod 600 %s", kind, path, quoted(path)
        )
    return secret


def write_secret(path: Path | str, notice: str, fields: Mapping[str, int | str]) -> None:
    write_new(path, notice + tomli_w.dumps(fields), 0o600)


def write_new(path: Path | str, text: str, mode: int = 0o644) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        raise InputError(
            f"{path} already exists, and is never overwritten. Choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot create {path}: {error.strerror}. Choose another --out."
        ) from error
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        Path(path).unlink()
        raise
