"""What privacy and demographic parity cost, beside Fairlearn on pooled rows with no privacy.

python benchmarks/tradeoff.py adult --plot docs/tradeoff-adult.png
python benchmarks/tradeoff.py acs utkface --data FOLDER

Adult is the default sweep, so its time is that of `secure-dbfed sweep`. The reference has two
advantages: it sees every row, and it is told each test row's group. Fairlearn's
ThresholdOptimizer takes two classes only, so UTKFace's nine ages have no reference.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from accuracy import acs
from fairlearn.metrics import demographic_parity_difference
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from secure_dbfed import sweep
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.report.drawing import image
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.sweeps.report import plots
from secure_dbfed.sweeps.report.sections import SweepReport
from secure_dbfed.sweeps.report.tables import figure_text

SHORT_SWEEP = {"method": "dbfed", "dp_epsilon": [8, "none"], "fair": "demographic-parity"}
GRIDS = {
    "adult": {},
    "acs": SHORT_SWEEP | {"max_gap": [0.01, 0.05]},
    "utkface": SHORT_SWEEP | {"max_gap": 0.05},
}
REFERENCES = {
    "logistic regression": LogisticRegression(max_iter=1000),
    "gradient boosting": HistGradientBoostingClassifier(random_state=0),
}


def data_settings(name, folder, scratch):
    if name == "utkface":
        frozen = {"pretrained": True, "freeze_backbone": True}
        return {"dataset": name, "data": folder / "utkface", **frozen}
    if name == "acs":
        frame, settings = acs(folder)
        frame.drop(columns="PUMA").to_csv(scratch / "acs.csv", index=False)
        return {"data": scratch / "acs.csv"} | {n: settings[n] for n in ("target", "sensitive")}
    return {}


def arrays(parts):
    inputs = [part.inputs.take(torch.arange(len(part))).numpy() for part in parts]
    labels, groups = [part.labels for part in parts], [part.groups for part in parts]
    return map(np.concatenate, (inputs, labels, groups))


def fairlearn_references(settings):
    """(gap, accuracy) by name, with the sweep's inputs and test rows, and all its other rows."""
    dataset = load_dataset(TrainConfig(**settings), Supplied())[1]
    if len(dataset.classes) > 2:
        return {}
    inputs, labels, groups = arrays(dataset.clients.values())
    test_inputs, test_labels, test_groups = arrays([dataset.test])
    points = {}
    for name, estimator in REFERENCES.items():
        optimizer = ThresholdOptimizer(
            estimator=estimator, constraints="demographic_parity", predict_method="predict_proba"
        ).fit(inputs.astype(float), labels, sensitive_features=groups)
        predicted = optimizer.predict(
            test_inputs.astype(float), sensitive_features=test_groups, random_state=0
        )
        gap = demographic_parity_difference(test_labels, predicted, sensitive_features=test_groups)
        points[f"Fairlearn, pooled {name}"] = gap, np.mean(predicted == test_labels)
    return points


def print_table(name, report, references):
    print(f"\n| {name} | Budget | Accuracy | Parity gap | Most that a group loses to DP |")
    print("|---|---|---|---|---|")
    for row in report.settings:
        setting = row.setting
        losses = {group.name: group.accuracy_lost_to_dp.mean for group in row.groups}
        worst = max((g for g in losses if losses[g] is not None), key=losses.get, default=None)
        cells = [figure_text(row, "accuracy"), figure_text(row, "demographic_parity_gap")]
        lost = f"{losses[worst]:.3f} ({worst})" if worst else ""
        print("|", " | ".join([setting.model, setting.budget, *cells, lost]), "|")
    for label, (gap, accuracy) in references.items():
        print(f"| {label} | no DP | {accuracy:.3f} | {gap:.3f} | |")
    for failure in report.failures:
        print(f"Failed: {failure.name}: {failure.error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=GRIDS)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="where to write Adult's plot, as a PNG")
    parser.add_argument("--out", type=Path, help="keep the sweeps in this folder")
    arguments = parser.parse_args()
    if arguments.data is None and arguments.sets != ["adult"]:
        parser.error("sets other than adult need --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        for name in arguments.sets:
            settings = data_settings(name, arguments.data, out)
            began = time.perf_counter(), time.process_time()
            done = sweep(settings | GRIDS[name] | {"seeds": arguments.seeds}, out=out / name)
            wall, processor = time.perf_counter() - began[0], time.process_time() - began[1]
            report, references = (
                SweepReport.model_validate(done.report),
                fairlearn_references(settings),
            )
            print_table(name, report, references)
            print(f"\nThe sweep took {wall:.0f} s, and {processor:.0f} s of CPU time.", flush=True)
            if name == "adult" and arguments.plot:
                arguments.plot.write_bytes(image(plots.tradeoff(report, references), "png"))


if __name__ == "__main__":
    main()
