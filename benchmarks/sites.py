"""What joining gives each of the four heart-disease hospitals, on its own patients.

python benchmarks/sites.py --data FOLDER
python benchmarks/sites.py --data FOLDER --validation    # never reads the test rows
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
from accuracy import heart
from sklearn.model_selection import train_test_split

import secure_dbfed

MODELS = {"alone": "Alone", "federation": "Federation", "personalized": "Own calibration"}


def measure(folder, seed, variant, validation):
    frame, settings = heart(folder)
    train, test = train_test_split(frame, test_size=0.2, random_state=seed)
    if validation:
        train, test = train_test_split(train, test_size=0.25, random_state=seed)
    with tempfile.TemporaryDirectory() as out:
        config = settings | variant | {"seed": seed}
        run = secure_dbfed.train(config, out=out, data=train, test=test)
        return secure_dbfed.personalize(run, data=train, test=test)


def line(label, name, entries):
    """Means over the splits. A split in which a site's test rows have one class has no AUC."""
    means = [
        np.mean([value for entry in entries if (value := entry[model][metric]) is not None])
        for metric in ("accuracy", "auc")
        for model in MODELS
        if (metric, model) != ("auc", "personalized")  # an offset keeps the order of the rows
    ]
    return "| " + " | ".join([label, name, *(f"{mean:.3f}" for mean in means)]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SECURE_DBFED_DATA"))
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--dp-epsilon", type=float, action="append", default=[])
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data")
    logging.getLogger("secure_dbfed").setLevel(logging.ERROR)
    header = ["ε", "Hospital", *MODELS.values(), "AUC alone", "AUC federation"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for epsilon in [None, *arguments.dp_epsilon]:
        results = [
            measure(arguments.data, seed, {"dp_epsilon": epsilon}, arguments.validation)
            for seed in range(arguments.splits)
        ]
        label = f"{epsilon:g}" if epsilon else "none"
        for entries in zip(*(result["sites"] for result in results), strict=True):
            print(line(label, entries[0]["name"], entries))
        print(line(label, "all", [result["overall"] for result in results]), flush=True)


if __name__ == "__main__":
    main()
