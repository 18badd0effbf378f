"""Made-up rows, and the updates that the real trainer sends for them."""

import numpy as np
import torch
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.observation import Observation
from secure_dbfed.attacks.reconstruction.spaces import Rows
from secure_dbfed.data.encoding import encode_inputs, with_knots
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.data.tables import PUBLIC, read
from tests.privacy.kit import rows_of

PATIENTS = Rows(with_knots(PUBLIC, 16))
OBJECTIVE = Objective(classes=3, slices=2)


def encoded(frame, space=PATIENTS):
    return encode_inputs([read(frame)], space.schema, []).take(torch.arange(len(frame)))


def pictures(count, seed=0):
    """Smooth blends of random colours, 16 pixels wide."""
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return functional.interpolate(coarse, size=16, mode="bilinear")


def network_for(name, shape, objective=OBJECTIVE):
    torch.manual_seed(0)
    return build_network(name, shape, objective.outputs)


def observe(
    network,
    inputs,
    labels,
    groups,
    *,
    objective=OBJECTIVE,
    optimizer="sgd",
    lr=0.01,
    steps=1,
    weight_decay=0.0,
    clipper=None,
    guard=None,
):
    schedule = Schedule(1, steps, len(inputs), lr, "linear", optimizer, weight_decay)
    examples = Examples(TensorInputs(inputs), np.array(labels), np.array(groups))
    start, trainer = get_weights(network), Trainer(network, objective, schedule, clipper)
    return Observation(
        network=network,
        objective=objective,
        start=start,
        change=trainer.train(start, rows_of(examples, guard), round_=1),
        rows=len(inputs),
        rates=tuple(schedule.rate(1, step / steps) for step in range(steps)),
        optimizer=optimizer,
        weight_decay=weight_decay,
    )
