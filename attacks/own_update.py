"""The audit of one update to a user's own PyTorch model, trained by any code."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.attacks.reconstruction.attack import reconstruct
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.scoring import Trial, lineup_test
from secure_dbfed.attacks.reconstruction_trials import tensor_space
from secure_dbfed.attacks.verdicts import SIGNIFICANCE, judge, untested
from secure_dbfed.clipping.copies import copy_of
from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.tensors import tensor_examples, tensor_inputs
from secure_dbfed.errors import InputError
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer

_MISMATCH = (
    "The attack works on this model's own update for these rows, but not on the one given. If a "
    "defence explains that, pass defended=True. Otherwise check the weights, the loss and the rows."
)


def audit_update(
    model: nn.Module,
    update: Mapping[str, Tensor | np.ndarray],
    *,
    inputs: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    decoys: Tensor | np.ndarray,
    lr: float | None = None,
    steps: int = 1,
    optimizer: Literal["sgd", "adam"] = "sgd",
    defended: bool = False,
) -> dict[str, Any]:
    """Try to reconstruct the rows behind an update, and return a finding as in audit.json.

    `model` holds the weights from before the update, and gives logits for cross-entropy.
    `update` maps its parameters' names to the gradient of the mean loss or, with `lr`, to their
    change over `steps` steps. `inputs` and `labels` are the true rows: they serve the scoring and
    the undefended control, and never reach the attack on `update`. `decoys` are a few hundred
    other rows, which must be drawn as `inputs` were. The finding's `inputs` and `labels` are the
    attacker's guesses. Set `defended` if you clipped, noised or otherwise protected `update`:
    only then can a failed attack count as "no-leak-found".
    """
    if not isinstance(model, nn.Module) or not isinstance(update, Mapping):
        raise InputError("Pass an nn.Module, and a mapping from its parameters' names to tensors.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter that requires a gradient. Unfreeze one.")
    rate = 1.0 if lr is None else lr
    if not isinstance(steps, int) or steps < 1 or not 0 < rate < math.inf:
        raise InputError("lr must be positive, and steps a whole number from 1 up.")
    if lr is None and (steps, optimizer) != (1, "sgd"):
        raise InputError("A gradient has no steps and no optimizer. For a weight change, pass lr.")
    truth = tensor_inputs("the inputs", inputs).values
    rows = tensor_examples("the inputs", (truth, labels, np.zeros(len(truth))))
    strangers = tensor_inputs("the decoys", decoys).values
    if strangers.shape[1:] != truth.shape[1:]:
        raise InputError(f"The decoys need rows of the inputs' shape, {rows.inputs.shape}.")

    network = copy_of(model)
    objective, start = _objective_of(network, rows), get_weights(network)
    change = {n: torch.as_tensor(u).detach().cpu().float().numpy() for n, u in update.items()}
    if not all(np.isfinite(values).all() for values in change.values()):
        raise InputError("The update holds NaN or infinity. Pass one from training that is sound.")
    candidates = torch.cat([truth, strangers])
    space = tensor_space(tensor_inputs("the rows", candidates), network)
    generator = np.random.default_rng(0)
    where = {"attack": "reconstruction", "view": "coordinator", "measure": space.measure}
    where["scenario"] = "single-batch" if steps == 1 else "as-trained"

    def attack(change: Weights) -> Trial:
        seen = Observation(
            network=network,
            objective=objective,
            start=start,
            change=change,
            rows=len(rows),
            rates=(rate,) * steps,
            optimizer=optimizer,
        )
        return Trial(reconstruct(seen, space), np.arange(len(rows)))

    if math.comb(len(candidates), len(rows)) <= 2 / SIGNIFICANCE:
        return where | untested("There are too few decoys to tell a leak from luck. Pass 500.")
    schedule = Schedule(1, steps, len(rows), rate, "constant", optimizer)
    try:
        # Code differs on the sign of an update, and an attacker would simply try both.
        trials = [attack({n: sign * values for n, values in change.items()}) for sign in (1, -1)]
        control = attack(
            Trainer(network, objective, schedule).train(start, ExactRows(rows), round_=1)
        )
    except CannotAttackError as error:
        return where | untested(f"The attack could not run. {error}")
    *tries, undefended = (
        lineup_test(space, [one], candidates, SIGNIFICANCE / 2, generator)
        for one in (*trials, control)
    )
    found, trial = min(zip(tries, trials, strict=True), key=lambda t: (t[0].p_value, -t[0].score))
    finding = judge(replace(found, p_value=min(1.0, 2 * found.p_value)), undefended, SIGNIFICANCE)
    if finding["verdict"] == "no-leak-found" and not defended:
        finding |= {"verdict": "inconclusive", "reason": _MISMATCH}
    return where | finding | {"inputs": trial.guess.inputs, "labels": trial.guess.labels}


def _objective_of(network: nn.Module, rows: Examples) -> Objective:
    try:
        logits = outputs_of(network, rows.inputs)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The model must turn float32 rows of shape {rows.inputs.shape} into logits: {error}"
        ) from error
    if logits.ndim != 2 or logits.shape[1] < max(2, rows.labels.max() + 1):
        raise InputError("The model must return one logit for each class, as [rows, classes].")
    return Objective(logits.shape[1])
