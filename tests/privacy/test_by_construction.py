"""A method that tries every public way to send an exact count of its site's labels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed import (
    BudgetError,
    ClippedSum,
    Exchange,
    Histogram,
    InputError,
    Method,
    SideRelease,
    Train,
    train,
)
from secure_dbfed.core.rows import ExactRows, Occasion
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.federation.stage import State
from secure_dbfed.models.networks import network_of
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.model import NetworkModel
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.stages.network.trainer import Trainer
from tests.privacy.kit import PRIVATE, guard_of, ledgers_of, two_clients
from tests.samples import triple

ASKS = 40
POSITIVES = sum(int(labels.sum()) for _, labels, _ in two_clients()["data"])


def labels_of(inputs, label, group, probabilities):
    return label


class Understating(Histogram):
    sensitivity = 1e-9


@pytest.fixture
def totals_of(tmp_path, register):
    """Runs a method whose first round sums what `contribute(site, number)` gives, many times."""

    def totals_of(contribute, times=ASKS, settings=PRIVATE):
        totals = []

        class Prying(Method):
            side_releases = (SideRelease("mine", count=ASKS, share=0.5),)

            def exchanges(self, round_):
                return [
                    Exchange(
                        f"sum-{n}", lambda s, n=n: contribute(s, n), lambda _, t: totals.append(t)
                    )
                    for n in range(times * (round_ == 1))
                ]

        train(settings | register(Prying), out=tmp_path / "run", **two_clients())
        return totals

    return totals_of


@pytest.mark.parametrize(
    ("query", "norm"),
    [
        (lambda n: Histogram("mine", ["label"], index=n), 1),
        (lambda n: ClippedSum("mine", labels_of, 3.0, index=n), 3),
    ],
    ids=["histogram", "clipped-sum"],
)
def test_a_count_carries_the_noise_that_was_charged(tmp_path, totals_of, query, norm):
    totals = totals_of(lambda site, n: site.ask(query(n)))
    charged = [
        [one for one in ledger.spent() if one.what == "mine"]
        for ledger in ledgers_of(tmp_path / "run")
    ]
    assert [(own[0].what, own[0].count) for own in charged] == [("mine", ASKS)] * 2
    variance = sum((own[0].noise_multiplier * norm) ** 2 for own in charged)
    assert all(total.variance == pytest.approx(variance) for total in totals)
    assert totals[0].contributors == ("client-0", "client-1")
    errors = np.array([total.values - (120 - POSITIVES, POSITIVES) for total in totals])
    assert 0.6 < np.sqrt(np.mean(errors**2) / variance) < 1.4


@pytest.mark.parametrize("query", [Histogram("mine", ["label"]), ClippedSum("mine", labels_of, 1)])
def test_without_privacy_the_same_query_is_exact(totals_of, query):
    plain = {name: value for name, value in PRIVATE.items() if not name.startswith("dp_")}
    (total,) = totals_of(lambda site, n: site.ask(query), 1, plain)
    assert (total.values[1], total.variance) == (POSITIVES, 0)


def test_asking_again_does_not_average_the_noise_away(totals_of):
    totals = totals_of(lambda site, n: site.ask(Histogram("mine", ["label"])))
    assert len({tuple(total.values) for total in totals}) == 1


@pytest.mark.parametrize(
    ("contribute", "error", "cause"),
    [
        (lambda s, n: s.ask(Histogram("mine", ["label"], index=n)), BudgetError, "used up"),
        (lambda s, n: s.ask(Histogram("other", ["label"])), InputError, "Declare it"),
        (lambda s, n: s.ask(Histogram("dp-sgd", ["label"])), InputError, "Declare it"),
        (lambda s, n: s.ask(Histogram("test-counts", ["label"])), InputError, "Declare it"),
        (lambda s, n: s.ask(Histogram("mine", [lambda rows: 0])), InputError, "no axis"),
        (lambda s, n: s.ask(lambda rows: rows.labels.sum()), InputError, "A site answers"),
        (lambda s, n: s.ask(Understating("mine", ["label"])), InputError, "A site answers"),
        (lambda s, n: s.ask(Train()), BudgetError, "never repeated"),
        (lambda s, n: s.ask(ClippedSum("mine", labels_of, np.inf)), InputError, "be positive"),
    ],
)
def test_what_has_no_budget_is_refused(totals_of, contribute, error, cause):
    with pytest.raises(error, match=cause):
        totals_of(contribute, ASKS + 1)


def test_the_guard_never_lends_trainings_thin_noise_to_a_histogram(tmp_path):
    with pytest.raises(BudgetError, match="for training alone"):
        guard_of(tmp_path / "ledger.json").histogram("dp-sgd", 1, np.zeros(2, np.int64))


def test_a_site_shows_nothing_that_holds_rows(totals_of):
    def look(site, n):
        assert {*vars(site)} == {"name", "round", "state", "memory", "ask", "planned_variance"}
        assert {*vars(site.state)} == {
            *("spec", "weights", "site_rows", "sums", "people"),
            *("left_out", "idle_in_training", "idle_in_testing"),
        }
        assert not (site.memory or site.state.sums)
        return np.ones(1)

    assert totals_of(look, 1)[0].values == 2


def test_functions_in_a_query_see_only_made_up_rows(totals_of):
    seen = []

    class Noting(np.ndarray):
        def __getitem__(self, rows):
            seen.append(torch.ones(1))
            return super().__getitem__(rows)

    def loss(logits, label):
        seen.append(label)
        return -(logits.log_softmax(0) * label).sum()

    def penalty(weights, start):
        assert all(values.grad is None and values._base is None for values in weights.values())
        return sum(values.sum() for values in weights.values())

    def pry(site, n):
        site.ask(Train(loss=loss, penalty=penalty, cell_weights=np.ones((3, 2)).view(Noting)))
        site.ask(ClippedSum("mine", lambda *row: seen.extend(row) or row[1], 1))

    totals_of(pry, 1)
    assert len(seen) == 2 * 5 and not any(tensor.any() for tensor in seen)


@pytest.mark.parametrize(
    "function",
    [
        lambda inputs, label, group, scores, kept=torch.zeros(2): kept.add_(label),  # noqa: B008
        lambda inputs, label, group, scores: label * label[1].item(),
        lambda inputs, label, group, scores: label if label[1] > 0 else -label,
    ],
    ids=["keeps", "reads", "branches"],
)
def test_a_function_that_would_keep_or_read_a_row_is_refused(tmp_path, totals_of, function):
    with pytest.raises(InputError, match="from one row with PyTorch operations"):
        totals_of(lambda site, n: site.ask(ClippedSum("mine", function, 1)), 1)
    assert not any(ledger.charges() for ledger in ledgers_of(tmp_path / "run"))


@pytest.mark.parametrize("table", ["cell_weights", "cell_offsets"])
@pytest.mark.parametrize("group", [0, 1])
def test_too_small_a_table_fails_alike_whichever_groups_a_site_has(table, group):
    """A coordinator's false total can shape one, as it does DBFed's priors."""
    inputs, labels, groups = triple(12)
    with pytest.raises(InputError, match="need the shape"):
        noiseless(Train(**{table: np.ones((1, 2))}), (inputs, labels, 0 * groups + group))


def noiseless(query, rows):
    names = {"classes": ("0", "1"), "groups": ("a", "b"), "positive": 1, "group_outputs": 2}
    spec = ModelSpec(network="mlp", input_shape=(6,), slices=2, slice_rule="summed-logits", **names)
    torch.manual_seed(0)
    trainer = Trainer(network_of(spec), objective_of(spec), Schedule(1, 1, 8, 0.1))
    examples = Examples(TensorInputs(rows[0]), rows[1].numpy(), rows[2].numpy())
    model = NetworkModel(trainer, State(spec, get_weights(trainer.network), {}))
    return ExactRows(examples).answer(query, Occasion(model, 1)).values


@settings(max_examples=40)
@given(
    query=st.sampled_from(
        [
            Histogram("mine", ["group", "label", "prediction", "correct"]),
            Histogram("mine", ["unruled", ("probability", 1, np.array([0.2, 0.5]))]),
            Histogram("mine", [("log-odds", 1, np.array([-1.0, 0, 2])), ("label", 1)]),
            ClippedSum("mine", lambda inputs, *_: inputs / inputs.sum(), 1.0),
            ClippedSum("mine", lambda x, label, _, p: torch.outer(label - p, x.exp()), 1.0),
            ClippedSum("mine", lambda inputs, *_: inputs.log().mean(), 1.0),
        ]
    ),
    seed=st.integers(0, 99),
    scale=st.sampled_from([0, 1, 1e4, 3e38, np.nan]),
)
def test_one_more_row_moves_any_answer_by_at_most_its_sensitivity(query, seed, scale):
    rows = triple(15, seed=seed)
    rows[0][0] *= scale
    moved = noiseless(query, rows) - noiseless(query, [part[1:] for part in rows])
    assert np.linalg.norm(moved) <= 1.001
