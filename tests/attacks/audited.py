"""Small runs to attack."""

import secure_dbfed
from secure_dbfed.attacks.target import open_target
from secure_dbfed.runs.sources import Supplied
from tests.runs.small_runs import on_file


def small_run(folder, **settings):
    return secure_dbfed.train(on_file(folder, **settings), out=folder / "run")


def target_of(run, client=None, device="cpu", **supplied):
    return open_target(run.path, Supplied(**supplied), client, device)


def pick(audit, **wanted):
    return [f for f in audit["findings"] if all(f[key] == value for key, value in wanted.items())]


def verdicts(audit, **wanted):
    return {finding["verdict"] for finding in pick(audit, **wanted)}
