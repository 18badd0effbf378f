"""File locks, which the system frees when their holder dies.

Some shared file systems grant a lock to every machine at once. There two jobs could each write a
ledger without the other's charge, so those are refused.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError

# Mount options of NFS, SMB, Lustre, GFS2, OCFS2 and AFS. With `nocto`, a holder reads stale files.
_UNSAFE_OPTIONS = {
    *("nolock", "local_lock=all", "local_lock=flock", "nocto"),
    *("nobrl", "localflock", "noflock", "localflocks", "flock=local"),
}
# Their flock stays on one machine, or does so unless a setting that no mount shows is changed.
_UNSAFE_SYSTEMS = {
    *("gpfs", "beegfs", "sshfs", "davfs", "drive"),
    *("s3fs", "mountpoint-s3", "goofys", "gcsfuse", "blobfuse", "blobfuse2", "rclone"),
}
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextmanager
def locked(path: Path, what: str, when_busy: str | None = None) -> Iterator[None]:
    """Wait for the lock, unless `when_busy` is given. `what` is how the user chose its place."""
    require_trusted_locks(path.parent, what)
    lock = FileLock(path, timeout=0 if when_busy else -1, fallback_to_soft=False)
    with errors_for(path):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(when_busy) from None
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise _refusal(path.parent, f"has no locks ({error.strerror})", what) from error
            raise
    try:
        os.scandir(path.parent).close()  # NFS then forgets which files it has found missing
        yield
    finally:
        lock.release()


def require_trusted_locks(folder: Path, what: str) -> None:
    """The folder need not exist yet."""
    whole = folder.resolve()
    above = {str(place) for place in (whole, *whole.parents)}
    mounts = [one for one in psutil.disk_partitions(all=True) if one.mountpoint in above]
    # The innermost one, and of several at one place the latest, which hides the others.
    for mount in sorted(mounts, key=lambda one: len(one.mountpoint))[-1:]:
        # Some FUSE programs give their name as the device, and not as the type.
        names = {mount.fstype.removeprefix("fuse."), mount.device}
        if causes := names & _UNSAFE_SYSTEMS | set(mount.opts.split(",")) & _UNSAFE_OPTIONS:
            fault = f"cannot keep other machines out ({mount.mountpoint}: {min(causes)})"
            raise _refusal(folder, fault, what)


def _refusal(folder: Path, fault: str, what: str) -> InputError:
    return InputError(
        f"{folder} is on a file system that {fault}, so two jobs could overwrite each other's "
        f"files. Put {what} on a local disk, or on a share whose locks hold across machines."
    )
