import numpy as np
import pytest
import torch
from torch import nn

from secure_dbfed.attacks.layer_canary import layer_canary_finding, probe_layers
from secure_dbfed.clipping import dense
from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.layer_rules import RULES
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.models.objective import Objective
from tests.attacks.audited import small_run, target_of


def probed():
    """A network with every kind of layer that has a rule."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.RMSNorm(6), nn.Dropout(0.2)),
        *(nn.Conv1d(5, 4, 3), nn.GroupNorm(2, 4), nn.Unflatten(2, (2, 2)), nn.Conv2d(4, 3, 2)),
        *(nn.Flatten(), nn.Linear(3, 2)),
    )
    assert set(RULES) <= set(map(type, network))
    rows = Examples(TensorInputs(torch.randint(9, (4, 5))), np.arange(4) % 2, np.zeros(4, int))
    return network, probe_layers(network, BookkeepingClipper(network), Objective(2), rows)


def test_sound_rules_hold_every_canary_to_the_clip_norm():
    _, finding = probed()
    assert finding["verdict"] == "no-leak-found" and finding["score"] == pytest.approx(1, abs=1e-3)
    assert len(finding["layers"]) == 8


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_a_rule_that_understates_its_norm_by_a_twentieth_is_caught(kind, monkeypatch):
    rule = RULES[kind]

    def understated(*arguments):
        for term in rule.terms(*arguments):
            yield term._replace(squared_norms=term.squared_norms * 0.95**2)

    monkeypatch.setitem(RULES, kind, rule._replace(terms=understated))
    network, finding = probed()
    assert finding["verdict"] == "leak" and finding["score"] == pytest.approx(1 / 0.95, abs=1e-3)
    assert type(network[int(finding["reason"].split("'")[1])]) is kind


def test_a_runs_own_engine_is_the_one_that_is_probed(tmp_path, monkeypatch):
    target, factors = target_of(small_run(tmp_path, dp_epsilon=8, rounds=1)), dense.clip_factors
    assert layer_canary_finding(target, np.random.default_rng(0))["verdict"] == "no-leak-found"
    monkeypatch.setattr(dense, "clip_factors", lambda norms, clip: factors(norms, 1.05 * clip))
    assert layer_canary_finding(target, np.random.default_rng(0))["verdict"] == "leak"
