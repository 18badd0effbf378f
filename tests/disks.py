"""Disks that fill up: by a limit on a file's size, and by a fixed capacity."""

import errno
import os
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


@contextmanager
def file_size_limit(size):
    """As `ulimit -f` sets it. Python ignores the signal, so a write fails instead."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Disk:
    """All that lies below `folder`, nameless files too, must fit into `capacity`."""

    def __init__(self, folder, patch):
        if not Path("/proc/self/fd").is_dir():
            pytest.skip("needs /proc")
        self.folder, self.capacity = folder, float("inf")
        fsync, allocate = os.fsync, os.posix_fallocate

        def flush(handle):
            if not Path(f"/proc/self/fd/{handle}").is_dir():
                self._require_room(handle, 0)
            fsync(handle)

        def reserve(handle, start, size):
            self._require_room(handle, size)
            allocate(handle, start, size)

        patch.setattr(os, "fsync", flush)
        patch.setattr(os, "posix_fallocate", reserve)

    def held(self):
        sizes = []
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if link.readlink().is_relative_to(self.folder) and not link.stat().st_nlink:
                    sizes.append(link.stat().st_size)
        return sum(sizes)

    def used(self):
        return self.held() + sum(p.stat().st_size for p in self.folder.rglob("*") if p.is_file())

    def fill(self, but=0):
        """As another program would, which takes all that is free."""
        self.capacity = min(self.capacity, self.used() + but)

    def free(self):
        self.capacity = float("inf")

    def _require_room(self, handle, more):
        is_here = Path(f"/proc/self/fd/{handle}").readlink().is_relative_to(self.folder)
        if is_here and self.used() + more > self.capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
