from pathlib import Path

import pytest

from secure_dbfed.data.survey import Survey
from secure_dbfed.runs import sources
from tests.stored.archives import unpack


@pytest.fixture
def stored(tmp_path):
    for path in Path(__file__).parent.glob("*.tar.xz"):
        unpack(path, tmp_path)
    return tmp_path


@pytest.fixture
def released_split(monkeypatch):
    """New runs split and count their rows as the archived ones did."""
    split_of = sources.split_of

    def by_position(config, site=None, survey=None):
        return split_of(config, site, survey or Survey(by_position=True))

    monkeypatch.setattr(sources, "split_of", by_position)
