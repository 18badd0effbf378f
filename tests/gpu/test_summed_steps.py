"""A private summed step leaves its weights and Adam on the GPU, and its noise is drawn ahead."""

import threading
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed import Method
from secure_dbfed.core import noise
from secure_dbfed.core.answers import Total
from secure_dbfed.data.examples import TensorInputs
from secure_dbfed.federation.stage import Exchange, State
from secure_dbfed.methods.fedavg import FedAvg
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network import schedule
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.stage import Training
from secure_dbfed.stages.network.trainer import Trainer
from tests.gpu.pretend.device import pretend_gpu
from tests.gpu.test_steps import after_each
from tests.samples import triple

BLOCK = noise._BLOCK


class Cautious(Method):
    def absorb(self, state, total):
        for name, change in total.values.items():
            state.weights[name] += change / 2


class Shrinking(Method):
    """It changes the weights outside the step, and looks at Adam's moments there."""

    reads_moments = True

    def exchanges(self, round_):
        def shrink(state, _):
            state.weights["weight"] *= 0.9
            if "adam.mean.bias" in state.sums:
                state.weights["bias"] -= state.sums["adam.mean.bias"]

        return (*super().exchanges(round_), Exchange("shrink", lambda _: None, shrink))


def stepped(device, method, optimizer):
    """The arrays of a checkpoint after made-up totals, with a restart half-way."""
    torch.manual_seed(0)
    network, generator = nn.Linear(500, 3).to(device), np.random.default_rng(0)
    plan = Schedule(6, None, 8, 0.01, optimizer=optimizer, weight_decay=0.1, local_steps=1)
    state = State(ModelSpec.model_construct(), get_weights(network), {"site": 8})
    training = Training(method(None), Trainer(network, Objective(3), plan))
    training.init(state)
    for round_ in range(1, 7):
        descent = {n: generator.normal(size=w.shape).astype("f") for n, w in state.weights.items()}
        for exchange in training.exchanges(round_):
            exchange.receive(state, Total(descent, None, ("site",), exchange.name == "update"))
        if round_ % 3 == 0:
            training.before_checkpoint(state, round_)
            state.weights, state.sums = deepcopy((state.weights, state.sums))
            training.restore({})
    return state.weights | state.sums


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("method", [FedAvg, Cautious, Shrinking])
def test_a_site_with_a_gpu_keeps_the_very_same_model_as_one_without(method, optimizer):
    on_cpu, on_gpu = (stepped(device, method, optimizer) for device in ("cpu", "cuda"))
    assert on_cpu.keys() == on_gpu.keys()
    for name, values in on_cpu.items():
        np.testing.assert_array_equal(on_gpu[name], values, name, strict=True)


def test_only_gradients_noise_and_the_change_cross_the_bus(tmp_path, monkeypatch):
    sites, inputs, totals = 2, BLOCK // 2 - 1, []
    size = 4 * BLOCK  # of the weights in bytes, which take one block of noise
    monkeypatch.setattr(schedule, "_CHECKPOINTS_OF_SUMMED_STEPS", 1)
    settings = {"method": "fedavg", "model": "linear", "local_steps": 1, "rounds": 4}
    data, test = (
        [triple(8, features=inputs, seed=n) for n in range(sites)],
        triple(8, features=inputs),
    )
    with pretend_gpu() as record, pytest.raises(KeyboardInterrupt):

        def note(*_):
            totals.append(record.counts.copy())
            if len(totals) == settings["rounds"]:
                raise KeyboardInterrupt

        after_each(monkeypatch, Trainer, "step_together", note)
        settings |= {"dp_epsilon": 8, "device": "cuda"}
        secure_dbfed.train(settings, data=data, test=test, out=tmp_path / "run")
    for step in (after - before for before, after in pairwise(totals)):
        # Up go each site's words for noise and the total. Down come its gradient and the change.
        assert step["bytes in uploads"] // size == 2 * sites + 1
        assert step["bytes in downloads"] // size == step["downloads"] == sites + 1
        assert step["uploads"] <= 4 * sites + 1 and step["synchronisations"] == sites + 1


@pytest.fixture
def fills(monkeypatch):
    """The thread of each piece of words that was drawn."""
    threads = []
    monkeypatch.setattr(noise, "_MOST_AT_ONCE_ON_A_GPU", BLOCK)
    monkeypatch.setattr(noise, "_on_gpus", set())
    after_each(monkeypatch, noise, "_fill", lambda *_: threads.append(threading.current_thread()))
    return threads


def drawn(source, size):
    source.add_to(total := torch.zeros(size, dtype=torch.float64, device="cuda"), 1.0)
    for _, filling in source._ordered:
        filling.result()
    return total.cpu()


def test_other_threads_draw_the_next_steps_noise_and_none_is_used_twice(fills):
    with pretend_gpu():
        source = noise.GaussianNoise(noise.secure_generator())
        steps = [drawn(source, 3 * BLOCK)]
        assert len(fills) == 6 and threading.current_thread() not in fills
        steps += [drawn(source, size) for size in (3 * BLOCK, 5, 4 * BLOCK + 5)]
    values = torch.cat(steps)
    assert len(values.abs().unique()) == len(values) and abs(values.std() - 1) < 0.01


def test_many_sites_hold_only_so_much_noise_ahead(fills, monkeypatch):
    monkeypatch.setattr(noise, "_MOST_AHEAD", 2 * BLOCK)
    with pretend_gpu():
        for _ in range(5):
            drawn(noise.GaussianNoise(noise.secure_generator()), BLOCK)
    assert len(fills) == 5 + 2


def test_a_gpu_takes_more_images_at_once():
    sizes, images = [], TensorInputs(torch.zeros(1, 3, 224, 224).expand(40, -1, -1, -1))
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    network.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    with pretend_gpu():
        outputs_of(network.to("cuda"), images)
    assert sizes == [40]
