"""Under DP a run or a sweep has two folders: one to hand on, and a private one for its owner."""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from secure_dbfed.errors import InputError, NewerFormatError, WriteError, quoted
from secure_dbfed.locks import locked, require_trusted_locks
from secure_dbfed.storage import Document, read_document, to_json, write_atomically
from secure_dbfed.store.guides import PRIVATE_GUIDE
from secure_dbfed.store.starting import MARK, leftovers, remove, require_empty, starting

LINK = "run-id.json"


class Link(Document):
    """run-id.json, in both folders. They belong together if their ids are equal."""

    format_version: int = 1
    id: str
    kind: str
    private_out: tuple[str, ...] = ()  # relative to the shared folder, and absolute


class SharedFile:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "Folder", _: object = None) -> Path:
        return folder.path / self._name


class PrivateFile(SharedFile):
    def __get__(self, folder: "Folder", _: object = None) -> Path:
        return folder.private / self._name


class Folder:
    """`private` is where exact files lie. It is `path` itself without DP, and in earlier runs."""

    kind: ClassVar[str] = "run"
    manifest_name: ClassVar[str] = "run.json"

    def __init__(self, path: Path, private_out: str | Path | None = None) -> None:
        self.path = path
        self._private_out = Path(private_out).expanduser() if private_out else None
        self.private = _found(path, self._private_out)

    @property
    def manifest(self) -> Path:
        """It is written last in a set-up."""
        return self.private / self.manifest_name

    @property
    def is_split(self) -> bool:
        return self.private != self.path

    @property
    def _private_option(self) -> str:
        return "--private-out" if self.is_split else "--out"

    @property
    def has_private(self) -> bool:
        return not self.is_split or _belong_together(self.path, self.private)

    def require_private(self) -> None:
        """A place that the user has named is noted, so that it need not be named again."""
        link = read_link(self.path)
        if link is None:
            beside = self._private_out or _usual_place(self.path)
            if not self.manifest.exists() and (beside / LINK).exists():
                raise InputError(
                    f"{self.path} has lost its {LINK}. If {beside} is its private folder, copy "
                    "the file from there."
                )
        elif not self.has_private:
            fault = "is missing"
            if (self.private / LINK).exists():
                fault = f"belongs to another {self.kind}, since its {LINK} differs"
            raise InputError(
                f"This needs the private folder of {self.path}, and {self.private} {fault}. "
                "Put the right one there, or name it with --private-out."
            )
        elif _found(self.path, None).resolve() != self.private.resolve():
            with suppress(WriteError):  # the folder may be read-only
                write_atomically(self.path / LINK, self._link(link.id))

    def prepare(self, *, split: bool) -> None:
        """Choose the layout of a new run, or refuse its folders. It writes nothing."""
        self.require_unused()
        self.private = self._private_out or _usual_place(self.path) if split else self.path
        require_trusted_locks(self.private, self._private_option)
        if not split:
            return
        shared, private = self.path.resolve(), self.private.resolve()
        if private.is_relative_to(shared) or shared.is_relative_to(private):
            raise InputError(
                f"--private-out {self.private} and {self.path} must not lie one inside the other, "
                "since only the second may be handed on. Choose another --private-out."
            )
        if not self._private_out and not _has_room_beside(self.path):
            raise InputError(
                f"A private {self.kind} keeps exact data in a folder beside {self.path}, which is "
                "a mount point, the current folder, or in a folder that cannot be written. Name "
                "a lasting place outside it with --private-out."
            )
        self._private_leftovers()

    def require_unused(self, known: Collection[str] = ()) -> list[Path]:
        """It may hold what a failed start left, which is returned."""
        is_set_up = (self.path / LINK).exists() and not (self.path / MARK).exists()
        if is_set_up or (self.has_private and self.manifest.exists()):
            resume = f", or continue it with --resume {quoted(self.path)}"
            is_over = self.kind == "run" and (self.path / "report.json").exists()
            raise InputError(
                f"{self.path} already exists and holds a {self.kind}, which is never overwritten. "
                f"Choose another --out{'.' if is_over else resume}"
            )
        return require_empty(self.path, known)

    def _private_leftovers(self) -> list[Path]:
        if self.manifest.exists() or (left := leftovers(self.private)) is None:
            raise InputError(
                f"The private folder {self.private} already exists and is not empty, and it is "
                "never overwritten. Move it away, or choose another --out or --private-out."
            )
        return left

    @contextmanager
    def starting(
        self, id_: str | None, texts: Mapping[Path, str], others: Iterable[Path]
    ) -> Iterator[None]:
        """Clear a failed start, and write `texts` while the block writes the private `others`.

        The caller holds the lock.
        """
        remove(self.require_unused())
        with ExitStack() as both:
            if self.is_split:
                assert id_
                remove(self._private_leftovers())
                self._make_folders()
                shared = {path: text for path, text in texts.items() if path.parent == self.path}
                both.enter_context(
                    starting(self.path, shared | {self.path / LINK: self._link(id_)})
                )
                texts = {path: text for path, text in texts.items() if path not in shared} | {
                    self.private / LINK: self._link(id_),
                    self.private / "README.txt": PRIVATE_GUIDE,
                }
            both.enter_context(starting(self.private, texts, others))
            yield

    def forget_start(self) -> None:
        """A set-up may be killed at its very end."""
        for folder in (self.path, self.private):
            (folder / MARK).unlink(missing_ok=True)

    def make_like(self, other: "Folder") -> None:
        """Make a folder for further results of the `other` run, with the same layout and id."""
        if not (link := read_link(other.path)):
            make_folder(self.path)
            return
        if self.path.parent == other.path:
            self.private = other.private / self.path.name
        elif not self.is_split:
            self.private = _usual_place(self.path)
        self._make_folders()
        for folder in (self.private, self.path):
            write_atomically(folder / LINK, self._link(link.id))

    def _make_folders(self) -> None:
        make_folder(self.path)
        make_folder(self.private, "--private-out")
        # Another user may own a mounted folder. Each file in it is still for its writer alone.
        with suppress(PermissionError):
            self.private.chmod(0o700)

    def _link(self, id_: str) -> str:
        places: tuple[str, ...] = ()
        if (private := self.private.resolve()) != _usual_place(self.path).resolve():
            places = (str(private),)
            with suppress(ValueError):  # on Windows, no path leads to another drive
                places = os.path.relpath(private, self.path.resolve()), *places
        return to_json(Link(id=id_, kind=self.kind, private_out=places).model_dump())

    @contextmanager
    def locked(self) -> Iterator[None]:
        make_folder(self.private, "--private-out" if self._private_out else "--out")
        busy = f"Another process is training in {self.path}. Let it end."
        with locked(self.private / ".lock", self._private_option, busy):
            yield


def read_link(folder: Path) -> Link | None:
    """A damaged one matches no private folder, and the model can still be used."""
    if not os.path.isfile(folder / LINK):  # noqa: PTH113  # it also passes over a closed folder
        return None
    try:
        return read_document(folder / LINK, Link, "")
    except NewerFormatError:
        raise
    except InputError:
        return Link(id="", kind="")


def _belong_together(shared: Path, private: Path) -> bool:
    one, other = read_link(shared), read_link(private)
    return bool(one and other and one.id and one.id == other.id)


def _found(path: Path, private_out: Path | None) -> Path:
    if (link := read_link(path)) is None:
        return path
    if private_out:
        if private_out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--private-out must lie outside {path}, which may be handed on.")
        return private_out
    noted = [(path / place).resolve() for place in link.private_out]
    places = [_usual_place(path), *noted]
    return next((place for place in places if _belong_together(path, place)), places[-1])


def _usual_place(path: Path) -> Path:
    """Beside the folder, unless that would be inside another that may be handed on."""
    whole = path.resolve()
    if outer := next((above for above in whole.parents if read_link(above)), None):
        return _found(outer, None) / whole.relative_to(outer)
    return Path(f"{whole if _is_nameless(path) or path.is_symlink() else path}.private")


def _is_nameless(path: Path) -> bool:
    return path.name in ("", "..")


def _has_room_beside(path: Path) -> bool:
    """Beside a mount point, a container would lose the ledgers when it ends."""
    if _is_nameless(path) or os.path.ismount(path.resolve()):
        return False
    beside = _usual_place(path)
    return not (path.is_dir() and beside.parent.is_dir()) or os.access(beside.parent, os.W_OK)


def make_folder(path: Path, option: str = "--out") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WriteError.of(error, path) from error
        raise InputError(
            f"Cannot create {path}: {error.strerror}. Choose another {option}."
        ) from error
