"""What the folder of an `adapt` run holds beside the files of any run."""

from collections.abc import Sequence

import torch

from secure_dbfed.errors import InputError
from secure_dbfed.models.disentangler import LocalNetwork
from secure_dbfed.models.weights import get_weights
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import Arrays, prefixed, read_arrays, under, write_arrays
from secure_dbfed.store.folder import DAMAGED, RunFolder

GUIDE = """\
This folder holds one run of secure-dbfed adapt. Open report.html.
Nothing here is protected by differential privacy.

  model.safetensors   the extractor, the invariant disentangler and the classifier
  report.html         the results; it hides counts of under ten people
  features.png        its plot; each dot is the mean of at least ten records
  schema.toml         the columns; a drafted one came from the data
  config.toml         the settings, with the paths of the data
  adapt.json          marks the kind of run, and says whether it diverged
  source-only/        the model without adaptation, as a run of its own

Keep at the site:
  report.json         every figure, even of a group of one person
  predictions.csv     the target rows' labels, groups and predictions
  local.safetensors   each client's specific disentangler and reconstructor
"""
SOURCE_ONLY_GUIDE = """\
This folder holds the source-only model of the adapt run above it. Open report.html.
Nothing here is protected by differential privacy.
Keep predictions.csv and report.json at the site.
"""


class _LocalNetworks(Document):
    format_version: int = 1


def write_local_networks(folder: RunFolder, networks: Sequence[LocalNetwork]) -> None:
    arrays: Arrays = {}
    for index, network in enumerate(networks):
        arrays |= prefixed(f"client-{index}", get_weights(network))
    write_arrays(folder.local_networks, arrays, _LocalNetworks())


def read_local_network(folder: RunFolder, client: int) -> LocalNetwork:
    arrays = under(f"client-{client}", read_arrays(folder.local_networks, _LocalNetworks)[0])
    with torch.random.fork_rng([]):
        network = LocalNetwork()
    try:
        network.load_state_dict({name: torch.from_numpy(own) for name, own in arrays.items()})
    except RuntimeError as error:
        raise InputError(f"{folder.local_networks} does not fit the run. {DAMAGED}") from error
    return network
