import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.dataset import (
    find_image_column,
    folder_table,
    image_dataset,
    images_to_predict,
    labelled_images,
)
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError
from tests.data.images.layouts import (
    contents,
    drawn_labels,
    own_table,
    picture,
    pixels,
    training_rows,
)


def read(source):
    return read_table(source, ReadOptions())


def load(*sources, test=None, schema=None, seed=0, **choices):
    choices = ColumnChoices(**{"target": "finding", "sensitive": ["sex"]} | choices)
    sites = {f"site-{i}": read(source) for i, source in enumerate(sources)}
    test = None if test is None else read(test)
    split = Split(2, None, seed)
    return image_dataset("own", sites, test, schema, choices, split, column="photo", size=8)


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def straddling(dataset):
    training = {image for rows in dataset.clients.values() for image in contents(rows)}
    return training & set(contents(dataset.test))


@pytest.fixture
def table(tmp_path):
    return own_table(tmp_path)


def test_each_image_keeps_its_label(table):
    dataset = load(table)
    assert (dataset.classes, dataset.groups) == (["clear", "lesion"], ["F", "M"])
    assert (training_rows(dataset), len(dataset.test), dataset.rows_left_out) == (34, 6, 0)
    for rows in (*dataset.clients.values(), dataset.test):
        assert (drawn_labels(rows) == rows.labels).all()


def test_other_columns_are_no_inputs_and_the_user_is_told(table):
    dataset = load(table, drop=["ward"])
    assert dataset.schema.inputs == []
    assert dataset.notices.warnings[0].text == "The model sees only the images, and not 'weight'."
    assert "the schema" in dataset.notices.not_covered[0]


def test_a_public_schema_needs_only_the_roles(table):
    finding = Column(name="finding", type="category", categories=("lesion", "clear"))
    sex = Column(name="sex", type="category", categories=("F", "M", "X"))
    schema = Schema(public=True, target="finding", sensitive=("sex",), columns=(finding, sex))
    dataset = load(table, schema=schema, target=None, sensitive=())
    assert (dataset.classes, dataset.groups) == (["lesion", "clear"], ["F", "M", "X"])
    assert dataset.notices.not_covered == []
    assert "photo" not in str(dataset.notices.warnings)


def test_bins_the_positive_label_and_a_partition_column_work_as_for_tables(table):
    dataset = load(
        table, sensitive=["weight"], bins={"weight": [70]}, positive_label="clear", partition="ward"
    )
    assert (dataset.groups, dataset.positive) == (["<=70", ">70"], 0)
    assert list(dataset.clients) == ["A", "B", "C"]


def test_the_store_does_not_depend_on_the_seed_or_the_target(table):
    rewrite(table, "3.png,lesion", "3.png,")
    datasets = load(table), load(table, seed=1), load(table, target="ward")
    assert len({dataset.test.inputs.store.key for dataset in datasets}) == 1
    assert len({dataset.fingerprint() for dataset in datasets}) == 3
    assert load(table).fingerprint() == datasets[0].fingerprint()
    assert [dataset.rows_left_out for dataset in datasets] == [4, 4, 0]


def test_each_sites_paths_start_at_its_own_table(tmp_path):
    north, south = own_table(tmp_path / "north"), own_table(tmp_path / "south", 20, seed=100)
    dataset = load(north, south)
    assert {name: len(rows) for name, rows in dataset.clients.items()} == {
        "site-0": 34,
        "site-1": 16,
    }
    assert (drawn_labels(dataset.test) == dataset.test.labels).all()


def test_windows_absolute_and_data_frame_paths(table, tmp_path, monkeypatch):
    expected, frame = load(table).fingerprint(), pd.read_csv(table)
    rewrite(table, "scans/", "scans\\")
    assert load(table).fingerprint() == expected
    rewrite(table, "scans\\", f"{tmp_path}/scans/")
    assert load(table).fingerprint() == expected
    monkeypatch.chdir(tmp_path)
    assert load(frame).fingerprint() == expected


def test_bad_images_are_skipped_counted_and_named_only_in_private(table, tmp_path):
    (tmp_path / "scans/4.png").unlink()
    (tmp_path / "scans/7.png").write_bytes(b"")
    rewrite(table, "scans/9.png", "")
    dataset = load(table)
    assert dataset.rows_left_out == 3 == 40 - training_rows(dataset) - len(dataset.test)
    shared, private = str(dataset.notices.warnings), " ".join(dataset.notices.private)
    assert "3 of 40 images" in private and "3 of 40" not in shared
    assert ".png" not in shared
    assert "'scans/4.png' (row 6) is missing" in private
    assert "'scans/7.png' (row 9) is not an image" in private
    for rows in (*dataset.clients.values(), dataset.test):
        assert (drawn_labels(rows) == rows.labels).all()


def test_a_table_without_its_images_shows_where_they_were_sought(table, tmp_path):
    shutil.rmtree(tmp_path / "scans")
    with pytest.raises(InputError, match="start at the table's folder") as error:
        load(table)
    assert f"{tmp_path / 'scans' / '0.png'}, is missing" in str(error.value)


def test_a_huge_image_stops_the_run_and_is_named(table, tmp_path):
    (tmp_path / "scans/4.png").write_bytes(b"P5 10000 10000 255\n")
    with pytest.raises(InputError, match=r"4\.png has more than the limit"):
        load(table)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Thirty images, each as a PNG and as a BMP."""
    folder = tmp_path_factory.mktemp("scans")
    return [picture(folder / f"{i}.{kind}", i) for i in range(30) for kind in ("png", "bmp")]


@given(copies=st.lists(st.integers(0, 59), min_size=30, max_size=30), seed=st.integers(0, 999))
def test_identical_images_never_straddle_the_split(scans, copies, seed):
    photos = [str(path) for path in scans + [scans[i] for i in copies]]
    findings, sexes = np.resize(list("aabb"), 90), np.resize(list("FFFMM"), 90)
    frame = pd.DataFrame({"photo": photos, "finding": findings, "sex": sexes})
    for sites in ([frame], [frame[0::2], frame[1::2]]):
        dataset = load(*sites, seed=seed)
        assert not straddling(dataset)
        assert training_rows(dataset) + len(dataset.test) == sum(map(len, sites))


def test_a_given_test_set_stays_whole_and_its_copies_leave_training(table, tmp_path):
    other = own_table(tmp_path / "other", 20, seed=200)
    test = own_table(tmp_path / "test", 10, seed=100)
    with Image.open(tmp_path / "test/scans/100.png") as image:
        image.save(tmp_path / "other/scans/202.png", "BMP")
    dataset = load(table, other, test=test)
    assert (training_rows(dataset), len(dataset.test), dataset.rows_left_out) == (59, 10, 1)
    assert not straddling(dataset)
    assert "1 training images are identical to a test image" in " ".join(dataset.notices.private)
    assert f"'scans/202.png' (row 4) of {other}" in " ".join(dataset.notices.private)
    with pytest.raises(InputError, match="Every training image is also a test image"):
        load(table, test=table)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"target": None}, "--target"),
        ({"sensitive": []}, "--sensitive"),
        ({"target": "Photo"}, "names the images"),
        ({"target": "findng"}, "Did you mean 'finding'"),
        ({"target": "sex"}, "both the target and sensitive"),
    ],
)
def test_wrong_choices_are_explained(table, choices, message):
    with pytest.raises(InputError, match=message):
        load(table, **choices)


def test_finding_the_image_column():
    frame = pd.DataFrame({"note": ["see a.png", "b", "c"], "scan": ["a.JPG", None, "b.tiff"]})
    assert find_image_column(read(frame)) == "scan"
    assert find_image_column(read(frame), dropped=["Scan"]) is None
    assert find_image_column(read(frame.assign(scan=""))) is None
    with pytest.raises(InputError, match=r"'scan', 'mask'.*--image-column"):
        find_image_column(read(frame.assign(mask="m.png")))


def test_evaluating_uses_the_runs_classes(table, tmp_path):
    schema, notices = load(table).schema, Notices()
    other = own_table(tmp_path / "other", 4, seed=100)
    (tmp_path / "other/scans/100.png").unlink()
    rows = labelled_images(read(other), schema, notices, column="photo", size=8)
    assert rows.labels.tolist() == drawn_labels(rows).tolist() == [1, 0, 1]
    assert rows.groups.tolist() == [0, 1, 1]
    assert "1 of 4 images" in notices.private[0]


def test_predicting_a_folder_keeps_its_sorted_order(tmp_path):
    names = [" lead.png", "a/z.JPG", "b.png", "c.png"]
    for shade, name in zip((40, 90, 140, 190), names, strict=True):
        picture(tmp_path / name, 0, shade)
    for clutter in ("._b.png", ".thumbnails/b.png"):
        picture(tmp_path / clutter, 1)
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "b.png").write_text("no image")
    table = folder_table(tmp_path, "file")
    assert table["file"].texts.take(table["file"].codes).to_pylist() == names
    inputs, readable, notes = images_to_predict(table, column="file", size=8)
    assert readable.tolist() == [True, True, False, True]
    shades = pixels(inputs).mean((1, 2, 3)) * 255
    torch.testing.assert_close(shades, torch.tensor([40.0, 90, 190]), atol=4, rtol=0)
    assert "'b.png'" in notes[-1]


def test_predicting_one_image(tmp_path):
    table = folder_table(picture(tmp_path / "one.png", 0), "file")
    inputs, readable, notes = images_to_predict(table, column="file", size=8)
    assert (len(inputs), readable.tolist(), notes) == (1, [True], [])


def test_a_folder_without_images_is_explained(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        folder_table(tmp_path, "file")
    with pytest.raises(InputError, match="Cannot list"):
        folder_table(tmp_path / "absent", "file")
