"""The audit's time, power and calibration.

python benchmarks/audit.py release tables members traps canary strangers --data FOLDER
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from accuracy import bank, heart
from defaults import census
from federations import header, show

import secure_dbfed
from secure_dbfed.attacks.canary import canary_finding
from secure_dbfed.attacks.final_model import membership_finding
from secure_dbfed.attacks.reconstruction import attack
from secure_dbfed.attacks.tampering import trap_findings
from secure_dbfed.attacks.target import open_target
from secure_dbfed.attacks.whole_run import RunAudit
from secure_dbfed.clipping import bookkeeping
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.report.audit.findings import counted
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.stages.network.trainer import Trainer

RELEASE = "1b42d00"
LEVEL = 1e-4  # about that of one finding
GENERATOR = np.random.default_rng(0)


def target_of(folder, settings, **rows):
    run = secure_dbfed.train(settings | {"device": "cpu"}, out=tempfile.mkdtemp(dir=folder), **rows)
    return open_target(run.path, Supplied(**rows), None, "cpu")


def figures(finding, *names):
    return (np.float64(finding[name]) if finding[name] is not None else " " for name in names)


def cpu_seconds(arguments, **options):
    def spent():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command, before = [sys.executable, "-m", "secure_dbfed", *map(str, arguments)], spent()
    output = subprocess.run(command, capture_output=True, check=True, **options).stdout
    return spent() - before, output


def verdicts(findings):
    counts = Counter(one["verdict"] for one in counted(findings))
    return [str(count) for count in (counts.total(), counts["leak"], counts["inconclusive"])]


def release(folder, _):
    """The whole default command, beside that of the first release."""
    source, sources = folder / "source", Path(__file__).parents[1]
    source.mkdir()
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=sources, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "x", "-C", source], input=archive.stdout, check=True)
    seconds = []
    for number, path in enumerate([source, sources]):
        arguments = ["attack", "--json", "--device", "cpu", "--out", folder / str(number)]
        spent, output = cpu_seconds(arguments, cwd=path, env=os.environ | {"PYTHONPATH": str(path)})
        seconds.append(spent)
    header("CPU seconds", f"At {RELEASE}", "Ratio", "Findings", "Leaks", "Inconclusive")
    figures = f"{seconds[1]:.0f}", f"{seconds[0]:.0f}", f"{seconds[1] / seconds[0]:.2f}"
    show(*figures, *verdicts(json.loads(output)["findings"]))


def tables(folder, data):
    """The default audit of a default run at ε=8."""
    header("Data", "Model", "Findings", "Leaks", "Inconclusive", "CPU seconds")
    for name, (frame, columns) in {
        "Adult": (None, {}),
        "Bank": bank(data),
        "Heart": heart(data),
    }.items():
        run = secure_dbfed.train(columns | {"dp_epsilon": 8}, data=frame, out=folder / name)
        began, model = time.process_time(), run.report["training"]["model"]
        findings = secure_dbfed.audit(run, data=frame, device="cpu")["findings"]
        show(name, model, *verdicts(findings), f"{time.process_time() - began:.0f}")


def members(folder, data):
    """The most exposed site, as the coordinator sees it."""
    header("Data", "ε", "AUC", "True positives at 1%", "What ε allows", "Verdict")
    frame, columns = heart(data)
    for name, settings, rows in ("Heart", columns, {"data": frame}), ("Adult", {}, {}):
        for epsilon in None, 1:
            target = target_of(folder, settings | {"dp_epsilon": epsilon}, **rows)
            sites = [views[0] for views in RunAudit(target, LEVEL, GENERATOR).over_rounds()]
            worst = max(sites, key=lambda finding: finding["score"])
            most = {"true_positive_rate": max(site["true_positive_rate"] for site in sites)}
            shown = figures(worst | most, "score", "true_positive_rate", "true_positive_bound")
            show(name, epsilon, *shown, worst["verdict"])


def overfitted(folder, _):
    """A thousand of Adult's rows, learnt by heart."""
    header("Seed", "AUC by loss", "With references", "True positives by loss", "With references")
    frame, columns = census(None)
    settings = columns | {
        "clients": 2,
        "rounds": 40,
        "local_epochs": 1,
        "batch_size": 64,
        "weight_decay": 0,
    }
    for seed in range(3):
        rows = frame.sample(2000, random_state=seed)
        target = target_of(folder, settings | {"lr": 0.02}, data=rows[:1000], test=rows[1000:])
        found = membership_finding(target, LEVEL, GENERATOR)
        each = found["loss_ranking"], found
        show(
            str(seed), *np.array([one[n] for n in ("score", "true_positive_rate") for one in each])
        )


def traps(folder, _):
    header("Adult", "Party", "Rows recovered whole", "Verdict")
    cases = {"In clear": {}, "Encrypted": {"encrypt": True}, "ε=8": {"dp_epsilon": 8}}
    for name, settings in cases.items():
        target = target_of(folder, settings | {"model": "mlp"})
        tries = [trap_findings(target, LEVEL, GENERATOR) for _ in range(5)]
        for view, finding in tries[0].items():
            if not finding["same_as"]:
                share = np.mean([one[view].get("recovered_share", 0) for one in tries])
                show(name, view, share if share else "0", finding["reason"] or finding["verdict"])


def canary(folder, _):
    target = target_of(folder, {"dp_epsilon": 1})
    faults = {
        "real": nullcontext(),
        "no noise": patch.object(PrivacyGuard, "_add_noise", lambda *_: None),
        "no clipping": patch.object(bookkeeping, "clip_factors", lambda n, _: torch.ones_like(n)),
    }
    header("DP step", "Claimed ε", "Lower bound at 95%", "Verdict")
    options = {"level": LEVEL, "generator": GENERATOR, "device": torch.device("cpu")}
    for name, fault in faults.items():
        with fault, patch("secure_dbfed.clipping.engine._verified", lambda clipper, *_: clipper):
            finding = canary_finding(target.plans[target.client], target.epsilon, **options)
        show(name, *figures(finding, "claimed_epsilon", "epsilon_lower_bound"), finding["verdict"])


def strangers(folder, _):
    """Whole audits of a small run, in which every update is made from fresh rows of strangers."""
    train, leaks, findings = Trainer.train, 0, 0

    def made_up(count):
        inputs = torch.from_numpy(GENERATOR.normal(size=(count, 8))).float()
        return inputs, (inputs[:, 0] > 0).long().numpy(), GENERATOR.integers(2, size=count)

    def on_strangers(trainer, start, rows, **options):
        if rows.examples.inputs.shape == (8,):  # and not the canaries
            inputs, labels, groups = made_up(len(rows.examples))
            rows = ExactRows(Examples(TensorInputs(inputs), labels, groups))
        return train(trainer, start, rows, **options)

    settings = {
        "method": "fedavg",
        "clients": 3,
        "rounds": 1,
        "local_epochs": 1,
        "batch_size": 64,
        "device": "cpu",
    }
    quick = dict.fromkeys(attack.DEFAULT_ITERATIONS, 10)  # a verdict's level does not rest on them
    with patch.object(Trainer, "train", on_strangers), patch.dict(attack.DEFAULT_ITERATIONS, quick):
        for seed in range(100):
            data = made_up(240)
            run = secure_dbfed.train(settings | {"seed": seed}, data=data, out=folder / str(seed))
            verdicts = [
                f["verdict"] for f in counted(secure_dbfed.audit(run, data=data)["findings"])
            ]
            leaks, findings = leaks + ("leak" in verdicts), findings + len(verdicts)
    print(f"\n{leaks} of 100 audits, with {findings} findings in all, called anything a leak.")


def main():
    each = release, tables, members, overfitted, traps, canary, strangers
    by_name = {one.__name__: one for one in each}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=by_name)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    for name in arguments.tables:
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](Path(folder), arguments.data)


if __name__ == "__main__":
    main()
