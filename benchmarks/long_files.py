"""The peak memory of `predict` on a long file, over that on a short one.

    python benchmarks/long_files.py [--rows 100000 10000000] [--format csv|parquet]

The table is narrow, and hard to stream: its identifiers and amounts hardly ever repeat.
It exits with 1 if the ratio is above 1.3.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from table_scaling import measure

MOST = 1.3
_ROWS_AT_ONCE = 100_000


def loans(first: int, rows: int) -> pa.Table:
    generator = np.random.default_rng(first)
    amount, age = generator.lognormal(8, 1, rows).round(4), generator.integers(18, 90, rows)
    score = np.log(amount) - 8 + (age - 54) / 20 + generator.logistic(size=rows)
    names = np.char.add("L", np.arange(first, first + rows).astype(str))
    sex, repaid = generator.choice(["F", "M"], rows), np.where(score > 0, "yes", "no")
    return pa.table({"loan": names, "amount": amount, "age": age, "sex": sex, "repaid": repaid})


def write_table(path: Path, rows: int) -> None:
    """In pieces, because a child's peak memory starts from that of its parent."""
    kind = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with kind(path, loans(0, 1).schema) as writer:
        for first in range(0, rows, _ROWS_AT_ONCE):
            writer.write_table(loans(first, min(_ROWS_AT_ONCE, rows - first)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 10_000_000])
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    options, peaks = parser.parse_args(), []
    print("| Rows | CPU seconds | Peak GB | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        table, run = Path(folder, f"rows.{options.format}"), f"{folder}/run"
        write_table(table, 5000)
        roles = ["--target", "repaid", "--sensitive", "sex", "--drop", "loan"]
        measure(["train", "--data", str(table), *roles, "--out", run])
        for rows in sorted(options.rows):
            write_table(table, rows)
            output = ["--keep", "loan", "--scores", "--out", f"{folder}/{rows}.out"]
            cost = measure(["predict", run, "--data", str(table), *output])
            peaks.append(cost.peak_bytes / 1e9)
            ratio = peaks[-1] / peaks[0]
            print(f"| {rows:,} | {cost.cpu_seconds:.1f} | {peaks[-1]:.3f} | {ratio:.2f} |")
    if ratio > MOST:
        sys.exit(f"The ratio is above {MOST}.")


if __name__ == "__main__":
    main()
