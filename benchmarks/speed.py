"""The cost of privacy and of federation, beside plain PyTorch and stock Opacus.

python benchmarks/speed.py [--models mlp cnn transformer] [--device cpu] [--threads 1 --clock cpu]
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from speed_loops import Workload, opacus_loop, own_federation, own_round, plain_loop

from secure_dbfed.models.devices import choose_device

WORKLOADS = {
    "mlp": Workload("mlp", (100,), batch_size=256, steps=26),  # a fifth of Adult's rows
    "cnn": Workload("cnn", (3, 32, 32), batch_size=64, steps=8),
    "resnet18": Workload("resnet18", (3, 64, 64), batch_size=16, steps=3),
    "transformer": Workload("transformer", (32,), batch_size=64, steps=6),
    "resnet34": Workload("resnet34", (3, 64, 64), batch_size=16, steps=3),
}
# Short epochs need more passes for a steady median.
REPEATS = {"mlp": 29, "cnn": 9, "resnet18": 3, "transformer": 5, "resnet34": 3}
CLIENTS, FEDERATION_ROUNDS, FEDERATION_REPEATS = 5, {"mlp": 30, "cnn": 6}, {"mlp": 9, "cnn": 3}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}

PLAIN, HOOKS, GHOST = "Plain PyTorch", "Opacus hooks", "Opacus ghost"
OWN, PRIVATE = "secure-dbfed", "secure-dbfed with DP"


def median_seconds(loops, workload, repeats, options):
    """Loops take turns, after a pass to warm up.

    A small dense network can be faster on one thread, so each baseline gets its better time.
    """
    fewer = [1] if options.threads > 1 and not workload.images else []
    times = {
        (name, threads): []
        for name in loops
        for threads in [options.threads, *([] if name in (OWN, PRIVATE) else fewer)]
    }
    for _ in range(repeats + 1):
        for (name, threads), seconds in times.items():
            torch.set_num_threads(threads)
            start = CLOCKS[options.clock]()
            loops[name]()
            if options.device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(CLOCKS[options.clock]() - start)
    medians = {key: statistics.median(seconds[1:]) for key, seconds in times.items()}
    return {name: min(m for key, m in medians.items() if key[0] == name) for name in loops}


def step_row(workload, options):
    device, repeats = options.device, options.repeats or REPEATS[workload.model]
    with tempfile.TemporaryDirectory() as folder:
        loops = {
            PLAIN: plain_loop(workload, device),
            OWN: own_round(workload, device, repeats + 1),
            HOOKS: opacus_loop(workload, device, "hooks"),
            GHOST: opacus_loop(workload, device, "ghost"),
            PRIVATE: own_round(workload, device, repeats + 1, Path(folder) / "ledger.json"),
        }
        seconds = median_seconds(loops, workload, repeats, options)
    private = seconds[PRIVATE]
    ratios = seconds[HOOKS] / private, seconds[GHOST] / private
    ratios += private / seconds[OWN], private / seconds[PLAIN]
    steps = (f"{1000 * epoch / workload.steps:,.2f}" for epoch in seconds.values())
    return [*steps, *(f"{ratio:.2f}" for ratio in ratios)]


def federation_row(workload, options):
    rounds = FEDERATION_ROUNDS[workload.model]
    loops = {
        PLAIN: plain_loop(workload, options.device, epochs=CLIENTS * rounds),
        OWN: own_federation(workload, options.device, CLIENTS, rounds),
    }
    repeats = options.repeats or FEDERATION_REPEATS[workload.model]
    seconds = median_seconds(loops, workload, repeats, options)
    return [
        f"{CLIENTS * rounds * workload.steps:,}",
        *(f"{one:.2f}" for one in (*seconds.values(), seconds[OWN] / seconds[PLAIN])),
    ]


def show_table(title, columns, row_of, workloads, options):
    print(f"\n{title}\n\n| Model | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for one in workloads:
        name = f"{one.model}, {'×'.join(map(str, one.shape))}, batch {one.batch_size}"
        print(f"| {name} | {' | '.join(row_of(one, options))} |", flush=True)


def chosen_workloads(options):
    for model in options.models:
        workload = WORKLOADS[model]
        if options.image_size and workload.images:
            workload = replace(workload, shape=(3, options.image_size, options.image_size))
        yield replace(
            workload,
            batch_size=options.batch_size or workload.batch_size,
            steps=options.steps or workload.steps,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:4])
    parser.add_argument("--only", choices=["steps", "federation"], help="one of the two tables")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, help="in one client's epoch")
    parser.add_argument("--repeats", type=int)
    options = parser.parse_args()
    options.device = choose_device(options.device)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    hardware = torch.cuda.get_device_name() if options.device.type == "cuda" else "CPU"
    print(f"{hardware}, {options.threads} thread(s), medians of {options.clock} time")
    workloads = list(chosen_workloads(options))
    if options.only != "federation":
        ratios = ["Hooks / DP", "Ghost / DP", "DP / no DP", "DP / plain"]
        columns = [PLAIN, OWN, HOOKS, GHOST, PRIVATE, *ratios]
        show_table("Milliseconds a step, over an epoch", columns, step_row, workloads, options)
    if options.only != "steps":
        title = f"Seconds for a whole run of {CLIENTS} clients without DP, and for the same steps"
        quick = [one for one in workloads if one.model in FEDERATION_ROUNDS]
        show_table(title, ["Steps", PLAIN, OWN, "Ratio"], federation_row, quick, options)


if __name__ == "__main__":
    main()
