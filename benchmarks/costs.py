"""What encryption, many sites, separate processes and many groups cost, on Adult at ε = 8.

python benchmarks/costs.py [encryption sites shared processes groups] [--repeats N]

Each figure is the CPU time of a whole command and of all the processes that it starts, which
needs Linux. The commands take turns, and a ratio is that of their medians.
"""

import argparse
import compileall
import ctypes
import gzip
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from secure_dbfed.data import adult
from secure_dbfed.data.schema import Schema

CHECKOUT = Path(__file__).resolve().parent.parent
FIRST_RELEASE = "1b42d00"
SITES = "north", "south", "west"
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds(commands, folder, source=CHECKOUT):
    """Of commands that run side by side, with the package in `source`."""
    before, children = resource.getrusage(resource.RUSAGE_CHILDREN), []
    with (log := Path(folder) / "log").open("w") as printed:
        for words in commands:
            child = subprocess.Popen(
                [sys.executable, "-m", "secure_dbfed", *map(str, words)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(source)},
                stdout=printed,
                stderr=printed,
            )
            children.append(child)
    while None in (codes := [child.poll() for child in children]) and not any(codes):
        time.sleep(0.1)
    if any(codes):
        for child in children:
            child.kill()
        sys.exit(log.read_text())
    with suppress(ChildProcessError):
        while True:  # FLARE's jobs may outlive their parents, and then fall to this process
            os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def train(*options):
    with tempfile.TemporaryDirectory() as folder:
        return cpu_seconds([["train", "--dp-epsilon", 8, "--device", "cpu", *options]], folder)


def adult_lines():
    rows = gzip.decompress(adult.TRAIN.read_bytes()).decode().split("\n")
    return ",".join(Schema.read(adult.SCHEMA).names), [row for row in rows if row]


def equalised_odds(groups):
    """The groups are bands of age that hold equally many rows."""
    header, rows = adult_lines()
    ages = [int(row.partition(",")[0]) for row in rows]
    bands = np.argsort(np.argsort(ages, kind="stable")) * groups // len(rows)
    lines = (f"{row}, band {band}" for row, band in zip(rows, bands, strict=True))
    names = [f"band {band}" for band in range(groups)]
    column = f'\n[[columns]]\nname = "band"\ntype = "category"\ncategories = {names}\n'
    with tempfile.TemporaryDirectory() as folder:
        data, schema = Path(folder, "adult.csv"), Path(folder, "schema.toml")
        data.write_text("\n".join([f"{header},band", *lines]))
        schema.write_text(adult.SCHEMA.read_text().replace('["sex"]', '["band"]') + column)
        return train("--data", data, "--schema", schema, "--fair", "equalized-odds")


def across_processes(source):
    """A coordinator and three sites on loopback, with encryption. Making the kits is left out."""
    header, rows = adult_lines()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder, each = Path(name), [word for site in SITES for word in ("--site", site)]
        run = partial(cpu_seconds, folder=folder, source=source)
        (folder / "schema.toml").write_text(adult.SCHEMA.read_text())
        (folder / "policy.toml").write_text("max_epsilon = 8\nlifetime_epsilon = 20\n")
        config = 'schema = "schema.toml"\ndp_epsilon = 8\nencrypt = true\n'
        (folder / "config.toml").write_text(config)
        run([["provision", "--host", "127.0.0.1", "--port", port, *each]])
        run([["keygen", "--site", site] for site in SITES])
        run([["roster", *(f"{site}.public" for site in SITES), "--out", "roster.toml"]])
        parties = [["serve", "--kit", "kits/coordinator", "--config", "config.toml"]]
        for place, site in enumerate(SITES):
            (folder / f"{site}.csv").write_text("\n".join([header, *rows[place :: len(SITES)]]))
            own = f"--kit kits/{site} --data {site}.csv --identity {site}.identity --out {site}"
            common = "--schema schema.toml --policy policy.toml --roster roster.toml --device cpu"
            parties.append(["join", *own.split(), *common.split()])
        return run(parties)


def first_release_across_processes():
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        compile_package(Path(source))
        return across_processes(source)


def compile_package(source):
    """As an installation does."""
    for package in ("secure_dbfed", "cli", "attacks"):
        compileall.compile_dir(source / package, quiet=1)


def ratios():
    """By the name that picks them: each title, with the work above and below the line."""
    plain, mlp = partial(train), partial(train, "--model", "mlp")
    hundred, shared = ("--clients", 100), ("--clients", 50, "--encrypt", "--noise", "shared")
    ten, many = partial(equalised_odds, 10), partial(equalised_odds, 100)
    apart = partial(across_processes, CHECKOUT), first_release_across_processes
    return {
        "encryption": [
            ("Encrypted over not encrypted", partial(plain, "--encrypt"), plain),
            ("The same with `--model mlp`", partial(mlp, "--encrypt"), mlp),
        ],
        "sites": [
            ("100 sites over five", partial(plain, *hundred), plain),
            ("The same with `--model mlp`", partial(mlp, *hundred), mlp),
        ],
        "shared": [
            ("50 encrypted sites with shared noise over five plain", partial(plain, *shared), plain)
        ],
        "processes": [(f"Three sites across processes over release {FIRST_RELEASE}", *apart)],
        "groups": [("Equalised odds with 100 groups over ten", many, ten)],
    }


def main():
    known, parser = ratios(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *known])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    compile_package(CHECKOUT)
    print("| Work | Seconds | Against | Ratio |\n|---|---|---|---|")
    rows = [row for name in options.rows or known for row in known[name]]
    times = {work: [] for _, *pair in rows for work in pair}
    for work in [*times] * options.repeats:
        times[work].append(work())
    for title, *pair in rows:
        above, below = (statistics.median(times[work]) for work in pair)
        print(f"| {title} | {above:.1f} | {below:.1f} | {above / below:.2f} |")


if __name__ == "__main__":
    main()
