"""Where derived data lies during a run, and on request between runs."""

import os
import stat
from pathlib import Path

from platformdirs import user_cache_path

from secure_dbfed.errors import InputError

VARIABLE = "SECURE_DBFED_CACHE"


def keeps_copies() -> bool:
    """Copies of private images outlast a run only where the user has chosen a place for them."""
    return bool(os.environ.get(VARIABLE))


def cache_folder() -> Path:
    """Made for its owner alone: it holds copies of private images."""
    chosen = os.environ.get(VARIABLE)
    folder = Path(chosen).expanduser() if chosen else user_cache_path("secure-dbfed", False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder that the user named, such as /tmp, is theirs to set. Its files are still 0600.
        if not chosen and stat.S_IMODE(folder.stat().st_mode) != 0o700:
            folder.chmod(0o700)
    except OSError as error:
        raise unwritable(folder, error) from error
    return folder


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write the cache in {folder}: {error.strerror or error}. "
        f"Set {VARIABLE} to a writable folder with room."
    )
