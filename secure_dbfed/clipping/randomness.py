"""Torch's own generators, which decide dropout. No privacy rests on them."""

from contextlib import AbstractContextManager

import torch


def own_randomness() -> AbstractContextManager[None]:
    """Leaves the generators that `seed_torch` seeds as they were."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return torch.random.fork_rng(range(gpus))  # named, or several GPUs warn


def seed_torch(seed: int) -> None:
    """`torch.manual_seed` also queues a call and a traceback for each kind of absent device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
