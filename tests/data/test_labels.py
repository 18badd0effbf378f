"""Which values are classes, and which class is the positive label."""

import pytest

from secure_dbfed import InputError, TrainConfig
from secure_dbfed.data.positive import evident_positive
from secure_dbfed.runs.sources import Supplied, load_dataset
from tests.cli.calling import document
from tests.samples import COLUMNS, patients


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (["0", "1"], "1"),
        (["-1", "1.0"], "1.0"),
        (["No", "Yes"], "Yes"),
        (["ja", "nein"], "ja"),
        (["fraud", "not fraud"], "fraud"),
        (["Default", "Non-default"], "Default"),
        (["<=50K", ">50K"], ">50K"),
        (["died", "survived"], None),
        (["1", "2"], None),
        (["bad", "good"], None),
        (["0", "1", "2"], None),
    ],
)
def test_only_some_names_make_the_positive_label_evident(classes, positive):
    place = evident_positive(classes)
    assert (None if place is None else classes[place]) == positive


@pytest.mark.parametrize("private", [[], ["--dp-epsilon", 8]])
def test_a_draft_records_the_positive_label_and_never_a_guess(tmp_path, private):
    def recorded(rows, *options):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        columns = "--target", "outcome", "--sensitive", "sex"
        return document("schema", tmp_path / "rows.csv", *columns, *private, *options).get(
            "positive_label"
        )

    died = patients().replace({"yes": "died", "no": "survived"})
    assert (recorded(patients()), recorded(died)) == ("yes", None)
    assert recorded(died, "--positive-label", "DIED") == "died"


def with_labels(*labels, rows=400):
    frame = patients(rows)
    frame.loc[: len(labels) - 1, "outcome"] = labels
    return load_dataset(TrainConfig(**COLUMNS), Supplied(frame))[1]


def test_a_mistyped_label_makes_no_class_and_its_row_is_left_out():
    dataset = with_labels("yse", "n0", "n0")
    assert (dataset.classes, dataset.rows_left_out) == (["no", "yes"], 3)
    assert "'yse'" in str(dataset.notices.private) and "yse" not in dataset.schema.to_toml()


def test_a_slip_that_recurs_is_named():
    with pytest.raises(InputError, match=r"'yse'.* looks like 'yes'"):
        with_labels(*["yse"] * 6, rows=1000)


def test_real_rare_classes_stay():
    assert with_labels(*["unclear"] * 6, rows=1000).classes == ["no", "unclear", "yes"]
    assert with_labels(*"abcdefghijkl").classes == ["no", "yes", "(other)"]
