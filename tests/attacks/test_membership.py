import numpy as np
import pytest
import torch
from scipy import stats

import secure_dbfed
from secure_dbfed.attacks.final_model import membership_finding
from secure_dbfed.attacks.membership import KnownRowTrials
from secure_dbfed.core.release import DP_SGD
from tests.attacks.audited import small_run, target_of


@pytest.mark.slow
def test_the_group_whose_labels_must_be_learnt_by_heart_bears_the_risk(tmp_path):
    generator = torch.Generator().manual_seed(0)
    inputs, groups = torch.randn(1000, 40, generator=generator), torch.arange(1000) % 2
    labels = torch.randint(2, (1000,), generator=generator)
    inputs[groups == 0] = labels[groups == 0, None].float()  # nothing tells these rows apart
    data = inputs, labels, groups
    settings = {"clients": 2, "rounds": 15, "local_epochs": 2, "batch_size": 100, "lr": 0.03}
    settings |= {"weight_decay": 0, "device": "cpu"}
    target = target_of(secure_dbfed.train(settings, data=data, out=tmp_path), data=data)

    finding = membership_finding(target, 0.001, np.random.default_rng(0))
    safe, exposed = finding["groups"]
    assert (finding["verdict"], exposed["verdict"]) == ("leak", "leak")
    assert exposed["score"] > 0.65 and abs(exposed["null_score"] - 0.5) < 0.05
    by_loss = finding["loss_ranking"]["true_positive_rate"]
    assert finding["true_positive_rate"] > max(0.05, 1.5 * by_loss)
    assert safe["verdict"] == "inconclusive" and safe["true_positive_rate"] < 0.05


def test_a_known_row_shows_through_the_noise_as_much_as_theory_allows(tmp_path):
    target = target_of(small_run(tmp_path, dp_epsilon=8, dp_clip_norm=0.01))
    replay = target.replay(1).single_batch(1)
    trials = KnownRowTrials(target, replay, 1, np.random.default_rng(0))
    found = trials.run(replay, 0.001)[False]
    noise = target.plans[target.client].release(DP_SGD).noise_multiplier
    assert found.score == pytest.approx(stats.norm.cdf(1 / noise / np.sqrt(2)), abs=0.12)
    assert found.p_value <= 0.001 and found.null_score == pytest.approx(0.5, abs=0.02)
    assert trials.run(replay.undefended(), 0.001)[False].score > found.score


def test_test_rows_of_another_population_are_no_leak(tmp_path):
    def rows(count, flip):
        inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        return inputs, ((inputs[:, 0] > 0) != flip).long(), torch.arange(count) % 2

    given = {"data": rows(600, False), "test": rows(300, True)}
    settings = {"clients": 2, "model": "linear", "rounds": 3, "local_epochs": 1, "lr": 0.1}
    run = secure_dbfed.train(settings | {"device": "cpu"}, out=tmp_path, **given)
    finding = membership_finding(target_of(run, **given), 0.001, np.random.default_rng(0))
    assert finding["p_value"] <= 0.001 and finding["verdict"] == "inconclusive"
