"""With a public schema, a row's reading depends on no other row."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from secure_dbfed.data.schema import Column
from secure_dbfed.errors import InputError
from tests.data.tables import PUBLIC, dataset, encoded, read, write
from tests.samples import patients

WIDE = PUBLIC.replacing(Column(name="dose", type="number", min=0, max=5000))
_NUMBER = st.sampled_from(["7", "1.234", "1,234", "2,5", "2.5", "1.234,5", "9%", "", "?", "1e9"])
_WORD = st.sampled_from(["east", "south", "", "a;b", "a,b", '"x', 'x"', "ward", "1,5", "0.5"])
_ROW = st.tuples(_NUMBER, _NUMBER, _WORD, st.sampled_from(["Male", ""]), st.just("yes"))
_DOSES = st.sampled_from([["1.234", "2"], ["1,234", "2"], ["1,234", "2,5"], ["1.234", "2.5"]])


@settings(max_examples=150)
@given(st.sampled_from(",;\t"), st.booleans(), _DOSES, _ROW, st.integers(0, 6))
@example(",", False, ["1", "2"], tuple(WIDE.names), 3)
@example(",", True, ["1", "2"], ("7", "7", '"x', "Male", "yes"), 0)
def test_one_more_row_never_changes_how_others_are_read(
    tmp_path_factory, separator, header, doses, added, place
):
    folder = tmp_path_factory.mktemp("neighbours")
    wards = ["east", "west", '5"']
    rows = [(str(20 + n), doses[n % 2], wards[n % 3], "Female", "no") for n in range(6)]

    def reading(name, rows):
        cells = [WIDE.names] * header + rows
        lines = (separator.join(f'"{c}"' if separator in c else c for c in row) for row in cells)
        with suppress(InputError):
            return Counter(map(repr, encoded(write(folder / name, "\n".join(lines)), WIDE)))

    before = reading("a.csv", rows)
    after = reading("b.csv", [*rows[:place], added, *rows[place:]])
    if before is not None:
        assert before.total() == 6
    if before is not None and after is not None:
        assert not before - after


def test_two_fitting_separators_need_a_header(tmp_path):
    with pytest.raises(InputError, match="Add a header"):
        read(write(tmp_path / "t.csv", "1,5;2,5;a\n3,5;4,5;b\n"), columns=["x", "y", "z"])


def test_nothing_shared_depends_on_the_cells(tmp_path):
    clean = patients(100)
    odd = clean.assign(age=500, ward="secret").astype(object)
    odd.loc[:6, "outcome"] = odd.loc[10:29, "sex"] = None
    odd[""] = ["remark"] + [""] * 99
    odd.to_excel(tmp_path / "odd.xlsx", index=False)
    first, second = dataset(clean, schema=PUBLIC), dataset(tmp_path / "odd.xlsx", schema=PUBLIC)
    assert first.schema == second.schema
    assert second.notices.warnings == second.notices.not_covered == []
    for told in ("7 of 100 rows", "'secret'", "outside 0 to 100", "column 6"):
        assert told in " ".join(second.notices.private)


def test_a_public_schema_must_be_complete():
    with pytest.raises(InputError, match="declared public, but 'age' lack"):
        dataset(patients(100), schema=PUBLIC.replacing(Column(name="age", type="number", min=0)))
    with pytest.raises(InputError, match="declared public, but 'race' lack"):
        dataset(patients(100).assign(race="a"), schema=PUBLIC, sensitive=["race"])


def test_a_draft_is_reported_as_outside_epsilon():
    for schema in (None, PUBLIC.model_copy(update={"public": False})):
        assert "came from the data" in dataset(patients(100), schema=schema).notices.not_covered[0]
