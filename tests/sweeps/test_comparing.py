"""What a researcher needs of a sweep: any option varied, partitions redrawn, and paired figures."""

import pytest
from scipy import stats

from secure_dbfed import InputError
from secure_dbfed.parts import Hidden
from secure_dbfed.sweeps.plan import SweepPlan
from secure_dbfed.sweeps.report import summary
from secure_dbfed.sweeps.report.choice import recommendations
from secure_dbfed.sweeps.report.latex import _cell, _text
from secure_dbfed.sweeps.report.page import _choices
from secure_dbfed.sweeps.report.plots import tradeoff
from secure_dbfed.sweeps.report.sections import SweepData, SweepReport
from secure_dbfed.sweeps.report.summary import paired_differences, summarise
from secure_dbfed.sweeps.report.tables import difference_text, figure_text
from tests.cli.calling import call, refusal, succeeds, words
from tests.samples import patients
from tests.sweeps.sweeps import command, ledgers, made_up_run, read_csv, read_json, repeated


def test_a_repeated_option_multiplies_only_the_trainings_that_read_it():
    settings = {"method": ["fedavg", "fedprox"], "dp_epsilon": "none", "seeds": 1}
    plan = SweepPlan(settings | {"lr": [0.005, 0.02, 0.02], "fedprox_mu": [0.1, 1], "rounds": [3]})
    found = [(t.config.method, t.config.lr, t.config.fedprox_mu) for t in plan.trainings]
    assert found == [("fedavg", lr, None) for lr in (0.005, 0.02)] + [
        ("fedprox", lr, mu) for lr in (0.005, 0.02) for mu in (0.1, 1)
    ]
    assert plan.trainings[-1].name == "fedprox-eps-none-lr-0.02-fedprox-mu-1-seed-0"
    again = SweepPlan(plan.settings())
    assert again.trainings == plan.trainings and not plan.differences(again)
    with pytest.raises(InputError, match="lr"):
        SweepPlan(settings | {"lr": [0.1, -1]})


def test_only_dbfed_is_swept_over_its_priors():
    plan = SweepPlan({"dp_epsilon": "none", "seeds": 1, "group_priors": [0, 1]})
    found = [(t.config.method, t.config.group_priors) for t in plan.trainings]
    assert found == [("dbfed", 0), ("dbfed", 1), ("fedavg", None)]


def test_the_interval_is_that_of_a_paired_test_and_a_hidden_figure_stays_hidden():
    own, other = [0.81, 0.72, 0.93], [0.80, 0.70, 0.90]
    runs = [
        made_up_run(f"{method}{seed}", method=method, seed=seed, test=(accuracy, 0.1))
        for method, each in (("dbfed", own), ("fedavg", other))
        for seed, accuracy in enumerate(each)
    ]
    (row,) = paired_differences([*runs[:3], *runs[:2:-1]])
    expected = stats.ttest_rel(own, other).confidence_interval()
    assert row.baseline == "fedavg" and row.accuracy.mean == pytest.approx(0.02)
    assert row.accuracy.interval == pytest.approx(list(expected))
    runs[0].accuracy = Hidden(0.5)
    assert difference_text(paired_differences(runs)[0].accuracy) == "hidden"


def twins(own, other, seeds=2):
    each = {"dbfed": own, "fedavg": other}.items()
    return [
        made_up_run(f"{m}{n}", method=m, seed=n, **one) for m, one in each for n in range(seeds)
    ]


def test_each_variant_of_dbfed_meets_fedavg_and_a_widened_gap_is_told(monkeypatch):
    monkeypatch.setattr(summary, "shareable", lambda run: run)
    runs = twins({}, {}, seeds=3)
    for seed, run in enumerate(runs[:3]):
        run.variant = "group-priors 1"
        run.fairness["demographic_parity_gap"] -= 0.05 + seed / 1000
        run.fairness["equal_opportunity_gap"] += 0.05 + seed / 1000
        run.fairness["equalized_odds_gap"] += 0.05 * seed
    for run in runs:
        run.notices = []
    (notice,) = summary.sweep_notices(runs, [])
    narrowed, widened = notice.text.split("but widened")
    assert "group-priors 1" in narrowed and "parity by at least 0.04" in narrowed
    assert "opportunity by at least 0.04" in widened and "odds" not in notice.text


def test_seeds_that_agree_by_chance_show_no_difference():
    own, other = {"test": (0.82, 0.1)}, {"test": (0.80, 0.1)}
    assert paired_differences(twins(own, other))[0].accuracy.interval is None
    noised = twins(own | {"interval": [0.79, 0.85]}, other | {"interval": [0.76, 0.84]})
    half = 0.05 / 2**0.5
    (row,) = paired_differences(noised)
    assert row.accuracy.interval == pytest.approx([0.02 - half, 0.02 + half])


def test_a_gap_that_leaves_a_group_out_is_marked_and_beats_no_gap_of_all_groups():
    runs = twins({"test": (0.9, 0.01), "left_out": ["group-1"]}, {"test": (0.8, 0.2)})
    assert paired_differences(runs)[0].demographic_parity_gap.mean is None
    partial, whole = summarise(runs, ["demographic-parity"])
    assert whole.pareto and not whole.unmeasured_groups
    assert figure_text(partial, "demographic_parity_gap").endswith("†")


def test_withheld_figures_get_no_axes_no_legend_and_no_blame():
    runs = twins(*[{"test": (0.8, None), "validation": (None, None), "epsilon": 1}] * 2)
    report = SweepReport.model_construct(
        settings=summarise(runs, ["demographic-parity"]),
        criteria=["demographic-parity"],
        recommendations=[],
        data=SweepData.model_construct(validation_rows=20),
    )
    figure = tradeoff(report)
    assert not figure.legends
    assert not any(axes.get_xticklabels() + axes.get_yticklabels() for axes in figure.axes)
    (choice,) = _choices(report)
    assert "withheld" in choice.detail


def test_a_name_cannot_become_a_latex_command():
    assert _text("\\input{x}\n\n50% a_b^^") == (
        r"\textbackslash{}input\{x\} 50\% a\_b\textasciicircum{}\textasciicircum{}"
    )


@pytest.mark.slow
def test_seeds_redraw_the_partition_and_their_totals_are_added(tmp_path):
    options = [*repeated("--method", "dbfed", "fedavg"), "--dp-epsilon", 8, "--seeds", 2]
    options += ["--partition", "dirichlet:1", "--redraw", "--lr", 0.01]  # beside the usual one
    shown = words(succeeds(*command(tmp_path, *options)).stdout)
    sweep = tmp_path / "sweep"
    report, spent = read_json(sweep / "report.json"), ledgers(sweep)
    sizes = {
        (run["training"]["seed"], *(site["rows"] for site in run["data"]["clients"]))
        for run in report["runs"]
    }
    assert len(report["runs"]) == 8 and len(sizes) == len({size[1:] for size in sizes}) == 2
    first, last = (report["runs"][n]["privacy"] for n in (0, -1))
    assert report["privacy"]["extra_epsilon"] == last["extra_epsilon"] == 2 * first["extra_epsilon"]
    # The four trainings of a seed compose to over 16.
    assert 2 * 16 < report["privacy"]["epsilon"] == first["total"]["epsilon"] < 8 * 8
    assert "and the partition, but not" in shown and "Differences between methods" in shown
    assert {row["variant"] for row in read_csv(sweep / "summary.csv")} == {"lr 0.01", "lr 0.03"}
    assert (sweep / "plots/tradeoff.pdf").read_bytes().startswith(b"%PDF")
    assert (sweep / "summary.tex").read_text("utf-8").count(r"$\varepsilon$ = 8 &") == 4 + 2
    assert "2 sites (dirichlet:1)" in shown
    succeeds("sweep", "--resume", sweep)
    assert ledgers(sweep) == spent and read_json(sweep / "report.json") == report


def test_a_repeated_option_that_cannot_vary_gets_a_warning():
    said = words(call("sweep", *repeated("--clients", 3, 0), *repeated("--lr", 1, 2)).stderr)
    assert "does not vary --clients" in said and "vary --lr" not in said


def test_a_sign_is_set_as_one_in_latex():
    assert _cell("-0.017 (-0.026 to +0.007)") == "$-$0.017 ($-$0.026 to $+$0.007)"
    assert _cell("DBFed, lr 1e-05") == "DBFed, lr 1e-05"


def test_pooling_is_recommended_only_where_nothing_else_was_trained():
    pooled = made_up_run("pooled", method="pooled", validation=(0.9, 0.1))
    for runs, best in ([pooled, made_up_run("dbfed")], "dbfed"), ([pooled], "pooled"):
        assert [one.run for one in recommendations(runs, "demographic-parity", None)] == [best]


def test_sites_that_the_data_gives_cannot_be_redrawn(tmp_path):
    files = ["--data", tmp_path / "patients.csv", "--target", "outcome", "--sensitive", "sex"]
    patients().to_csv(files[1], index=False)
    options = [
        "--partition",
        "column:ward",
        "--redraw",
        "--dp-epsilon",
        "none",
        "--out",
        tmp_path / "sweep",
    ]
    assert "given by the data" in refusal("sweep", *files, *options)
