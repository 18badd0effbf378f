"""The audit's time, power and calibration, on Adult and optionally on UTKFace.

python benchmarks/audit.py [default] [groups] [calibration] [canary] [faces --utkface ROOT]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import secure_dbfed
from secure_dbfed.attacks.canary import canary_finding
from secure_dbfed.attacks.group_trials import GroupTrials
from secure_dbfed.attacks.reconstruction_trials import ReconstructionTrials
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import open_target
from secure_dbfed.data.pooling import at_most
from secure_dbfed.privacy import bookkeeping
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.workflows.sources import Supplied

LEVEL = 0.01 / 32  # of one finding in an audit of two rounds
GENERATOR = np.random.default_rng(0)


def row(*cells):
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def target_of(folder, **settings):
    run = secure_dbfed.train({"device": "cpu", **settings}, out=folder / "run")
    return open_target(run.path, Supplied(), None, "cpu")


def default(folder, _):
    """The whole command, as a user waits for it."""
    command = [sys.executable, "-m", "secure_dbfed", "attack", "--json", "--device", "cpu"]
    start = time.perf_counter()
    output = subprocess.run([*command, "--out", folder], capture_output=True, check=True).stdout
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"\n`secure-dbfed attack`: {seconds:.0f} s, of which {cpu:.0f} s on a CPU.")
    fields = ["attack", "scenario", "round", "view", "score", "null_score", "control_score"]
    header(*fields, "verdict")
    for finding in json.loads(output)["findings"]:
        if finding["view"] != "colluding":  # without encryption it is the coordinator's
            row(*(finding[field] for field in fields), finding["verdict"])


def groups(folder, _):
    """Without DP, on race crossed with sex."""
    target = target_of(folder, sensitive=["race", "sex"], rounds=10)
    header("Round", "Update", "DBFed head", "Null", "Plain head", "Presence", "Label")
    for round_ in target.starts:
        for size in (1, 8, 32, None):
            replay = target.replay(round_)
            replay = replay.single_batch(size) if size else replay
            trials = GroupTrials(target, size, GENERATOR)
            found, plain = (trials.run(replay, LEVEL, plain=p)[False] for p in (False, True))
            scores = found.score, found.null_score, plain.score
            accuracies = (
                found.details.get(f"{what}_accuracy", "") for what in ("presence", "label")
            )
            row(round_, f"batch of {size}" if size else "as trained", *scores, *accuracies)


def calibration(folder, _):
    """Every replay trains on other rows than those that it is scored against."""
    target, update = target_of(folder, rounds=1), Replay.update

    def from_strangers(replay, client, rows):
        return update(replay, client, at_most(len(rows), target.simulation.test, GENERATOR))

    replay, leaks = target.replay(1).single_batch(2), 0
    with patch.object(Replay, "update", from_strangers):
        for _ in range(100):
            trials = ReconstructionTrials(target, 2, 0.01, GENERATOR)
            leaks += trials.run(replay, summed=False)[0].p_value <= 0.01
    print(f"\nReconstruction called {leaks} of 100 uninformative updates a leak at the 1% level.")


def canary(folder, _):
    target = target_of(folder, dp_epsilon=1)
    faults = {
        "real": nullcontext(),
        "no noise": patch.object(PrivacyGuard, "_add_noise", lambda *_: None),
        "no clipping": patch.object(bookkeeping, "clip_factors", lambda n, _: torch.ones_like(n)),
    }
    header("DP step", "Claimed ε", "Lower bound at 95%", "Verdict")
    options = {"level": LEVEL, "generator": GENERATOR, "device": torch.device("cpu")}
    for name, fault in faults.items():
        with fault:
            finding = canary_finding(target.plans[target.client], target.epsilon, **options)
        row(name, target.epsilon, finding["epsilon_lower_bound"], finding["verdict"])


def faces(folder, root):
    """Single 32 px faces in the first of two rounds. A longer run has more noise in each step."""
    target = target_of(folder, dataset="utkface", data=root, dp_epsilon=8, rounds=2)
    trials, replay = ReconstructionTrials(target, 1, LEVEL, GENERATOR), target.replay(1)
    header("Update", "PSNR (dB)", "Null", "Line-up rank", "p")
    for name, arm in {"without DP": replay.undefended(), "ε = 8": replay}.items():
        found, _ = trials.run(arm.single_batch(1), summed=False)
        rank = "{lineup_rank:.0f} of {lineup_size}".format(**found.details)
        row(name, found.score, found.null_score, rank, f"{found.p_value:.2g}")


def main():
    parts = {part.__name__: part for part in (default, groups, calibration, canary, faces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--utkface", type=os.path.abspath, help="the folder of that data set")
    arguments = parser.parse_args()
    names = arguments.parts or [name for name in parts if name != "faces" or arguments.utkface]
    if set(names) - parts.keys() or ("faces" in names and not arguments.utkface):
        parser.error(f"choose from {', '.join(parts)}; faces needs --utkface")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.utkface)


if __name__ == "__main__":
    main()
