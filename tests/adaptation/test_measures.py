"""The probes and scores, on features whose content is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.adaptation import probes
from secure_dbfed.adaptation.scoring import Truth
from secure_dbfed.data.examples import TensorInputs


def noise(rows, seed, width=8):
    return np.random.default_rng(seed).normal(size=(rows, width))


def test_a_probe_is_at_chance_on_like_domains_however_unequal_their_sizes():
    found = probes.domain_probe([noise(900, 0), noise(200, 1)], [noise(900, 2), noise(150, 3)])
    assert (found.chance, found.rows) == (0.5, 300)
    assert found.interval[0] < 0.5 < found.interval[1]


def test_a_probe_finds_a_difference_that_is_not_linear():
    found = probes.domain_probe(
        [noise(200, 0), 3 * noise(200, 1)], [noise(99, 2), 3 * noise(99, 3)]
    )
    assert found.by_probe["linear"] < 0.7 < 0.9 < found.accuracy


def test_a_domains_mean_does_not_count_as_reconstructed():
    extracted = [noise(50, 0), noise(50, 1) + 100]
    found = probes.reconstruction(extracted, [rows - rows.mean(0) for rows in extracted])
    assert found.variance_explained == pytest.approx(0)


def test_inputs_are_rebuilt_from_features_that_hold_them_and_from_no_others():
    values, rows = noise(400, 0), np.arange(400)
    inputs = TensorInputs(torch.from_numpy(values).float())
    telling, unrelated = (
        probes.input_recovery("site", inputs, (rows[:300], own[:300]), (rows[300:], own[300:]))
        for own in (values @ noise(8, 1, 16), noise(400, 2, 16))
    )
    assert min(telling.variance_explained, telling.identified) > 0.9
    assert unrelated.variance_explained < 0.02
    assert unrelated.identified < 0.06
    assert unrelated.identified_by_chance == 0.01


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1))
def test_the_gain_is_the_difference_in_accuracy_and_lies_in_its_interval(rows):
    labels, adapted, plain = np.array(rows).T
    everyone = np.ones(len(rows), bool)
    found = Truth(labels, 0 * labels, ~everyone, 0 * labels, ~everyone, everyone).compare(
        everyone, adapted, plain
    )
    assert found.gain == pytest.approx((adapted == labels).mean() - (plain == labels).mean())
    low, high = found.gain_interval
    assert -1 <= low <= found.gain <= high <= 1
    assert low < high
