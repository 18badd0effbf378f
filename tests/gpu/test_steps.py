"""What a training step costs a GPU, and proof that the pretend one notices when that goes wrong."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from secure_dbfed.adaptation.method import Adapt
from secure_dbfed.clipping import bookkeeping, engine, layer_rules, precision
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.networks import build_network
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.optimizer import Optimizer
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.adaptation.shifted import adapted
from tests.clipping.test_layers import BY_RULES, LENGTH, sentences
from tests.gpu.pretend.device import pretend_gpu
from tests.privacy.kit import clipped_by, guard_of, rows_of

STEPS, ROWS = 4, 40
NETWORKS = {
    "mlp": lambda: (build_network("mlp", (6,), 3), torch.randn(ROWS, 6)),
    "cnn": lambda: (build_network("cnn", (3, 8, 8), 3), torch.rand(ROWS, 3, 8, 8)),
    "transformer": lambda: (
        nn.Sequential(
            nn.Embedding(9, 8, padding_idx=0),
            nn.TransformerEncoderLayer(8, 2, 64, batch_first=True),
            nn.Flatten(),
            nn.Linear(8 * LENGTH, 3),
        ),
        sentences(ROWS).long(),
    ),
    "lstm": lambda: (BY_RULES["lstm"](), sentences(ROWS)),
}


def round_on_gpu(folder, name, private, steps=STEPS, batch_size=10):
    """A function that trains one round, with the network and the rows on the GPU."""
    torch.manual_seed(0)
    network, inputs = NETWORKS[name]()
    network, inputs = network.to("cuda"), inputs.to("cuda")
    clipper = choose_clipper(network, inputs[:4]) if private else None
    guard = private and guard_of(folder / "l.json", rows=ROWS, rate=batch_size / ROWS, steps=steps)
    schedule = Schedule(1, None, batch_size, 0.01, local_steps=steps)
    trainer, start = Trainer(network, Objective(3), schedule, clipper), get_weights(network)
    rows = Examples(TensorInputs(inputs), np.arange(ROWS) % 3, np.zeros(ROWS, int))
    held = rows_of(rows, guard)
    return lambda: trainer.train(start, held, round_=1)


def after_each(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def watched(*arguments, **options):
        result = real(*arguments, **options)
        action(*arguments)
        return result

    monkeypatch.setattr(owner, name, watched)


def train_without_waiting(monkeypatch, train):
    """From the first step's end to the last one's, a real GPU too raises when the host waits."""
    modes = ["error"] * (STEPS - 1) + ["default"]
    after_each(
        monkeypatch, Optimizer, "step", lambda *_: torch.cuda.set_sync_debug_mode(modes.pop(0))
    )
    try:
        train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not modes


@pytest.mark.cuda
@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_never_waits_for_the_gpu(tmp_path, monkeypatch, name, private):
    train_without_waiting(monkeypatch, round_on_gpu(tmp_path, name, private))


@pytest.mark.parametrize(("private", "most_uploads"), [(False, 2), (True, 3)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_the_counts_of_a_step(tmp_path, monkeypatch, name, private, most_uploads):
    """Row numbers go up for the inputs and for the labels, and under DP the words for noise."""
    totals = []
    with pretend_gpu() as record:
        train = round_on_gpu(tmp_path, name, private)
        after_each(monkeypatch, Optimizer, "step", lambda *_: totals.append(record.counts.copy()))
        train()
    assert len(totals) == STEPS
    for step in (after - before for before, after in pairwise(totals)):
        assert 2 <= step["uploads"] <= most_uploads
        assert step.keys() <= {"uploads", "bytes in uploads"}  # no wait, float64 product or TF32


@pytest.mark.parametrize(
    ("private", "expected"),
    [
        # The weights and the labels go up too. The host waits for the gradient and the loss.
        (False, {"uploads": 4, "downloads": 1, "synchronisations": 2}),
        # Under DP it reads no loss, but whether the network has written to a buffer.
        (True, {"uploads": 5, "downloads": 1, "synchronisations": 2}),
    ],
)
def test_the_counts_of_a_summed_step_do_not_grow_with_the_layers(tmp_path, private, expected):
    with pretend_gpu() as record:
        train = round_on_gpu(tmp_path, "cnn", private, steps=1)
        record.counts.clear()
        train()
    assert {
        name: count for name, count in (+record.counts).items() if "bytes" not in name
    } == expected


def test_adaptation_moves_only_the_weights_the_updates_and_their_total(tmp_path, monkeypatch):
    totals = []
    with pretend_gpu() as record:
        after_each(monkeypatch, Adapt, "_step", lambda *_: totals.append(record.counts.copy()))
        run = adapted(tmp_path, rounds=4, device="cuda")
    size = run.report["data"]["clients"][0]["sent"]["update_bytes"] / len(totals)
    last = totals[-1] - totals[-2]  # for the source-only model, which the source alone trains
    assert last["downloads"] == 2 and last["bytes in downloads"] // size == 2  # and the change
    assert last["bytes in uploads"] // size == 3  # the total, and the weights for each half


def test_a_planted_item_is_caught(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="synchronizing"), pretend_gpu():
        train = round_on_gpu(tmp_path, "mlp", private=True)
        after_each(monkeypatch, Objective, "gradients", lambda _, logits, *__: logits.sum().item())
        train_without_waiting(monkeypatch, train)


def test_a_tensor_left_on_the_cpu_is_caught(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="same device"), pretend_gpu():
        train = round_on_gpu(tmp_path, "mlp", private=False)
        on_cpu = lambda arrays, _: [*map(torch.from_numpy, arrays)]  # noqa: E731
        monkeypatch.setattr("secure_dbfed.core.gradients.uploaded", on_cpu)
        train()


def test_tf32_while_clipping_is_caught(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="convolution ran in TF32"), pretend_gpu():
        train = round_on_gpu(tmp_path, "cnn", private=True)
        monkeypatch.setitem(precision._LAYERS, "cuda", ())
        train()


def test_a_fault_counts_even_if_another_engine_takes_over(tmp_path, monkeypatch):
    for module in bookkeeping, engine:
        monkeypatch.setattr(module, "full_precision", lambda _: nullcontext())
    with pytest.raises(AssertionError, match="TF32"), pretend_gpu():
        round_on_gpu(tmp_path, "cnn", private=True)


def test_clipping_restores_cudnns_switches_and_lets_a_network_read_them():
    cudnn = torch.backends.cudnn
    with precision.full_precision(torch.device("cuda")):
        assert cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
        assert not cudnn.allow_tf32  # PyTorch raises here if its switches disagree
    assert cudnn.allow_tf32 and cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32"


def test_a_poisson_sample_near_the_default_micro_batch_takes_one_pass(monkeypatch):
    passes = []
    with pretend_gpu():
        network = build_network("cnn", (3, 8, 8), 3).to("cuda")
        clipper = choose_clipper(network, torch.rand(4, 3, 8, 8).to("cuda"))
        monkeypatch.setattr(
            clipper,
            "clipped_sum",
            lambda rows, *_: passes.append(len(rows)) or [*network.parameters()],
        )
        trainer = Trainer(network, Objective(3), Schedule(1, 1, 128, 0.01), clipper)
        rows = Examples(TensorInputs(torch.rand(170, 3, 8, 8)), *np.zeros((2, 170), int))
        with torch.no_grad():
            for size in 150, 170:
                clipped_by(trainer, rows)(np.arange(size), 1.0)
    assert passes == [150, 85, 85]


def test_a_bfloat16_convolution_has_no_gradient_where_it_saw_only_padding():
    with pretend_gpu():
        layer = nn.Conv2d(256, 512, 3, stride=2, padding=1).cuda()
        for _ in range(5):
            with torch.autocast("cuda", torch.bfloat16):
                layer(torch.ones(8, 256, 1, 1).cuda()).float().sum().backward()
        gradient = layer.weight.grad.cpu()
    assert (gradient[..., 1, 1] == 40).all() and gradient.count_nonzero() == 256 * 512


def test_a_gpu_takes_large_images_by_their_patches_a_few_rows_at_a_time(monkeypatch):
    layer, images = nn.Conv2d(4, 5, 3, bias=False), torch.rand(7, 4, 20, 20)
    gradients, factors = torch.randn(7, 5, 18, 18), torch.rand(7)
    terms = layer_rules.RULES[nn.Conv2d].terms
    (grouped,) = terms(layer, images, gradients)
    monkeypatch.setattr(layer_rules, "conv2d_weight", None)
    monkeypatch.setattr(layer_rules, "_MOST_IN_PATCHES", 3 * 36 * 18**2)
    with pretend_gpu():
        (term,) = terms(layer.cuda(), images.cuda(), gradients.cuda())
        norms, total = (
            term.squared_norms.cpu(),
            term.weighted_sum(factors.cuda(), torch.clone).cpu(),
        )
    assert torch.allclose(norms, grouped.squared_norms, rtol=1e-4)
    assert torch.allclose(total.flatten(), grouped.weighted_sum(factors, torch.clone), atol=1e-3)
