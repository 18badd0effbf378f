"""What one encrypted round costs.

    python benchmarks/encryption.py                 1M parameters, beside NVIDIA FLARE's recipe
    python benchmarks/encryption.py --clients 100   the same with 100 clients
    python benchmarks/encryption.py --resnet34      time and peak memory; needs torchvision

Times are the process's CPU time. The two recipes take turns, and the median round is shown.
"""

import argparse
import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from statistics import median

import numpy as np
import tenseal

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
from secure_dbfed.aggregation.keyring import Keyring

BOUND = 1.0
FLARE_DEGREE = 8192

Figures = dict[str, float]


class Round:
    """Seeded updates, the clients' row counts, and the mean that should come out."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], clients: int) -> None:
        random = np.random.default_rng(0)
        self.parameters = sum(int(np.prod(shape)) for shape in shapes.values())
        self.rows = random.integers(100, 1000, clients)
        self.shares = self.rows / self.rows.sum()
        self.updates = [
            {name: _update(random, shape) for name, shape in shapes.items()} for _ in range(clients)
        ]

    def figures(self, spent: Mapping[str, float], mean: Payload) -> Figures:
        clients = len(self.rows)
        cpu = spent["encrypt"] + spent["add"] + spent["decrypt"]
        return {
            "upload_bytes_per_parameter": spent["up"] / clients / self.parameters,
            "download_bytes_per_parameter": spent["down"] / self.parameters,
            "encrypt_seconds_per_client": spent["encrypt"] / clients,
            "add_seconds": spent["add"],
            "decrypt_seconds": spent["decrypt"],
            "round_seconds": cpu,
            "round_seconds_if_all_decrypt": cpu + (clients - 1) * spent["decrypt"],
            "largest_error": max(self._error(name, values) for name, values in mean.items()),
        }

    def _error(self, name: str, mean: np.ndarray) -> float:
        pairs = zip(self.shares, self.updates, strict=True)
        exact = sum(share * update[name].astype(np.float64) for share, update in pairs)
        return float(np.abs(mean - exact).max())


def _update(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    values = random.random(shape, np.float32)
    values -= 0.5  # in place, so that no temporary raises the memory baseline
    values *= 2 * BOUND
    return values


@contextmanager
def timing(spent: dict[str, float], phase: str) -> Iterator[None]:
    start = time.process_time()
    yield
    spent[phase] += time.process_time() - start


class PackedBfv:
    def __init__(self, clients: int, bounded: list[str]) -> None:
        self.adder = EncryptedAdder()
        self.sealer = EncryptedSealer(
            Keyring.simulated(clients), bounds=dict.fromkeys(bounded, BOUND), fewest_sites=2
        )
        self.topics = (f"update@{number}" for number in count())

    def run(self, round_: Round) -> tuple[dict[str, float], Payload]:
        spent: dict[str, float] = Counter()
        topic = next(self.topics)

        def upload(client: int) -> Payload:
            share = float(round_.shares[client])
            with timing(spent, "encrypt"):
                weighted = {name: share * v for name, v in round_.updates[client].items()}
                sealed = self.sealer.seal(weighted, topic=topic, client=client, share=share)
            spent["up"] += sum(blob.size for blob in sealed.values())
            return sealed

        with timing(spent, "add"):
            total = self.adder.add(map(upload, range(len(round_.rows))))
        spent["add"] -= spent["encrypt"]  # the adder pulls each upload when it is ready for it
        spent["down"] = sum(blob.size for blob in total.values())
        with timing(spent, "decrypt"):
            return spent, self.sealer.open(total, topic=topic)


class FlareRecipe:
    """Symmetric CKKS. Clients multiply by their weight, and the server by 1 / the total."""

    def __init__(self) -> None:
        self.secret = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS,
            FLARE_DEGREE,
            coeff_mod_bit_sizes=[60, 40, 40],
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        self.secret.generate_relin_keys()
        self.secret.global_scale = 2**40
        self.public = tenseal.context_from(self.secret.serialize(), n_threads=1)

    def run(self, round_: Round) -> tuple[dict[str, float], Payload]:
        spent: dict[str, float] = Counter()
        sums: list[tenseal.CKKSVector] = []
        for rows, update in zip(round_.rows, round_.updates, strict=True):
            with timing(spent, "encrypt"):
                upload = self._encrypt(update["model"] * np.float64(rows))
            spent["up"] += sum(map(len, upload))
            with timing(spent, "add"):
                for place, blob in enumerate(upload):
                    vector = tenseal.ckks_vector_from(self.public, blob)
                    if place < len(sums):
                        sums[place].add_(vector)
                    else:
                        sums.append(vector)
        with timing(spent, "add"):
            total = [vector.mul_(1 / float(round_.rows.sum())).serialize() for vector in sums]
        spent["down"] = sum(map(len, total))
        with timing(spent, "decrypt"):
            parts = [tenseal.ckks_vector_from(self.secret, blob).decrypt() for blob in total]
            return spent, {"model": np.concatenate(parts)}

    def _encrypt(self, values: np.ndarray) -> list[bytes]:
        """Every ciphertext is full, which is this recipe's best case."""
        slots = FLARE_DEGREE // 2
        parts = np.split(values, range(slots, values.size, slots))
        return [tenseal.ckks_vector(self.secret, part).serialize() for part in parts]


def compare(parameters: int, clients: int, repeats: int) -> dict[str, object]:
    round_ = Round({"model": (parameters,)}, clients)
    recipes = {"secure_dbfed": PackedBfv(clients, ["model"]), "flare_recipe": FlareRecipe()}
    runs: dict[str, list[Figures]] = {name: [] for name in recipes}
    for _ in range(repeats):
        for name, recipe in recipes.items():
            runs[name].append(round_.figures(*recipe.run(round_)))
    ours, theirs = (
        {figure: median(run[figure] for run in runs[name]) for figure in runs[name][0]}
        for name in recipes
    )
    return {
        "parameters": parameters,
        "clients": clients,
        "secure_dbfed": ours,
        "flare_recipe": theirs,
        "times_less_cpu": {
            figure: theirs[figure] / ours[figure] for figure in ours if figure.startswith("round")
        },
    }


def resnet34(clients: int) -> dict[str, object]:
    """Parameters are bounded updates. BatchNorm's running statistics take the wide encoding."""
    import torch
    import torchvision

    with torch.device("meta"):
        network = torchvision.models.resnet34(num_classes=2)
    state = network.state_dict()
    shapes = {name: tuple(t.shape) for name, t in state.items() if t.is_floating_point()}
    round_ = Round(shapes, clients)
    before = peak_megabytes()
    outcome = PackedBfv(clients, [name for name, _ in network.named_parameters()]).run(round_)
    beyond = peak_megabytes() - before
    return {
        "parameters": round_.parameters,
        "clients": clients,
        "secure_dbfed": round_.figures(*outcome),
        "peak_megabytes_beyond_the_updates": beyond,
    }


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parameters", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--resnet34", action="store_true")
    options = parser.parse_args()
    if options.resnet34:
        result = resnet34(options.clients)
    else:
        result = compare(options.parameters, options.clients, options.repeats)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
