"""Training written again in plain PyTorch, to compare the methods with."""

import copy

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

import secure_dbfed

FULL_BATCH_SGD = {
    "optimizer": "sgd",
    "lr": 0.5,
    "lr_schedule": "constant",
    "batch_size": 10_000,
    "local_epochs": 1,
    "weight_decay": 0.0,
    "device": "cpu",
}


def network(outputs=2):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))


def federated(out, clients, model, test=None, /, **settings):
    test = clients[0] if test is None else test
    data = clients
    if len(clients) == 1:
        data, settings = clients[0], settings | {"clients": 1}
    return secure_dbfed.train(FULL_BATCH_SGD | settings, out=out, data=data, test=test, model=model)


def cross_entropy(logits, labels, groups):
    return nn.functional.cross_entropy(logits, labels)


def central(model, rows, steps, loss=cross_entropy, optimizer=torch.optim.SGD, lr=0.5):
    """A trained copy of `model`."""
    model, (inputs, labels, groups) = copy.deepcopy(model), rows
    stepper = optimizer(model.parameters(), lr=lr)
    for _ in range(steps):
        stepper.zero_grad()
        loss(model(inputs), labels, groups).backward()
        stepper.step()
    return model


def pooled(clients):
    return tuple(map(torch.cat, zip(*clients, strict=True)))


def weights(source):
    """Of a network, or of a finished run."""
    if isinstance(source, nn.Module):
        return {name: tensor.numpy() for name, tensor in source.state_dict().items()}
    return load_file(source.path / "model.safetensors")


def mixture(models, shares):
    each = list(map(weights, models))
    return {name: np.average([w[name] for w in each], 0, shares) for name in each[0]}


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)
