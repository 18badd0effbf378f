"""Time and peak memory of a whole default `train`, and of `predict`, as a table grows.

    python benchmarks/table_scaling.py [--rows 100000 1000000] [--dp-epsilon 8]

Each command runs in a process of its own, on the CPU. Options that this script does not know go to
`train`. It exits with 1 if time or memory outgrows the rows, or if memory passes the limit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

MOST_BYTES = 2 * 10**9
SLACK = 1.2  # for a clock's noise, on top of growth in proportion
_ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def customers(first: int, rows: int, generator: np.random.Generator) -> pd.DataFrame:
    """20 columns as a bank exports them: an identifier, amounts with gaps, and categories."""
    amounts = {f"amount_{n}": generator.lognormal(n, 1, rows).round(2) for n in range(4, 10)}
    counts = {f"count_{n}": generator.poisson(n, rows) for n in (1, 3, 10, 40)}
    kinds = {
        f"kind_{size}": np.char.add("type ", generator.integers(size, size=rows).astype(str))
        for size in (2, 4, 8, 12, 20, 50)
    }
    age, sex = generator.integers(18, 90, rows), generator.choice(["Female", "Male"], rows)
    score = np.log(amounts["amount_4"]) - 4 + (age - 54) / 20 + (kinds["kind_2"] == "type 0") - 0.5
    frame = pd.DataFrame({"customer_id": first + np.arange(rows), **amounts, **counts, **kinds})
    frame.loc[generator.random(rows) < 0.05, "amount_5"] = np.nan
    repaid = np.where(score + generator.logistic(size=rows) > 0, "yes", "no")
    return frame.assign(age=age, sex=sex, repaid=repaid)


def write_table(path: Path, rows: int) -> None:
    """In pieces, because a child's peak memory starts from that of its parent."""
    generator = np.random.default_rng(0)
    for first in range(0, rows, _ROWS_AT_ONCE):
        piece = customers(first, min(_ROWS_AT_ONCE, rows - first), generator)
        piece.to_csv(path, mode="a", header=first == 0, index=False)


def measure(words: list[str]) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "secure_dbfed", *words, "--device", "cpu"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{words[0]} failed:\n{log.read()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def costs_at(rows: int, options: list[str]) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        table, run, out = (str(Path(folder, name)) for name in ("rows.csv", "run", "out.csv"))
        write_table(Path(table), rows)
        roles = ["--target", "repaid", "--sensitive", "sex"]
        return {
            "train": measure(["train", "--data", table, *roles, "--out", run, *options]),
            "predict": measure(["predict", run, "--data", table, "--out", out]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    arguments, options = parser.parse_known_args()
    few, many = sorted(arguments.rows)

    small, large = costs_at(few, options), costs_at(many, options)
    print("| Command | Rows | Seconds | CPU seconds | Peak GB |\n|---|---|---|---|---|")
    for name in small:
        for rows, cost in (few, small[name]), (many, large[name]):
            times = f"{cost.seconds:.1f} | {cost.cpu_seconds:.1f}"
            print(f"| {name} | {rows:,} | {times} | {cost.peak_bytes / 1e9:.2f} |")
    for name, cost in large.items():
        growth = cost.seconds / small[name].seconds, cost.peak_bytes / small[name].peak_bytes
        if max(growth) > SLACK * many / few:
            sys.exit(f"The time or the memory of {name} grew faster than the rows.")
        if cost.peak_bytes > MOST_BYTES:
            sys.exit(f"The peak memory of {name} is above {MOST_BYTES / 1e9:g} GB.")


if __name__ == "__main__":
    main()
