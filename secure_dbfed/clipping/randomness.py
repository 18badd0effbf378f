"""Torch's own generators, which decide dropout."""

from contextlib import AbstractContextManager

import numpy as np
import torch

# Where the CPU generator's state holds the Mersenne Twister's 624 words, each in eight bytes.
_WORDS = slice(24, 24 + 624 * 8)


def own_randomness() -> AbstractContextManager[None]:
    """Leaves the generators that `seed_torch` seeds as they were."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return torch.random.fork_rng(range(gpus))  # named, or several GPUs warn


def seed_torch(seed: int) -> None:
    """`torch.manual_seed` also queues a call and a traceback for each kind of absent device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def seed_torch_secretly(generator: np.random.Generator) -> None:
    """Torch keeps only 32 bits of a seed on the CPU, so the whole state is drawn there."""
    seed_torch(int(generator.integers(2**63)))
    state = torch.default_generator.get_state()
    state.numpy()[_WORDS].view(np.uint64)[:] = generator.integers(2**32, size=624)
    torch.default_generator.set_state(state)
