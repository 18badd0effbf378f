"""Reconstruction attacks on updates from the real trainer, each beside its null.

python benchmarks/reconstruction.py adult
python benchmarks/reconstruction.py faces --data FOLDER_OF_UTKFACE_IMAGES
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from secure_dbfed.attacks.reconstruction import scoring
from secure_dbfed.attacks.reconstruction.attack import reconstruct
from secure_dbfed.attacks.reconstruction.observation import Observation
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import make_plans
from secure_dbfed.core.rows import ExactRows, PrivateRows
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.data.images.decoding import decode
from secure_dbfed.data.images.named import AGE_BINS, AGE_CUTS
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import get_weights
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer

STRANGERS = 499


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    optimizer: str
    lr: float
    steps: int = 1
    trials: int = 4
    weight_decay: float = 0.0
    epsilon: float | None = None
    trained: bool = False


@dataclass(frozen=True)
class Setting:
    space: Space
    network: torch.nn.Module
    objective: Objective
    start: Weights
    victims: Examples
    strangers: Examples


def setting_of(space, name, objective, examples, device):
    torch.manual_seed(0)
    network = build_network(name, space.shape, objective.outputs).to(device)
    rows = np.arange(len(examples))
    victims, strangers = examples.select(rows[STRANGERS:]), examples.select(rows[:STRANGERS])
    return Setting(space, network, objective, get_weights(network), victims, strangers)


def adult(seed, device):
    _, dataset = load_dataset(TrainConfig(dataset="adult"), Supplied())
    order = np.random.default_rng(seed).permutation(len(dataset.test))
    # Settings were chosen on training rows, so the figures are from test rows.
    examples = dataset.test.select(order)
    return setting_of(Rows(dataset.schema), "mlp", Objective(2, 2), examples, device)


def faces(folder, seed, device):
    fields = {path: path.name.split("_") for path in sorted(folder.glob("*.jpg"))}
    paths = [path for path, parts in fields.items() if parts[2] in ("0", "1", "2", "3")]
    chosen = np.random.default_rng(seed).choice(len(paths), STRANGERS + 32, replace=False)
    pixels, ages, races = [], [], []
    for path in (paths[index] for index in chosen):
        with path.open("rb") as file:
            pixels.append(decode(file, 32, path.name))
        ages.append(int(fields[path][0]))
        races.append(int(fields[path][2]))
    inputs = TensorInputs(torch.from_numpy(np.stack(pixels)) / 255)
    examples = Examples(inputs, np.searchsorted(AGE_CUTS, ages), np.array(races))
    return setting_of(Images((3, 32, 32)), "cnn", Objective(len(AGE_BINS), 4), examples, device)


def inputs_of(examples):
    return examples.inputs.take(torch.arange(len(examples)))


def observe(setting, case, batch, scratch):
    network, start, clipper, rows = setting.network, setting.start, None, ExactRows(batch)
    if case.trained:
        warm_up = Trainer(network, setting.objective, Schedule(1, 3, 512, 0.01))
        others = setting.victims.select(np.arange(2000, len(setting.victims)))
        learnt = warm_up.train(start, ExactRows(others), round_=1)
        start = {name: start[name] + learnt[name] for name in start}
    if case.epsilon:
        # The whole budget goes on this one step, so a real run adds more noise to such a batch.
        (plan,) = make_plans(
            [case.rows],
            epsilon=case.epsilon,
            delta=1e-5,
            clip_norm=1.0,
            sample_rate=lambda rows: 1.0,
            steps=lambda rows: case.steps,
            rounds=1,
        )
        device = next(network.parameters()).device
        clipper = choose_clipper(network, torch.randn(4, *setting.space.shape, device=device))
        rows = PrivateRows(batch, Ledger.create(scratch / "ledger.json", "victim", plan))
    schedule = Schedule(
        1, case.steps, case.rows, case.lr, "constant", case.optimizer, case.weight_decay
    )
    trainer = Trainer(network, setting.objective, schedule, clipper)
    return Observation(
        network=network,
        objective=setting.objective,
        start=start,
        change=trainer.train(start, rows, round_=1),
        rows=case.rows,
        rates=(case.lr,) * case.steps,
        optimizer=case.optimizer,
        weight_decay=case.weight_decay,
    )


def measure(setting, case, pictures=None):
    space, strangers = setting.space, inputs_of(setting.strangers)
    draws = np.random.default_rng(0)
    figures, ranks, shown = [], [], []
    for trial in range(case.trials):
        batch = setting.victims.select(np.arange(case.rows) + trial * case.rows)
        with tempfile.TemporaryDirectory() as scratch:
            seen = observe(setting, case, batch, Path(scratch))
        truth, began = inputs_of(batch), time.process_time()
        found = reconstruct(seen, space)
        seconds = time.process_time() - began

        table = scoring.similarity(space, found.inputs, truth)
        guesses, rows = scoring.pairs(table)
        decoys = scoring.similarity(space, found.inputs, strangers)
        null = [
            scoring.matched(decoys[:, draws.choice(STRANGERS, case.rows, replace=False)])
            for _ in range(200)
        ]
        average = scoring.similarity(space, strangers.mean(0, keepdim=True), truth).mean()
        right = (found.labels[guesses] == batch.labels[rows]) & (
            found.groups[guesses] == batch.groups[rows]
        )
        figures.append((scoring.matched(table), np.mean(null), average, right.mean(), seconds))
        ranks += scoring.lineup_ranks(space, found.inputs, truth, strangers).tolist()
        shown += zip(truth[rows], found.inputs[guesses], strict=True)
    score, null, average, right, seconds = np.mean(figures, 0)
    style = ".1f" if isinstance(space, Images) else ".1%"
    print(
        f"| {case.name} | {case.trials} | {score:{style}} | {min(figures)[0]:{style}} "
        f"| {null:{style}} | {average:{style}} | {ranks.count(1)} of {len(ranks)} "
        f"| {right:.0%} | {seconds:.1f} |",
        flush=True,
    )
    if pictures:
        sheet = torch.cat([torch.cat(pair, 1) for pair in shown], 2)
        sheet = (sheet.permute(1, 2, 0) * 255).round().byte().numpy()
        Image.fromarray(sheet).save(pictures / f"{case.name}.png")


ADULT_ADAM = {"optimizer": "adam", "lr": 0.013, "weight_decay": 1.5e-4, "trials": 10}
CASES = {
    "adult": [
        Case("1 row, Adam", 1, **ADULT_ADAM),
        Case("8 rows, Adam", 8, **ADULT_ADAM),
        Case("8 rows, SGD", 8, "sgd", 0.1, trials=10),
        Case("1 row, Adam, ε=8", 1, epsilon=8, **ADULT_ADAM),
        Case("8 rows, Adam, ε=8", 8, epsilon=8, **ADULT_ADAM),
        Case("1 row, Adam, trained", 1, trained=True, **ADULT_ADAM),
        Case("8 rows, Adam, trained", 8, trained=True, **ADULT_ADAM),
        Case("8 rows, 3 Adam steps", 8, steps=3, **ADULT_ADAM),
        Case("32 rows, Adam", 32, **ADULT_ADAM),
    ],
    "faces": [
        Case("1 face, SGD", 1, "sgd", 0.01),
        Case("4 faces, 10 SGD steps", 4, "sgd", 0.005, steps=10, trials=2),
        Case("1 face, SGD, ε=8", 1, "sgd", 0.01, epsilon=8),
        Case("1 face, Adam", 1, "adam", 0.005),
        Case("1 face, 3 Adam steps", 1, "adam", 0.005, steps=3, trials=2),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CASES)
    parser.add_argument("--data", type=Path, help="the folder that holds UTKFace's images")
    parser.add_argument("--only", nargs="+", help="run only the cases with these names")
    parser.add_argument("--seed", type=int, default=0, help="chooses the rows")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pictures", type=Path, help="a folder for real and rebuilt faces")
    options = parser.parse_args()
    if options.name == "adult":
        setting, pictures = adult(options.seed, options.device), None
    elif options.data:
        setting, pictures = faces(options.data, options.seed, options.device), options.pictures
    else:
        parser.error("faces needs --data")
    print(f"{setting.space.measure}; the line-up has {STRANGERS + 1} rows\n")
    print(
        "| Update | Trials | Mean | Worst | Against strangers | Average row as the guess "
        "| First in line-up | Class and group | CPU s |\n" + "|---" * 9 + "|"
    )
    for case in CASES[options.name]:
        if not options.only or case.name in options.only:
            measure(setting, case, pictures)


if __name__ == "__main__":
    main()
