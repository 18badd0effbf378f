import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.attacks.membership import score_membership
from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.scoring import Trial, lineup_test
from secure_dbfed.attacks.reconstruction.spaces import Images
from secure_dbfed.attacks.verdicts import Evidence, judge, pairing_test, rank_test


@pytest.mark.parametrize(
    ("p_value", "control", "verdict"),
    [
        (0.001, 0.001, "leak"),
        (0.001, 0.5, "leak"),
        (0.02, 0.001, "no-leak-found"),
        (0.02, 0.02, "inconclusive"),
    ],
)
def test_a_failed_attack_counts_only_if_its_control_succeeds(p_value, control, verdict):
    finding = judge(Evidence(1, 0, p_value), Evidence(2, 0, control), 0.01)
    assert finding["verdict"] == verdict
    assert bool(finding["reason"]) == (verdict == "inconclusive")


@given(st.floats(1e-4, 0.05))
def test_there_are_always_enough_decoys_to_reach_the_level(level):
    assert rank_test(1.0, lambda: 0.0, level).p_value <= level


@given(st.floats(1e-4, 0.05), st.floats(-100, 100))
def test_a_score_that_decoys_equal_is_no_leak_however_high(level, score):
    assert rank_test(score, lambda: score, level).p_value == 1


def test_a_score_that_is_not_a_number_gets_no_verdict():
    with pytest.raises(ArithmeticError):
        rank_test(float("nan"), lambda: 0.0, 0.01)


def test_too_few_trials_cannot_reach_the_level():
    generator = np.random.default_rng(0)
    assert pairing_test(np.eye(3), 0.01, generator).p_value > 0.1
    assert pairing_test(np.eye(10), 0.001, generator).p_value <= 0.001


def test_good_guesses_and_easy_truths_are_no_leak():
    generator = np.random.default_rng(0)
    tables = (
        generator.normal(size=(20, 1)) + generator.normal(size=20) + generator.random((20, 20))
        for _ in range(100)
    )
    assert sum(pairing_test(table, 0.01, generator).p_value <= 0.01 for table in tables) <= 5


def test_the_mean_image_scores_well_and_is_no_leak():
    generator = np.random.default_rng(0)
    images = torch.from_numpy(0.4 + 0.2 * generator.random((300, 3, 4, 4))).float()

    def evidence(guess, chosen):
        trial = Trial(Reconstruction(guess, np.zeros(2), None, "test"), chosen)
        return lineup_test(Images((3, 4, 4)), [trial], images, 0.01, generator)

    mean = images.mean(0).expand(2, -1, -1, -1)
    blind = [evidence(mean, generator.choice(300, 2, replace=False)) for _ in range(100)]
    assert min(one.score for one in blind) > 20
    assert sum(one.p_value <= 0.01 for one in blind) <= 5
    harsh = evidence(3.5 * images[[3, 7]] - 1.25, np.array([7, 3]))
    assert harsh.score < 20 and harsh.p_value <= 0.01 and harsh.details["lineup_rank"] == 1


def test_membership_is_calibrated_and_sees_a_few_exposed_rows():
    generator, members = np.random.default_rng(0), np.arange(2000) < 1000
    blind = [score_membership(generator.random(2000), members, generator) for _ in range(100)]
    assert sum(one.p_value <= 0.01 for one in blind) <= 5
    assert np.mean([one.details["true_positive_rate"] for one in blind]) < 0.015

    scores = generator.random(2000)
    scores[:25], scores[25:50] = 2 + generator.random(25), -1
    exposed = score_membership(scores, members, generator)
    assert exposed.score == pytest.approx(0.5, abs=0.03)
    assert exposed.p_value < 1e-4 and exposed.details["true_positive_rate"] >= 0.025
