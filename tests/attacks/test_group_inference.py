import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import secure_dbfed
from secure_dbfed.attacks.group_inference import Sketcher, _apportion, moved_slices
from secure_dbfed.attacks.group_trials import GroupTrials
from secure_dbfed.attacks.replay import Replay
from tests.attacks.audited import target_of
from tests.runs.small_runs import QUICK
from tests.samples import triple

DATA = triple(600, classes=3, groups=4)  # the groups are independent of all else


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    settings = QUICK | {"weight_decay": 0.01, "device": "cpu"}
    run = secure_dbfed.train(settings, data=DATA, out=tmp_path_factory.mktemp("run"))
    return target_of(run, data=DATA)


def trials_of(target, size):
    return GroupTrials(target, size, np.random.default_rng(0))


def test_one_rows_label_and_group_are_read_from_dbfeds_head_alone(target):
    trials, replay = trials_of(target, 1), target.replay(1).single_batch(1)
    found = trials.run(replay, 0.001)[False]
    assert (found.score, found.details["label_accuracy"]) == (1, 1)
    assert found.p_value <= 0.001
    plain = trials.run(replay, 0.001, plain=True)[False]
    assert plain.score < 0.45 and plain.p_value > 0.001


def test_the_groups_in_a_batch_are_told_from_those_that_are_absent(target):
    found = trials_of(target, 5).run(target.replay(3).single_batch(5), 0.001)[False]
    assert found.details["presence_accuracy"] == 1


def test_adams_weight_decay_does_not_hide_a_group_of_one_row(target):
    replay, rows = target.replay(3), target.rows
    kept = np.append(np.flatnonzero(rows.groups < 2), np.flatnonzero(rows.groups == 3)[0])
    sketcher = Sketcher(replay.trainer.network, replay.trainer.objective, replay.start)
    sketch = sketcher(replay.update(0, rows.select(kept)))
    assert sketcher.heads(sketch[None]).any(2).all()
    idle = sketcher(replay.idle_update(target.simulation.test.select(kept % 100)))
    assert moved_slices(sketcher, sketch[None], idle).tolist() == [[True, True, False, True]]


def test_updates_that_ignore_their_rows_are_no_leak(target, monkeypatch):
    noise = np.random.default_rng(0)

    def uninformative(replay, *_):
        return {n: noise.normal(size=w.shape).astype(np.float32) for n, w in replay.start.items()}

    monkeypatch.setattr(Replay, "update", uninformative)
    trials, replay = trials_of(target, None), target.replay(1)
    assert sum(trials.run(replay, 0.01)[False].p_value <= 0.01 for _ in range(100)) <= 5


@given(st.lists(st.tuples(st.floats(1e-9, 1), st.booleans()), min_size=1), st.integers(0, 500))
def test_counts_add_up_and_include_every_group_known_to_be_there(groups, spare):
    shares, present = map(np.array, zip(*groups, strict=True))
    rows = max(1, int(present.sum()) + spare)
    counts = _apportion(rows, shares, present)
    assert counts.sum() == rows and (counts >= present).all()
