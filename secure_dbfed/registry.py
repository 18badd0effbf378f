"""The methods, by name. Listing them imports none, so a coordinator runs no method's code."""

import pkgutil
import re
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from secure_dbfed.errors import InputError, listing, suggestion

GROUP = "secure_dbfed.methods"
ADDITIVE = "additive"  # the model
ADAPT = "adapt"  # built in, but it needs sites without labels, so it has a command of its own
ADAPT_TITLES = {ADAPT: "Adapted", "source-only": "Source-only"}

# A name becomes part of a folder's name in a sweep.
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")


class _BuiltIn(NamedTuple):
    title: str
    target: str


BUILT_IN = {
    "dbfed": _BuiltIn("DBFed", "secure_dbfed.methods.dbfed:DBFed"),
    "fedavg": _BuiltIn("FedAvg", "secure_dbfed.methods.fedavg:FedAvg"),
    "fairfed": _BuiltIn("FairFed", "secure_dbfed.methods.fairfed:FairFed"),
    "local": _BuiltIn("Local", "secure_dbfed.methods.local:Local"),
    "fedprox": _BuiltIn("FedProx", "secure_dbfed.methods.fedprox:FedProx"),
    "pooled": _BuiltIn("Pooled", "secure_dbfed.methods.fedavg:FedAvg"),
}
_registered: dict[str, Callable[..., Any]] = {}


def register_method(name: str, method: Callable[..., Any]) -> None:
    """Make `method` available as `name` in this process.

    `method` is a subclass of `Method`, or a function from a `TrainConfig` to an instance. For the
    command line and across machines, declare an entry point in the group `secure_dbfed.methods`.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(f"A method's name has lower-case letters, digits, - and _, not {name!r}.")
    if name in BUILT_IN or name in ADAPT_TITLES:
        raise InputError(f"{name!r} is a built-in method, which is never replaced. Rename yours.")
    if not callable(method):
        raise InputError(f"Register the class of {name!r}, not an instance of it.")
    _registered[name] = method


def title_of(name: str) -> str:
    return BUILT_IN[name].title if name in BUILT_IN else ADAPT_TITLES.get(name, name)


def require_known(name: str) -> None:
    if name not in (*BUILT_IN, ADAPT, *_registered) and name not in _installed():
        raise InputError(
            f"--method {name!r} is not known. "
            f"{suggestion(name, [*BUILT_IN, *_registered, *_installed()])} "
            "A method of your own needs its package installed, or register_method."
        )


def load_method(name: str) -> Callable[..., Any]:
    require_known(name)
    if name in _registered:
        return _registered[name]
    if name == ADAPT:
        return from_adaptation("method:Adapt")
    if name in BUILT_IN:
        return _imported(BUILT_IN[name].target)
    offers = _installed()[name]
    if len(targets := {offer.value for offer in offers}) > 1:
        raise InputError(f"Several packages offer {name!r}: {listing(targets)}. Uninstall one.")
    try:
        return offers[0].load()  # type: ignore[no-any-return]
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The method {name!r} cannot be loaded from {offers[0].value}: {error}. "
            "Install its package again."
        ) from error


def from_adaptation(target: str) -> Callable[..., Any]:
    """Adaptation builds on the rest of the package, which so reaches it only by name."""
    return _imported(f"secure_dbfed.adaptation.{target}")


def _imported(target: str) -> Callable[..., Any]:
    found: Callable[..., Any] = pkgutil.resolve_name(target)
    return found


def _installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for offer in entry_points(group=GROUP):
        if _NAME.fullmatch(offer.name) and offer.name not in ADAPT_TITLES:
            found.setdefault(offer.name, []).append(offer)
    return found
