"""Whether calling PyTorch's fused Adam directly pays, beside `torch.optim.Adam`.

Each figure is the class's CPU time over ours. A round is twelve steps from a fresh optimiser, as in
local training, and the first round of a process includes what the optimiser imports.
"""

import time

import torch

from secure_dbfed.models.networks import build_network
from secure_dbfed.stages.network.optimizer import Optimizer

STEPS, ROUNDS, LR = 12, 150, 0.01


def ours(weights, gradients):
    optimizer = Optimizer("adam", weights, 0.0)
    return lambda: optimizer.step(gradients, LR)


def theirs(weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return torch.optim.Adam(weights, LR, fused=True).step


def seconds(make, rounds):
    weights = list(build_network("mlp", (200,), 6).parameters())
    gradients, start = [torch.randn_like(weight) for weight in weights], time.process_time()
    for _ in range(rounds):
        step = make(weights, gradients)
        for _ in range(STEPS):
            step()
    return time.process_time() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    for title, rounds in ("From the start of a process", ROUNDS), ("Once warm", 10 * ROUNDS):
        own, stock = seconds(ours, rounds), seconds(theirs, rounds)
        print(f"{title}, {rounds} rounds: {stock / own:.1f} ({stock:.2f} s over {own:.2f} s)")
