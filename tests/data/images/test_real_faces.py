import shutil

import numpy as np
import pytest

from secure_dbfed.data.images.celeba import read_celeba
from secure_dbfed.data.images.dataset import named_dataset
from secure_dbfed.data.images.fairface import read_fairface
from secure_dbfed.data.images.named import Request
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.data.reading import ReadOptions
from secure_dbfed.data.roles import read_roles
from tests.data.images.layouts import contents, training_rows

pytestmark = pytest.mark.slow


def load(name, root, **options):
    return named_dataset(name, root, ColumnChoices(), Split(5, None, 0), size=16, **options)


def request(root):
    return Request(root, False, frozenset(), ReadOptions())


@pytest.mark.parametrize(("all_races", "rows"), [(False, 22_013), (True, 23_705)])
def test_utkface(real_data, all_races, rows):
    dataset = load("utkface", real_data / "utkface", all_races=all_races)
    assert (training_rows(dataset) + len(dataset.test), dataset.rows_left_out) == (rows, 3)
    assert len(dataset.test) / rows == pytest.approx(0.2, abs=0.01)
    assert np.mean(dataset.test.labels == 3) == pytest.approx(0.30, abs=0.02)
    tested = set(contents(dataset.test))
    assert len(tested) < len(dataset.test)  # there are copies to keep together
    for client in dataset.clients.values():
        assert tested.isdisjoint(contents(client))


def test_fairface(real_data):
    dataset = load("fairface", real_data / "fairface")
    assert (training_rows(dataset) + dataset.rows_left_out, len(dataset.test)) == (5000, 2000)
    assert np.bincount(dataset.test.groups).tolist() == [391, 322, 242, 304, 246, 214, 281]


@pytest.mark.parametrize("damaged", ["val_excel_03-Sep.csv", "val_excel_9-Mar.csv"])
def test_fairface_labels_saved_by_excel(real_data, tmp_path, damaged):
    for part in ("train", "val"):
        (tmp_path / part).mkdir()
        labels = tmp_path / f"fairface_label_{part}.csv"
        shutil.copy(real_data / "fairface_excel_damaged" / damaged, labels)
    clean, restored = (read_fairface(request(root)) for root in (real_data / "fairface", tmp_path))
    roles = np.array(read_roles(restored.test.table, restored.schema))
    assert (roles == np.array(read_roles(clean.test.table, clean.schema))[:, :200]).all()


def test_celeba_lists(real_data, tmp_path):
    for path in (real_data / "celeba").glob("*.gz"):
        shutil.copy(path, tmp_path)
    (tmp_path / "img_align_celeba").mkdir()
    found = read_celeba(request(tmp_path))
    assert (len(found.training.table), len(found.test.table)) == (162_770, 19_962)
    assert len(found.schema.columns) == 41
    smiling, male = read_roles(found.test.table, found.schema)
    assert np.bincount(2 * male + smiling).tolist() == [5354, 6893, 4621, 3094]
