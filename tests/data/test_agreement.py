"""Files that disagree are told so before training, whether a site's or the test rows."""

import numpy as np
import pytest

from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code
from tests.data.tables import PUBLIC, dataset
from tests.samples import patients

FIRST, SECOND = patients(200), patients(200, seed=1)


@pytest.fixture(params=["site", "test"])
def both(request):
    def prepare(second, first=FIRST, **options):
        if request.param == "site":
            return dataset(first, second, **options)
        return dataset(first, test=second, **options)

    return prepare


def test_order_and_letter_case_are_no_disagreement(both):
    other = SECOND.assign(sex=SECOND.sex.str.lower()).rename(columns=str.upper).iloc[:, ::-1]
    data = both(other)
    assert data.notices.private == data.notices.warnings == []
    assert data.test.fingerprint() == both(SECOND).test.fingerprint()


def test_a_renamed_column(both):
    with pytest.raises(InputError, match=r"columns disagree.*lacks"):
        both(SECOND.rename(columns={"dose": "dosage"}))


@pytest.mark.parametrize("spelling", [{"Male": "M", "Female": "F"}, {"yes": "y"}])
def test_labels_spelled_another_way(both, spelling):
    with pytest.raises(InputError, match="disagree on how to spell"):
        both(SECOND.replace(spelling))
    with pytest.raises(InputError, match=r"row .* is none of"):
        both(SECOND.replace(spelling), schema=PUBLIC)


def test_a_pooled_group_does_not_swallow_another_spelling(both):
    first = FIRST.assign(sex=["X", *FIRST.sex[1:]])
    with pytest.raises(InputError, match="disagree on how to spell 'sex'"):
        both(SECOND.replace({"Male": "M", "Female": "F"}), first)


def test_a_small_group_spelled_another_way(both):
    first, second = (
        frame.assign(sex=[name] * 12 + list(frame.sex[12:]))
        for frame, name in ((FIRST.assign(), "Diverse"), (SECOND, "Other"))
    )
    first.loc[199, "sex"] = "rare"
    assert any("'diverse' where" in note for note in both(second, first).notices.private)


def test_an_input_spelled_another_way(both):
    notes = both(SECOND.replace({"east": "E"})).notices.private
    assert "disagree on how to spell 'ward'" in notes[0]


@pytest.mark.parametrize("schema", [None, PUBLIC], ids=["drafted", "public"])
def test_another_unit(both, schema):
    notices = both(SECOND.assign(dose=np.round(SECOND.dose / 100, 4)), schema=schema).notices
    assert "unit of 'dose'" in notices.private[0]
    assert notices.warnings == []


def test_each_site_may_serve_one_group():
    data = dataset(FIRST.assign(sex="Female"), SECOND.assign(sex="Male"))
    assert data.groups == ["Female", "Male"]


def test_testing_on_a_training_file_is_reported(tmp_path):
    FIRST.to_csv(path := tmp_path / "t.csv", index=False)
    assert dataset(path, test=path).notices.warnings[0].code == Code.TESTED_ON_TRAINING_ROWS
