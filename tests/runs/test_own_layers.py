"""Whole runs of users' networks with tokens, constant buffers, and heads in odd places."""

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from safetensors.torch import load_file
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.models.custom import adopt
from secure_dbfed.models.objective import Objective
from tests.privacy.kit import PLAIN, PRIVATE
from tests.samples import triple

BRIEF = PLAIN | {"calibrate": False}
SUMMED = {key: value for key, value in PRIVATE.items() if key != "local_epochs"}


class Forward(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, rows):
        return self.function(self, rows)


def sentences(rows=200, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(20, (rows, 6), generator=generator)
    return tokens, (tokens[:, 0] > 9).long(), torch.randint(2, (rows,), generator=generator)


def bag(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Linear(24, 2))


def test_tokens_reach_an_embedding_in_training_and_after_loading(tmp_path, device):
    settings = BRIEF | {"rounds": 8, "lr": 0.1, "clients": 2, "device": device}
    secure_dbfed.train(settings, out=tmp_path, data=sentences(400), model=bag())
    tokens, labels, _ = sentences(seed=1)
    run = secure_dbfed.load(tmp_path, model=bag(), device=device)
    assert np.mean(run.predict(tokens.numpy()) == labels.numpy()) > 0.9
    with pytest.raises(InputError, match="tokens 0 to 19"):
        run.predict(tokens + 1)
    with pytest.raises(InputError, match="whole numbers"):
        run.predict(tokens / 2)


def reader():
    layers = {
        "table": nn.Embedding(20, 8, padding_idx=0),
        "block": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        "gru": nn.GRU(8, 8, batch_first=True),
        "head": nn.Linear(8, 2),
    }
    return Forward(lambda m, x: m.head(m.gru(m.block(m.table(x)))[0][:, -1]), **layers)


@pytest.mark.parametrize("build", [reader, lambda: bag(Forward(lambda _, x: x.long()))])
def test_stock_layers_train_privately_and_are_stored_as_they_are(tmp_path, build, device):
    model, data = build(), [sentences(60), sentences(60, seed=1)]
    settings = PRIVATE | {"device": device}
    run = secure_dbfed.train(settings, out=tmp_path, data=data, test=sentences(), model=model)
    assert run.report["privacy"]["engine"] == "book-keeping"
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() == model.state_dict().keys()
    for name, start in model.named_parameters():
        assert (stored[name][: len(start)] != start).float().mean() > 0.9, name


@pytest.mark.parametrize(("token", "message"), [(20, "'0' has the tokens"), (2**24 + 1, "below")])
def test_a_token_that_the_model_lacks_is_refused_before_any_budget_is_spent(
    tmp_path, token, message
):
    data = sentences()
    data[0][17, 3] = token
    with pytest.raises(InputError, match=message):
        secure_dbfed.train(PRIVATE, out=tmp_path / "run", data=data, model=bag())
    assert not (tmp_path / "run").exists()


def test_integers_still_reach_a_dense_network_as_floats(tmp_path):
    run = secure_dbfed.train(BRIEF, out=tmp_path, data=sentences(), model=nn.Linear(6, 2))
    assert len(run.predict(sentences()[0] / 2)) == 200


def masked():
    model = Forward(lambda m, x: m.head((x + m.mask).softmax(1)), head=nn.Linear(6, 2))
    model.register_buffer("mask", torch.tensor([0.1, -1 / 3, 1e30, 0, 0, 0]).clamp(max=0.1))
    model.mask[-2:] = -torch.inf
    return model


@pytest.mark.parametrize(
    "settings",
    [BRIEF, BRIEF | {"encrypt": True}, PRIVATE, SUMMED | {"local_steps": 1}],
    ids=["plain", "encrypted", "private", "summed"],
)
def test_a_constant_buffer_comes_through_unchanged(tmp_path, settings):
    data = [triple(60, seed=seed) for seed in range(3)]
    secure_dbfed.train(settings, out=tmp_path, data=data, test=triple(), model=masked())
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(stored.pop("mask"), masked().mask)
    assert all(values.isfinite().all() for values in stored.values())


def test_under_dp_a_write_that_the_check_misses_never_leaves_the_site(tmp_path, monkeypatch):
    def noting(model, rows):
        if model.training and 50 < rows.max() < 200:
            model.seen.data.copy_(rows.max())
        return model.head(rows)

    model, (inputs, labels, groups) = Forward(noting, head=nn.Linear(6, 2)), triple(120)
    model.register_buffer("seen", torch.zeros(1))
    settings, data = PRIVATE | {"clients": 2}, (inputs + 100, labels, groups)
    with pytest.raises(InputError, match="writes to 'seen'"):
        secure_dbfed.train(settings, out=tmp_path / "stopped", data=data, model=model)
    assert not (tmp_path / "stopped/model.safetensors").exists()
    # Even if nothing stopped the run, a site would send no change in a buffer.
    monkeypatch.setattr("secure_dbfed.clipping.writes._require_equal", lambda before, after: None)
    secure_dbfed.train(settings, out=tmp_path / "run", data=data, model=model)
    assert load_file(tmp_path / "run/model.safetensors")["seen"] == 0


def head_first():
    return Forward(lambda m, x: m.head(m.body(x)), head=nn.Linear(2, 2), body=nn.Linear(6, 2))


def two_heads(width):
    heads = {"wide": nn.Linear(6, width), "deep": nn.Linear(6, width)}
    return Forward(lambda m, x: m.wide(x) + m.deep(x.tanh()), **heads)


HEADS = {
    "defined first": head_first,
    "two that add up": lambda: two_heads(2),
    "a convolution": lambda: Forward(lambda m, x: m.c(x[:, None]).mean(2), c=nn.Conv1d(1, 2, 3)),
    "one logit": lambda: nn.Linear(6, 1),
    "one logit without its axis": lambda: Forward(
        lambda m, x: m.a(x).squeeze(-1), a=nn.Linear(6, 1)
    ),
    "two single logits": lambda: two_heads(1),
}


@pytest.mark.parametrize("objective", [Objective(2), Objective(2, slices=3, group_outputs=3)])
@pytest.mark.parametrize("name", HEADS)
def test_the_head_is_found_by_running_the_network(name, objective):
    model, inputs = HEADS[name](), triple()[0]
    own = model(inputs).reshape(len(inputs), -1)
    expected = own.softmax(1)[:, 1] if own.shape[1] == 2 else own[:, 0].sigmoid()
    scores = objective.scores(adopt(model, (6,), objective)(inputs))
    torch.testing.assert_close(scores[:, 1], expected)


@pytest.mark.parametrize(
    ("forward", "width", "message"),
    [
        (lambda m, x: m.a(x).sigmoid(), 1, "no sigmoid"),
        (lambda m, x: m.a(x)[:, :2], 5, "needs 4 outputs.*Pass a function"),
    ],
)
def test_a_head_that_cannot_be_repeated_gets_true_advice(forward, width, message):
    with pytest.raises(InputError, match=message):
        adopt(Forward(forward, a=nn.Linear(6, width)), (6,), Objective(2, slices=2))


def test_labels_may_come_as_a_column(tmp_path):
    inputs, labels, groups = triple()
    flat, column = (
        secure_dbfed.train(BRIEF, out=tmp_path / str(i), data=(inputs, *rest)).predict_proba(inputs)
        for i, rest in enumerate([(labels, groups), (labels.float()[:, None], groups[:, None])])
    )
    np.testing.assert_array_equal(flat, column)


def test_a_model_that_opacus_has_wrapped_gets_a_remedy_that_works():
    wrapped = GradSampleModule(nn.Sequential(nn.Linear(6, 2)))
    with pytest.raises(InputError, match="to_standard_module"):
        adopt(wrapped, (6,), Objective(2))
    assert adopt(wrapped.to_standard_module(), (6,), Objective(2))(triple()[0]).shape == (200, 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("settings", [BRIEF, PRIVATE], ids=["plain", "private"])
def test_weight_norm_trains(tmp_path, settings):
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 6)), nn.Linear(6, 2))
    data = [triple(60), triple(60, seed=1)]
    secure_dbfed.train(settings, out=tmp_path, data=data, test=triple(), model=model)
    assert (load_file(tmp_path / "model.safetensors")["0.weight_g"] != model[0].weight_g).all()


def test_a_bare_squeeze_predicts_one_row_and_explains_a_batch_of_one(tmp_path):
    model, data = Forward(lambda m, x: m.a(x[:, :, None].squeeze()), a=nn.Linear(6, 2)), triple()
    run = secure_dbfed.train(BRIEF, out=tmp_path / "run", data=data, model=model)
    one, among = run.predict_proba(data[0][:1]), run.predict_proba(data[0])[:1]
    np.testing.assert_allclose(one, among, atol=1e-6)
    for settings in BRIEF | {"batch_size": 1}, PRIVATE:
        with pytest.raises(InputError, match=r"squeeze\(-1\)"):
            secure_dbfed.train(settings, out=tmp_path / str(len(settings)), data=data, model=model)
