import pytest

import secure_dbfed
from tests.samples import COLUMNS, patients


def test_a_new_file_may_have_its_own_missing_marker(tmp_path):
    run = secure_dbfed.train(COLUMNS | {"rounds": 3}, out=tmp_path, data=patients())
    blank, marked = patients(50).astype({"dose": object}), patients(50).astype({"dose": object})
    blank.loc[:9, "dose"], marked.loc[:9, "dose"] = None, "unknown"
    with pytest.raises(secure_dbfed.InputError, match="--missing"):
        run.predict(marked)
    assert run.predict(marked, missing=["unknown"]).tolist() == run.predict(blank).tolist()
    assert run.evaluate(marked, missing="unknown")["groups"] == run.evaluate(blank)["groups"]
