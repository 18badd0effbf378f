"""Clipping bounds a row only in a network whose rows never meet. Others must be refused."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional

from secure_dbfed import InputError, train
from secure_dbfed.clipping.contract import UnsupportedNetworkError
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.writes import WriteWatch
from tests.privacy.kit import PLAIN, PRIVATE, two_clients
from tests.samples import triple


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


class CentredWhenPredicting(nn.Module):
    """FairFed counts predictions, so this would let one row move many counts."""

    def forward(self, rows):
        return rows if self.training else rows - rows.mean(0)


class Remembering(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8), persistent=persistent)

    def forward(self, rows):
        if self.training:
            self.mean.lerp_(rows.detach().mean(0), 0.1)
        return rows


def around(layer):
    return nn.Sequential(nn.Linear(6, 8), layer, nn.Linear(8, 2))


def behind_a_zero_head(layer):
    """Its first outputs are all equal, whatever the layer does."""
    network = around(layer)
    nn.init.zeros_(network[-1].weight)
    return network


UNSAFE = {
    "batch-norm": around(nn.BatchNorm1d(8)),
    "frozen-batch-norm": around(nn.BatchNorm1d(8).requires_grad_(False).eval()),
    "batch-norm-without-weights": around(nn.BatchNorm1d(8, affine=False)),
    "batch-norm-without-buffers": around(nn.BatchNorm1d(8, track_running_stats=False)),
    "functional-batch-norm": around(
        Apply(lambda x: functional.batch_norm(x, None, None, training=True))
    ),
    "batch-mean": around(Apply(lambda x: x - x.mean(0).detach())),
    "batch-maximum": around(Apply(lambda x: x / x.abs().max())),
    "attention-over-rows": around(Apply(lambda x: (x @ x.T).softmax(1) @ x)),
    "neighbouring-row": around(Apply(lambda x: x + x.roll(1, 0))),
    "batch-size": around(Apply(lambda x: x / len(x))),
    "batch-mean-behind-a-zero-head": behind_a_zero_head(Apply(lambda x: x - x.mean(0))),
    "batch-mean-when-predicting": around(CentredWhenPredicting()),
    "running-mean": around(Remembering(persistent=True)),
    "unsaved-running-mean": around(Remembering(persistent=False)),
}


@pytest.mark.parametrize("engine", ["auto", "opacus"])
@pytest.mark.parametrize("name", UNSAFE)
def test_a_network_that_mixes_rows_is_refused_before_anything_is_spent(tmp_path, name, engine):
    config, out = PRIVATE | {"dp_engine": engine}, tmp_path / "run"
    with pytest.raises(InputError, match=r"batch|ε would not cover"):
        train(config, out=out, model=UNSAFE[name], **two_clients())
    assert not out.exists()


@pytest.mark.parametrize("layer", [nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.Dropout(0.3)], ids=repr)
def test_a_layer_that_keeps_rows_apart_trains_privately(tmp_path, layer):
    run = train(PRIVATE, out=tmp_path / "run", model=around(layer), **two_clients())
    assert 0 < run.report["privacy"]["epsilon"] <= PRIVATE["dp_epsilon"]


def test_batch_norm_is_allowed_where_no_privacy_is_claimed(tmp_path):
    run = train(PLAIN, out=tmp_path / "run", model=UNSAFE["batch-norm"], **two_clients())
    assert run.report["privacy"] is None


class Peak(nn.Module):
    """It scales its inputs by the largest that it has seen."""

    def __init__(self, write, kind):
        super().__init__()
        self.head, self.write = nn.LazyLinear(2), write
        if isinstance(kind, torch.dtype):
            self.register_buffer("peak", torch.ones((), dtype=kind))
        else:
            self.peak = nn.Parameter(torch.ones(()), requires_grad=kind == "trainable")

    def forward(self, rows):
        with torch.no_grad():
            self.write(self, torch.maximum(self.peak, rows.abs().max().to(self.peak.dtype)))
        return self.head(rows / self.peak)


WRITES = {
    "in place": lambda layer, peak: layer.peak.copy_(peak),
    "anew": lambda layer, peak: setattr(layer, "peak", peak),
    "through data": lambda layer, peak: layer.peak.data.copy_(peak),
    "for one real value": lambda layer, peak: peak == 4321 and layer.peak.copy_(peak),
    "unmarked for one real value": lambda layer, peak: peak == 4321 and layer.peak.data.copy_(peak),
}


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        *product(WRITES, [torch.float32, torch.int64]),
        *product([write for write in WRITES if write != "anew"], ["frozen"]),
        *product(["in place", "through data"], ["trainable"]),
    ],
)
def test_a_running_maximum_never_reaches_a_private_model(tmp_path, write, kind):
    inputs, labels, groups = triple()
    inputs[:, 3] = 4321
    settings = {"method": "fedavg", "dp_epsilon": 1, "rounds": 1, "clients": 1}
    with pytest.raises(InputError, match="writes to 'peak'"):
        train(
            settings, data=(inputs, labels, groups), model=Peak(WRITES[write], kind), out=tmp_path
        )
    assert not (tmp_path / "model.safetensors").exists()


class Noting(nn.Module):
    """It notes a value that no made-up row has in a weight that is trained."""

    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(2)

    def forward(self, rows):
        if self.training and (rows == 4321).any():
            self.head.bias.detach().fill_(43.21)
        return self.head(rows)


def test_a_write_to_a_trained_weight_stops_the_run(tmp_path):
    inputs, labels, groups = triple()
    inputs[:, 3] = 4321
    settings = {"method": "fedavg", "dp_epsilon": 1, "rounds": 1, "clients": 1, "local_epochs": 1}
    with pytest.raises(InputError, match=r"writes to 'head\.bias'"):
        train(settings, data=(inputs, labels, groups), model=Noting(), out=tmp_path)


class Replacing(nn.Module):
    """In training, it puts a new tensor in place of its scale for a value of the real rows."""

    def __init__(self, kind, recurrent):
        super().__init__()
        self.head, self.kind = nn.Linear(6, 2), kind
        self.rnn = nn.LSTM(6, 6, batch_first=True) if recurrent else None
        if kind == "buffer":
            self.register_buffer("peak", torch.ones(()))
        else:
            self.peak = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, rows):
        scaled = rows / self.peak
        if self.training and (rows == 4321).any():
            peak = rows.detach().max()
            self.peak = peak if self.kind == "buffer" else nn.Parameter(peak, requires_grad=False)
        return self.head(self.rnn(scaled[:, None])[0][:, 0] if self.rnn else scaled)


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
@pytest.mark.parametrize(("engine", "recurrent"), [("opacus", False), ("auto", True)])
def test_a_write_in_the_engines_copy_stops_the_run(tmp_path, kind, engine, recurrent):
    inputs, labels, groups = triple()
    inputs[:, 3] = 4321
    settings = {"method": "fedavg", "dp_epsilon": 1, "rounds": 1, "clients": 1, "dp_engine": engine}
    with pytest.raises(InputError, match="writes to 'peak'"):
        train(
            settings, data=(inputs, labels, groups), model=Replacing(kind, recurrent), out=tmp_path
        )


class Clamping(nn.Linear):
    def forward(self, rows):
        with torch.no_grad():
            self.weight.clamp_(-100, 100)
        return super().forward(rows)


def test_a_write_that_changes_nothing_yet_is_refused_before_anything_is_spent(tmp_path):
    with pytest.raises(InputError, match=r"writes to '0\.weight'"):
        train(PRIVATE, out=tmp_path / "run", model=nn.Sequential(Clamping(6, 2)), **two_clients())
    assert not (tmp_path / "run").exists()


def test_frozen_weights_may_be_loaded_between_steps_but_not_written_in_a_later_one():
    network = nn.Linear(6, 2).requires_grad_(False)
    watch = WriteWatch(network)
    for _ in range(2):
        network.load_state_dict(nn.Linear(6, 2).state_dict())
        with watch.requiring_no_writes(trained=True):
            network(torch.ones(1, 6))
    with pytest.raises(InputError, match="writes to 'bias'"), watch.requiring_no_writes():
        network.bias.data.add_(1)


class LargestToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 4), nn.Linear(4, 2)
        self.register_buffer("peak", torch.tensor(50))

    def forward(self, tokens):
        vectors = self.table(tokens)
        if tokens.max() > self.peak:
            self.peak.fill_(tokens.max())
        return self.head(vectors.mean(1))


def test_checking_the_real_tokens_notes_nothing_either(tmp_path):
    inputs, labels, groups = triple()
    tokens = (inputs > 0).long()
    tokens[:, 3] = 77
    settings = {"method": "fedavg", "dp_epsilon": 1, "rounds": 1, "clients": 1}
    with pytest.raises(InputError, match="writes to 'peak'"):
        train(settings, data=(tokens, labels, groups), model=LargestToken(), out=tmp_path)


class Reversing(nn.Module):
    """Each row keeps its own gradient, but its layers see the rows in another order."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 2)

    def forward(self, rows):
        return self.head(rows.flip(0)).flip(0)


def test_a_network_that_reorders_its_rows_still_holds_a_person_to_one_clip_norm():
    torch.manual_seed(0)
    clipper, rows = choose_clipper(Reversing(), torch.randn(4, 6)), torch.randn(16, 6)
    rows[8:] = rows[8]

    def total(count):
        owners = torch.arange(count).clamp(max=8)
        parts = clipper.clipped_sum(rows[:count], lambda logits: logits[:, 0], 0.1, owners)
        return torch.cat([part.flatten() for part in parts])

    assert (total(16) - total(8)).norm() <= 0.1001


class Sorting(nn.Module):
    """Its body sees the rows in the order of a key, and its head sees them as they came."""

    def __init__(self, order):
        super().__init__()
        self.body, self.head, self.order = nn.Linear(6, 8), nn.Linear(8, 2), order

    def forward(self, rows):
        order = self.order(rows)
        return self.head(self.body(rows[order]).tanh()[order.argsort()])


def by_two_keys(rows):
    first = (rows == 1).sum(1).argsort(stable=True)
    return first[(rows != 0).sum(1)[first].argsort(stable=True)]


ORDERS = {
    "two keys": by_two_keys,
    "a named argument": lambda rows: torch.argsort(input=(rows != 0).sum(1), stable=True),
    "argsort": lambda rows: (rows != 0).sum(1).argsort(descending=True, stable=True),
    "sort": lambda rows: torch.sort((rows == -1).sum(1) + (rows == 0).sum(1)).indices,
    "a key without ties": lambda rows: rows[:, 0].argsort(),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_sort_that_leaves_the_made_up_rows_in_order_still_clips_each_row_by_its_own_norm(order):
    torch.manual_seed(0)
    network, probe = Sorting(ORDERS[order]), torch.randn(4, 6)
    clipper = choose_clipper(network, probe[probe[:, 0].argsort()])
    rows = torch.randn(12, 6) * torch.randn(12, 1).exp() * (torch.rand(12, 6) < 0.6)

    def total(rows):
        parts = clipper.clipped_sum(rows, lambda logits: logits[:, 0], 0.1)
        return torch.cat([part.flatten() for part in parts])

    torch.testing.assert_close(total(rows), sum(total(row[None]) for row in rows))


def by_python(keys):
    return torch.tensor(sorted(range(len(keys)), key=lambda row: -int(keys[row])))


def largest_influence(clipper, rows):
    def total(kept):
        parts = clipper.clipped_sum(kept.clone(), lambda z: 5 * (z.logsumexp(1) - z[:, 0]), 1.0)
        return torch.cat([part.flatten() for part in parts])

    return max((total(rows) - total(rows[torch.arange(len(rows)) != n])).norm() for n in range(20))


@pytest.mark.parametrize("force_opacus", [False, True])
@pytest.mark.parametrize(
    "order",
    [
        lambda rows: (rows != 0).sum(1, keepdim=True).argsort(dim=0, stable=True)[:, 0],
        lambda rows: by_python((rows != 0).sum(1)),
        lambda rows: by_python((rows > 5).sum(1)),  # no made-up row has such a value
    ],
    ids=["a column", "python", "real rows alone"],
)
def test_however_a_network_reorders_its_batch_the_clip_norm_holds(order, force_opacus):
    torch.manual_seed(0)
    rows = 3 * torch.randn(200, 6) * (torch.arange(6) < torch.randint(1, 7, (200, 1)))
    try:
        clipper = choose_clipper(Sorting(order), torch.randn(4, 6), force_opacus=force_opacus)
        assert largest_influence(clipper, rows) <= 1.001
    except (InputError, UnsupportedNetworkError) as refusal:
        assert "row by row" in str(refusal) or "in order" in str(refusal)


def test_a_network_that_indexes_without_reordering_keeps_the_fast_engine():
    torch.manual_seed(0)
    network = Sorting(lambda rows: torch.arange(len(rows)))
    network.body = nn.Sequential(network.body, nn.Dropout(0.3))
    clipper = choose_clipper(network, torch.randn(4, 6))
    assert (clipper.name, clipper.checks_order) == ("book-keeping", True)
    assert clipper.clipped_sum(100 * torch.randn(500, 6), lambda z: z.logsumexp(1), 1.0)
