"""Classes and groups from the last layer: iDLG (Zhao, Mopuri and Bilen, 2020), and batches.

A row adds its probabilities to the bias gradient of its own group's slice, less 1 at its class.
So a negative entry proves that a row of that class and group is there.
"""

import numpy as np
import torch
from torch import nn

from secure_dbfed.attacks.reconstruction.observation import (
    CannotAttackError,
    Evidence,
    Observation,
    by_parameter,
)
from secure_dbfed.attacks.reconstruction.replica import Replica, explaining_failure
from secure_dbfed.attacks.reconstruction.spaces import Images, Space, Tokens
from secure_dbfed.models.objective import Objective


def labels_and_groups(
    objective: Objective, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    groups, labels = np.divmod(cells, objective.classes)
    return labels, groups if objective.slices > 1 else None


def likely_cells(
    seen: Observation, evidence: Evidence, replica: Replica, space: Space, rows: int
) -> np.ndarray:
    """Each row's output number. Proven cells come first, then those that best explain the rest."""
    pull, present = head_gradient(seen, evidence)
    typical = _typical_probabilities(replica, space).reshape(pull.shape)
    proven = [cell for cell in np.argsort(pull, None, kind="stable") if pull.flat[cell] < 0]
    left, cells = pull * rows, []
    for row in range(rows):
        # How the squared length of what is left would grow with one more row in each cell.
        rest = left - typical
        growth = (rest**2 - left**2).sum(1, keepdims=True) + 2 * rest + 1
        growth[~present] = np.inf
        cell = int(proven[row] if row < len(proven) else growth.argmin())
        group, label = divmod(cell, seen.objective.classes)
        left[group] = rest[group]
        left[group, label] += 1
        cells.append(cell)
    return np.array(cells, np.int64)


def head_gradient(seen: Observation, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The bias gradient as [groups, classes], and which groups' slices were trained at all."""
    gradients = by_parameter(seen, evidence.gradient)
    untouched = by_parameter(seen, evidence.untouched)
    names = _head_names(seen)
    shape = seen.objective.slices, seen.objective.classes
    # Without a bias, the weights' mean has the same sign if the features are mostly positive.
    task = seen.objective.task_outputs
    pull = (
        gradients[names[-1]][:task].reshape(*shape, -1).mean(2).numpy() / seen.objective.own_weight
    )
    idle = torch.stack([untouched[n][:task].reshape(shape[0], -1).all(1) for n in names]).all(0)
    return pull, (~idle | idle.all()).numpy()


def likeliest_group(seen: Observation, evidence: Evidence) -> int:
    """By the group head that --fair adds."""
    pull = by_parameter(seen, evidence.gradient)[_head_names(seen)[-1]]
    return int(seen.objective.group_logits(pull.reshape(len(pull), -1).T).mean(0).argmin())


def _head_names(seen: Observation) -> list[str]:
    names = {id(parameter): name for name, parameter in seen.trained.items()}
    for layer in reversed(list(seen.network.modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == seen.objective.outputs:
            if trained := [names[id(p)] for p in (layer.weight, layer.bias) if id(p) in names]:
                return trained
            break
    raise CannotAttackError("labels are read from a trained last nn.Linear, and there is none")


def _typical_probabilities(replica: Replica, space: Space) -> np.ndarray:
    noise = torch.randn(8, *space.shape, generator=torch.Generator().manual_seed(0))
    probes = (0.5 + 0.1 * noise).clamp(0, 1) if isinstance(space, Images) else 0.1 * noise
    probes = torch.ones_like(noise) if isinstance(space, Tokens) else probes
    with torch.no_grad(), explaining_failure():
        return replica.log_probabilities(probes.to(replica.device)).exp().mean(0).cpu().numpy()
