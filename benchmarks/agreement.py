"""Whether independent tools agree with a run: scikit-learn, onnxruntime and dp-accounting.

python benchmarks/agreement.py --onnx-python PYTHON --accountant-python PYTHON --data FOLDER

Each PYTHON is that of an environment of its own, with only onnxruntime or dp-accounting.
"""

import argparse
import json
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import bank
from defaults import census
from federations import PARITY, header, show
from sklearn import metrics
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

import secure_dbfed
from secure_dbfed.fairness.scoring import Bins, score_metrics
from secure_dbfed.store.folder import RunFolder

CASES = {
    "Adult, ε=8, parity target": (census, PARITY | {"dp_epsilon": 8}),
    "Adult, ε=0.2": (census, {"dp_epsilon": 0.2}),
    "Bank, ε=3, cut-off": (bank, {"dp_epsilon": 3, "min_recall": 0.6}),
}
REFERENCES = {
    "auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "brier": metrics.brier_score_loss,
}
SCORER = """
import importlib.util, json, sys
import onnxruntime
assert importlib.util.find_spec("torch") is None, "this environment has torch"
path, columns = json.load(sys.stdin)
session = onnxruntime.InferenceSession(path)
feed = {one.name: columns[one.name] for one in session.get_inputs()}
print(json.dumps([out.tolist() for out in session.run(["scores", "prediction"], feed)]))
"""
ACCOUNTANT = """
import json, sys
import dp_accounting as dp
privacy, spent = json.load(sys.stdin), []
parts = "releases", "validation_releases", "test_releases"
for releases in {json.dumps(own.get(part, [])) for own in privacy["clients"] for part in parts}:
    accountant = dp.pld.PLDAccountant()
    for one in json.loads(releases):
        noise = dp.GaussianDpEvent(one["noise_multiplier"])
        accountant.compose(dp.PoissonSampledDpEvent(one["sample_rate"], noise), one["count"])
    spent.append(accountant.get_epsilon(privacy["delta"] - privacy["extra_delta"]))
print(max(spent) + privacy["extra_epsilon"])
"""


def elsewhere(python, program, given):
    command = [python, "-I", "-c", program]
    return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))


def metric_errors(run, test):
    """The largest distance from scikit-learn's: exact, binned, and binned in any one group."""
    label, exact, binned = run.report["positive_label"], [], []
    table, bins = pd.read_csv(RunFolder(run.path).scores), Bins.fine()
    report = run.evaluate(test)  # the run's own figures are noised
    owners = [(report, table)]
    owners += [(group, table[table.group == group["name"]]) for group in report["groups"]]
    for owner, rows in owners:
        outcomes, scores = (rows.label == label).to_numpy(), rows[f"score:{label}"].to_numpy()
        if len(set(outcomes)) < 2:
            continue
        counts = bins.count(scores, outcomes, np.zeros(len(rows), int), 1)[0]
        summed = score_metrics(bins.scores, counts)
        for name, reference in REFERENCES.items():
            exact.append(abs(owner["scores"][name] - reference(outcomes, scores)))
            binned.append(abs(summed[name] - reference(outcomes, scores)))
    return max(exact), max(binned[: len(REFERENCES)]), max(binned)


def spoiled(inputs):
    """A tenth of the cells are missing, and a tenth unknown or far out of range."""
    inputs, generator = inputs.copy(), np.random.default_rng(0)
    for name, column in inputs.items():
        missing, strange = ("", "unheard of") if column.dtype.kind == "O" else (np.nan, 1e9)
        draw = generator.random(len(inputs))
        inputs[name] = column.mask(draw < 0.1, missing).mask(draw > 0.9, strange)
    return inputs


def export_errors(run, inputs, python):
    path = secure_dbfed.export_onnx(run, run.path / "model.onnx")
    scores, labels = elsewhere(python, SCORER, [str(path), inputs.to_dict("list")])
    return np.abs(scores - run.predict_proba(inputs)).max(), (labels != run.predict(inputs)).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx-python", required=True)
    parser.add_argument("--accountant-python", required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    arguments = parser.parse_args()
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    errors = (
        "Exact metrics",
        "Binned",
        "Binned, worst group",
        "ONNX scores",
        "Labels that differ",
    )
    header("Run", *errors, "Reported ε", "dp-accounting's ε", "Most important column")
    for title, (load, settings) in CASES.items():
        frame, columns = load(arguments.data)
        train, test = train_test_split(frame, test_size=0.2, random_state=0)
        with tempfile.TemporaryDirectory() as out:
            run = secure_dbfed.train(
                columns | settings, out=Path(out, "run"), data=train, test=test
            )
            estimator, privacy = run.estimator(), run.report["privacy"]
            inputs, labels = test[estimator.feature_names_in_], test[run.report["data"]["target"]]
            drops = permutation_importance(
                estimator, inputs, labels, scoring="roc_auc", n_repeats=1
            )
            distance, differing = export_errors(run, spoiled(inputs), arguments.onnx_python)
            distances = [f"{one:.1e}" for one in (*metric_errors(run, test), distance)]
        spent = privacy["epsilon"], elsewhere(arguments.accountant_python, ACCOUNTANT, privacy)
        first = inputs.columns[drops.importances_mean.argmax()]
        show(title, *distances, f"{differing} of {len(test):,}", *np.array(spent), first)


if __name__ == "__main__":
    main()
