"""Where a run's files lie, whether or not it has a private folder."""

import shutil

from secure_dbfed.store.private import Folder


def private(run):
    """The folder with the exact files of the run or sweep at this path."""
    return Folder(run).private


def file_of(run, name):
    """A file that the run has, in whichever of its folders."""
    return run / name if (run / name).exists() else private(run) / name


def remove_run(run):
    for folder in {private(run), run}:
        shutil.rmtree(folder)


def copy_run(run, to):
    """With its private folder, if it has one."""
    if private(run) != run:
        shutil.copytree(private(run), f"{to}.private")
    return shutil.copytree(run, to)
