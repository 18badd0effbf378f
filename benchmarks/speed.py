"""Images a second, with and without DP, beside a plain PyTorch loop and a stock Opacus loop.

python benchmarks/speed.py [--model resnet34] [--image-size 96] [--batch-size 128]
"""

import argparse
import statistics
import tempfile
import time
import warnings
from itertools import count
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.networks import IMAGE_NETWORKS, build_network
from secure_dbfed.models.weights import get_weights
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.runs.assembly import plans_of
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.defaults import resolve
from secure_dbfed.runs.learner import learner_of

CLASSES = 9


def reference_epoch(config, images, labels, *, private):
    """The loop of PyTorch's and Opacus' own tutorials, on the same network."""
    device = choose_device(config.device)
    norm = "group" if private else "batch"
    network = build_network(config.model, images.shape[1:], CLASSES, norm).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-4)
    loader = DataLoader(TensorDataset(images, labels), config.batch_size, shuffle=True)
    if private:
        network, optimizer, loader = PrivacyEngine().make_private(
            module=network,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )

    def epoch():
        for batch, targets in loader:
            optimizer.zero_grad()
            functional.cross_entropy(network(batch.to(device)), targets.to(device)).backward()
            optimizer.step()

    return epoch


def own_epoch(config, images, labels, folder, *, private):
    """One client's round, with its ledger, its secure noise and its copies of the weights."""
    config = resolve(config.changed(dp_epsilon=8 if private else None), [len(images)], images=True)
    spec = ModelSpec(
        network=config.model,
        input_shape=images.shape[1:],
        classes=tuple(map(str, range(CLASSES))),
        groups=("all",),
        positive=0,
        slices=1,
        slice_rule=config.slice_rule,
        norm="group" if private else "batch",
    )
    learner = learner_of(config, spec, None)
    examples = learner.prepare(Examples(TensorInputs(images), labels.numpy(), 0 * labels.numpy()))
    guard = None
    if private:
        (plan,) = plans_of(config, [len(images)])
        guard = PrivacyGuard(Ledger.create(folder / "ledger.json", "benchmark", plan))
    start, rounds = get_weights(learner.trainer.network), count(1)
    return lambda: learner.trainer.train(
        start, examples, round_=next(rounds), client=0, guard=guard
    )


def seconds_of(epoch):
    start = time.perf_counter()
    epoch()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=IMAGE_NETWORKS, default="resnet34")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows, size = arguments.steps * arguments.batch_size, arguments.image_size
    images, labels = torch.rand(rows, 3, size, size), torch.randint(CLASSES, (rows,))
    config = TrainConfig(
        model=arguments.model,
        method="fedavg",
        batch_size=arguments.batch_size,
        rounds=arguments.repeats + 1,
        lr=1e-4,
    )
    with tempfile.TemporaryDirectory() as folder:
        epochs = {
            "Plain PyTorch": reference_epoch(config, images, labels, private=False),
            "secure-dbfed": own_epoch(config, images, labels, Path(folder), private=False),
            "Stock Opacus": reference_epoch(config, images, labels, private=True),
            "secure-dbfed with DP": own_epoch(config, images, labels, Path(folder), private=True),
        }
        _warm_up, *passes = (
            {name: seconds_of(epoch) for name, epoch in epochs.items()}
            for _ in range(arguments.repeats + 1)
        )
    rates = {name: rows / statistics.median(one[name] for one in passes) for name in epochs}
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{arguments.model}, {size} px, batch {arguments.batch_size}, on {hardware}\n")
    print("| Loop | Images a second | Against plain PyTorch |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / rates['Plain PyTorch']:.2f} |")


if __name__ == "__main__":
    main()
