"""Choose the attack that fits an update, and run it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction.dlg import deep_leakage
from secure_dbfed.attacks.reconstruction.inversion import invert
from secure_dbfed.attacks.reconstruction.labels import labels_and_groups
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.replica import explaining_failure
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Vectors
from secure_dbfed.attacks.reconstruction.tableak import recover_rows
from secure_dbfed.errors import InputError
from secure_dbfed.models.devices import threads_for

DEFAULT_ITERATIONS = {Images: 1000, Rows: 600, Vectors: 300}


@dataclass(frozen=True)
class Reconstruction:
    """The attacker's guess at the rows, in no particular order."""

    inputs: Tensor
    labels: np.ndarray
    groups: np.ndarray | None  # a plain head does not name them
    method: str


def reconstruct(
    seen: Observation,
    space: Space,
    *,
    iterations: int | None = None,
    seed: int = 0,
    method: Literal["cosine", "dlg"] = "cosine",
) -> Reconstruction:
    """An iteration costs a few training steps on the guessed batch."""
    if iterations is None:
        iterations = DEFAULT_ITERATIONS[type(space)]
    if iterations < 1:
        raise InputError(f"An attack needs at least one iteration, not {iterations}.")
    if method not in ("cosine", "dlg"):
        raise InputError(f"The attack {method!r} is not known. Use cosine or dlg.")
    with torch.enable_grad(), threads_for(seen.network), explaining_failure():
        if isinstance(space, Rows):
            if method == "dlg":
                raise CannotAttackError("DLG cannot search over a table's categories")
            name, guess = "TabLeak-style recovery", recover_rows(seen, space, iterations, seed)
        elif method == "dlg":
            name, guess = "DLG", deep_leakage(seen, space, iterations, seed)
        else:
            name, guess = "cosine inversion", invert(seen, space, iterations, seed)
    if not guess.inputs.isfinite().all():
        raise CannotAttackError("the search diverged on this model")
    if len(seen.rates) > 1:
        name += " at the midpoint" if seen.optimizer == "sgd" else " on soft signs"
    labels, groups = labels_and_groups(seen.objective, guess.cells.cpu().numpy())
    return Reconstruction(guess.inputs.cpu(), labels, groups, name)
