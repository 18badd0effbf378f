"""A folder's first files, written so that a start that fails or is killed can be made again."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError, WriteError
from secure_dbfed.storage import Document, read_document, write_atomically

MARK = ".starting.json"
_DRAFT = re.compile(r"\.(.+)\.\w{8}\.tmp")  # as `write_atomically` names them


class _Mark(Document):
    """Which files a start writes. Texts have a digest, since a user may have some by that name."""

    format_version: int = 1
    files: dict[str, str | None]


@contextmanager
def starting(
    folder: Path, texts: Mapping[Path, str], others: Iterable[Path] = ()
) -> Iterator[None]:
    """Write `texts`, while the block writes `others`. The folder is locked, and was unused."""
    listed = dict.fromkeys(others) | {path: _digest(text.encode()) for path, text in texts.items()}
    mark = _Mark(files={_name(folder, path): digest for path, digest in listed.items()})
    try:
        write_atomically(folder / MARK, mark.model_dump_json())
        for path in listed:
            with errors_for(path):
                path.parent.mkdir(exist_ok=True)
        for path, text in texts.items():
            write_atomically(path, text)
        yield
    except WriteError as error:
        error.then = "Then run the same command again."
        raise
    (folder / MARK).unlink()


def leftovers(folder: Path, known: Collection[str] = ()) -> list[Path] | None:
    """What a failed start left, or None if the folder holds anything else.

    `known` names the files of a start that left no mark, as those of older releases did not.
    """
    if not folder.is_dir():
        return None if folder.exists() else []
    files: dict[str, str | None] = dict.fromkeys(known)
    if (folder / MARK).exists():
        files = read_document(folder / MARK, _Mark, "Choose another --out.").files
    files[MARK], found = None, []
    folders = {Path(name).parent.as_posix() for name in files}
    for path in folder.rglob("*"):
        name, draft = _name(folder, path), _DRAFT.fullmatch(path.name)
        if name == ".lock":
            continue
        if path.is_symlink():
            return None
        if path.is_dir():
            is_ours = name in folders
        elif draft:
            is_ours = _name(folder, path.with_name(draft[1])) in files
        else:
            is_ours = name in files and files[name] in (None, _digest(path.read_bytes()))
        if not is_ours:
            return None
        found.append(path)
    # Files before their folders, and the mark last, so that removing them can be cut short too.
    return sorted(found, key=lambda path: (path.name == MARK, -len(path.parts)))


def require_empty(folder: Path, known: Collection[str] = ()) -> list[Path]:
    """But for what a failed start left, which is returned."""
    if (left := leftovers(folder, known)) is None:
        raise InputError(
            f"{folder} already exists and is not an empty folder. Choose another --out."
        )
    return left


def remove(left: Iterable[Path]) -> None:
    for path in left:
        (path.rmdir if path.is_dir() else path.unlink)()


def _name(folder: Path, path: Path) -> str:
    return path.relative_to(folder).as_posix()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
