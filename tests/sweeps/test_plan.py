import tomllib

import pytest

from secure_dbfed import InputError
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.sweeps.plan import SweepPlan


def run_names(plan):
    return [one.run_name(target) for one in plan.trainings for target in one.targets]


def test_the_default_sweep_trains_once_for_three_rules():
    plan = SweepPlan({})
    assert len(plan.trainings) == 18
    assert len(set(run_names(plan))) == 54


def test_naming_what_to_compare_leaves_only_the_targets_named():
    assert run_names(SweepPlan({"method": "fedavg", "dp_epsilon": ["8", "None"], "seed": 4})) == [
        "fedavg-eps-8-seed-4",
        "fedavg-eps-none-seed-4",
    ]


@pytest.mark.parametrize("floor", ["min_ratio", "min_group_recall"])
def test_floors_are_swept_like_gaps(floor):
    plan = SweepPlan({floor: [0.8, 0.9]})
    training, name = plan.trainings[0], floor.replace("_", "-")
    assert list(map(str, training.config.targets)) == [f"{name}:0.8", f"{name}:0.9"]
    assert training.name.endswith(f"{name}-0.8")
    assert SweepPlan(plan.settings()).trainings == plan.trainings


def test_one_training_prepares_every_target():
    criteria = ["equalized-odds", "demographic-parity"]
    config = SweepPlan({"fair": criteria, "max_gap": [0.1, 0.2]}).trainings[0].config
    assert config.targets == [Target(one, gap) for one in criteria for gap in (0.1, 0.2)]


def test_equal_values_are_trained_once_and_close_ones_keep_their_own_folders():
    plan = SweepPlan({"method": ["dbfed"] * 2, "dp_epsilon": ["1", 1.0, 1.0000001], "seeds": 1})
    assert run_names(plan) == ["dbfed-eps-1-seed-0", "dbfed-eps-1.0000001-seed-0"]


def test_a_setting_goes_only_to_the_trainings_that_it_suits():
    settings = {"method": ["local", "dbfed"], "max_gap": 0.1, "encrypt": True, "dp_delta": 1e-6}
    for training in SweepPlan(settings).trainings:
        config = training.config
        assert config.dp_delta == (1e-6 if config.dp_epsilon else None)
        assert config.encrypt == bool(config.fair) == (config.method == "dbfed")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dp_epsilon": ["none", 2], "dp_delta": 1e-6, "seed": 5, "seeds": 2, "bins": {"a": [1]}},
        {"method": ["dbfed", "local"], "encrypt": True, "max_gap": 0, "known_group": True},
        {"method": ["local", "fedavg"], "encrypt": True, "schema": "s.toml", "validation": 0},
    ],
)
def test_its_config_file_gives_the_same_trainings(settings):
    plan = SweepPlan(settings)
    again = SweepPlan(tomllib.loads(plan.to_toml()))
    assert (again.trainings, again.validation) == (plan.trainings, plan.validation)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": ["dbfed", "fedprix"]}, "--method"),
        ({"method": []}, "empty list"),
        ({"dp_epsilon": ["8", "much"]}, "--dp-epsilon"),
        ({"dp_epsilon": ["nan"]}, "--dp-epsilon"),
        ({"dp_epsilon": [0]}, "--dp-epsilon"),
        ({"dp_epsilon": "none", "dp_delta": 1e-6}, "need --dp-epsilon"),
        ({"fair": "parity"}, "--fair"),
        ({"fair": "none", "max_gap": 0.1}, "criterion"),
        ({"max_gap": [0.1, -1]}, "--max-gap"),
        ({"method": "local", "max_gap": 0.1}, "--method"),
        ({"seeds": 0}, "--seeds"),
        ({"seed": [3, 9], "seeds": 2}, "one --seed"),
        ({"seeds": 1000}, "fewer"),
        ({"validation": 0.9}, "--validation"),
        ({"data": "loans.csv"}, "--dp-epsilon none"),
        ({"test": "loans.csv", "method": "dbfed"}, "name the budgets"),
        ({"round": 3}, "rounds"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(settings, named):
    with pytest.raises(InputError, match=named):
        SweepPlan(settings)
