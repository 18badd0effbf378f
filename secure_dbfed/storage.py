"""Versioned documents on disk, written so that a crash never leaves half a file."""

import errno
import hashlib
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from csv import writer as csv_writer
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from secure_dbfed.disk_space import write_with_reserve
from secure_dbfed.errors import InputError, NewerFormatError, suggestion

Content = dict[str, Any]
Written = bytes | Iterable[bytes]  # whole, or in blocks that can be gone through again
Upgrades = Mapping[int, Callable[[Content], Content]]  # by the version that each starts from

_NUMBER_OR_SIGN = re.compile(r"[+-](\d+([.,]\d*)?([eE][+-]?\d+)?)?")
_FILES_AT_ONCE = 100  # that are kept open
_CANNOT_FLUSH = errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS


class Document(BaseModel):
    """A stored structure. An unknown field is a mistake, not something to skip."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    upgrades: ClassVar[Upgrades] = {}  # from `secure_dbfed.migrations`


D = TypeVar("D", bound=Document)


def write_atomically(path: Path, content: str | Written) -> None:
    """Replace `path` durably. The file is readable by its owner alone."""
    write_together({path: content.encode() if isinstance(content, str) else content})


def write_together(contents: Mapping[Path, Written]) -> None:
    """Replace each file atomically, with less waiting for the disk than one after another."""
    for start in range(0, len(contents), _FILES_AT_ONCE):
        some = dict(islice(contents.items(), start, start + _FILES_AT_ONCE))
        size = sum(len(block) for content in some.values() for block in _blocks(content))
        write_with_reserve(next(iter(some)), size, partial(_replace, some))


def _blocks(content: Written) -> Iterable[bytes]:
    return [content] if isinstance(content, bytes) else content


def _replace(contents: Mapping[Path, Written]) -> None:
    drafts: dict[Path, str] = {}
    try:
        with ExitStack() as opened:
            handles = []
            for path, content in contents.items():
                handle, drafts[path] = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
                file = opened.enter_context(os.fdopen(handle, "wb"))
                file.writelines(_blocks(content))
                file.flush()
                handles.append(handle)
                if len(contents) > 1 and hasattr(os, "posix_fadvise"):  # the disk begins at once
                    os.posix_fadvise(handle, 0, 0, os.POSIX_FADV_DONTNEED)
            for handle in handles:
                flush_to_disk(handle)
        for path in contents:
            Path(drafts[path]).replace(path)
            del drafts[path]
    finally:
        for draft in drafts.values():
            Path(draft).unlink(missing_ok=True)
    for folder in {path.parent for path in contents}:
        _flush_folder(folder)


def flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (*_CANNOT_FLUSH, errno.ENOTTY):
                raise


def _flush_folder(path: Path) -> None:
    if os.name == "posix":  # a rename itself must survive a power cut
        folder = os.open(path, os.O_RDONLY)
        try:
            flush_to_disk(folder)
        except OSError as error:
            if error.errno not in _CANNOT_FLUSH:  # as on SMB, whose server makes the rename
                raise
        finally:
            os.close(folder)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def to_csv(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text can run as a spreadsheet formula."""
    lines: list[str] = []
    # Before Python 3.13, csv may leave a carriage return unquoted unless lines end in one.
    writer = csv_writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    if header is not None:
        writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell if _NUMBER_OR_SIGN.fullmatch(cell) else "'" + cell
    return cell


def read_mapping(path: Path, remedy: str) -> dict[str, Any]:
    """Read a JSON file, or a TOML file by any other name."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged. {remedy}")
    return content


def read_document(path: Path, kind: type[D], remedy: str) -> D:
    return parse_document(read_mapping(path, remedy), kind, str(path), remedy)


def parse_document(content: Mapping[str, Any], kind: type[D], source: str, remedy: str) -> D:
    current = in_current_form(content, kind, source, remedy)
    try:
        return kind.model_validate(current)
    except ValidationError as error:
        raise InputError(f"{source} is not valid: {explain(error, kind)} {remedy}") from error


def in_current_form(
    content: Mapping[str, Any], kind: type[Document], source: str, remedy: str
) -> Content:
    newest = kind.model_fields["format_version"].default
    require_known_version(content, newest, source)
    try:
        return upgraded(content, kind.upgrades, newest)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source} was changed or damaged. {remedy}") from error


def upgraded(content: Mapping[str, Any], steps: Upgrades, newest: int) -> Content:
    """Content that states no version is taken to be of the newest."""
    current = dict(content)
    for version in range(content.get("format_version", newest), newest):
        current = steps.get(version, dict)(current) | {"format_version": version + 1}
    return current


def with_checksum(content: Content) -> Content:
    """The checksum catches damage that still parses. It is no defence against the file's owner."""
    rest = {name: value for name, value in content.items() if name != "checksum"}
    return rest | {"checksum": hashlib.sha256(canonical_json(rest)).hexdigest()}


def canonical_json(content: Content) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def checksummed_canonical(canonical: bytes) -> bytes:
    """As `checksummed_json`, for a document that is at hand in its canonical form."""
    checksum = hashlib.sha256(canonical).hexdigest().encode()
    return b'%b,"checksum":"%b"}\n' % (canonical[:-1], checksum)


def checksummed_json(document: Document, indent: int | None = None) -> bytes:
    content = with_checksum(document.model_dump(mode="json", exclude_none=True))
    return pydantic_core.to_json(content, indent=indent) + b"\n"


def read_checksummed(path: Path, kind: type[D], source: str, remedy: str) -> D:
    content = in_current_form(read_mapping(path, remedy), kind, source, remedy)
    if content != with_checksum(content):
        raise InputError(f"{source} was changed or damaged. {remedy}")
    del content["checksum"]
    return parse_document(content, kind, source, remedy)


def require_known_version(content: Mapping[str, Any], newest: int, source: str) -> None:
    version = content.get("format_version", newest)
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{source} has the format version {version!r}. Expected {newest}.")
    if version > newest:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release reads up to {newest}. "
            "Upgrade secure-dbfed."
        )


def explain(error: ValidationError, kind: type[BaseModel]) -> str:
    """The first fault that pydantic found, as a sentence."""
    fault = error.errors()[0]
    where = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        hint = f" {suggestion(where, kind.model_fields)}" if len(fault["loc"]) == 1 else ""
        return f"{where!r} is not a known setting.{hint}"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return f"{where}: {fault['msg'][0].lower()}{fault['msg'][1:]}."
