"""Default settings on real data, beside logistic regression on the pooled rows.

python benchmarks/accuracy.py adult
python benchmarks/accuracy.py bank acs heart utkface --data FOLDER
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import secure_dbfed

HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
ACS_CODES = ["MSP", "HISP", "RAC1P", "HOUSING_TYPE", "OWN_RENT", "INDP_CAT", "EDU", "DVET"]
VARIANTS = {
    "adult": [
        *({"method": method} for method in ("dbfed", "fedavg", "fairfed", "local")),
        {"dp_epsilon": 8},
        {"dp_epsilon": 1},
    ],
    "bank": [{}],
    "acs": [{}, {"dp_epsilon": 8}],
    "heart": [{}, {"method": "local"}],
    "utkface": [{"model": "resnet18", "dp_epsilon": 8}],
}


def bank(folder):
    frame = pd.read_csv(folder / "bank_marketing/bank-additional.csv", sep=";")
    # The call's duration is known only afterwards.
    return frame.drop(columns="duration"), {"target": "y", "sensitive": "marital"}


def acs(folder):
    frame = pd.read_csv(folder / "acs/national2019.csv", na_values="N").dropna(subset="PINCP")
    frame = frame.drop(columns=["PINCP_DECILE", "POVPIP", "PWGTP", "WGTP"])
    frame["PINCP"] = frame["PINCP"] > 50_000
    return frame, {"target": "PINCP", "sensitive": "SEX", "partition": "column:PUMA"}


def diabetes(folder):
    frame = pd.read_csv(folder / "diabetes/diabetic_data.csv.gz", low_memory=False)
    frame["readmitted"] = frame["readmitted"] == "<30"
    return frame, {"target": "readmitted", "sensitive": "race", "person": "patient_nbr"}


def heart(folder, *, as_published=False):
    """A cholesterol of 0 means unknown, and as a value it fails a site check."""
    files = {name: folder / f"heart_disease/processed.{name}.data" for name in HOSPITALS}
    frame = pd.concat(
        pd.read_csv(path, names=HEART_COLUMNS.split(), na_values="?").assign(hospital=name)
        for name, path in files.items()
    )
    frame["num"] = frame["num"] > 0
    frame["chol"] = frame["chol"].where(as_published | (frame["chol"] > 0))
    return frame, {"target": "num", "sensitive": "sex", "partition": "column:hospital"}


def pooled_logistic_regression(train, test, settings):
    """With the same input columns, and with ACS's codes as categories."""
    hidden = [settings["target"], settings["sensitive"], "PUMA", "hospital"]

    def inputs(frame):
        frame = frame.drop(columns=hidden, errors="ignore")
        return frame.assign(**{name: frame[name].map(str) for name in ACS_CODES if name in frame})

    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    prepare = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    model = make_pipeline(prepare, LogisticRegression(max_iter=1000))
    model.fit(inputs(train), train[settings["target"]])
    return model.score(inputs(test), test[settings["target"]])


def exact_report(settings, **rows):
    """Public test rows need no protection, and noise in their figures would blur a comparison."""
    exact = {"exact_test_counts": True} if settings.get("dp_epsilon") else {}
    with tempfile.TemporaryDirectory() as folder:
        return secure_dbfed.train(settings | exact, out=Path(folder, "run"), **rows).report


def measure(name, folder, seed):
    """Accuracy and parity gap, by variant."""
    settings, frames, results = {}, {}, {}
    if name == "utkface":
        settings = {
            "dataset": name,
            "data": folder / name,
            "pretrained": True,
            "freeze_backbone": True,
        }
    elif name != "adult":
        frame, settings = {"bank": bank, "acs": acs, "heart": heart}[name](folder)
        train, test = train_test_split(frame, test_size=0.2, random_state=seed)
        frames = {"data": train, "test": test}
        results["pooled logistic regression"] = (
            pooled_logistic_regression(train, test, settings),
            np.nan,
        )
    for variant in VARIANTS[name]:
        report = exact_report(settings | variant | {"seed": seed}, **frames)
        label = report["method"] + (f", ε={variant['dp_epsilon']}" if report["privacy"] else "")
        label += f", {variant['model']}" if "model" in variant else ""
        results[label] = report["accuracy"], report["fairness"]["demographic_parity_gap"]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=VARIANTS)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.data is None and arguments.sets != ["adult"]:
        parser.error("sets other than adult need --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    print("| Data | Model | Accuracy | Lowest | Parity gap |\n|---|---|---|---|---|")
    for name in arguments.sets:
        runs = [measure(name, arguments.data, seed) for seed in range(arguments.seeds)]
        for label in runs[0]:
            accuracy, gap = np.array([run[label] for run in runs]).T
            parity = "" if np.isnan(gap).any() else f"{gap.mean():.3f}"
            cells = name, label, f"{accuracy.mean():.3f}", f"{accuracy.min():.3f}", parity
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
