"""`serve --describe`: from files without a schema to one that all parties hold."""

import json

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.core.units import ROW
from secure_dbfed.data.schema import Column, PrivateDraft, Schema
from secure_dbfed.deploy.messages import Acceptance, Message, Prepare, Readiness
from secure_dbfed.deploy.record import Record, offer_of
from secure_dbfed.errors import InputError, SecureDbfedError
from tests.deploy.parties import (
    PRIVATE,
    SCHEMA,
    SITES,
    Attempt,
    change,
    offer_in,
    set_policy,
    settings_at,
    write_sites,
)
from tests.samples import COLUMNS, patients

pytestmark = pytest.mark.slow

DESCRIBE = COLUMNS | {"job": "describe", "dp_epsilon": 4, "encrypt": True}
ROWS = 1500, 400, 900


@pytest.fixture
def folder(tmp_path):
    write_sites(tmp_path, ROWS)
    for site in SITES:
        set_policy(tmp_path, site, lifetime_epsilon=30, ledger=f"{site}.json")
    return tmp_path


def without_schema(folder, out="described", cut=None, **changed):
    own = {"schema": None, "test": None} | changed
    return Attempt({site: settings_at(folder, site, out, **own) for site in SITES}, cut)


def offer(**changed):
    settings = {name: value for name, value in (DESCRIBE | changed).items() if value is not None}
    return offer_of(settings, SITES, ())


def entries(folder, site="north"):
    path = folder / f"{site}.json"
    return json.loads(path.read_text())["entries"] if path.exists() else []


def test_all_parties_get_one_schema_and_train_on_it_without_paying_again(folder):
    described, line = offer(), without_schema(folder)
    Record(offer=described, result=line.run(described)).write(folder / "hub")
    schema = (folder / "hub/schema.toml").read_text()
    report = json.loads((folder / "hub/report.json").read_text())
    for site in SITES:
        assert (folder / f"described-{site}/schema.toml").read_text() == schema
        own = json.loads((folder / f"described-{site}/report.json").read_text())
        assert own["cohort"] == report["cohort"]
    assert report["privacy"]["epsilon"] <= 4 and report["federation"] is None
    assert report["cohort"][0]["size"]["value"] == pytest.approx(sum(ROWS), abs=120)
    drafts = [r.content().draft for r in line.replies if isinstance(r.content(), Acceptance)]
    assert not any(column.filled or column.known for one in drafts for column in one.columns)
    # The draft is paid for when it is sent, and not again with the plan.
    paid = [[release["what"] for release in entry["releases"]] for entry in entries(folder)]
    assert paid[0] == ["counts", "counts"] and not {"schema", "counts"} & {*paid[1]}

    filled = schema.replace('unit = ""', 'unit = "<years>"', 1).replace('yes = ""', 'yes = "died"')
    (folder / "hub/schema.toml").write_text(filled)
    training = offer_of(PRIVATE | {"schema": folder / "hub/schema.toml"}, SITES, ())
    without_schema(folder, "run").run(training)
    page = (folder / "run-west/report.html").read_text()
    assert "age (&lt;years&gt;)" in page and "“yes” means died" in page
    later = [release["what"] for entry in entries(folder)[3:] for release in entry["releases"]]
    assert len(entries(folder)) == 5 and "schema" not in later  # the count, and the plan
    total = secure_dbfed.load(folder / "run-west").report["privacy"]["total"]
    assert 11.5 < total["epsilon"] <= 12


def test_without_privacy_the_table_is_exact_and_stays_at_the_sites(folder):
    for site in SITES:
        set_policy(folder, site)
    change(folder, "south", lambda rows: rows.assign(ward="annex", outcome="yes"))
    result = without_schema(folder).run(offer(dp_epsilon=None))
    assert result["report"] is None
    assert "annex" in Schema.model_validate(result["schema"]).column("ward").categories
    rows = pd.concat(pd.read_csv(folder / f"{site}.csv") for site in SITES)
    report = json.loads((folder / "described-west/report.json").read_text())
    (dose,) = (one for one in report["cohort"][0]["columns"] if one["name"] == "dose")
    found = [dose[name]["value"] for name in ("mean", "sd", "median")]
    assert found == pytest.approx(rows["dose"].agg(["mean", "std", "median"]).tolist(), abs=1e-5)


def test_columns_that_differ_and_a_refusal_cost_no_site_anything(folder):
    change(folder, "south", lambda rows: rows.rename(columns={"dose": "dosage"}))
    with pytest.raises(InputError, match="'north' lacks 'dosage'; 'south' lacks 'dose'"):
        without_schema(folder).run(offer())
    set_policy(folder, "west", lifetime_epsilon=3, ledger="west.json")
    with pytest.raises(InputError, match=r"'west' refused.*lifetime budget"):
        without_schema(folder).run(offer(drop=["dose", "dosage"]))
    assert not any(entries(folder, site) for site in SITES)


def test_a_policy_keeps_columns_from_the_coordinator(folder):
    set_policy(folder, "north", columns=["age", "ward", "sex", "outcome"])
    line = without_schema(folder)
    with pytest.raises(InputError, match="'north' lacks 'dose'"):
        line.run(offer())
    assert "dose" not in line.replies[0].head
    refusal = without_schema(folder).participants["north"].answer(Message.of(offer(target="dose")))
    assert "does not list 'dose'" in refusal.content().reason


def test_an_interrupted_description_draws_no_noise_twice(folder):
    def at_the_moments(site, request):
        return site == "west" and getattr(request, "exchange", "") == "cohort-moments"

    described, first = offer(), without_schema(folder, cut=at_the_moments)
    with pytest.raises(SecureDbfedError, match="gone"):
        first.run(described)
    paid, second = entries(folder), without_schema(folder)
    assert second.run(described)["report"]["cohort"]
    assert entries(folder) == paid
    assert first.replies[3].content().draft == second.replies[3].content().draft


def test_a_draft_that_was_changed_on_the_way_is_refused(folder):
    line, described = without_schema(folder), offer()
    answers = line.broadcast(Message.of(described), SITES)
    accepted = {site: reply.content() for site, reply in answers.items()}
    accepted["west"] = accepted["west"].model_copy(update={"draft": accepted["north"].draft})
    reply = line.participants["south"].answer(Message.of(Prepare(acceptances=accepted)))
    assert "do not bear their signatures" in reply.content().reason


def test_a_partial_schema_holds_and_a_class_that_nobody_has_causes_no_refusal(folder):
    stated = (
        Column(name="age", type="number", min=5, max=95, unit="years"),
        Column(name="dose"),
        Column(name="outcome", categories=("Zellweger", "Zwingli")),
    )
    (folder / "partial.toml").write_text(Schema(columns=stated).to_toml())
    result = without_schema(folder).run(offer(schema=folder / "partial.toml"))
    schema = Schema.model_validate(result["schema"])
    assert schema.names == ["age", "dose", "outcome", "sex"] and schema.columns[0] == stated[0]
    assert result["report"]["cohort"][0]["size"] is None


def test_only_a_site_says_who_is_a_person(folder):
    for site in SITES:
        change(folder, site, lambda rows: rows.assign(patient=np.arange(len(rows)) // 2 + 5000))
    with pytest.raises(InputError, match="--person"):
        without_schema(folder)
    partial = Schema(person="dose", columns=(Column(name="age"), Column(name="dose")))
    (folder / "partial.toml").write_text(partial.to_toml())
    with pytest.raises(InputError, match="only a site can decide"):
        without_schema(folder, person="patient").run(offer(schema=folder / "partial.toml"))
    report = without_schema(folder, person="patient").run(offer())["report"]
    assert "person" in report["privacy"]["unit"]
    assert report["cohort"][0]["size"]["value"] == pytest.approx(sum(ROWS) / 2, abs=120)


def test_a_whole_schema_is_taken_only_from_the_site_itself(folder):
    described = offer(schema=folder / "schema.toml")
    with pytest.raises(InputError, match="The site has no schema"):
        without_schema(folder).run(described)
    result = without_schema(folder, schema=folder / "schema.toml").run(described)
    assert Schema.model_validate(result["schema"]) == SCHEMA
    (site, *_) = result["report"]["privacy"]["clients"]
    assert "schema" not in [release["what"] for release in site["releases"]]


def test_a_first_row_of_data_is_never_sent_as_names(folder):
    patients(300).to_csv(folder / "north.csv", index=False, header=False)
    with pytest.raises(InputError, match="looks like data"):
        without_schema(folder)


def with_a_false_draft(folder, described, *columns, **head):
    """South's answer if north's draft has these in place of its own."""
    line = without_schema(folder, person=head.get("person"))
    answers = line.broadcast(Message.of(described), SITES)
    accepted = {site: reply.content() for site, reply in answers.items()}
    false = accepted["north"].draft.replacing(*columns).model_copy(update=head)
    accepted["north"] = accepted["north"].model_copy(update={"draft": false})
    return line.participants["south"].answer(Message.of(Prepare(acceptances=accepted))).content()


@pytest.mark.parametrize(
    "false",
    [
        Column(name="ward", type="number", min=0, max=3, integer=True),
        Column(name="age", type="number", cuts=(50,)),
    ],
    ids=["a group", "an input"],
)
def test_a_false_draft_leaves_nothing_to_be_read_from_exact_rows(folder, false):
    described = offer(encrypt=None, sensitive="ward", bins={"ward": [1]})
    answer = with_a_false_draft(folder, described, false)
    assert f"leave {false.name!r} open" in answer.reason and answer.by_choice


def test_a_false_draft_opens_no_column_that_the_policy_keeps(folder):
    set_policy(folder, "south", columns=["age", "ward", "sex", "outcome"])
    partial = Schema(columns=(Column(name="age"), Column(name="dose", type="ignore")))
    (folder / "partial.toml").write_text(partial.to_toml())
    described = offer(encrypt=None, schema=folder / "partial.toml")
    answer = with_a_false_draft(folder, described, SCHEMA.column("dose"))
    assert "does not list 'dose'" in answer.reason


def test_a_false_draft_cannot_ask_whether_a_person_is_there(folder):
    for site in SITES:
        change(folder, site, lambda rows: rows.assign(patient=np.arange(len(rows)) // 2 + 5000))
    asking = Column(name="patient", type="category", categories=("a",), missing=("5007",))
    answer = with_a_false_draft(folder, offer(encrypt=None), asking, person="PATIENT")
    assert isinstance(answer, Readiness)


def test_markers_cannot_make_a_column_look_like_one_of_people(folder):
    def with_codes(rows):  # 21 rare ones, so that it would show whether every one of them is there
        places = np.arange(len(rows))
        return rows.assign(code_id=np.where(places < 22, 7000 + places % 21, 9999))

    for site in SITES:
        change(folder, site, with_codes)
    stated = Column(name="age"), Column(name="code_id", missing=("9999",))
    (folder / "partial.toml").write_text(Schema(columns=stated).to_toml())
    agreed = without_schema(folder).run(offer(schema=folder / "partial.toml"))["schema"]
    (folder / "schema.toml").write_text(Schema.model_validate(agreed).to_toml())
    north = without_schema(folder, "run").participants["north"]
    assert isinstance(north.answer(Message.of(offer_in(folder, PRIVATE))).content(), Acceptance)


def test_later_runs_do_not_tell_whether_anybody_has_the_coordinators_classes(folder):
    stated = Column(name="age"), Column(name="outcome", categories=("Zellweger", "Zwingli"))
    (folder / "partial.toml").write_text(Schema(columns=stated).to_toml())
    agreed = without_schema(folder).run(offer(schema=folder / "partial.toml"))["schema"]
    (folder / "schema.toml").write_text(Schema.model_validate(agreed).to_toml())
    training, line = offer_in(folder, PRIVATE), without_schema(folder, "run")
    Record(offer=training, result=line.run(training)).write(folder / "hub")
    assert any("400 of 400 rows" in event.text for event in line.told["south"])
    patients(200, 7).to_csv(new := folder / "new.csv", index=False)
    validation = offer_of({"job": "validate", "dp_epsilon": 2}, SITES, (), folder / "hub")
    without_schema(folder, "checked", data=new).run(validation)
    adapting = offer_in(folder, {"method": "adapt", "dp_epsilon": 2, "unlabelled_site": "west"})
    with pytest.raises(InputError, match="own --schema"):
        without_schema(folder, "adapted").run(adapting)
    with pytest.raises(InputError, match="No row of"):  # before the coordinator hears of the site
        settings_at(folder, "north", "other")
    # A changed file is refused whether or not the change is to a row of those classes.
    again = Message.of(offer_of({"job": "validate", "dp_epsilon": 2}, SITES, (), folder / "hub"))
    north = without_schema(folder, "again").participants["north"]
    assert isinstance(north.answer(again).content(), Acceptance)
    change(folder, "north", lambda rows: pd.concat([rows, patients(1, 9)]))
    (line := without_schema(folder, "again")).participants["north"].answer(again)
    assert "has changed since" in line.failure_at("north")


@pytest.mark.parametrize("column", ["patient", "year"])
@pytest.mark.parametrize("is_there", [True, False])
def test_others_markers_cannot_ask_later_whether_a_person_is_there(folder, column, is_there):
    def with_one_more(rows):
        rows = rows.assign(patient=rows.index + 5000, year=2020 + (rows.index == 7))
        return rows if is_there else rows.drop(index=7)

    def north(**own):
        line = Attempt({"north": settings_at(folder, "north", test=None, **choice | own)})
        return line.participants["north"].answer(Message.of(training)).content()

    change(folder, "north", with_one_more)
    asking = Column(name=column, type="ignore", missing=("5007", "2020"))
    cost = PrivateDraft(unit=ROW, noise_multiplier=9, threshold_delta=1e-9, id="a", epsilon=1)
    agreed = {"columns": (*SCHEMA.columns, asking), "public": None, "private_draft": cost}
    for path in folder / "schema.toml", folder / "north-notes/.schema.toml":
        path.parent.mkdir(exist_ok=True)
        path.write_text(SCHEMA.model_copy(update=agreed).to_toml())
    choice = {"person": "patient"} if column == "patient" else {"test_after": "year=2020"}
    training = offer_in(folder, PRIVATE | {"test_after": choice.get("test_after")})
    assert f"missing markers for {column!r}" in north(schema=None).reason
    if is_there == (column == "patient"):  # with its own copy, before the coordinator hears of it
        with pytest.raises(InputError, match=r"names no person|holds no number"):
            north()
    else:
        assert isinstance(north(), Acceptance)
