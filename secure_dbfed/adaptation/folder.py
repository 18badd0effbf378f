"""What the folder of an `adapt` run holds beside the files of any run."""

from collections.abc import Mapping

import torch

from secure_dbfed.adaptation.networks import LocalNetwork
from secure_dbfed.errors import InputError
from secure_dbfed.models.weights import get_weights
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import Arrays, prefixed, read_arrays, under, write_arrays
from secure_dbfed.store.folder import DAMAGED, RunFolder

ADAPT_GUIDE = """\

This run is an adaptation. Its exact files, predictions.csv and scores.csv, hold every target row.
Its model is the one that its report recommends. Each of the two is also a run of its own:
  adapted/                the model that was adapted to the targets
  source-only/            the model that the sources trained alone
  features.png            without DP, the page's plot; each dot is the mean of at least ten records
"""
INNER_GUIDE = """\
This folder holds the {} model of the adapt run above it. Open report.html.
Any ε is that of the whole run. The README.txt above says what may be handed on.
"""


class _LocalNetworks(Document):
    format_version: int = 1


def write_local_networks(folder: RunFolder, networks: Mapping[int, LocalNetwork]) -> None:
    """By each client's place in the federation."""
    arrays: Arrays = {}
    for index, network in networks.items():
        arrays |= prefixed(f"client-{index}", get_weights(network))
    write_arrays(folder.local_networks, arrays, _LocalNetworks())


def read_local_network(folder: RunFolder, client: int) -> LocalNetwork:
    folder.require_private()
    arrays = under(f"client-{client}", read_arrays(folder.local_networks, _LocalNetworks)[0])
    with torch.random.fork_rng([]):
        network = LocalNetwork()
    try:
        network.load_state_dict({name: torch.from_numpy(own) for name, own in arrays.items()})
    except RuntimeError as error:
        raise InputError(f"{folder.local_networks} does not fit the run. {DAMAGED}") from error
    return network
