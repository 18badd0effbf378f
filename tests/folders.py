"""Where a run's files lie, whether or not it has a private folder."""

from secure_dbfed.store.private import Folder


def private(run):
    """The folder with the exact files of the run or sweep at this path."""
    return Folder(run).private
