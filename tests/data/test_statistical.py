"""Stata, SPSS and SAS files read like the CSV file of their labels."""

import datetime
import gzip
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from secure_dbfed.data.numbers import read_numbers
from secure_dbfed.errors import InputError
from tests.data.tables import PUBLIC, draft, encoded, read, texts, write
from tests.samples import patients

FRAME = patients(80)
FRAME.loc[[3, 70], "dose"] = np.nan
LABELS = {"sex": {1: "Male", 2: "Female"}, "outcome": {0: "yes", 1: "no"}}
CODED = FRAME.assign(
    **{n: FRAME[n].map({text: code for code, text in own.items()}) for n, own in LABELS.items()}
)
CATEGORICAL = FRAME.astype(dict.fromkeys(["ward", "sex", "outcome"], "category"))


def labelled(writer, **options):
    return partial(writer, CODED, variable_value_labels=LABELS, **options)


def stata(frame, version):
    return partial(frame.to_stata, write_index=False, version=version)


SAVED = {
    "labelled.dta": labelled(pyreadstat.write_dta),
    "stata 8.dta": labelled(pyreadstat.write_dta, version=8),
    **{f"pandas {v}.DTA": stata(CATEGORICAL, v) for v in (114, 117, 118, 119)},
    "big-endian.dta": partial(stata(CATEGORICAL, 118), byteorder=">"),
    "long strings.dta": partial(stata(FRAME, 118), convert_strl=["ward"]),
    "single precision.dta": stata(FRAME.astype({"dose": "float32"}), 118),
    "tagged missing.dta": partial(
        pyreadstat.write_dta,
        FRAME.assign(dose=FRAME.dose.astype(object).fillna("a")),
        missing_user_values={"dose": ["a"]},
        variable_value_labels={"dose": {"a": "Refused"}},
    ),
    "labelled.sav": labelled(pyreadstat.write_sav),
    "row-compressed.sav": labelled(pyreadstat.write_sav, row_compress=True),
    "compressed.zsav": labelled(pyreadstat.write_sav, compress=True),
    "declared missing.sav": partial(
        pyreadstat.write_sav,
        FRAME.fillna({"dose": 99}),
        missing_ranges={"dose": [99]},
        variable_value_labels={"dose": {99: "Refused"}},
    ),
    "labelled text.sav": partial(
        pyreadstat.write_sav,
        FRAME.assign(sex=FRAME.sex.str[0]),
        variable_value_labels={"sex": {"F": "Female", "M": "Male"}},
    ),
    "portable.por": partial(pyreadstat.write_por, FRAME),
    **{
        f"Zürich {v}.xpt": partial(pyreadstat.write_xport, FRAME, file_format_version=v)
        for v in (5, 8)
    },
}


@pytest.mark.parametrize("schema", [None, PUBLIC], ids=["drafted", "public"])
@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_read_like_the_clean_table(tmp_path, name, schema):
    SAVED[name](tmp_path / name)
    assert encoded(tmp_path / name, schema) == encoded(FRAME, schema)
    assert not read(tmp_path / name).notes


@pytest.mark.parametrize("name", ["labelled.dta", "labelled.sav", "portable.por", "Zürich 8.xpt"])
@pytest.mark.parametrize("lost", [101, 1001])
def test_a_file_that_lost_its_end_is_refused(tmp_path, name, lost):
    SAVED[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(InputError, match="is damaged"):
        read(path)


def test_an_old_stata_file_that_lost_its_labels_says_so(tmp_path):
    SAVED["pandas 114.DTA"](path := tmp_path / "t.dta")
    path.write_bytes(path.read_bytes()[:-20])
    assert "lacks the value labels that it names for 'outcome'" in read(path).notes[0]


@pytest.mark.parametrize("ending", [".dta", ".sav", ".por", ".sas7bdat", ".xpt"])
@pytest.mark.parametrize("text", ["", FRAME.to_csv()], ids=["empty", "csv"])
def test_another_file_under_such_a_name_is_refused(tmp_path, ending, text):
    with pytest.raises(InputError, match=f"is no {ending} file"):
        read(write(tmp_path / f"t{ending}", text))


@pytest.mark.parametrize("catalog", ["visits.sas7bcat", "formats.sas7bcat"])
def test_sas_labels_come_from_the_catalog_beside_the_file(tmp_path, catalog):
    """The two files are made up, and were written by ReadStat, since pyreadstat writes neither."""

    def unpack(name, to):
        packed = Path(__file__).parent / "files" / f"{name}.gz"
        (tmp_path / to).write_bytes(gzip.decompress(packed.read_bytes()))
        return tmp_path / to

    table = read(path := unpack("visits.sas7bdat", "visits.sas7bdat"), decimal=",")
    assert texts(table, "sex") == ["1", "2", "1"]
    assert "no value labels were found for the formats of 'sex'," in table.notes[0]
    np.testing.assert_array_equal(read_numbers(table, "dose", {""}), [1.234, np.nan, 2.5])
    unpack("visits.sas7bcat", catalog)
    assert texts(read(path), "sex") == ["Female", "Male", "Female"]
    assert not read(path).notes


def test_a_label_on_one_amount_is_never_read_as_that_amount(tmp_path):
    frame = FRAME.assign(age=[999, *FRAME.age[1:]])
    pyreadstat.write_sav(
        frame, path := tmp_path / "t.sav", variable_value_labels={"age": {999: "Refused"}}
    )
    with pytest.raises(InputError, match="'Refused' is not a number"):
        draft(path)
    schema, notices = draft(path, missing=["Refused"])
    assert schema.column("age").max <= 90
    assert "only some values of 'age'" in notices.private[0]
    assert not notices.warnings


@pytest.mark.parametrize("ending", ["dta", "sav", "xport"])
def test_dates_are_not_taken_for_amounts(tmp_path, ending):
    days = [datetime.date(2024, 1, 1 + n % 4) for n in range(len(FRAME) - 1)]
    getattr(pyreadstat, f"write_{ending}")(
        FRAME.assign(seen=[None, *days]), tmp_path / f"t.{ending}"
    )
    assert draft(tmp_path / f"t.{ending}")[0].column("seen").type == "date"


def test_text_in_another_encoding_is_read_once_that_is_named(tmp_path):
    pyreadstat.write_xport(pd.DataFrame({"town": ["Z_rich"], "n": [1]}), path := tmp_path / "t.xpt")
    path.write_bytes(path.read_bytes().replace(b"Z_rich", b"Z\xfcrich"))
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert texts(read(path, encoding="latin_1"), "town") == ["Zürich"]
