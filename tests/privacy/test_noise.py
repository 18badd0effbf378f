"""The noise and the samples are measured, and compared with what the accountant was told."""

import random
import threading

import numpy as np
import pytest
import torch
from randomgen import AESCounter
from scipy import stats
from torch import nn

from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.randomness import own_randomness, seed_torch_secretly
from secure_dbfed.core import ziggurat
from secure_dbfed.core.noise import GaussianNoise, box_muller, poisson_sample, secure_generator
from secure_dbfed.data.tensors import tensor_examples
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.privacy.kit import COUNTS, guard_of, rows_of
from tests.samples import triple


def assert_gaussian(values, deviation):
    standard = np.asarray(values, float).ravel() / deviation
    assert standard.std() == pytest.approx(1, abs=4 / np.sqrt(2 * len(standard)))
    assert stats.kstest(standard, "norm").pvalue > 1e-4


def test_gradient_noise_is_the_multiplier_times_the_clip_norm(tmp_path, device):
    guard = guard_of(tmp_path / "ledger.json", rows=100, rate=0.1, noise=1.5, clip_norm=0.7)
    true, asked = torch.linspace(-3, 3, 50_000, device=device), set()

    def clipped_sum(sample, clip_norm):
        asked.add(clip_norm)
        return true.clone()

    # The divisor is the expected batch, 10, whatever was drawn.
    noises = [(10 * mean - true).cpu() for mean in guard.gradients(1, 100, clipped_sum)]
    assert (len(noises), asked) == (4, {0.7})
    for noise in noises:
        assert_gaussian(noise, 1.5 * 0.7)
    assert np.abs(np.corrcoef(np.stack(noises)) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize("threads", [1, 4])
def test_a_large_model_is_noised_to_its_last_weight(tmp_path, monkeypatch, device, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    guard = guard_of(tmp_path / "ledger.json", rate=0.01, noise=2, clip_norm=1, steps=1)
    (noise,) = guard.gradients(1, 100, lambda *_: torch.zeros(2_500_000, device=device))
    noise = noise.cpu()
    assert np.abs(np.corrcoef(noise.view(4, -1)) - np.eye(4)).max() < 0.01  # no stream repeats
    assert noise.dtype == torch.float32 and noise.count_nonzero() == len(noise)
    assert_gaussian(noise[::100], 2)
    assert_gaussian(noise[-20_000:], 2)


def test_a_thread_that_fails_lets_no_sum_out(monkeypatch):
    def failing_elsewhere(words, generator):
        if threading.current_thread().name.startswith("noise"):
            raise MemoryError
        return ziggurat.ziggurat(words, generator)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("secure_dbfed.core.noise.ziggurat", failing_elsewhere)
    with pytest.raises(MemoryError):
        GaussianNoise(np.random.default_rng(0)).add_to(torch.zeros(2**17), 1.0)


def test_each_thread_gets_a_whole_key_of_its_own(monkeypatch):
    keys = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(
        "secure_dbfed.core.noise.AESCounter", lambda key: keys.append(key) or AESCounter(key=key)
    )
    noise = GaussianNoise(np.random.default_rng(0))
    for _ in range(2):
        noise.add_to(torch.zeros(3 * 2**16), 1.0)
    assert len(set(keys)) == 4 and min(keys) > 2**120


def test_noise_is_gaussian_far_into_its_tails(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    noise = torch.zeros(2**22, dtype=torch.float64)
    GaussianNoise(np.random.default_rng(0)).add_to(noise, 1.0)
    edges = stats.norm.ppf([0, 1e-5, 1e-4, 1e-3, *np.linspace(0.01, 0.99, 99), 0.999, 0.9999, 1])
    expected = len(noise) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(noise, edges)[0], expected).pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:] ** 2, noise[:-1] ** 2)[0, 1]) < 0.003


def random_words(count):
    return np.random.default_rng(1).integers(-(2**63), 2**63, count)


def test_the_layers_have_equal_areas_and_cover_the_density():
    areas = ziggurat.WIDTHS[:-1] * np.diff(ziggurat.FLOORS)
    assert len(areas) == ziggurat.LAYERS and np.allclose(areas, areas[0], rtol=1e-11, atol=0)
    corners = np.exp(-(ziggurat.WIDTHS[1:-1] ** 2) / 2)
    assert np.allclose(corners, ziggurat.FLOORS[1:-1], rtol=1e-13, atol=0)
    assert ziggurat.FLOORS[-2] < 1 <= ziggurat.FLOORS[-1] and ziggurat.WIDTHS[-1] == 0


@pytest.mark.parametrize("layer", [0, 1, ziggurat.LAYERS - 1])
def test_a_layer_gives_its_slice_of_the_density(layer):
    """So few of all words reach an edge or the tail that a test of all would not see them."""
    words = random_words(400_000) & -ziggurat.LAYERS | layer
    found = ziggurat.ziggurat(words, np.random.default_rng(0))
    floor, ceiling = ziggurat.FLOORS[layer : layer + 2]
    points, step = np.linspace(-8, 8, 800_001, retstep=True)
    under = np.exp(-(points**2) / 2).clip(floor, ceiling) - floor
    kept = under.cumsum() * step / (2 * ziggurat.WIDTHS[layer] * (ceiling - floor))
    law = kept + (1 - kept[-1]) * stats.norm.cdf(points)  # the rejected are drawn again
    assert stats.kstest(found, lambda x: np.interp(x, points, law)).pvalue > 1e-3
    if not layer:
        tail = np.abs(found[np.abs(found) > ziggurat.TAIL])
        assert stats.kstest(tail, stats.truncnorm(ziggurat.TAIL, np.inf).cdf).pvalue > 1e-3


def test_a_gpus_pairs_are_gaussian_and_independent(device):
    one, other = box_muller(torch.from_numpy(random_words(2**21)).to(device), 0.5).cpu().view(2, -1)
    assert_gaussian(one, 1)
    assert_gaussian(other, 1)
    for power in 1, 2:
        assert abs(np.corrcoef(one**power, other**power)[0, 1]) < 0.004


def test_the_extreme_words_give_finite_noise_that_reaches_13_deviations(device):
    words = torch.tensor([0, -(2**63), 2**63 - 1, -1, 0, -(2**63), 0, 2**62], device=device)
    found = box_muller(words, 0.5 / 2**64).cpu()
    assert found.tolist() == pytest.approx([13.32, -13.32, 0, 0, 0, 0, 0, 0], abs=0.01)


def test_no_noise_is_used_twice_across_steps_of_any_size(device):
    noise = GaussianNoise(np.random.default_rng(0))
    sizes = [5, 40_000, 40_000, *[20_000] * 4, 5000, 200_001, 3]
    totals = [torch.zeros(size, dtype=torch.float64, device=device) for size in sizes]
    for total in totals:
        noise.add_to(total, 1.0)
    assert len(torch.cat(totals).abs().unique()) == sum(sizes)


def test_low_bits_do_not_show_what_the_noise_was_added_to(tmp_path, device):
    """Summed in float32, every result near 0 would be a multiple of the spacing near 1."""
    guard = guard_of(tmp_path / "ledger.json", rate=0.01, noise=1, clip_norm=1, steps=1)
    (noised,) = guard.gradients(1, 100, lambda *_: torch.ones(200_000, device=device))
    small = noised[noised.abs() < 0.01].double() * 2**24
    assert (small == small.round()).double().mean() < 0.1


@pytest.mark.parametrize("opacus", [False, True], ids=["book-keeping", "opacus"])
@pytest.mark.parametrize("rate", [1.0, 1e-9], ids=["full-batch", "empty-batch"])
def test_an_update_is_noised_in_the_slice_of_an_absent_group(tmp_path, device, opacus, rate):
    inputs, labels, groups = triple(rows=10, features=5000)
    examples = tensor_examples("clinic", (inputs, labels, groups * 0))
    network = nn.Linear(5000, 4).to(device)
    clipper = choose_clipper(network, inputs[:4].to(device), force_opacus=opacus)
    # At this learning rate the change in the weights is a tenth of the noisy sum.
    schedule = Schedule(1, 1, 10, lr=rate, lr_schedule="constant", optimizer="sgd")
    guard = guard_of(tmp_path / "ledger.json", rows=10, rate=rate, noise=2, clip_norm=0.5, steps=1)
    change = Trainer(network, Objective(2, slices=2), schedule, clipper).train(
        get_weights(network), rows_of(examples, guard), round_=1
    )
    assert_gaussian(10 * change["weight"][2:], 2 * 0.5)
    assert_gaussian(10 * change["weight"][:2], 2 * 0.5)
    assert np.all(change["bias"] != 0)


def test_histogram_noise_has_the_stated_deviation_in_empty_cells_too(tmp_path):
    guard = guard_of(tmp_path / "ledger.json")
    counts = np.stack([np.zeros(20_000, int), np.full(20_000, 500)])
    noise = guard.histogram(COUNTS, 1, counts) - counts
    assert noise.dtype == np.int64
    assert noise.std(1) == pytest.approx([12, 12], rel=0.02)
    assert noise.mean(1) == pytest.approx([0, 0], abs=0.3)


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.9])
def test_every_subset_of_rows_has_its_poisson_probability(rate):
    generator, draws = np.random.default_rng(0), 8000
    subsets = [(1 << poisson_sample(generator, 3, rate)).sum() for _ in range(draws)]
    sizes = np.array([subset.bit_count() for subset in range(8)])
    expected = draws * rate**sizes * (1 - rate) ** (3 - sizes)
    assert stats.chisquare(np.bincount(subsets, minlength=8), expected).pvalue > 1e-3


@pytest.mark.parametrize("rows", [300, 20_000])  # NumPy draws large subsets another way
def test_the_guard_samples_afresh_at_the_rate_that_is_accounted(tmp_path, rows):
    guard, samples = guard_of(tmp_path / "ledger.json", rows=rows, rate=0.1, steps=600), []
    list(guard.gradients(1, rows, lambda sample, _: samples.append(sample) or torch.zeros(1)))
    assert all(len(np.unique(sample)) == len(sample) for sample in samples)
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(0.1 * rows, rel=0.03)
    assert sizes.var() == pytest.approx(0.1 * 0.9 * rows, rel=0.2)
    # Shuffled epochs would take every row equally often.
    times_taken = np.bincount(np.concatenate(samples), minlength=rows)
    assert times_taken.var() == pytest.approx(600 * 0.1 * 0.9, rel=0.3)


def test_no_seed_fixes_the_samples_the_noise_or_the_dropout_masks(tmp_path):
    def draws(name):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        guard, seen = guard_of(tmp_path / name, seed=None, rows=1000, steps=1), []

        def clipped_sum(sample, clip_norm):
            seen.extend([sample, torch.rand(50)])
            return torch.zeros(50)

        (noise,) = guard.gradients(1, 1000, clipped_sum)
        return *seen, noise, guard.histogram(COUNTS, 1, np.zeros(50, int))

    for first, second in zip(draws("first.json"), draws("second.json"), strict=True):
        assert not np.array_equal(first, second)


def test_the_generator_is_a_cipher_keyed_by_the_operating_system(monkeypatch):
    asked = []
    monkeypatch.setattr("secrets.randbits", lambda bits: asked.append(bits) or 2**127 + 5)
    first, second = secure_generator(), secure_generator()
    assert asked == [128, 128]
    assert type(first.bit_generator).__name__ == "AESCounter"
    assert first.bytes(32) == second.bytes(32)


def test_noise_is_the_transform_of_the_cipher_stream(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    twin, expected = GaussianNoise(np.random.default_rng(0)), []
    for size in 2**16, 2**16, 40_000:
        words = np.frombuffer(twin._cipher.update(bytes(8 * size + 8)), np.int64)[:size].copy()
        expected.append(ziggurat.ziggurat(words, twin._generator))
    true = torch.linspace(-1, 1, 2 * 2**16 + 40_000, dtype=torch.float64)
    GaussianNoise(np.random.default_rng(0)).add_to(found := true.clone(), 3.0)
    assert np.array_equal(found, true.numpy() + 3 * np.concatenate(expected))


def test_dropout_draws_from_a_whole_secret_state_and_not_from_32_bits():
    with own_randomness():
        seed_torch_secretly(np.random.default_rng(0))
        drawn = torch.empty(700, dtype=torch.int32).random_()
    source, twister = np.random.default_rng(0), np.random.MT19937()
    source.integers(2**63)
    words = source.integers(2**32, size=624)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    assert drawn.tolist() == (twister.random_raw(700) % 2**31).tolist()
