"""What leaves a client, and what the target's labels can change."""

import numpy as np
import pytest
import torch

from secure_dbfed.models.disentangler import FEATURES, Critics
from secure_dbfed.models.weights import get_weights
from secure_dbfed.workflows.adapt import simulation
from tests.adapt.shifted import BRIEF, adapted, clinic, elsewhere


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run of two sources and two targets, with every (site, step, request, reply)."""
    messages = []

    class Watched(simulation.Traffic):
        def ask(self, step, payload):
            for site, reply in zip(self.sites, super().ask(step, payload), strict=True):
                messages.append((site, step, payload, reply))
                yield reply

    sources = {"north": clinic(), "south": clinic(60, 2)}
    targets = {"east": elsewhere(), "west": elsewhere(90, 3).drop(columns="outcome")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "Traffic", Watched)
        return adapted(tmp_path_factory.mktemp("run"), sources, targets), messages


def test_only_feature_rows_and_weight_updates_leave_a_client(watched):
    kinds = set()
    for site, step, _, reply in watched[1]:
        shapes = {name: values.shape for name, values in reply.items()}
        kinds.add((step.exchange, step.phase))
        if step.phase == "receive":
            assert not reply
        elif step.exchange == "features":
            assert shapes == dict.fromkeys(["extracted", "invariant"], (32, FEATURES))
            for rows in reply.values():  # normalised, as no input row or label is
                np.testing.assert_allclose(rows.mean(1), 0, atol=1e-4)
                np.testing.assert_allclose(rows.std(1), 1, atol=0.02)
        else:
            assert shapes == {f"update/{n}": w.shape for n, w in site._mean.learnt.items()}
            assert not [name for name in reply if "specific" in name or "reconstructor" in name]
    assert {exchange for exchange, _ in kinds} == {"features", "update"}


def test_a_site_receives_the_critics_weights_and_nobodys_rows(watched):
    expected = {name: values.shape for name, values in get_weights(Critics(4)).items()}
    received = [p for _, s, p, _ in watched[1] if (s.exchange, s.phase) == ("features", "receive")]
    assert len(received) == 4 * BRIEF["rounds"]
    assert all({n: v.shape for n, v in payload.items()} == expected for payload in received)


def test_a_target_site_holds_no_labels_and_never_moves_the_classifier(watched):
    sent = [(s, r) for s, _, _, r in watched[1] if s._index == 2 and "update/classifier.bias" in r]
    assert len(sent) == BRIEF["rounds"]
    for site, reply in sent:
        assert set(site._rows.labels) == {-1}
        assert not reply["update/classifier.weight"].any()


def test_the_report_counts_what_was_sent(watched):
    run, messages = watched
    for index, client in enumerate(run.report["data"]["clients"]):
        replies = [reply for site, _, _, reply in messages if site._index == index]
        sent = client["sent"]
        assert sent["feature_rows"] == sum(len(r.get("invariant", ())) for r in replies)
        size = sum(values.nbytes for reply in replies for values in reply.values())
        assert sent["feature_bytes"] + sent["update_bytes"] == size


def test_each_target_is_scored_by_itself_and_has_its_own_specific_part(watched):
    run, _ = watched
    east, west = run.report["comparison"]["by_target"]
    assert (east["rows"], east["accuracy"]) == (120, run.report["accuracy"])
    assert (west["rows"], west["accuracy"]) == (0, None)
    assert run.report["probes"]["specific"]["chance"] == 0.25
    with pytest.raises(ValueError, match="Pick one with --client"):
        run.features(elsewhere())
    one, other = (run.features(elsewhere(), client=name) for name in ("east", "west"))
    assert np.array_equal(one["invariant"], other["invariant"])
    assert not np.array_equal(one["specific"], other["specific"])


def test_shuffling_or_removing_the_targets_labels_leaves_the_models_unchanged(tmp_path):
    target = elsewhere()
    shuffled = target.assign(outcome=np.random.default_rng(0).permutation(target["outcome"]))
    versions = target, shuffled, target.drop(columns="outcome")
    state = torch.random.get_rng_state()
    runs = [adapted(tmp_path / str(i), target=one, rounds=20) for i, one in enumerate(versions)]
    for name in ("model.safetensors", "local.safetensors", "source-only/model.safetensors"):
        assert len({(run.path / name).read_bytes() for run in runs}) == 1
    assert runs[0].report["accuracy"] != runs[1].report["accuracy"]
    assert runs[2].report["accuracy"] is runs[2].report["source_only_accuracy"] is None
    assert torch.equal(state, torch.random.get_rng_state())
