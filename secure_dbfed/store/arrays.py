"""Arrays on disk with a versioned description, as safetensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from secure_dbfed.errors import InputError
from secure_dbfed.storage import D, Document, in_current_form, parse_document, write_atomically
from secure_dbfed.store.folder import DAMAGED

Arrays = dict[str, np.ndarray]


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], description: Document) -> None:
    dense = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    text = description.model_dump_json()
    # One entry only: safetensors writes several in an order that changes from run to run.
    write_atomically(path, save(dense, {"secure_dbfed": f"{_checksum(dense, text)} {text}"}))


def read_arrays(path: Path, kind: type[D], remedy: str = DAMAGED) -> tuple[Arrays, D]:
    try:
        with safe_open(path, "np") as file:
            checksum, text = (file.metadata() or {})["secure_dbfed"].split(" ", 1)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        content = dict(json.loads(text))
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. {remedy}") from error
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. {remedy}") from error
    # The version comes first: a later format may have another checksum.
    current = in_current_form(content | {"arrays": arrays}, kind, str(path), remedy)
    if checksum != _checksum(arrays, text):
        raise InputError(f"Cannot read {path}: its checksum does not match. {remedy}")
    return current.pop("arrays"), parse_document(current, kind, str(path), remedy)


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    start = f"{prefix}/"
    return {name.removeprefix(start): v for name, v in arrays.items() if name.startswith(start)}


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    hasher = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        hasher.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        hasher.update(arrays[name].reshape(-1).data)
    return hasher.hexdigest()
