"""The wall time of `sweep --jobs 2` over that of one job, on Adult at ε = 8 and two idle cores.

python benchmarks/sweep_jobs.py [--seeds 6]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def seconds(jobs, seeds):
    """With the threads that a user gets by default."""
    options = f"sweep --dp-epsilon 8 --seeds {seeds} --jobs {jobs} --device cpu".split()
    usual = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "secure_dbfed", *options]
        subprocess.run(command, cwd=folder, env=usual, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6, help="for each of two methods")
    seeds = parser.parse_args().seeds
    one, two = seconds(1, seeds), seconds(2, seeds)
    print(f"{2 * seeds} trainings: {two:.0f} s in two jobs, {one:.0f} s in one: {two / one:.2f}")
