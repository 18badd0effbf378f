"""The training loops that speed.py times. Each builder returns a function that trains once.

The baselines get what a careful user would give them: rows resident on the device, fused Adam,
and for the plain loop the memory format and precision that this project uses.
"""

import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import secure_dbfed
from secure_dbfed.clipping.copies import NetworkCopy
from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.rows import ExactRows, PrivateRows
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.devices import mixed_precision
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.spec import CUSTOM, IMAGE_NETWORKS, ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.runs.plans import plans_of
from secure_dbfed.stages.network.learner import learner_of

CLASSES = 4
LR = 1e-4
TRANSFORMER, VOCABULARY, WIDTH = "transformer", 4096, 128


class Transformer(nn.Module):
    """A user's own small classifier of sentences: two of PyTorch's blocks, with four heads."""

    def __init__(self, length, outputs):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(length, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, rows):
        # Opacus needs the positions once for each row.
        places = torch.arange(rows.shape[1], device=rows.device).repeat(len(rows), 1)
        return self.head(self.blocks(self.tokens(rows.long()) + self.positions(places)).mean(1))


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]
    batch_size: int
    steps: int  # in one client's epoch

    @property
    def images(self):
        return self.model in IMAGE_NETWORKS

    @property
    def custom(self):
        return Transformer if self.model == TRANSFORMER else None

    def network(self, norm):
        if self.custom:
            return self.custom(*self.shape, CLASSES)
        return build_network(self.model, self.shape, CLASSES, norm)

    def rows(self):
        size = self.steps * self.batch_size
        if self.custom:
            tokens = torch.randint(VOCABULARY, (size, *self.shape))
            return tokens.float(), torch.randint(CLASSES, (size,))
        return torch.rand(size, *self.shape), torch.randint(CLASSES, (size,))

    def config(self, device, **settings):
        fixed = {"method": "fedavg", "batch_size": self.batch_size, "lr": LR, "weight_decay": 0.0}
        model = CUSTOM if self.custom else self.model
        return TrainConfig(model=model, device=device.type, local_epochs=1, **fixed, **settings)


def plain_loop(workload, device, epochs=1):
    network = workload.network("batch").to(device)
    if workload.images:
        network = network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), lr=LR, fused=True)
    inputs, labels = (tensor.to(device) for tensor in workload.rows())
    precision = mixed_precision(network, device)

    def train():
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs), device=device).split(workload.batch_size):
                optimizer.zero_grad()
                with precision:
                    logits = network(inputs.index_select(0, rows))
                    loss = functional.cross_entropy(logits, labels.index_select(0, rows))
                loss.backward()
                optimizer.step()

    return train


def opacus_loop(workload, device, mode):
    """The loop of Opacus' tutorials, with its own loader and its default, non-secure noise."""
    # Opacus refuses PyTorch's attention, so it gets the same stand-ins as this project's engine.
    network = NetworkCopy(workload.network("group").to(device)).network
    criterion = nn.CrossEntropyLoss()
    rows = TensorDataset(*(tensor.to(device) for tensor in workload.rows()))
    network, optimizer, *wrapped, loader = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.Adam(network.parameters(), lr=LR, fused=True),
        criterion=criterion,
        data_loader=DataLoader(rows, workload.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    (criterion,) = wrapped or [criterion]  # ghost clipping works through its own criterion

    def train():
        for inputs, labels in loader:
            optimizer.zero_grad()
            criterion(network(inputs), labels).backward()
            optimizer.step()

    return train


def own_round(workload, device, rounds, ledger=None):
    """One client's round, with its copies of the weights. A `ledger` path makes it private."""
    inputs, labels = workload.rows()
    config = workload.config(device, rounds=rounds, dp_epsilon=8 if ledger else None)
    config = resolve(config, [len(inputs)], images=workload.images)
    spec = ModelSpec(
        network=config.model,
        input_shape=workload.shape,
        classes=tuple(map(str, range(CLASSES))),
        groups=("all",),
        positive=0,
        slices=1,
        slice_rule=config.slice_rule,
        norm="group" if ledger else "batch",
    )
    learner = learner_of(config, spec, workload.custom)
    examples = learner.prepare(Examples(TensorInputs(inputs), labels.numpy(), 0 * labels.numpy()))
    rows = ExactRows(examples)
    if ledger:
        (plan,) = plans_of(config, {"benchmark": len(inputs)}, ["benchmark"], CLASSES)
        rows = PrivateRows(examples, Ledger.create(ledger, "benchmark", plan))
    start, numbers = get_weights(learner.trainer.network), count(1)
    return lambda: learner.trainer.train(start, rows, round_=next(numbers))


def own_federation(workload, device, clients, rounds):
    """All of `train`: checks, rounds, checkpoints, evaluation, intervals and the report."""

    def with_groups(inputs, labels):
        return inputs, labels, torch.randint(2, labels.shape)

    data = [with_groups(*workload.rows()) for _ in range(clients)]
    test, config = with_groups(*workload.rows()), workload.config(device, rounds=rounds)

    def train():
        with tempfile.TemporaryDirectory() as folder:
            secure_dbfed.train(config, data=data, test=test, out=Path(folder) / "run")

    return train
