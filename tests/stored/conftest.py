import tarfile
from pathlib import Path

import pytest

# Where the archives' settings say that their data lies.
WRITTEN_IN = b"/tmp/stored"


@pytest.fixture
def stored(tmp_path):
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                content = archive.extractfile(member).read()
                if member.name.endswith((".json", ".toml")):
                    content = content.replace(WRITTEN_IN, tmp_path.as_posix().encode())
                (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / member.name).write_bytes(content)
    return tmp_path
