from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from secure_dbfed.attacks.page import decode_rows
from secure_dbfed.attacks.reconstruction import scoring
from secure_dbfed.attacks.reconstruction.attack import reconstruct
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.reconstruction.spaces import Images, Vectors
from secure_dbfed.attacks.reconstruction_trials import tensor_space
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.data.examples import TensorInputs
from secure_dbfed.errors import InputError
from secure_dbfed.models.networks import feature_head
from secure_dbfed.models.objective import Objective
from tests.attacks.observed import PATIENTS, encoded, network_for, observe, pictures
from tests.samples import patients

PICTURES, VECTORS = Images((3, 16, 16)), Vectors((12,))
ADAM = {"optimizer": "adam", "weight_decay": 1e-3}


def score(space, found, truth):
    return scoring.matched(scoring.similarity(space, found.inputs, truth))


def vectors(count, seed=1):
    return torch.randn(count, *VECTORS.shape, generator=torch.Generator().manual_seed(seed))


def seen_vector(network=None, **settings):
    return observe(network or network_for("mlp", VECTORS.shape), vectors(1), [1], [0], **settings)


@pytest.mark.parametrize("settings", [{}, ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_one_row_comes_back_in_its_own_columns(device, model, settings):
    truth = encoded(patients(1).assign(age=47, dose=None, ward="north"))
    network = network_for(model, PATIENTS.shape).to(device)
    found = reconstruct(observe(network, truth, [2], [1], **settings), PATIENTS, iterations=200)
    assert decode_rows(PATIENTS, found.inputs) == [
        {"age": "47", "dose": "(missing)", "ward": "north"}
    ]
    assert (found.labels.tolist(), found.groups.tolist()) == ([2], [1])


def test_a_batch_comes_back_with_each_rows_own_label_and_group(device):
    truth, labels, groups = encoded(patients(4)), np.array([0, 1, 1, 2]), np.array([0, 0, 1, 1])
    seen = observe(network_for("mlp", PATIENTS.shape).to(device), truth, labels, groups, **ADAM)
    found = reconstruct(seen, PATIENTS, iterations=400)
    guesses, rows = scoring.pairs(scoring.similarity(PATIENTS, found.inputs, truth))
    assert score(PATIENTS, found, truth) >= 0.9
    assert found.labels[guesses].tolist() == labels[rows].tolist()
    assert found.groups[guesses].tolist() == groups[rows].tolist()


def test_a_row_still_comes_back_from_a_rounded_message():
    truth = encoded(patients(1))
    seen = observe(network_for("mlp", PATIENTS.shape), truth, [0], [1], **ADAM)
    rounded = {name: np.round(values * 2**16) / 2**16 for name, values in seen.change.items()}
    found = reconstruct(replace(seen, change=rounded), PATIENTS, iterations=200)
    assert score(PATIENTS, found, truth) == 1


@pytest.mark.parametrize(
    ("rows", "settings", "gain"),
    [(1, {}, 8), (1, {"optimizer": "adam"}, 3), (2, {"steps": 5}, 3)],
    ids=["sgd", "adam", "sgd-steps"],
)
def test_pictures_come_back_far_better_than_the_mean_picture(device, rows, settings, gain):
    truth, strangers = pictures(rows), pictures(99, seed=1)
    network = network_for("cnn", PICTURES.shape).to(device)
    seen = observe(network, truth, [0, 2][:rows], [1, 0][:rows], lr=0.002, **settings)
    found = reconstruct(seen, PICTURES, iterations=150)
    mean_picture = scoring.similarity(PICTURES, strangers.mean(0, keepdim=True), truth).mean()
    assert score(PICTURES, found, truth) > mean_picture + gain
    assert scoring.lineup_ranks(PICTURES, found.inputs, truth, strangers).tolist() == [1] * rows


def test_several_adam_steps_still_single_out_the_picture(device):
    truth, network = pictures(1), network_for("cnn", PICTURES.shape).to(device)
    seen = observe(network, truth, [0], [1], optimizer="adam", lr=0.001, steps=3)
    found = reconstruct(seen, PICTURES, iterations=150)
    assert scoring.lineup_ranks(PICTURES, found.inputs, truth, pictures(99, seed=1)) == [1]


def test_frozen_features_are_picked_out_of_a_lineup(device):
    space = Vectors((512,))
    features = torch.randn(100, 512, generator=torch.Generator().manual_seed(0)).relu()
    seen = observe(feature_head(6).to(device), features[:2], [0, 1], [0, 1], optimizer="adam")
    found = reconstruct(seen, space, iterations=100)
    assert scoring.lineup_ranks(space, found.inputs, features[:2], features[2:]).tolist() == [1, 1]


def test_noise_brings_the_score_down_to_that_of_strangers(tmp_path):
    def score_with(noise, row):
        release = Release(what=DP_SGD, noise_multiplier=noise, sample_rate=1.0, count=1)
        plan = PrivacyPlan(
            epsilon=8, delta=1e-5, rows=1, clip_norm=0.1, steps_per_round=1, releases=(release,)
        )
        ledger = Ledger.create(tmp_path / f"{noise}-{row}.json", "victim", plan)
        network, truth = network_for("mlp", VECTORS.shape), vectors(1, seed=row + 1)
        clipper = choose_clipper(network, vectors(4))
        guard = PrivacyGuard(ledger, generator=np.random.default_rng(row))
        seen = observe(network, truth, [1], [0], clipper=clipper, guard=guard)
        return score(VECTORS, reconstruct(seen, VECTORS, iterations=60), truth)

    # Clipping alone hides nothing. Strangers' cosines have mean 0 and deviation 0.29.
    assert score_with(1e-6, 0) > 0.95
    assert abs(np.mean([score_with(2.0, row) for row in range(6)])) < 0.35


def test_the_attack_repeats_and_leaves_the_network_and_the_seed_alone():
    network = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1))
    seen = observe(network.append(nn.Linear(8, 6)), vectors(3), [0, 1, 2], [0, 0, 1])
    before = {name: value.clone() for name, value in network.state_dict().items()}
    state = torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (reconstruct(seen, VECTORS, iterations=5, seed=s) for s in (0, 0, 1))
    assert torch.equal(first.inputs, again.inputs) and not torch.equal(first.inputs, other.inputs)
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    assert type(network[2]) is nn.ReLU and torch.equal(torch.get_rng_state(), state)


def test_a_large_batch_gets_a_bounded_guess_and_a_plain_head_no_groups():
    plain = Objective(3)
    network = network_for("mlp", VECTORS.shape, plain)
    seen = observe(network, vectors(90), [0, 1, 2] * 30, [0] * 90, objective=plain, steps=2, **ADAM)
    found = reconstruct(seen, VECTORS, iterations=2)
    assert found.inputs.shape == (VECTORS.most_rows, 12) and found.groups is None


class _Transformer(nn.Module):
    def __init__(self, embedding, length):
        super().__init__()
        self.embedding, self.places = embedding, nn.Parameter(torch.randn(length, 16))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.head = nn.Linear(16, 6)

    def forward(self, rows):
        if not isinstance(self.embedding, nn.Embedding):
            return self.head(self.block(self.embedding(rows) + self.places).mean(1))
        vectors = self.embedding(rows.long()) + self.places
        return self.head(self.block(vectors, src_key_padding_mask=rows == 0)[:, 0])


def test_a_transformer_gives_its_patches_away(device):
    torch.manual_seed(0)
    network, rows = _Transformer(nn.Linear(3, 16), 4).to(device), vectors(1).view(1, 4, 3)
    space = tensor_space(TensorInputs(rows), network)
    found = reconstruct(observe(network, rows, [1], [0]), space, iterations=100)
    assert score(space, found, rows) > 0.9


def test_a_transformer_gives_its_tokens_away_in_their_order(device):
    torch.manual_seed(0)
    network = _Transformer(nn.Embedding(200, 16, padding_idx=0), 6).to(device)
    rows = torch.randint(1, 200, (2, 6)).float()
    rows[1, -1] = 0
    space = tensor_space(TensorInputs(rows), network)
    found = reconstruct(observe(network, rows, [1, 2], [0, 1]), space, iterations=100)
    assert space.measure == "share of tokens" and score(space, found, rows) > 0.55


class _Codes(nn.Module):
    def forward(self, inputs):
        return (inputs > 0).long()


def test_a_model_that_takes_codes_is_refused_with_the_reason():
    network = nn.Sequential(_Codes(), nn.Embedding(2, 2), nn.Flatten(), nn.Linear(24, 6))
    with pytest.raises(CannotAttackError, match="with respect to its inputs"):
        reconstruct(seen_vector(network), VECTORS)


def test_a_model_without_a_linear_head_is_refused():
    network = nn.Sequential(nn.Unflatten(1, (1, 12)), nn.Conv1d(1, 6, 12), nn.Flatten())
    with pytest.raises(CannotAttackError, match=r"nn\.Linear"):
        reconstruct(seen_vector(network), VECTORS)


@pytest.mark.parametrize(("value", "reason"), [(0, "no gradient"), (np.nan, "not finite")])
def test_an_empty_or_broken_update_is_refused(value, reason):
    seen = seen_vector(**ADAM)
    change = {name: np.full_like(values, value) for name, values in seen.change.items()}
    with pytest.raises(CannotAttackError, match=reason):
        reconstruct(replace(seen, change=change), VECTORS)


@pytest.mark.parametrize(
    "fault", [{"change": {}}, {"rows": 0}, {"rates": ()}, {"rates": (0.0,)}, {"optimizer": "lion"}]
)
def test_a_wrong_description_is_an_input_error(fault):
    with pytest.raises(InputError):
        replace(seen_vector(), **fault)
