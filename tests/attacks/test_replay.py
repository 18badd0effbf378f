import numpy as np
import pytest

import secure_dbfed
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.store.checkpoint import read_round_starts
from secure_dbfed.store.folder import RunFolder
from tests.attacks.audited import small_run, target_of
from tests.runs.small_runs import contents, on_file, train_until


def flat(weights):
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dbfed"},
        {"group_priors": 1},
        {"method": "fedavg"},
        {"method": "fairfed", "fairfed_beta": 0},
    ],
)
def test_replaying_the_last_round_gives_the_runs_own_model(tmp_path, settings):
    target = target_of(small_run(tmp_path, **settings))
    assert list(target.starts) == [1, 3]
    replay = target.replay(3)
    change = replay.mean_update(dict(enumerate(target.sites)))
    np.testing.assert_allclose(flat(replay.start) + flat(change), flat(target.final), atol=1e-6)


def test_the_first_round_starts_from_the_untrained_weights(tmp_path):
    target = target_of(small_run(tmp_path, rounds=1))
    assert list(target.starts) == [1]
    assert (flat(target.starts[1]) == flat(target.simulation.state.weights)).all()


def test_a_private_replay_has_the_runs_noise_and_spends_nothing(tmp_path):
    run = small_run(tmp_path, dp_epsilon=8, dp_clip_norm=0.5)
    before, target = contents(run.path), target_of(run)
    replay, rows = target.replay(1).single_batch(4), target.rows.select(np.arange(4))
    first, second = (flat(replay.update(target.client, rows)) for _ in range(2))
    noise = target.plans[target.client].release(DP_SGD).noise_multiplier * 0.5
    expected = replay.rates(4)[0] * noise / 4 * np.sqrt(2)
    assert (first - second).std() == pytest.approx(expected, rel=0.1)

    control = replay.undefended()
    assert (flat(control.update(0, rows)) == flat(control.update(0, rows))).all()
    assert contents(run.path) == before


@pytest.mark.parametrize(("turn", "forfeited"), [(0, [1]), (2, [2]), (4, [3])])
def test_both_rounds_are_kept_whichever_is_forfeited(tmp_path, turn, forfeited):
    stopped = train_until(turn, on_file(tmp_path, dp_epsilon=8), tmp_path / "run")
    first = RunFolder(stopped).first_round.read_bytes()
    run = secure_dbfed.resume(stopped)
    assert run.report["training"]["forfeited_rounds"] == forfeited
    assert list(read_round_starts(RunFolder(stopped))) == [1, 3]
    assert RunFolder(stopped).first_round.read_bytes() == first


def test_a_resumed_run_keeps_the_same_weights_as_an_unbroken_one(tmp_path):
    unbroken = contents(small_run(tmp_path).path)
    stopped = train_until(3, on_file(tmp_path), tmp_path / "stopped")
    resumed = contents(secure_dbfed.resume(stopped).path)
    for name in ("round-first.safetensors", "round-last.safetensors"):
        assert resumed[name] == unbroken[name]


@pytest.mark.parametrize(
    ("settings", "warned"), [({}, True), ({"dp_epsilon": 8}, False), ({"method": "fedavg"}, False)]
)
def test_dbfed_without_dp_warns_of_its_head(tmp_path, settings, warned):
    warnings = small_run(tmp_path, **settings).report["warnings"]
    assert sum("which groups it holds" in text for text in warnings) == warned
