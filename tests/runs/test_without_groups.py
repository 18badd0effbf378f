"""Rows and whole sites without a group are trained on, and count in everything but fairness."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.gradients import Batches, Loss
from secure_dbfed.core.queries import ClippedSum, Histogram, Sample
from secure_dbfed.data.examples import Examples, TensorInputs
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.methods.fairfed import gap_distance
from secure_dbfed.migrations.settings import RUN
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.parts import NO_GROUP, Hidden
from secure_dbfed.report.shareable import shareable
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.store.report import RunReport
from tests.data.images.layouts import picture
from tests.deploy.parties import SITES, attempt, offer_in, write_sites
from tests.samples import COLUMNS, patients, triple

SPEC = ModelSpec(
    network="linear",
    input_shape=(2,),
    classes=("no", "yes"),
    groups=("a", "b"),
    positive=1,
    slices=1,
    slice_rule="mean-probability",
)
HEADS = [
    Objective(3),
    Objective(3, group_outputs=2),
    Objective(3, slices=2, group_outputs=2),
    Objective(3, slices=2, group_outputs=2, common_head=True),
]
QUICK = COLUMNS | {"rounds": 15, "device": "cpu"}


def sparse(rows=600, seed=0, share=0.6):
    table = patients(rows, seed)
    return table.assign(sex=table.sex.mask(np.random.default_rng(seed).random(rows) < share))


def loaded(data, survey=None, **settings):
    return load_dataset(TrainConfig(**settings), Supplied(data), survey=survey)[1]


def all_rows(dataset):
    return np.concatenate([rows.groups for rows in (*dataset.clients.values(), dataset.test)])


def codes_in(report):
    return {notice["code"]: notice for notice in report["notices"]}


@pytest.mark.parametrize("head", HEADS)
def test_a_row_without_a_group_trains_only_what_the_groups_share(head):
    logits = torch.randn(6, head.outputs, generator=torch.Generator().manual_seed(0))
    labels, groups = torch.tensor([0, 1, 2, 0, 1, 2]), torch.tensor([0, 1, 1, -1, -1, -1])
    shifted = replace(head, offsets=torch.tensor([[1.0, 0, -1], [0, 2, 0]]))
    found = shifted.gradients(logits, labels, groups)
    losses = shifted.losses(logits.requires_grad_(), labels, groups)
    torch.testing.assert_close(found, torch.autograd.grad(losses.sum(), logits)[0])

    shared = logits[3:, None, -3:] if head.common_head else head.sliced(logits[3:])
    expected = -shared.log_softmax(2)[range(3), :, labels[3:]].mean(1)
    torch.testing.assert_close(losses[3:], expected)
    torch.testing.assert_close(losses[:3], shifted.losses(logits[:3], labels[:3], groups[:3]))
    assert not head.group_logits(found[3:]).any()


def test_it_weighs_one_and_falls_in_no_groups_cell():
    rows = Examples(
        TensorInputs(torch.zeros(4, 2)), np.array([0, 1, 1, 1]), np.array([0, 1, -1, -1])
    )
    loss = Loss(Objective(2), torch.device("cpu"), np.array([[2.0, 3], [4, 5]]))
    losses = Batches(rows, loss).losses(torch.arange(4))(torch.zeros(4, 2))
    np.testing.assert_allclose(losses / np.log(2), [2, 5, 1, 1], 1e-6)

    class Model:
        names, predictor = SPEC.vocabulary, staticmethod(lambda: predictor_of(SPEC))

    def total(query):
        sample = Sample(rows, np.array([1, 1, 1, 0.5]), lambda: torch.zeros(4, 2))
        return query.total(sample, Model).tolist()

    assert total(Histogram("n", ["group", "label"])) == [[1, 0], [0, 1]]
    assert total(Histogram("n", ["group-or-none"])) == [1, 1, 1.5]
    assert total(Histogram("n", ["label"])) == [1, 2.5]
    assert total(ClippedSum("n", lambda inputs, label, group, scores: group, 1)) == [1, 1]


def test_fairfed_has_no_distance_for_a_site_without_groups():
    pooled, noise = np.full((2, 2, 2), 50.0), np.random.default_rng(0).normal(0, 3, (2, 2, 2))
    assert np.isnan(gap_distance(0 * pooled, pooled, 0, 1))
    assert np.isnan(gap_distance(noise, pooled, 3, 1))
    assert gap_distance(pooled / 2, pooled, 3, 1) == 0


def test_tables_keep_such_rows_unless_the_run_began_without_them():
    table = sparse()
    groups = all_rows(loaded(table, **COLUMNS))
    assert (len(groups), (groups < 0).sum()) == (600, table.sex.isna().sum())
    earlier = all_rows(loaded(table, Survey(**RUN[4]({})["survey"]), **COLUMNS))
    assert (len(earlier), earlier.min()) == (table.sex.notna().sum(), 0)
    by_group = loaded(table, **COLUMNS, partition="column:sex")
    assert (list(by_group.clients), all_rows(by_group).min()) == (["Female", "Male"], 0)


def test_a_file_may_lack_the_column_if_another_has_it():
    files = {"north": patients(), "south": patients(seed=1).drop(columns="sex")}
    dataset = loaded(files, **COLUMNS)
    assert (dataset.clients["south"].groups == -1).all()
    assert "south lacks 'sex'" in str(dataset.notices.warnings[-1])
    with pytest.raises(InputError, match="no column 'sexx'"):
        loaded(files, target="outcome", sensitive="sexx")
    with pytest.raises(InputError, match="empty"):
        loaded(sparse(share=1), **COLUMNS)


def test_tensors_and_images_keep_them_too(tmp_path):
    inputs, labels, groups = triple()
    groups[:50] = -1
    dataset = loaded([(inputs, labels, groups), (inputs + 1, labels, None)])
    assert (dataset.groups, (all_rows(dataset) < 0).sum()) == (["0", "1"], 250)
    with pytest.raises(InputError, match="or -1 for a row without one"):
        loaded((inputs, labels, groups - 1))

    paths = [str(picture(tmp_path / f"{n}.png", n)) for n in range(40)]
    table = pd.DataFrame(
        {"path": paths, "outcome": [0, 1] * 20, "sex": ["f", "m", None, None] * 10}
    )
    images = loaded(table, **COLUMNS, image_column="path", image_size=16, clients=2)
    assert np.bincount(all_rows(images) + 1).tolist() == [20, 10, 10]


@pytest.mark.parametrize("noise", [0.0, 3.0])
def test_they_count_overall_and_the_report_says_how_they_differ(noise):
    names = Vocabulary(("no", "yes"), ("a", "b"), 1)
    counts = np.array([[[300, 50], [50, 100]], [[250, 50], [50, 150]], [[100, 300], [0, 600]]])
    counted = CountedRows.of(names, Evaluated(counts[None], noise, None))
    if noise:
        counted = replace(counted, totals=[counted.whole.noised().totals])
    found = counted.assessed()
    assert found.accuracy == 0.75
    assert found.fairness["demographic_parity_gap"] == pytest.approx(0.1)
    assert [(one.name, one.rows) for one in found.parts_of_rows()][1:] == [
        ("b", 500),
        (NO_GROUP, 1000),
    ]
    (told,) = [str(one) for one in found.notices if one.code == "rows-without-group"]
    assert "50% of the test rows" in told and "true more often" in told

    counts[-1] = noise  # which is what noise alone may leave there
    assert not CountedRows.of(names, Evaluated(counts[None], noise, None)).assessed().without_group


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = {"north": sparse(1500), "south": patients(seed=1).drop(columns="sex")}
    return secure_dbfed.train(QUICK, data=data, out=tmp_path_factory.mktemp("run") / "run")


def test_a_run_reports_whom_fairness_was_measured_on(run):
    report, rows = run.report, pd.read_csv(run.path / "predictions.csv")
    right, known = rows.label == rows.prediction, rows.group.notna()
    assert report["data"]["training_rows"] + report["data"]["test_rows"] == 1900
    assert report["accuracy"] == pytest.approx(right.mean())
    assert report["without_group"]["accuracy"] == pytest.approx(right[~known].mean())
    rates = (rows.prediction == "yes").groupby(rows.group).mean()
    assert report["fairness"]["demographic_parity_gap"] == pytest.approx(np.ptp(rates))
    assert report["training_mix"][1]["groups"][NO_GROUP] in (1, None)
    assert {"file-without-groups", "rows-without-group"} <= codes_in(report).keys()
    said = f"measured on {known.sum()} test rows that have a group, and not on {(~known).sum()}"
    assert said in (run.path / "report.html").read_text()


def test_evaluate_counts_them_likewise(run):
    table = sparse(500, seed=5)
    right = run.predict(table) == table.outcome
    metrics = {"rows": lambda y, p: len(y), "grouped": lambda y, p, groups: len(groups)}
    for by in ({}, {"sensitive": ["sex", "ward"]}):
        found = run.evaluate(table, metrics=metrics, **by)
        assert found["accuracy"] == pytest.approx(right.mean())
        assert found["without_group"]["rows"] == table.sex.isna().sum()
        assert found["metrics"] == {"rows": 500, "grouped": table.sex.notna().sum()}
    blind = run.evaluate(table.drop(columns="sex"))
    assert blind["accuracy"] == pytest.approx(right.mean())
    assert set(blind["fairness"].values()) == {None}


def test_a_page_does_not_let_a_few_of_them_follow_from_the_totals(run):
    table = patients(2000, seed=6)
    table.loc[::5, "outcome"] = table.outcome.map({"yes": "no", "no": "yes"})  # no cell is small
    assert isinstance(shareable(RunReport(**run.evaluate(table))).groups[0].accuracy, float)
    table.loc[:1, "sex"] = None
    page = shareable(RunReport(**run.evaluate(table)))
    assert isinstance(page.without_group.accuracy, Hidden)
    assert any(isinstance(group.accuracy, Hidden) for group in page.groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dbfed", "local_epochs": 1},
        {"method": "fairfed", "local_epochs": 1},
        {"method": "fedprox", "local_epochs": 1},
        {"method": "local", "local_epochs": 1},
        {"method": "pooled", "min_recall": 0.8},
        {"fair": "demographic-parity", "known_group": True, "rounds": 60},
        {"fair": "equalized-odds", "dp_epsilon": 8, "patience": 50, "rounds": 60, "model": "mlp"},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_every_method_learns_from_a_site_without_groups(tmp_path, settings):
    """Only that site has old patients."""
    young, old = sparse(3000).query("age < 40"), patients(3000, seed=1).drop(columns="sex")
    data = {"north": young, "south": old}
    run = secure_dbfed.train(QUICK | {"lr": 0.03} | settings, data=data, out=tmp_path / "run")
    table = sparse(500, seed=2).query("age > 60")
    client = "south" if settings.get("method") == "local" else None
    assert (run.predict(table, client=client) == table.outcome).mean() > 0.75
    assert run.report["without_group"]["rows"] > 500


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"fair": "demographic-parity"}, {"dp_epsilon": 8}])
def test_a_site_on_its_own_machine_may_lack_the_column(tmp_path, settings):
    folder = write_sites(tmp_path, rows=(900, 900, 900))
    for name, seed in ("west.csv", 7), ("west-test.csv", 8):
        patients(900, seed).drop(columns="sex").to_csv(folder / name, index=False)
    attempt(folder).run(offer_in(folder, settings | {"rounds": 10}))
    for site in SITES:
        report = secure_dbfed.load(folder / f"run-{site}").report
        assert report["without_group"]["rows"] == pytest.approx(900, abs=60)
        assert report["data"]["test_rows"] == pytest.approx(1100, abs=80)


@pytest.mark.slow
def test_the_audit_leaves_out_group_attacks_on_a_site_without_groups(tmp_path):
    sparse(300).to_csv(tmp_path / "north.csv", index=False)
    patients(200, seed=1).drop(columns="sex").to_csv(tmp_path / "south.csv", index=False)
    data = [tmp_path / "north.csv", tmp_path / "south.csv"]
    run = secure_dbfed.train(QUICK | {"data": data, "rounds": 2}, out=tmp_path / "run")
    found = secure_dbfed.audit(run)["findings"]
    mixes = [one for one in found if "group" in one["attack"] and one["view"] == "coordinator"]
    assert {one["verdict"] for one in mixes if one["client"] == "south"} == {"not-applicable"}
    assert "leak" in {one["verdict"] for one in mixes if one["client"] == "north"}
