from pathlib import Path

import pytest

from tests.stored.archives import unpack


@pytest.fixture
def stored(tmp_path):
    for path in Path(__file__).parent.glob("*.tar.xz"):
        unpack(path, tmp_path)
    return tmp_path
