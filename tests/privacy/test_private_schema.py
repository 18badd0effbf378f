"""A schema from noised histograms: what one person can move, and what the draft finds."""

import json
import math
import re
import tomllib
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from typer.testing import CliRunner

import secure_dbfed
from secure_dbfed.cli.main import app
from secure_dbfed.core import guard
from secure_dbfed.core.cell_queries import Magnitudes, Values
from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.core.units import PERSON
from secure_dbfed.data import roles
from secure_dbfed.data.encoding import encode_inputs, inputs_to_predict, with_knots
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.people import read_people
from secure_dbfed.data.schema import MOST_GROUPS, Column, Schema, require_shareable
from secure_dbfed.errors import BudgetError, InputError
from secure_dbfed.stages.ranges import rough_range
from secure_dbfed.stages.schema import draft_privately, share_of
from tests import samples
from tests.cli.calling import refusal
from tests.data.tables import draft as exact_draft
from tests.data.tables import read, write
from tests.privacy.kit import gaussian_epsilon

ROWS = 2000
UNUSUAL = {"cost": 987654, "diagnosis": "HUNTINGTON", "sex": "intersex"}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(guard, "secure_generator", lambda: np.random.default_rng(0))


def patients():
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "patient_id": [f"P{i:05}" for i in range(ROWS)],
            "age": draw.integers(20, 90, ROWS),
            "cost": draw.integers(100, 900, ROWS),
            "diagnosis": draw.choice([f"D{letter}" for letter in "ABCDEFGH"], ROWS),
            "sex": draw.choice(["F", "M"], ROWS),
            "outcome": draw.choice(["no", "yes"], ROWS),
        }
    )


def with_patient(frame, visits=1, **cells):
    one = frame.iloc[0].to_dict() | {"patient_id": "P99999"} | cells
    return pd.concat([pd.DataFrame([one] * visits), frame], ignore_index=True)


def open_schema(frame, *stated, **head):
    schema = Schema(
        columns=[Column(name=name) for name in frame],
        **{"target": "outcome", "sensitive": ["sex"]} | head,
    )
    person = [Column(name=schema.person, type="ignore")] if schema.person else []
    return schema.replacing(*person, *stated)


def drafted(frame, *stated, noise=3.0, notices=None, **head):
    schema, tables = open_schema(frame, *stated, **head), [read(frame)]
    cells = PrivateCells(tables, read_people(tables, schema), noise**-2, 1e-6)
    return draft_privately(schema, cells, ROWS, notices or Notices())


NEIGHBOURS = {
    "an extreme value": {"cost": 1e250, "age": -0.001},
    "text among numbers": {"cost": "unknown", "age": "1,5", "pixel7": "x"},
    "a limit and a far code": {"cost": "<0.2", "age": 999, "stay": 99999},
    "a date in another order": {"seen": "01/31/2020", "age": "3,11"},
    "a new category": {"diagnosis": "HUNTINGTON"},
    "a new spelling": {"diagnosis": "da", "sex": "f"},
    "a new class": {"outcome": "perhaps"},
    "a new group": {"sex": "intersex"},
    "a person with 50 rows": UNUSUAL | {"visits": 50},
}


@pytest.mark.parametrize("change", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_one_person_moves_each_release_by_at_most_its_sensitivity(change, monkeypatch):
    frame = patients().assign(**{f"pixel{i}": np.arange(ROWS) * i % 17 for i in range(50)})
    frame["stay"] = np.where(frame.index % 4, frame.index % 30, 9999)
    frame["seen"] = pd.date_range("2020-01-01", periods=ROWS).strftime("%d/%m/%Y")
    noised, releases, moves = PrivateCells._noised, [], []

    def record(self, exact, sensitivity, multiplier):
        releases.append((exact, multiplier, noised(self, exact, sensitivity, multiplier)))
        return releases[-1][-1]

    def replay(self, exact, sensitivity, multiplier):
        before, same_multiplier, answer = releases[len(moves)]
        assert multiplier == same_multiplier
        move = math.hypot(*(exact.get(key, 0) - before.get(key, 0) for key in {*exact, *before}))
        moves.append(move / sensitivity)
        return answer

    monkeypatch.setattr(PrivateCells, "_noised", record)
    first = drafted(frame, person="patient_id")
    monkeypatch.setattr(PrivateCells, "_noised", replay)
    second = drafted(with_patient(frame, **change), person="patient_id")

    assert len(moves) == len(releases) >= 5
    assert max(moves) == pytest.approx(1)
    assert first.to_toml() == second.to_toml()
    assert (first.column("stay").missing, first.column("seen").day_first) == (("9999",), True)
    spent = sum(multiplier**-2 for _, multiplier, _ in releases)
    assert spent == pytest.approx(first.private_draft.noise_multiplier**-2)


def test_each_of_a_persons_rows_may_be_the_one_that_counts():
    frame = pd.DataFrame({"visit": ["first", "second"] * ROWS})
    cells = PrivateCells([read(frame)], np.arange(2 * ROWS) // 2, 100.0, 1e-6)
    found = cells.common_values(Values(open_schema(frame), ("visit",)), 1.0, 1.0).counts["visit"]
    assert sum(found.values()) == ROWS
    assert found["first"] == pytest.approx(ROWS / 2, rel=0.1)


def test_the_noise_is_as_large_as_the_share_and_the_columns_ask():
    frame = pd.DataFrame({name: [1] for name in "abcdefghi"})
    cells = PrivateCells([read(frame)], None, 1 / 5**2, 1e-6)
    answer = cells.histogram(Magnitudes(open_schema(frame), tuple(frame)), 0.25)
    noise = np.array([list(counts.values()) for counts in answer.counts.values()])
    assert answer.deviation == pytest.approx(5 * 2 * 3)
    assert noise.dtype == np.int64
    assert noise.std() == pytest.approx(30, rel=0.04)


@pytest.mark.parametrize("noise", [0.2, 1.0, 20.0])
def test_a_value_of_one_person_comes_out_with_at_most_delta_over_all_columns(noise):
    people, delta = 5000, 0.2
    frame = pd.DataFrame({name: [f"v{i}" for i in range(people)] for name in "abcd"})
    cells = PrivateCells([read(frame)], None, noise**-2, delta)
    found = cells.common_values(Values(open_schema(frame), tuple(frame)), 1.0, 0.5).counts
    shown = sum(map(len, found.values()))
    assert shown <= binom.isf(1e-4, 4 * people, delta / 2 / 4)
    assert noise < 20 or shown > 0.8 * people * delta / 2  # nor is it needlessly high
    assert all(list(counts) == sorted(counts) for counts in found.values())


def test_cells_answer_no_more_than_their_allowance_and_only_their_own_queries():
    class Understated(Magnitudes):
        sensitivity = 1e-9

    frame = patients()
    cells, asked = PrivateCells([read(frame)], None, 1.0, 1e-6), (open_schema(frame), ("age",))
    cells.common_values(Values(*asked), 0.6, 0.6)
    for ask in (
        lambda: cells.histogram(Magnitudes(*asked), 0.5),
        lambda: cells.histogram(Magnitudes(*asked), -1),
        lambda: cells.histogram(Understated(*asked), 0.1),
        lambda: cells.histogram(Values(*asked), 0.1),
        lambda: cells.common_values(Values(*asked), 0.1, 0.5),
    ):
        with pytest.raises(BudgetError):
            ask()


def test_the_draft_finds_what_many_share_and_leaves_out_identifiers():
    draw, notices = np.random.default_rng(1), Notices()
    frame = patients().assign(
        row=range(ROWS),
        visit_id=draw.integers(10**6, 10**7, ROWS),
        note=[f"seen by doctor {i}" for i in range(ROWS)],
        day=draw.choice(["2020-01-01", "2020-01-02"], ROWS),
        code=draw.choice(["428", "250.1", "414", "V57"], ROWS),
        year=draw.integers(2015, 2021, ROWS),
        bill=np.exp(draw.normal(5, 2, ROWS)).round(2),
        dose=np.where(draw.random(ROWS) < 0.2, "unknown", draw.normal(-40, 3, ROWS).round(1)),
    )
    schema = drafted(frame, noise=1.0, notices=notices)
    left_out = [column.name for column in schema.columns if column.type == "ignore"]
    assert left_out == ["patient_id", "row", "visit_id", "note"]
    assert all(name in notices.warnings[0].text for name in left_out)
    assert roles.class_names(schema) == ["no", "yes"]
    assert roles.group_names(schema) == ["F", "M", "(other)"]
    assert schema.column("code").categories == ("250.1", "414", "428", "V57")
    age, year, dose = map(schema.column, ("age", "year", "dose"))
    assert age.integer and 0 <= age.min <= 20 and 89 <= age.max <= 130
    assert 2005 <= year.min <= 2015 and 2020 <= year.max <= 2030
    assert -60 <= dose.min <= -45 and -35 <= dose.max <= -20 and dose.missing == ("unknown",)
    assert (schema.column("bill").scale, age.scale) == ("log", "linear")


def test_a_measurement_that_is_thinly_spread_beside_zeros_is_no_code():
    frame = pd.DataFrame({"x": [0] * 300 + [1, 2, 3] * 50 + list(np.linspace(0.11, 3.9, 250))})
    frame["flag"] = frame.index % 3 == 0
    exact = Magnitudes(open_schema(frame), ("x", "flag")).count([read(frame.astype(float))])
    draw, integers = np.random.default_rng(0), Counter()
    for name in ["x", "flag"] * 50:
        noised = {key: n + draw.normal(0, 35) for (own, key), n in exact.items() if own == name}
        integers[name] += rough_range(noised, len(frame), 35)[0].integer
    assert integers["x"] <= 3 and integers["flag"] >= 47


def test_a_hint_of_fractions_does_not_make_a_group_continuous(monkeypatch):
    noised = PrivateCells._noised

    def unlucky(self, exact, sensitivity, multiplier):
        found, deviation = noised(self, exact, sensitivity, multiplier), sensitivity * multiplier
        if ("sex", "missing") in found:
            found |= {("sex", f"fraction {end}"): round(3 * deviation) for end in (0.5, 1, 2, 4)}
            found["sex", "missing"] = -round(3 * deviation)
        elif ("sex", "0") in found:
            found["sex", "1"] //= 2
        return found

    monkeypatch.setattr(PrivateCells, "_noised", unlucky)
    schema = drafted(patients().assign(sex=np.arange(ROWS) % 4 // 3 ^ 1), noise=20.0)
    assert "1" in roles.group_names(schema)


def test_notes_on_a_private_draft_name_a_step_that_ends_them():
    frame = patients()
    odd = frame.assign(age=frame.age * 5, diagnosis="DZ", cost=frame.cost.astype(object))
    odd.loc[0, "cost"], notes = "V57", []
    encode_inputs([read(odd)], with_knots(drafted(frame), 4), notes)
    assert [bool(re.search(r"train with a --schema", note)) for note in notes] == [True] * 3
    stated = [
        Column(name="age", min=0, max=500),
        Column(name="cost", type="category", categories=[*range(100, 900), "V57"]),
        Column(name="diagnosis", categories=["DZ"]),
    ]
    encode_inputs([read(odd)], with_knots(drafted(odd, *stated), 4), notes := [])
    assert not notes


def test_like_columns_share_one_range():
    counts = np.random.default_rng(0).poisson(0.05, (ROWS, 300)).clip(0, 2)
    words = pd.DataFrame(
        counts, columns=[f"{chr(97 + i // 26)}{chr(97 + i % 26)}" for i in range(300)]
    )
    schema = drafted(pd.concat([patients()[["sex", "outcome"]], words], axis=1), noise=6.0)
    assert {(c.type, c.min, c.max, c.integer) for c in schema.inputs} == {("number", 0, 2, True)}


def test_what_a_schema_states_is_kept_and_costs_nothing():
    frame = patients().drop(columns="patient_id")
    stated = [
        Column(name="age", min=0, max=120),
        Column(name="cost", type="number", min=0),
        Column(name="diagnosis", categories=["DA", "RARE"]),
    ]
    schema = drafted(frame, *stated)
    assert (schema.column("age").max, schema.column("cost").min) == (120, 0)
    assert schema.column("diagnosis").categories == ("DA", "RARE")
    partial, whole = (share_of(open_schema(frame, *s), 1, ROWS) for s in (stated, ()))
    assert share_of(schema, 1, ROWS) == 0 < partial < whole


def test_a_class_that_does_not_show_must_be_named():
    frame = patients().assign(outcome=["yes"] * 3 + ["no"] * (ROWS - 3))
    with pytest.raises(InputError, match=r"only 'no' .* --positive-label"):
        drafted(frame)
    assert roles.class_names(drafted(frame, positive_label="yes")) == ["no", "yes"]


@pytest.mark.parametrize(("name", "noise"), [("outcome", 0.2), ("outcome", 9.0), ("sex", 2.0)])
def test_an_amount_as_the_target_or_a_group_needs_bins(name, noise):
    frame = patients()
    with pytest.raises(InputError, match="--bins"):
        drafted(frame.assign(**{name: frame["age"]}), noise=noise)


def test_crossed_groups_stay_within_the_limit():
    rows = np.arange(ROWS)
    frame = patients().assign(sex=[f"s{i}" for i in rows % 12], area=[f"a{i}" for i in rows % 13])
    groups = roles.group_names(drafted(frame, noise=1.0, sensitive=["sex", "area"]))
    assert 80 < len(groups) <= MOST_GROUPS


def test_a_cell_that_does_not_fit_is_missing_or_other_and_moves_no_other_row():
    frame = patients().astype(str).assign(cost=lambda f: f["cost"] + ".125")
    schema = with_knots(drafted(frame), 4)
    odd = UNUSUAL | {"age": "old", "cost": "1,5", "outcome": "perhaps"}
    plain, longer, notes = read(frame), read(with_patient(frame, **odd)), []
    before = encode_inputs([plain], schema, []).take(torch.arange(ROWS))
    after = encode_inputs([longer], schema, notes).take(torch.arange(ROWS + 1))
    assert torch.equal(after[1:], before)
    assert after[0, 0] == 1 and "'old' is not a number" in notes[0]
    labels, groups = roles.read_roles(longer, schema)
    assert (labels[0], roles.group_names(schema)[groups[0]]) == (roles.ABSENT, "(other)")
    with pytest.raises(InputError, match="'old' is not a number"):
        inputs_to_predict(longer, schema, [], None)


def test_a_mark_that_only_other_cells_could_settle_must_be_stated(tmp_path):
    frame = patients().assign(cost=["1.234", "2,5"] * (ROWS // 2))
    path = write(tmp_path / "german.csv", frame.to_csv(index=False, sep=";"))
    schema = with_knots(drafted(patients()), 4)
    with pytest.raises(InputError, match="--decimal"):
        encode_inputs([read(path)], schema, [])
    assert len(encode_inputs([read(path, decimal=",")], schema, [])) == ROWS


def test_only_a_draft_from_exact_rows_is_refused(tmp_path):
    exact, _ = exact_draft(patients())
    old = exact.to_toml().replace("format_version = 2", "format_version = 1")
    stored = Schema.read(write(tmp_path / "old.toml", old))
    assert stored == exact
    with pytest.raises(InputError, match=r"Leave out --schema.*--dp-epsilon.*public = true"):
        require_shareable(stored)
    with pytest.raises(InputError, match="exact rows"):  # nor can a private draft hide it
        draft_privately(stored.replacing(Column(name="age")), None, ROWS, Notices())
    for said in "public = true\n", "":
        schema = Schema.read(write(tmp_path / "own.toml", old.replace("public = false\n", said)))
        require_shareable(schema)
        assert share_of(schema, 1, ROWS) == 0


@pytest.mark.parametrize("visits", [1, 5, 500])
def test_the_command_writes_nothing_of_an_unusual_patient(visits, tmp_path):
    frame = with_patient(patients(), visits, **UNUSUAL)
    path = write(tmp_path / "patients.csv", frame.to_csv(index=False))
    options = "--target outcome --sensitive sex --person patient_id --dp-epsilon 2"
    result = CliRunner().invoke(app, ["schema", str(path), *options.split()])
    assert result.exit_code == 0, result.output
    assert not [
        word for word in ("huntington", "intersex", "p99999") if word in result.stdout.lower()
    ]
    schema = Schema(**tomllib.loads(result.stdout))
    assert len(schema.column("diagnosis").categories) == 8
    assert schema.column("cost").max < 3000
    cost = schema.private_draft
    assert (cost.epsilon, cost.unit) == (2, PERSON)
    assert 1.99 < gaussian_epsilon(cost.noise_multiplier, 1, cost.delta - cost.threshold_delta) <= 2
    require_shareable(schema)


def test_runs_that_are_given_a_private_draft_count_its_cost_once(tmp_path):
    def call(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    data, schema = write(tmp_path / "a.csv", patients().to_csv(index=False)), tmp_path / "s.toml"
    columns, budget = ["--target", "outcome", "--sensitive", "sex"], tmp_path / "budget.json"
    call("schema", data, *columns, "--dp-epsilon", 1, "--out", schema)
    options = ["--data", data, "--schema", schema, "--dp-epsilon", 2, "--rounds", 1, "--json"]
    options += ["--budget", budget, "--lifetime-epsilon", 10, "--device", "cpu"]
    for name in "first", "second":
        privacy = json.loads(call("train", *options, "--out", tmp_path / name))["privacy"]
        assert privacy["total"]["epsilon"] == pytest.approx(1 + privacy["epsilon"], abs=0.05)
    assert len(json.loads(budget.read_text())["entries"]) == 3


def test_another_runs_schema_counts_towards_the_total_and_the_budget(tmp_path):
    quick = samples.COLUMNS | {"rounds": 2, "clients": 2}
    first = secure_dbfed.train(
        quick | {"dp_epsilon": 50}, data=samples.patients(2000), out=tmp_path / "a"
    )
    assert not first.report["privacy"].get("total")
    again = quick | {"dp_epsilon": 0.5, "schema": first.path / "schema.toml"}
    privacy = secure_dbfed.train(again, data=samples.patients(2000), out=tmp_path / "b").report[
        "privacy"
    ]
    assert privacy["epsilon"] <= 0.5 and 5 < privacy["total"]["epsilon"] < 50
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 1}
    with pytest.raises(BudgetError, match="over its lifetime budget"):
        secure_dbfed.train(again | budget, data=samples.patients(2000), out=tmp_path / "c")


def test_a_file_without_a_header_gives_no_private_draft(tmp_path):
    samples.patients(2000).to_csv(tmp_path / "rows.csv", index=False, header=False)
    assert "needs --target" in refusal("schema", tmp_path / "rows.csv", "--dp-epsilon", 1)


def test_a_common_value_is_no_code_while_many_other_rows_lie_as_far_out():
    """Beside the small -0.1, all the rest look far off, and only 1.4 is common enough to show."""
    draw, frame = np.random.default_rng(0), patients()
    others = draw.uniform(-1.9, -1.1, ROWS).round(4)
    frame["rate"] = np.choose(draw.choice(3, ROWS, p=[0.12, 0.55, 0.33]), [-0.1, 1.4, others])
    rate = drafted(frame).column("rate")
    assert not rate.missing and rate.min <= -1.8 and rate.max >= 1.4


def test_a_stray_spike_of_noise_makes_no_number_of_levels_that_are_limits(monkeypatch):
    histogram = PrivateCells.histogram

    def with_a_spike(self, query, share):
        found = histogram(self, query, share)
        if type(query) is Magnitudes:
            found.counts["a1c"]["whole -32"] = round(5 * found.deviation)
        return found

    monkeypatch.setattr(PrivateCells, "histogram", with_a_spike)
    levels = np.random.default_rng(1).choice([">7", ">8", "Norm"], ROWS)
    column = drafted(patients().assign(a1c=levels)).column("a1c")
    assert column.type == "category" and {">7", ">8", "Norm"} <= set(column.categories)


def test_few_measurements_beside_a_common_limit_stay_numbers(monkeypatch):
    for seed in range(10):
        monkeypatch.setattr(guard, "secure_generator", partial(np.random.default_rng, seed))
        draw = np.random.default_rng(seed)
        measured = draw.lognormal(1, 0.7, ROWS).round(2).astype(str)
        frame = patients().assign(crp=np.where(draw.random(ROWS) < 0.25, measured, "<0.5"))
        assert drafted(frame, noise=10).column("crp").type == "number"
