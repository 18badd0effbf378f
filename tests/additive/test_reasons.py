import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import logit

import secure_dbfed
from secure_dbfed import InputError
from tests.additive.tables import loans, trained
from tests.cli.calling import document, succeeds

COLUMNS = ["income", "debt", "home"]
PARITY = {"fair": "demographic-parity", "max_gap": 0.01, "method": "fedavg"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), rounds=12, calibrate=False)


def test_a_rows_effects_add_up_to_its_log_odds_and_agree_with_the_file(plain):
    rows = loans(200, seed=1)
    rows.loc[0, "debt"], rows.loc[1, "home"] = None, "boat"
    effects = plain.effects(rows)
    assert list(effects) == ["(baseline)", *COLUMNS]
    log_odds = logit(plain.predict_proba(rows)[:, 1])
    assert effects.sum(axis=1).to_numpy() == pytest.approx(log_odds, abs=1e-4)
    listed = pd.read_csv(plain.path / "effects.csv").groupby("column")
    debt, baseline = listed.get_group("debt"), listed.get_group("(baseline)").effect.item()
    between = np.interp(rows.debt[1:], debt.value[1:].astype(float), debt.effect[1:])
    assert effects.debt.to_numpy() == pytest.approx([debt.effect.iloc[0], *between], abs=1e-4)
    assert effects["(baseline)"][0] == pytest.approx(baseline, abs=1e-4)


def test_reasons_name_what_brought_each_decision_about(plain):
    rows = pd.DataFrame(
        {"income": [200, 15, 400], "debt": [79, 30, 0], "home": ["own", "own", "rent"]}
    )
    assert plain.predict(rows).tolist() == ["no", "no", "yes"]
    assert plain.reasons(rows, 4).tolist() == [
        ["debt", None, None, None],
        ["income", None, None, None],
        ["debt", "income", None, None],
    ]


def test_a_row_that_is_good_in_all_but_misses_a_high_cut_off_has_a_reason(tmp_path):
    run, rows = trained(tmp_path, rounds=12, select_share=0.03), loans(seed=1)
    good = (run.effects(rows)[COLUMNS] > 0).all(axis=1) & (run.predict(rows) == "no")
    assert good.sum() > 50 and all(run.reasons(rows, 1)[:, 0])


def test_a_rule_that_reads_the_group_names_it_where_it_turned_the_decision(tmp_path):
    run, rows = trained(tmp_path, rounds=12, known_group=True, **PARITY), loans(seed=1)
    turned = (run.predict(rows) == "yes") != (run.predict_proba(rows)[:, 1] > 0.5)
    named = (run.reasons(rows) == "sex").any(1)
    assert turned.sum() > 30 and named[turned].mean() > 0.9 and named.mean() < 0.8


def test_a_column_is_a_reason_by_what_a_rule_makes_of_it(tmp_path):
    """Renting lowers the score here. It also marks the group that the rule lifts far more."""
    rows, generator = loans(6000), np.random.default_rng(0)
    is_woman = rows.sex == "F"
    rows["home"] = np.where(is_woman ^ (generator.random(6000) < 0.02), "rent", "own")
    rows["debt"] = (rows.debt / 2 + 30 * is_woman).round()
    merit = (35 - rows.debt) / 10 + generator.logistic(size=6000) - 0.4 * (rows.home == "rent")
    rows["approved"] = np.where(merit > 0, "yes", "no")
    settings = PARITY | {"model": "additive", "target": "approved", "sensitive": "sex"}
    run = secure_dbfed.train(settings | {"rounds": 16}, data=rows, out=tmp_path / "run")
    lifted = rows[(rows.home == "rent") & (run.predict(rows) == "yes")]
    assert (run.effects(lifted).home < 0).all()
    assert (run.reasons(lifted) == "home").any(1).mean() > 0.95


def test_predict_writes_reasons(plain, tmp_path):
    loans(5, seed=1).to_csv(path := tmp_path / "new.csv", index=False)
    command = "predict", plain.path, "--data", path, "--reasons"
    table = pd.read_csv(io.StringIO(succeeds(*command, 2).stdout))
    assert list(table) == ["prediction", "reason:1", "reason:2"]
    assert table["reason:1"].tolist() == plain.reasons(path)[:, 0].tolist()
    assert document(*command, 1)["reasons"] == plain.reasons(path, 1).tolist()


def test_another_model_says_which_one_gives_reasons(plain, tmp_path):
    with pytest.raises(InputError, match="--model additive"):
        trained(tmp_path, model="linear", rounds=1).reasons(loans(5))
    with pytest.raises(InputError, match="1 to 100"):
        plain.reasons(loans(5), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"dp_epsilon": 8, "select_share": 0.2},
        PARITY,
        PARITY | {"known_group": True},
        PARITY | {"classes": 3},
    ],
    ids=["cut-off", "rule", "known group", "three classes"],
)
def test_onnx_gives_the_same_reasons(tmp_path, settings):
    run, rows = trained(tmp_path, rounds=8, **settings), loans(500, seed=1)
    session = onnxruntime.InferenceSession(secure_dbfed.export_onnx(run, tmp_path / "model.onnx"))
    feed = {one.name: rows[one.name].tolist() for one in session.get_inputs()}
    labels, reasons = session.run(["prediction", "reasons"], feed)
    assert labels.tolist() == run.predict(rows).tolist()
    assert reasons.tolist() == [[name or "" for name in row] for row in run.reasons(rows)]
    assert (reasons[:, 0] != "").mean() > 0.95


def test_a_column_that_hardly_matters_is_a_reason_only_near_the_cut_off(tmp_path):
    rows = loans().assign(luck=np.random.default_rng(5).choice(["a", "b"], 3000))
    settings = {"model": "additive", "target": "approved", "sensitive": "sex", "rounds": 12}
    run = secure_dbfed.train(settings, data=rows, out=tmp_path / "run")
    named = (run.reasons(rows) == "luck").any(1)
    assert run.effects(rows).luck.abs().min() > 5e-4 and named.mean() < 0.05
    assert (np.abs(run.predict_proba(rows)[named, 1] - 0.5) < 0.05).all()
