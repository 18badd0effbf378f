"""Change one byte of a small Stata, SPSS, SAS, Parquet or Excel file at a time, and read it.

    python benchmarks/damaged_files.py [--changes 2000] [--only sav]

It exits with 1 at any error that is not a refusal naming the file, or if rows are lost in silence.
A changed byte inside a value gives another value, which no reader can notice.
"""

import argparse
import gzip
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from pathlib import Path

import pandas as pd
import pyreadstat

from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.errors import InputError

ROWS = pd.DataFrame(
    {
        "age": [20.0 + 7 * n % 60 for n in range(30)],
        "dose": [n / 7 if n % 9 else None for n in range(30)],
        "ward": ["east", "north wing", "west"] * 10,
        "seen": [date(2024, 1, 1 + n) for n in range(30)],
        "sex": [1, 2] * 15,
    }
)
LABELS = {"variable_value_labels": {"sex": {1: "Male", 2: "Female"}}}
STORED = Path(__file__).parents[1] / "tests/data/files"
OUTCOMES = "same rows", "refused", "reader crashed", "rows lost", "rows gained", "other error"


def stored(path: Path) -> None:
    """A SAS data set and its catalog."""
    for ending in ".sas7bdat", ".sas7bcat":
        packed = (STORED / f"visits{ending}.gz").read_bytes()
        path.with_suffix(ending).write_bytes(gzip.decompress(packed))


WRITERS: dict[str, Callable[[Path], None]] = {
    "plain.sav": partial(pyreadstat.write_sav, ROWS, **LABELS),
    "compressed.sav": partial(pyreadstat.write_sav, ROWS, row_compress=True, **LABELS),
    "compressed.zsav": partial(pyreadstat.write_sav, ROWS, compress=True, **LABELS),
    "portable.por": partial(pyreadstat.write_por, ROWS),
    "stata-12.dta": partial(pyreadstat.write_dta, ROWS, version=12, **LABELS),
    "stata-15.dta": partial(pyreadstat.write_dta, ROWS, **LABELS),
    "version-5.xpt": partial(pyreadstat.write_xport, ROWS, file_format_version=5),
    "version-8.xpt": partial(pyreadstat.write_xport, ROWS),
    "data.sas7bdat": stored,
    "labels.sas7bcat": stored,
    "table.parquet": ROWS.to_parquet,
    "book.xlsx": partial(ROWS.to_excel, index=False),
}


def changes(whole: bytes, count: int) -> Iterator[bytes]:
    """SAS pads its files with long runs of zeros, which would take up most of the changes."""
    generator = random.Random(0)
    places = [n for n in range(len(whole)) if any(whole[max(0, n - 8) : n + 8])]
    for place in generator.choices(places, k=count):
        byte = (whole[place] + generator.randrange(1, 256)) % 256
        yield whole[:place] + bytes([byte]) + whole[place + 1 :]


def outcomes(folder: Path, name: str, count: int) -> Counter[str]:
    WRITERS[name](path := folder / name)
    table = path.with_suffix(".sas7bdat") if path.suffix == ".sas7bcat" else path
    rows, found = len(read_table(table, ReadOptions())), Counter[str]()
    for changed in changes(path.read_bytes(), count):
        path.write_bytes(changed)
        try:
            more = len(read_table(table, ReadOptions())) - rows
            found["rows gained" if more > 0 else "rows lost" if more else "same rows"] += 1
        except InputError as error:
            kind = "reader crashed" if "crashed" in str(error) else "refused"
            found[kind if path.stem in str(error) else "other error"] += 1
        except Exception as error:
            print(f"{name}: {error!r}", file=sys.stderr)
            found["other error"] += 1
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--changes", type=int, default=2000)
    parser.add_argument("--only", default="", help="a part of the files' names")
    arguments = parser.parse_args()
    print(f"| File | {' | '.join(map(str.capitalize, OUTCOMES))} |")
    print("|---" * (len(OUTCOMES) + 1) + "|")
    faults = 0
    for name in (name for name in WRITERS if arguments.only in name):
        with tempfile.TemporaryDirectory() as folder:
            found = outcomes(Path(folder), name, arguments.changes)
        print(f"| `{name}` | {' | '.join(f'{found[one]:,}' for one in OUTCOMES)} |", flush=True)
        faults += found["rows lost"] + found["other error"]
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
