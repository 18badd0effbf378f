"""What docs/architecture.md says of the private core is true."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
CORE = ROOT / "secure_dbfed/core"


def test_the_manual_lists_each_file_of_the_core_with_its_size():
    manual = (ROOT / "docs/architecture.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `(\w+\.py)` \| (\d+) \|", manual, re.MULTILINE))
    files = (path for path in CORE.glob("*.py") if path.name != "__init__.py")
    sizes = {path.name: len(path.read_text("utf-8").splitlines()) for path in files}
    assert listed.keys() == sizes.keys()
    assert not [name for name, lines in sizes.items() if abs(lines - int(listed[name])) > 20]


def test_nothing_outside_the_core_looks_behind_private_rows():
    sources = (
        p for name in ("secure_dbfed", "cli", "attacks") for p in (ROOT / name).rglob("*.py")
    )
    behind = re.compile(r"(?<!self)\._(examples|guard|cached)\b")
    assert not [p for p in sources if p.parent != CORE and behind.search(p.read_text("utf-8"))]
