"""What leaves a client, and what the target's labels can change."""

import numpy as np
import pytest
import torch

from tests.adaptation.shifted import BRIEF, adapted, clinic, elsewhere, overheard


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run of two sources and two targets, with every message that a site sent."""
    sources = {"north": clinic(), "south": clinic(60, 2)}
    targets = {"east": elsewhere(), "west": elsewhere(90, 3).drop(columns="outcome")}
    with overheard() as messages:
        return adapted(tmp_path_factory.mktemp("run"), sources, targets), messages


def test_all_sites_send_sums_of_one_form_whatever_their_rows(watched):
    forms = {}
    for sent in watched[1]:
        form = frozenset((name, values.shape) for name, values in sent.payload.items())
        forms.setdefault((sent.exchange, sent.round), set()).add(form)
        assert not [name for name in sent.payload if "specific" in name or "reconstructor" in name]
    assert {exchange for exchange, _ in forms} == {
        "input-means",
        "update",
        "class-mix",
        "one-class",
        "source-only-update",
        "harm-check.adapt",
        "harm-check.source-only",
    }
    assert all(len(own) == 1 for own in forms.values())


def test_a_target_waits_for_the_source_only_model_and_then_trains_the_critic(watched):
    sent = [one for one in watched[1] if (one.site, one.exchange) == ("east", "update")]
    assert len(sent) == BRIEF["rounds"]
    assert not any(values.any() for one in sent[:2] for values in one.payload.values())
    assert all(one.payload["update/critic.0.weight"].any() for one in sent[2:])
    # Its guesses are not yet confident, and its labels are stand-ins that must teach nothing.
    assert not any(one.payload["update/classifier.weight"].any() for one in sent)


def test_the_report_counts_what_was_sent(watched):
    run, messages = watched
    for client in run.report["data"]["clients"]:
        updates = [
            m.payload for m in messages if m.site == client["name"] and "update" in m.exchange
        ]
        size = sum(values.nbytes for update in updates for values in update.values())
        none = {"feature_rows": 0, "feature_bytes": 0}
        assert client["sent"] == none | {"updates": len(updates), "update_bytes": size}


def test_each_target_is_scored_by_itself_and_has_its_own_specific_part(watched):
    run, _ = watched
    east, west = run.report["comparison"]["by_target"]
    assert (east["rows"], east["accuracy"]) == (120, run.report["comparison"]["target"]["accuracy"])
    assert (west["rows"], west["accuracy"]) == (0, None)
    assert run.report["probes"]["specific"]["chance"] == 0.25
    with pytest.raises(ValueError, match="Pick one with --client"):
        run.features(elsewhere())
    one, other = (run.features(elsewhere(), client=name) for name in ("east", "west"))
    assert np.array_equal(one["invariant"], other["invariant"])
    assert not np.array_equal(one["specific"], other["specific"])


@pytest.mark.slow
def test_shuffling_or_removing_the_targets_labels_leaves_the_models_unchanged(tmp_path):
    target = elsewhere()
    shuffled = target.assign(outcome=np.random.default_rng(0).permutation(target["outcome"]))
    versions = target, shuffled, target.drop(columns="outcome")
    state = torch.random.get_rng_state()
    runs = [adapted(tmp_path / str(i), target=one, rounds=20) for i, one in enumerate(versions)]
    for name in ("adapted/model.safetensors", "local.safetensors", "source-only/model.safetensors"):
        assert len({(run.path / name).read_bytes() for run in runs}) == 1
    assert runs[0].report["accuracy"] != runs[1].report["accuracy"]
    assert runs[2].report["accuracy"] is runs[2].report["source_only_accuracy"] is None
    assert torch.equal(state, torch.random.get_rng_state())
