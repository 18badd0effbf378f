"""`train --encrypt`, end to end."""

import base64
import gc
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed import InputError, SecureDbfedError
from secure_dbfed.aggregation.bfv import Cipher, new_secret
from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
from secure_dbfed.federation.session import Session
from secure_dbfed.stages.network.schedule import Schedule
from tests.runs.small_runs import assert_same_groups
from tests.samples import COLUMNS, patients, triple

JOB_SETTINGS = COLUMNS | {
    "clients": 4,
    "rounds": 3,
    "local_epochs": 1,
    "lr": 0.01,
    "batch_size": 32,
}


def train(out, **settings):
    return secure_dbfed.train(JOB_SETTINGS | settings, out=out, data=patients())


def assert_same_model(first, second, tolerance):
    one, other = (load_file(run.path / "model.safetensors") for run in (first, second))
    assert max(np.abs(one[name] - other[name]).max() for name in one) < tolerance


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed"])
def test_an_encrypted_round_gives_the_plain_model(tmp_path, method, optimizer):
    settings = {"method": method, "optimizer": optimizer, "rounds": 1, "fairfed_beta": 0.1}
    plain = train(tmp_path / "plain", **settings)
    encrypted = train(tmp_path / "encrypted", encrypt=True, **settings)
    assert_same_model(plain, encrypted, 1e-6)
    assert_same_groups(encrypted.report, plain.report, 1e-4)
    assert plain.report["encryption"] is None
    assert encrypted.report["encryption"]["upload_bytes"] > 0


def test_batchnorm_statistics_of_any_scale_go_through(tmp_path):
    inputs, labels, groups = triple()
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 2))
    data = inputs * torch.tensor([1e3, 1, 1e-3, 1, 1, 1]), labels, groups
    runs = [
        secure_dbfed.train(
            {"rounds": 1, "encrypt": on}, out=tmp_path / str(on), data=data, model=model
        )
        for on in (False, True)
    ]
    plain, encrypted = (load_file(run.path / "model.safetensors") for run in runs)
    assert runs[1].report["encryption"]["upload_bytes"]
    assert plain["0.running_var"].max() > 1e4
    assert np.allclose(plain["0.running_var"], encrypted["0.running_var"], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "epsilon"),
    [("linear", 8), ("cnn", None), pytest.param("resnet18", None, marks=pytest.mark.slow)],
)
def test_other_models_train_encrypted(tmp_path, model, epsilon):
    data = torch.rand(30, 3, 8, 8), torch.arange(30) % 2, torch.arange(30) // 15
    settings = {"model": model, "clients": 3, "rounds": 1, "encrypt": True, "dp_epsilon": epsilon}
    encryption = secure_dbfed.train(settings, out=tmp_path, data=data).report["encryption"]
    # A small model pays for the unused part of its last ciphertext.
    assert (
        3.5
        < encryption["upload_bytes_per_parameter"]
        < {"linear": 50, "cnn": 6, "resnet18": 4.2}[model]
    )
    assert encryption["security_bits"] >= 128


def readable_in(messages, secrets):
    """The secrets of which some telling stretch of bytes stands in a message."""
    wire = b"".join(array.tobytes() for message in messages for array in message.values())
    stretches = (np.trim_zeros(values.ravel())[:4].tobytes() for values in secrets)
    return [stretch for stretch in stretches if len(stretch) >= 8 and stretch in wire]


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed"])
def test_no_message_holds_an_update_or_a_statistic_in_clear(tmp_path, monkeypatch, method, epsilon):
    seen, clear, topics = [], [], set()
    real_ask, real_seal = Session.ask, EncryptedSealer.seal

    def ask(federation, step, payload):
        seen.append(payload)
        for reply in real_ask(federation, step, payload):
            seen.append(reply)
            yield reply

    def seal(sealer, values, **context):
        clear.append(values)
        topics.add(context["topic"].split("@")[0])
        return real_seal(sealer, values, **context)

    monkeypatch.setattr(Session, "ask", ask)
    monkeypatch.setattr(EncryptedSealer, "seal", seal)
    train(tmp_path, method=method, dp_epsilon=epsilon, encrypt=True, rounds=2)

    secrets = [array for values in clear for array in values.values()]
    assert {"update", "evaluation"} <= topics
    assert readable_in(clear, secrets)  # the search does find what is in clear
    assert not readable_in(seen, secrets)
    for message in filter(None, seen):
        chunks = [array for name, array in message.items() if name != "layout"]
        assert chunks
        for chunk in chunks:  # a fixed-point encoding without encryption would be mostly zeros
            assert chunk.dtype == np.uint8
            assert np.bincount(chunk).max() < 0.1 * len(chunk)


def test_the_coordinator_holds_no_key_and_the_run_saves_none(tmp_path, monkeypatch):
    key, adders, real = new_secret(), [], EncryptedAdder.add
    monkeypatch.setattr("secure_dbfed.aggregation.keyring.new_secret", lambda: key)
    monkeypatch.setattr(EncryptedAdder, "add", lambda a, p: adders.append(a) or real(a, p))
    run = train(tmp_path, encrypt=True)

    reachable, frontier = {}, [adders[0]]
    while frontier:
        one = frontier.pop()
        if id(one) not in reachable and not isinstance(one, type | types.ModuleType):
            reachable[id(one)] = one
            frontier += gc.get_referents(one)
    assert not any(one is key or isinstance(one, Cipher) for one in reachable.values())
    written = base64.b64encode(key)
    for file in filter(lambda path: path.is_file(), run.path.rglob("*")):
        assert written[len(written) // 2 :][:64] not in file.read_bytes()
        assert key[-200:-136] not in file.read_bytes()


def test_a_damaged_upload_ends_the_run_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    real = EncryptedSealer.seal

    def seal(sealer, values, **context):
        sealed = {name: array.copy() for name, array in real(sealer, values, **context).items()}
        if context["topic"].startswith("update@3 "):
            sealed["chunk.0"][500] ^= 1
        return sealed

    with monkeypatch.context() as patch:
        patch.setattr(EncryptedSealer, "seal", seal)
        with pytest.raises(SecureDbfedError):
            train(tmp_path / "broken", encrypt=True)
    assert not (tmp_path / "broken/model.safetensors").exists()
    resumed = secure_dbfed.resume(tmp_path / "broken", data=patients())
    unbroken = train(tmp_path / "unbroken", encrypt=True)
    assert_same_model(resumed, unbroken, 1e-9)
    sent = [run.report["encryption"]["upload_bytes"] for run in (resumed, unbroken)]
    assert sent[0] == pytest.approx(sent[1], rel=0.01)


def test_fairfed_never_leaves_too_few_sites_in_a_sum(tmp_path, monkeypatch):
    shares, real = {}, EncryptedSealer.seal

    def seal(sealer, values, **context):
        shares.setdefault(context["topic"], []).append(context["share"])
        return real(sealer, values, **context)

    monkeypatch.setattr(EncryptedSealer, "seal", seal)
    train(tmp_path, method="fairfed", fairfed_beta=100, encrypt=True, fewest_sites=4)
    assert all(np.count_nonzero(weights) == 4 for weights in shares.values())


def test_two_sites_get_a_warning(tmp_path):
    run = train(tmp_path / "run", encrypt=True, clients=2)
    assert any("two sites" in warning for warning in run.report["warnings"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clients": 1}, "2 to 128 sites"),
        ({"clients": 129}, "2 to 128 sites"),
        ({"fewest_sites": 5}, "--fewest-sites"),
        ({"method": "local"}, "nothing to encrypt"),
    ],
)
def test_refusals_leave_no_folder(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(tmp_path / "run", encrypt=True, **settings)
    assert not (tmp_path / "run").exists()


@given(steps=st.integers(1, 120), growth=st.floats(0.8, 1.3), lr=st.sampled_from([1e-8, 0.1]))
def test_adam_cannot_move_a_weight_past_the_public_bound(steps, growth, lr):
    """Gradients that grow by β₂/β₁ ≈ 1.11 a step are the worst case."""
    weight = torch.nn.Parameter(torch.tensor([0.0, 0.1, 3.0]))
    start, optimizer = weight.detach().clone(), torch.optim.Adam([weight], lr=lr, fused=True)
    for step in range(steps):
        weight.grad = torch.full((3,), growth**step)
        optimizer.step()
    schedule = Schedule(rounds=1, local_epochs=steps, batch_size=1, lr=lr)
    assert (weight - start).abs().max() <= schedule.largest_change(rows=1)
