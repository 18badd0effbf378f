"""Results go to standard output. Warnings and errors go to standard error."""

import atexit
import errno
import gc
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import typer

from secure_dbfed.errors import InputError, SecureDbfedError, WriteError

if TYPE_CHECKING:
    from secure_dbfed.notices import Notice
    from secure_dbfed.report.blocks import Block

P = ParamSpec("P")
_warned: set[str] = set()


def tell(message: str, style: str = "") -> None:
    from rich.console import Console

    from secure_dbfed.report.terminal import plain

    Console(file=sys.stderr, soft_wrap=True).print(plain(message, style))


def warn(warnings: Iterable["Notice | str"]) -> None:
    """A warning that was given before training is not repeated with the report."""
    from secure_dbfed.notices import Notice, paragraphs

    new = {str(one): one for one in warnings if str(one) not in _warned}
    _warned.update(new)
    notices = [one for one in new.values() if isinstance(one, Notice)]
    plain = [one for one in new.values() if isinstance(one, str)]
    for text in (*plain, *paragraphs(notices, exact=True)):
        tell(f"Warning: {text}", "yellow")


def warn_of(report: dict[str, Any]) -> None:
    from secure_dbfed.store.report import Noticed

    warn(Noticed.model_validate(report).notices)


def show(result: Any, as_json: bool, describe: Callable[[Any], Iterable["Block"]]) -> None:
    from rich.console import Console

    from secure_dbfed.report.terminal import draw
    from secure_dbfed.storage import to_json

    if as_json:
        sys.stdout.write(to_json(result))
    else:
        draw(Console(), describe(result))


def tell_saved(path: Path, private_out: Path | None = None) -> None:
    """Where a run or a sweep lies, and what of it may be handed on."""
    from secure_dbfed.store.folder import RunFolder, is_sweep
    from secure_dbfed.sweeps.folder import SweepFolder

    folder = (SweepFolder if is_sweep(path) else RunFolder)(path, private_out)
    if folder.is_split:
        tell(f"Keep {folder.private} to yourself: it holds exact data and the ledgers.")
        if isinstance(folder, SweepFolder) and not folder.is_shareable:
            tell(f"The runs without --dp-epsilon are unprotected, so do not hand {path} on.")
        else:
            tell(f"You may hand on {path} whole, given what its report lists as not covered.")
    opening = f". Open {path / 'report.html'}" * isinstance(folder, SweepFolder)
    tell(f"Saved in {path}{opening}")


def write_new(path: Path, content: str | Iterable[bytes]) -> None:
    from secure_dbfed.storage import write_atomically
    from secure_dbfed.store.private import make_folder

    require_new(path)
    make_folder(path.parent)
    try:
        write_atomically(path, content)
    except WriteError as error:
        raise InputError(f"{error} Or choose another --out.") from error


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten. Choose another --out.")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


def _explained(error: Exception) -> Exception:
    """A library's own write, or one to standard output, gets the same remedy as ours."""
    no_room = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    if type(error) is OSError and error.errno in no_room:
        return WriteError.of(error, error.filename2 or error.filename or "the output")
    return error


def _out_of_memory() -> tuple[type[Exception], ...]:
    """PyTorch's own error can only have been raised if PyTorch is loaded."""
    torch = sys.modules.get("torch")
    return (MemoryError, torch.OutOfMemoryError) if torch else (MemoryError,)


@contextmanager
def _with_few_full_collections() -> Iterator[None]:
    """Each one walks all that PyTorch and SciPy define, while they load and again at exit."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100 * old)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def handling_failures(command: Callable[P, None]) -> Callable[P, None]:
    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        log, handler = logging.getLogger("secure_dbfed"), _Warnings()
        _warned.clear()
        log.addHandler(handler)
        log.propagate = False  # Opacus gives the root logger a handler of its own
        try:
            with _with_few_full_collections():
                command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (SecureDbfedError, OSError) as error:
            tell(f"Error: {_explained(error)}", "red")
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except _out_of_memory():
            tell("Error: Out of memory. Use a smaller batch, model or data set.", "red")
            raise typer.Exit(1) from None
        except KeyboardInterrupt as interruption:
            tell(" ".join(["Interrupted.", *getattr(interruption, "__notes__", [])]))
            raise typer.Exit(130) from None
        finally:
            log.removeHandler(handler)
            log.propagate = True

    return run
