"""Each clipping rule and stand-in against autograd, run row by row on the user's own layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from secure_dbfed.clipping import gram
from secure_dbfed.clipping.contract import trainable
from secure_dbfed.clipping.engine import choose_clipper
from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.models.made_up import made_up_rows
from tests.clipping.test_clipping import flat, losses

pytestmark = pytest.mark.filterwarnings("ignore:Using padding|LSTM with proj|There is a perf")

LENGTH, WIDTH, TOKENS = 6, 8, 9
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


class Net(nn.Module):
    """An embedding, `use(layer, vectors, tokens)`, and a head on whatever comes of it."""

    def __init__(self, layer, use=None, padding=0):
        super().__init__()
        self.table, self.layer = nn.Embedding(TOKENS, WIDTH, padding_idx=padding), layer
        self.use, self.head = use or (lambda layer, x, _: layer(x)), nn.LazyLinear(3)
        self(torch.ones(2, LENGTH))

    def forward(self, rows):
        tokens = rows.long()
        return self.head(self.use(self.layer, self.table(tokens), tokens).flatten(1).tanh())


def sentences(rows):
    """Repeated tokens, a row of one token throughout, and padding at the ends and inside."""
    tokens = torch.randint(1, TOKENS, (rows, LENGTH))
    tokens[torch.arange(LENGTH) > torch.randint(LENGTH, (rows, 1))] = 0
    tokens[0], tokens[-1] = 3, torch.tensor([2, 0, 2, 5, 2, 0])
    return tokens.float()


def by_channel(layer, x, _):
    return layer(x.mT)


def outputs(layer, x, _):
    return layer(x)[0]


def time_first(layer, x, _):
    return layer(x.transpose(0, 1))[0].transpose(0, 1)


def last_memory(layer, x, _):
    return layer(x)[1][1].transpose(0, 1)


def packed(layer, x, tokens):
    lengths = (tokens != 0).sum(1).cpu()
    found, (hidden, _) = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    return pad_packed_sequence(found, True, total_length=LENGTH)[0] + hidden[-1, :, None, :1]


def stepped(layer, x, _):
    state = None
    for step in x.unbind(1):
        state = layer(step, state)
    return state[0] if isinstance(state, tuple) else state


def attended(**options):
    return lambda layer, x, tokens: layer(x, x, x, tokens == 0, **options)[0]


def positions(*shape):
    return lambda layer, x, _: x + layer(torch.arange(LENGTH, device=x.device).view(shape))


def block(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, **{"batch_first": True} | options)


def masked(layer, x, tokens):
    return layer(x, CAUSAL.to(x.device), tokens == 0)


def frozen(layer, name):
    layer.get_parameter(name).requires_grad_(False)
    return layer


def attention(**options):
    return nn.MultiheadAttention(WIDTH, 2, **{"batch_first": True} | options)


def tied(padding):
    network = Net(nn.Linear(WIDTH, TOKENS), padding=padding)
    network.layer.weight = network.table.weight
    return network


def lstm(**options):
    return nn.LSTM(WIDTH, 5, **{"batch_first": True} | options)


BY_RULES = {
    "embedding": lambda: Net(nn.Identity()),
    "embedding without padding": lambda: Net(nn.Identity(), padding=None),
    "embedding padded with another token": lambda: Net(nn.Identity(), padding=2),
    "embedding called twice": lambda: Net(
        nn.Embedding(TOKENS, 4), lambda layer, x, t: x[..., :4] + layer(t) * layer(t[:, :1])
    ),
    "embedding of one column": lambda: Net(
        nn.Embedding(TOKENS, WIDTH), lambda layer, x, tokens: x[:, 1] + layer(tokens[:, 0])
    ),
    "positions": lambda: Net(nn.Embedding(LENGTH, WIDTH), positions(-1)),
    "positions as a batch of one": lambda: Net(nn.Embedding(LENGTH, WIDTH), positions(1, -1)),
    "layer norm": lambda: Net(nn.LayerNorm(WIDTH)),
    "layer norm over two axes": lambda: Net(nn.LayerNorm((LENGTH, WIDTH), bias=False)),
    "layer norm with a frozen weight": lambda: Net(frozen(nn.LayerNorm(WIDTH), "weight")),
    "layer norm, then in place": lambda: Net(nn.Sequential(nn.LayerNorm(WIDTH), nn.ReLU(True))),
    "rms norm": lambda: Net(nn.RMSNorm(WIDTH)),
    "narrow linear": lambda: Net(nn.Linear(WIDTH, 3)),
    "wide linear": lambda: Net(nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(True))),
    "linear called twice": lambda: Net(nn.Sequential(*[nn.Linear(WIDTH, WIDTH), nn.Tanh()] * 2)),
    "linear on flattened positions": lambda: Net(
        nn.Linear(WIDTH, 4), lambda layer, x, _: layer(x.flatten(0, 1)).view(len(x), -1)
    ),
    "conv1d": lambda: Net(nn.Conv1d(WIDTH, 16, 3, padding=1), by_channel),
    "conv1d with gaps": lambda: Net(nn.Conv1d(WIDTH, 4, 2, stride=2, dilation=2), by_channel),
    "conv1d in groups": lambda: Net(nn.Conv1d(WIDTH, 4, 4, padding="same", groups=2), by_channel),
    "conv1d in a circle": lambda: Net(
        nn.Conv1d(WIDTH, 4, 3, padding=2, padding_mode="circular"), by_channel
    ),
    "conv2d with named padding": lambda: Net(
        nn.Conv2d(1, 2, (2, 3), padding="same"), lambda layer, x, _: layer(x[:, None])
    ),
    "attention": lambda: Net(attention(), attended()),
    "fused attention": lambda: Net(attention(bias=False), attended(need_weights=False)),
    "attention weights": lambda: Net(attention(), lambda layer, x, _: sum(
        part.sum(2) * part[..., 0] for part in layer(x[:, :2], x, x.flip(1))
    )),
    "transformer": lambda: Net(block(), masked),
    "transformer with time first": lambda: Net(
        block(batch_first=False, norm_first=True),
        lambda layer, x, tokens: masked(layer, x.transpose(0, 1), tokens).transpose(0, 1),
    ),
    "two transformer blocks": lambda: Net(nn.TransformerEncoder(block(), 2, None, False), masked),
    "decoder": lambda: Net(
        nn.TransformerDecoderLayer(WIDTH, 2, 16, 0.0, batch_first=True),
        lambda layer, x, _: layer(x[:, :2], x),
    ),
    "lstm": lambda: Net(lstm(), outputs),
    "deep lstm both ways": lambda: Net(lstm(num_layers=2, bidirectional=True), last_memory),
    "lstm with a projection": lambda: Net(lstm(proj_size=3, batch_first=False), time_first),
    "packed lstm": lambda: Net(lstm(bidirectional=True), packed),
    "gru": lambda: Net(nn.GRU(WIDTH, 5, 2, batch_first=True), outputs),
    "rnn": lambda: Net(nn.RNN(WIDTH, 5, nonlinearity="relu", bias=False), time_first),
    "lstm cell": lambda: Net(nn.LSTMCell(WIDTH, 5), stepped),
    "gru cell": lambda: Net(nn.GRUCell(WIDTH, 5), stepped),
}  # fmt: skip
BY_WHOLE_ROWS = {
    "tied weights": lambda: tied(None),
    "tied weights with padding": lambda: tied(0),
    "no rule": lambda: Net(nn.Sequential(block(), nn.PReLU())),
    "weight norm": lambda: Net(parametrizations.weight_norm(nn.Linear(WIDTH, 4))),
    "attention with a learnt key": lambda: Net(attention(add_bias_kv=True), attended()),
}


def assert_equals_autograd(build, device, *, tolerance=1e-4):
    torch.manual_seed(0)
    network = build()
    probe = made_up_rows(network, (LENGTH,)).to(device)
    clipper = choose_clipper(network.to(device).train(), probe)
    # As many rows as positions, or a single one, must not be taken for anything else.
    for rows in sentences(LENGTH).to(device), sentences(1).to(device):
        with full_precision(rows.device):
            each = [
                flat(torch.autograd.grad(losses(network(row[None])).sum(), trainable(network)))
                for row in rows
            ]
        norms = torch.stack(each).norm(dim=1)
        for clip_norm in norms.median().item(), norms.min().item() / 3:
            expected = (clip_norm / norms).clamp(max=1) @ torch.stack(each)
            found = flat(clipper.clipped_sum(rows, losses, clip_norm))
            assert (found - expected).norm() <= tolerance * expected.norm()
    return clipper.name


@pytest.mark.parametrize("name", BY_RULES)
def test_a_rule_equals_autograd_row_by_row(name, device):
    assert assert_equals_autograd(BY_RULES[name], device) == "book-keeping"


@pytest.mark.parametrize("name", BY_WHOLE_ROWS)
def test_a_network_without_rules_is_still_clipped_exactly(name, device):
    assert assert_equals_autograd(BY_WHOLE_ROWS[name], device) != "book-keeping"


def test_gram_matrices_in_float32_cost_next_to_no_accuracy(monkeypatch):
    monkeypatch.setattr(gram, "has_quick_float64", lambda device: False)
    assert assert_equals_autograd(BY_RULES["wide linear"], "cpu", tolerance=1e-3) == "book-keeping"


def test_dropout_in_stock_layers_is_on_in_training_only():
    torch.manual_seed(0)
    rows = sentences(4)
    for layer in attention(dropout=0.5), lstm(num_layers=2, dropout=0.5):
        network = Net(layer, outputs if isinstance(layer, nn.LSTM) else attended())
        clipper = choose_clipper(network.train(), rows)
        for training in True, False:
            network.train(training)
            one, other = (flat(clipper.clipped_sum(rows, losses, 1.0)) for _ in range(2))
            assert torch.equal(one, other) != training


def by_length(inner):
    def use(layer, x, tokens):
        lengths, order = (tokens != 0).sum(1).sort(descending=True, stable=True)
        return inner(layer, x[order], lengths)[order.argsort()]

    return use


def test_rows_that_a_network_sorts_by_length_keep_their_own_norms():
    """Made-up rows of one length would stay in order, and hide the sorting."""
    build = lambda: Net(nn.Linear(WIDTH, 4), by_length(lambda layer, x, _: layer(x)))  # noqa: E731
    assert assert_equals_autograd(build, "cpu") == "vmap"


class OwnLSTM(nn.LSTM):
    pass


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.scale if x.isfinite().all() else x


def presorted(layer, x, lengths):
    return layer(pack_padded_sequence(x, lengths, True))[1][0][-1]


@pytest.mark.parametrize(
    ("layer", "use", "message"),
    [
        (OwnLSTM(WIDTH, 5, batch_first=True), outputs, r"'layer' \(OwnLSTM\).*a plain nn.LSTM"),
        (lstm(), by_length(presorted), r"'layer' \(LSTM\).*enforce_sorted=False"),
        (nn.Sequential(Branching()), None, r"'layer.0' \(Branching\).*neither branch"),
        (nn.BatchNorm1d(LENGTH), None, r"'layer' \(BatchNorm1d\).*GroupNorm"),
        (lstm(batch_first=False), outputs, "other rows.*batch_first"),
    ],
)
def test_what_cannot_be_clipped_is_named_with_its_replacement(layer, use, message):
    network = Net(layer, use)
    probe = made_up_rows(network, (LENGTH,))
    with pytest.raises(InputError, match=message):
        choose_clipper(network.train(), probe)


def test_a_full_gpu_is_not_blamed_on_the_network():
    def exhausting(layer, x, _):
        if layer._forward_hooks:  # only once an engine is at work
            raise torch.OutOfMemoryError("CUDA out of memory")
        return layer(x)

    with pytest.raises(SecureDbfedError, match="ran out of memory"):
        choose_clipper(Net(nn.Linear(WIDTH, 4), exhausting), sentences(4))
