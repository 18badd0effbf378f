"""Time and peak memory of `train` as the same rows are dealt out to more clients.

python benchmarks/speed_clients.py [--clients 10 100] [--rounds 10] [--clock cpu]

Adult's model is too small to show in memory, so a ResNet-18 on the digits is measured too.
"""

import argparse
import json

from commands import TRAIN, add_timing_options, interleaved

PRIVATE, UNEQUAL = ["--dp-epsilon", "8"], ["--partition", "dirichlet:0.5"]
RESNET = ["--dataset", "digits", "--model", "resnet18", "--image-size", "8", "--rounds", "1"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_options(parser, repeats=1)
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", default="10", help="on Adult")
    options = parser.parse_args()
    adult = ["--rounds", options.rounds]
    cases = {
        "Adult": adult,
        "Adult, unequal": [*adult, *UNEQUAL],
        "Adult, ε=8": [*adult, *PRIVATE],
        "Adult, ε=8, unequal": [*adult, *PRIVATE, *UNEQUAL],
        "ResNet-18, ε=8": [*RESNET, *PRIVATE],
    }
    commands = {
        (case, clients): [*TRAIN, *words, "--clients", str(clients)]
        for case, words in cases.items()
        for clients in options.clients
    }
    results = interleaved(commands, options)

    columns = "Run", "Clients", "Sizes", "Seconds", "Times the first", "Peak MB", "Clients' ε"
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for (case, clients), (seconds, megabytes, printed) in results.items():
        report, growth = json.loads(printed), seconds / results[case, options.clients[0]].seconds
        sizes = len({client["rows"] for client in report["data"]["clients"]})
        spent = [one["epsilon"] for one in (report["privacy"] or {"clients": []})["clients"]]
        span = f"{min(spent):.3f} to {max(spent):.3f}" if spent else ""
        cells = case, clients, sizes, f"{seconds:.1f}", f"{growth:.1f}", f"{megabytes:.0f}", span
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
