import numpy as np
import pytest
from torch import nn

from secure_dbfed import SecureDbfedError
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.federation.driver import add_up
from secure_dbfed.federation.messages import Turn
from secure_dbfed.federation.session import Session
from tests.methods.reference import federated, weights
from tests.samples import triple

CLIENTS = [triple(37, seed=1), triple(53, seed=2)]


class Scripted:
    """A federation whose sites send fixed arrays, and note what they receive."""

    def __init__(self, *parts):
        self.parts, self.received = parts, []

    def ask(self, step, payload):
        for part in self.parts:
            if step.phase == "receive":
                self.received.append((step, payload["x"].tolist()))
            yield {"x": part} if step.phase == "send" else {}


@pytest.fixture
def sent(monkeypatch):
    """The shapes of all that sites send, by exchange."""
    shapes, ask = {}, Session.ask

    def listening(session, turn, payload):
        for reply in ask(session, turn, payload):
            for values in reply.values():
                shapes.setdefault(turn.exchange, set()).add(values.shape)
            yield reply

    monkeypatch.setattr(Session, "ask", listening)
    return shapes


def test_every_site_receives_the_sum_and_keeps_its_own_part():
    sites = Scripted(np.array([1, 2]), np.array([10, 20]))
    add_up(sites, PlainAdder(), "counts", 3)
    assert sites.received == [(Turn(exchange="counts", round=3, phase="receive"), [11, 22])] * 2
    assert sites.parts[0].tolist() == [1, 2]


def test_parts_that_would_broadcast_are_refused():
    sites = Scripted(np.array([1, 2]), np.array([10]))
    with pytest.raises(SecureDbfedError, match="do not match"):
        add_up(sites, PlainAdder(), "counts", 1)
    assert sites.received == []


@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed"])
def test_no_message_has_an_entry_for_each_row(tmp_path, sent, method):
    federated(tmp_path, CLIENTS, nn.Linear(6, 2), method=method, rounds=1)
    assert not sent.pop("calibration-scores") & {(37,), (53,)}  # its bins follow all rows together
    assert {"update", "evaluation"} <= sent.keys()
    assert max(max(shape) for shapes in sent.values() for shape in shapes) == 6


def test_local_sends_nothing(tmp_path, sent):
    federated(tmp_path, CLIENTS, nn.Linear(6, 2), method="local", rounds=1)
    assert sent == {}


def test_running_statistics_are_averaged_by_rows(tmp_path, device):
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 2))
    run = federated(tmp_path, CLIENTS, model, rounds=1, device=device)
    mean = np.concatenate([inputs for inputs, _, _ in CLIENTS]).mean(0)
    np.testing.assert_allclose(weights(run)["0.running_mean"], mean, atol=1e-6)
