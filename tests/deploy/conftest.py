from contextlib import closing

import pytest

from tests.deploy.parties import write_sites


@pytest.fixture
def sites(tmp_path):
    return write_sites(tmp_path)


@pytest.fixture
def deployment(sites):
    pytest.importorskip("nvflare")
    from tests.deploy.processes import Deployment

    with closing(Deployment(sites)) as started:
        yield started
