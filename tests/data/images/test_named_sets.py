import shutil

import numpy as np
import pytest

from secure_dbfed.data.images.dataset import PATH_COLUMN, named_dataset
from secure_dbfed.data.images.named import AGE_BINS
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code
from tests.data.images import layouts
from tests.data.images.layouts import contents, drawn_labels, picture, pixels, training_rows

FACE_SETS = ["celeba", "fairface", "utkface"]


def load(name, root, all_races=False, **choices):
    split = Split(2, None, 0)
    return named_dataset(name, root, ColumnChoices(**choices), split, size=8, all_races=all_races)


def everything(dataset):
    return [*dataset.clients.values(), dataset.test]


def rewrite(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.parametrize(
    ("name", "roles", "classes", "groups", "rows"),
    [
        ("celeba", ["Smiling", "Male"], ["not Smiling", "Smiling"], 2, (40, 16)),
        ("fairface", ["age", "race"], list(AGE_BINS), 7, (63, 18)),
        ("utkface", ["age", "race"], list(AGE_BINS), 4, (59, 13)),
    ],
)
def test_the_papers_task_is_the_default(tmp_path, name, roles, classes, groups, rows):
    dataset = load(name, getattr(layouts, name)(tmp_path))
    assert (dataset.schema.roles, dataset.classes, len(dataset.groups)) == (roles, classes, groups)
    assert (training_rows(dataset), len(dataset.test), dataset.rows_left_out) == (*rows, 0)
    assert dataset.schema.public
    assert dataset.schema.column(PATH_COLUMN).type == "ignore"
    assert dataset.notices.warnings == dataset.notices.not_covered == []
    for part in everything(dataset):
        assert (drawn_labels(part) == part.labels).all()


@pytest.mark.parametrize("name", FACE_SETS)
def test_the_folder_above_the_set_serves_too(tmp_path, name):
    root = getattr(layouts, name)(tmp_path / name)
    assert load(name, tmp_path).fingerprint() == load(name, root).fingerprint()


@pytest.mark.parametrize("name", FACE_SETS)
def test_a_missing_set_says_where_to_get_it_and_how_to_lay_it_out(tmp_path, name):
    for root in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=r"from https://.* ROOT holds .* --data ROOT"):
            load(name, root)


def test_an_unknown_set_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'utkface'"):
        load("utkfaces", None)


def test_utkface_attributes(tmp_path):
    root = layouts.utkface(tmp_path)
    five = load("utkface", root / "UTKFace", all_races=True)
    assert five.groups == ["White", "Black", "Asian", "Indian", "Others"]
    assert training_rows(five) + len(five.test) == 90

    other = load("utkface", root, target="gender", sensitive=["age"], bins={"age": [29]})
    assert (other.classes, other.groups) == (["Male", "Female"], ["<=29", ">29"])
    assert (other.test.groups == (drawn_labels(other.test) > 3)).all()
    assert other.schema.public
    assert other.test.inputs.store.key == load("utkface", root).test.inputs.store.key

    assert list(load("utkface", root, partition="gender").clients) == ["Female", "Male"]
    assert load("utkface", root, sensitive=["race", "gender"]).groups[1] == "White & Female"


def test_utkface_codes_mean_what_its_makers_say(tmp_path):
    for i in range(20):
        picture(tmp_path / f"25_{i % 2}_{1 + i % 2}_{i}.jpg", i, layouts.shade_of(i % 2))
    dataset = load("utkface", tmp_path, target="gender")
    rows = dataset.clients["client-0"]
    for code, label, group in zip(drawn_labels(rows), rows.labels, rows.groups, strict=True):
        expected = [("Male", "Black"), ("Female", "Asian")][code]
        assert (dataset.classes[label], dataset.groups[group]) == expected


def test_utkface_names_without_a_label_are_skipped_and_irregular_ones_kept(tmp_path):
    folder = layouts.utkface(tmp_path) / "UTKFace"
    unlabelled = ["39_1_20170101000000000.jpg.chip.jpg", "53__0_20170101.jpg", "5_3_0_2017.jpg"]
    irregular = ["24_0_1_20170101 .jpg.chip.jpg", "55_0_0_20170101jpg.chip.jpg"]
    for seed, name in enumerate(unlabelled + irregular, 1000):
        picture(folder / name, seed)
    dataset = load("utkface", tmp_path)
    assert (training_rows(dataset) + len(dataset.test), dataset.rows_left_out) == (74, 3)
    assert dataset.notices.private[0].startswith("3 of 95 ")
    assert all(name in dataset.notices.private[1] for name in unlabelled)


def test_utkface_copies_with_other_labels_stay_on_one_side(tmp_path):
    folder = layouts.utkface(tmp_path) / "UTKFace"
    for i, path in enumerate(sorted(folder.iterdir())):
        shutil.copy(path, folder / f"33_0_0_{i}.jpg.chip.jpg")
    dataset = load("utkface", tmp_path)
    for rows in dataset.clients.values():
        assert not set(contents(rows)) & set(contents(dataset.test))
    assert "72 rows repeat" in dataset.notices.private[0]


def test_fairface_images_may_stay_in_the_archives_folder(tmp_path):
    unpacked = layouts.fairface(tmp_path / "a", images="fairface-img-margin025-trainval")
    flat = layouts.fairface(tmp_path / "b")
    assert load("fairface", unpacked).fingerprint() == load("fairface", flat).fingerprint()


@pytest.mark.parametrize(
    ("child", "teenager"),
    [("9-Mar", "19-Oct"), ("03-Sep", "Oct-19"), ("Mar-09", "19. Oct"), ("3-Sept", "Oct 19")],
)
def test_fairface_ages_that_became_dates_give_the_clean_result(tmp_path, child, teenager):
    clean = load("fairface", layouts.fairface(tmp_path))
    rewrite(tmp_path / "fairface_label_val.csv", ",3-9,", f",{child},")
    rewrite(tmp_path / "fairface_label_val.csv", ",10-19,", f",{teenager},")
    restored = load("fairface", tmp_path)
    assert restored.fingerprint() == clean.fingerprint()
    assert "spreadsheet had turned 4 ages" in restored.notices.private[0]


@pytest.mark.parametrize("date", ["44264", "2021-03-09", "09. Mrz"])
def test_fairface_ages_beyond_repair_name_the_spreadsheet(tmp_path, date):
    rewrite(layouts.fairface(tmp_path) / "fairface_label_train.csv", ",3-9,", f",{date},")
    with pytest.raises(InputError, match=f"row 3, column 'age': '{date}'.*spreadsheet"):
        load("fairface", tmp_path)


def test_fairface_mistakes_are_explained(tmp_path):
    root = layouts.fairface(tmp_path)
    with pytest.raises(InputError, match="Leave --bins out"):
        load("fairface", root, bins={"age": [30]})
    rewrite(root / "fairface_label_val.csv", "race", "ethnicity")
    with pytest.raises(InputError, match=r"val\.csv lacks the column\(s\) 'race'"):
        load("fairface", root)
    shutil.rmtree(root / "val")
    with pytest.raises(InputError, match="lacks the folder val/"):
        load("fairface", root)


def test_an_official_test_image_is_never_trained_on(tmp_path):
    shutil.copy(layouts.fairface(tmp_path) / "val/1.jpg", tmp_path / "train/10.jpg")
    dataset = load("fairface", tmp_path)
    assert (training_rows(dataset), len(dataset.test), dataset.rows_left_out) == (62, 18, 1)


@pytest.mark.parametrize("layout", [{"nested": True}, {"zipped": True}])
def test_celeba_layouts_agree(tmp_path, layout):
    flat, other = layouts.celeba(tmp_path / "a"), layouts.celeba(tmp_path / "b", **layout)
    assert load("celeba", other).fingerprint() == load("celeba", flat).fingerprint()


def test_celeba_attributes(tmp_path):
    root = layouts.celeba(tmp_path)
    assert load("celeba", root).test.groups.tolist() == [0, 0, 0, 0, 1, 1, 1, 1] * 2
    other = load("celeba", root, target="5_o_clock_shadow", sensitive=["Eyeglasses", "male"])
    assert other.classes[other.positive] == "5_o_Clock_Shadow"
    assert other.test.labels.tolist() == [0, 1] * 8
    assert other.groups[other.test.groups[2]] == "Eyeglasses & not Male"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("list_attr_celeba.txt", "64\r\n", "", "does not start with a count"),
        ("list_attr_celeba.txt", "000002.jpg  1", "000002.jpg  0", "in row 4"),
        ("list_attr_celeba.txt", "000002.jpg  1", "000002.jpg", "in row 4"),
        ("list_eval_partition.txt", "000002.jpg 0", "000002.jpg 3", "in row 2"),
        ("list_eval_partition.txt", " 2\r", " 1\r", "no labelled image for testing"),
    ],
)
def test_damaged_celeba_lists_are_explained(tmp_path, file, old, new, message):
    rewrite(layouts.celeba(tmp_path) / file, old, new)
    with pytest.raises(InputError, match=f"{file} .*{message}"):
        load("celeba", tmp_path)


def test_a_cut_celeba_archive_is_explained(tmp_path):
    path = layouts.celeba(tmp_path, zipped=True) / "list_attr_celeba.txt.gz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"cannot be read.*Download it again"):
        load("celeba", tmp_path)


def test_celeba_lists_that_disagree_are_noticed(tmp_path):
    rewrite(layouts.celeba(tmp_path) / "list_eval_partition.txt", "000002.jpg 0\r\n", "")
    rewrite(tmp_path / "list_attr_celeba.txt", "64\r\n", "70\r\n")
    dataset = load("celeba", tmp_path)
    assert (training_rows(dataset), dataset.rows_left_out) == (39, 1)
    assert "announces 70 images but lists 64" in dataset.notices.private[0]
    assert "000002.jpg" in dataset.notices.private[-1]


def test_digits_have_a_visible_synthetic_group_that_says_nothing_of_the_label(tmp_path):
    dataset = load("digits", None)
    assert (dataset.classes, dataset.groups) == (list("0123456789"), ["black", "blue"])
    assert training_rows(dataset) + len(dataset.test) == 1797
    assert dataset.notices.warnings[0].code == Code.SYNTHETIC_GROUPS
    counts = np.zeros((10, 2))
    for rows in everything(dataset):
        np.add.at(counts, (rows.labels, rows.groups), 1)
        red, _, blue = pixels(rows.inputs).mean((2, 3)).T
        assert ((blue - red > 0.05).numpy() == rows.groups).all()
    np.testing.assert_allclose(counts[:, 1] / counts.sum(1), 0.3, atol=0.005)
    assert load("digits", None).fingerprint() == dataset.fingerprint()
    with pytest.raises(InputError, match="Leave --data out"):
        load("digits", tmp_path)
