"""What it costs `train` to refuse small files that expand to gigabytes.

    python benchmarks/expanding_files.py

Each command runs in a process of its own, with its memory capped. It exits with 1 unless every file
is refused in time, with a message that names the limit. It needs Linux.
"""

import gzip
import io
import os
import re
import resource
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

MOST_SECONDS, MOST_BYTES = 5, 4 * 10**9


def packed_text(piece: bytes, path: Path) -> None:
    """Packed pieces may follow each other, so each is packed once."""
    path.write_bytes(gzip.compress(b"dose,sex,outcome\n") + gzip.compress(piece * 10**6) * 200)


def many_rows(path: Path) -> None:
    ones = pa.table(dict.fromkeys(["dose", "sex", "outcome"], pa.repeat(1, 10**6)))
    with pq.ParquetWriter(path, ones.schema) as writer:
        for _ in range(200):
            writer.write_table(ones)


def shared_text(path: Path) -> None:
    """100,000 rows that all hold one text of 100,000 characters."""
    note = pa.DictionaryArray.from_arrays(pa.repeat(0, 10**5), ["x" * 10**5])
    pq.write_table(pa.table({"note": note, "sex": note.indices, "outcome": note.indices}), path)


def workbook(last_row: Iterable[bytes], path: Path) -> None:
    book, plain = openpyxl.Workbook(), io.BytesIO()
    for row in ["dose", "sex", "outcome"], *([n, n % 2, n % 3] for n in range(200)):
        book.active.append(row)
    book.save(plain)
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as changed,
    ):
        for name in source.namelist():
            rows, end, rest = source.read(name).partition(b"</sheetData>")
            with changed.open(name, "w") as part:
                part.writelines([rows, *(last_row if end else ()), end, rest])


LONG_CELL = b'<row><c t="inlineStr"><is><t>', *repeat(b"x" * 10**6, 1000), b"</t></is></c></row>"
FILES = {
    "line.csv.gz": ("One line of 1 GB", partial(packed_text, b"1234,")),
    "rows.csv.gz": ("200 million rows", partial(packed_text, b"1,f,0\n")),
    "rows.parquet": ("200 million rows", many_rows),
    "text.parquet": ("10 GB of text", shared_text),
    "cell.xlsx": ("One cell of 1 GB", partial(workbook, LONG_CELL)),
    "far.xlsx": ("A row numbered 2 billion", partial(workbook, [b'<row r="2000000000"/>'])),
}


def refuse(path: Path) -> tuple[str | None, float, float]:
    """The limit that `train` names, its CPU seconds, and its peak memory in GB."""
    words = "--data", path, "--target", "outcome", "--sensitive", "sex", "--out", f"{path}.run"
    with subprocess.Popen(
        [sys.executable, "-m", "secure_dbfed", "train", *words, "--device", "cpu"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES)),
    ) as child:
        message = " ".join(child.stderr.read().split())
        _, status, usage = os.wait4(child.pid, 0)
    limit = re.search(r"limit is ([\d,]+ \w+)", message)
    named = limit[1] if limit and os.waitstatus_to_exitcode(status) == 2 else None
    return named, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    print("| File | It holds | MB | Limit named | CPU seconds | Peak GB |\n" + "|---" * 6 + "|")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for name, (content, write) in FILES.items():
            write(path := Path(folder, name))
            limit, seconds, peak = refuse(path)
            size = path.stat().st_size / 1e6
            print(f"| `{name}` | {content} | {size:.2f} | {limit} | {seconds:.1f} | {peak:.2f} |")
            passed &= bool(limit) and seconds <= MOST_SECONDS
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
