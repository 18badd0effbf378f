"""Earlier settings: in config.toml, run.json, sweep.json and coordinator.json."""

from secure_dbfed.migrations.reports import with_coded_warnings
from secure_dbfed.storage import Content, Upgrades

_LOCAL_EPOCHS = {"local_epochs": 1}


def _with_schedule_named(settings: Content) -> Content:
    """These options used to switch to local training, and what began that way must go on so."""
    named = {name for name, value in settings.items() if value}
    # Whatever train, sweep and serve stored has a method. An adaptation has one schedule only.
    if settings.get("method", "adapt") == "adapt" or named & {"local_epochs", "preset"}:
        return settings
    switched = named & {"rounds", "batch_size", "lr"} or settings.get("optimizer") == "sgd"
    if "local_steps" in named:
        # A sweep reads its rows as its first training does, and Local takes no summed step.
        is_local = settings["local_steps"] == 1 and settings["method"][0] == "local"
        return {"fine_inputs": False} | settings if switched and is_local else settings
    if switched:
        return settings | _LOCAL_EPOCHS
    if isinstance(settings.get("optimizer"), list):  # only some of a sweep's trainings switched
        return settings | {"with_sgd": _LOCAL_EPOCHS}
    return settings


def _config_2(settings: Content) -> Content:
    """The shared key file is gone. No ciphertext outlives a round, so no run depends on it."""
    rest = {name.replace("-", "_"): value for name, value in settings.items() if name != "key"}
    return _with_schedule_named(rest) | {"format_version": 2}


def _as_adapted_then(settings: Content) -> Content:
    """An adaptation that has begun keeps its schedule and its plan, and gives the same model."""
    return settings | {"early_source_only": True} if settings.get("method") == "adapt" else settings


def _with_config_2(manifest: Content) -> Content:
    return manifest | {"settings": _as_adapted_then(_config_2(manifest["settings"]))}


def _sweep_2(manifest: Content) -> Content:
    """Local epochs were the only schedule, and frozen features came from one depth."""
    settings = manifest["settings"]
    epochs = {} if "preset" in settings else _LOCAL_EPOCHS
    depths = {"feature_depths": 1} if settings.get("freeze_backbone") else {}
    return manifest | {"settings": epochs | depths | settings}


def _coordinator_3(record: Content) -> Content:
    offer = record["offer"]
    settings = _as_adapted_then(_with_schedule_named(offer["settings"]))
    return record | {"offer": offer | {"settings": settings}}


def _by_position(manifest: Content) -> Content:
    return manifest | {"survey": {"by_position": True, "grouped_only": True}}


CONFIG: Upgrades = {1: _config_2}
RUN: Upgrades = {2: _with_config_2, 3: with_coded_warnings, 4: _by_position}
SWEEP: Upgrades = {1: _sweep_2, 2: _with_config_2, 3: _by_position}
COORDINATOR: Upgrades = {2: _coordinator_3}
