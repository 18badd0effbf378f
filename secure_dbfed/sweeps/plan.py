"""What a sweep will train: the settings of `train`, many of which may take several values."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from zlib import crc32

from secure_dbfed.config.files import config_text
from secure_dbfed.config.groups import MAY_VARY
from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.data.spelling import name_key
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.criteria import BOUNDS, FLOORS, Target
from secure_dbfed.registry import BUILT_IN

NONE = "none"
MOST_TRAININGS = 1000

_METHODS = ("dbfed", "fedavg")
_EPSILONS = (1, 8, NONE)
_SEEDS = 3
_OWN_NOISE = {"noise": None, "colluding_sites": None}
_CRITERION = "demographic-parity"
_TOUR_GAPS = (0.01, 0.05)  # for a sweep that names nothing to compare
_VALIDATION = 0.1
_LONGEST_VARIANT = 100  # bytes, in the name of a folder


@dataclass(frozen=True)
class Training:
    """One network. Its first target is trained for, and the others are derived from that run."""

    config: TrainConfig
    targets: tuple[Target | None, ...]
    variant: str = ""  # its values of the other options that vary, as in "lr 0.02"
    dropped: tuple[str, ...] = ()  # beyond the columns that all trainings leave out

    @property
    def name(self) -> str:
        return self.run_name(self.targets[0])

    def run_name(self, target: Target | None) -> str:
        config = self.config
        epsilon = NONE if config.dp_epsilon is None else _exact(config.dp_epsilon)
        rule = f"-{target.name}-{_exact(target.bound)}" if target else ""
        variant = "".join(f"-{word}" for word in re.findall(r"[\w.+-]+", self.variant))
        if self.dropped and len(whole := variant.encode()) > _LONGEST_VARIANT:
            variant = f"{whole[:_LONGEST_VARIANT].decode(errors='ignore')}-{crc32(whole):08x}"
        return f"{config.method}-eps-{epsilon}{variant}-seed-{config.seed}{rule}"


class SweepPlan:
    """Every training's settings are checked here, before any budget is spent."""

    def __init__(self, settings: Mapping[str, Any], *, has_own_rows: bool = False) -> None:
        rest = {name: value for name, value in settings.items() if value is not None}
        if rest.pop("fair_also", None):
            raise InputError("A sweep takes no fair_also. Repeat --fair and --max-gap instead.")
        if rest.get("init_from"):
            raise InputError("A sweep compares runs that start afresh. Leave out init_from.")
        has_own_rows |= bool(rest.get("test") or (rest.get("data") and not rest.get("dataset")))
        if has_own_rows and "dp_epsilon" not in rest:
            raise InputError(
                "Every training of a sweep reads your rows, and their ε adds up, so name the "
                "budgets, as in: --dp-epsilon 1 --dp-epsilon 4. To train without privacy, give "
                "--dp-epsilon none. The sweep as a whole then has no guarantee."
            )
        if not rest.keys() & {"method", "dp_epsilon", "fair", *BOUNDS}:
            rest["max_gap"] = _TOUR_GAPS
        self.methods = _checked("method", rest.pop("method", _METHODS))
        if "adapt" in self.methods:
            raise InputError("A sweep chooses by labels, which adapt lacks. Run adapt itself.")
        self.epsilons = _checked("dp_epsilon", rest.pop("dp_epsilon", _EPSILONS))
        self.seeds = _seeds(rest.pop("seed", None), rest.pop("seeds", None))
        self.targets = _targets(
            rest.pop("fair", None), {n: rest.pop(n) for n in BOUNDS if n in rest}
        )
        self.validation = _validation_share(rest.pop("validation", _VALIDATION))
        self._with_sgd = rest.pop("with_sgd", {})  # further settings of those trainings
        self.redraw = rest.pop("redraw", False)
        if not isinstance(self.redraw, bool):
            raise InputError(f"redraw is true or false, not {self.redraw!r}.")
        if self.redraw and rest.get("budget"):
            raise InputError("--redraw moves rows between sites, so it cannot keep a --budget.")
        listed = (name for name in MAY_VARY if isinstance(rest.get(name), list | tuple))
        values = {name: _distinct(name, rest[name]) for name in listed}
        if drops := _drops(rest.get("drop")):
            values["drop"] = drops
        rest |= {name: each[0] for name, each in values.items()}
        self._varied = {name: each for name, each in values.items() if len(each) > 1}
        axes = self.methods, self.epsilons, self.seeds, *self._varied.values()
        if math.prod(map(len, axes)) > MOST_TRAININGS:
            raise InputError(f"That is over {MOST_TRAININGS:,} trainings. Sweep fewer values.")
        self._shared = rest
        # Seeds vary slowest, so that an interrupted sweep has covered every setting once.
        grid = product(self.seeds, self.methods, self.epsilons, *self._varied.values())
        every = [self._training(*point) for point in grid]
        self.trainings = list({training.name: training for training in every}.values())
        if len({(one.name, one.config.model_dump_json()) for one in every}) > len(self.trainings):
            raise InputError("Two values of an option would give runs of one name. Leave one out.")

    @property
    def data_config(self) -> TrainConfig:
        """Its seed, the first, splits and deals the rows for every training.

        They are counted and drafted once, at the smallest ε, which every training can afford.
        """
        first = self.trainings[0].config
        private = [one.config for one in self.trainings if one.config.dp_epsilon is not None]
        if not private:
            return first
        least = min(private, key=lambda config: config.dp_epsilon or 0)
        return first.changed(dp_epsilon=least.dp_epsilon, dp_delta=least.dp_delta)

    def settings(self) -> dict[str, Any]:
        """With every default written out, so that a later release resumes the same sweep."""
        configs = (training.config for training in self.trainings)
        shared: dict[str, Any] = {}
        # Some trainings leave out some of the shared settings, so the fullest has the last word.
        for config in sorted(configs, key=_fullness):
            shared |= {name: v for name, v in config.settings().items() if name in self._shared}
        bounds: dict[str, list[float]] = {}
        for setting, bound in dict.fromkeys((one.setting, one.bound) for one in self.targets):
            bounds.setdefault(setting, []).append(bound)
        return {
            "format_version": self.data_config.format_version,
            **{name: value for name, value in shared.items() if value not in ([], {})},
            **{name: list(values) for name, values in self._varied.items()},
            **({"redraw": True} if self.redraw else {}),
            **({"with_sgd": self._with_sgd} if self._with_sgd else {}),
            "method": list(self.methods),
            "dp_epsilon": [NONE if epsilon is None else epsilon for epsilon in self.epsilons],
            "fair": self.criteria if self.targets else [NONE],
            **bounds,
            "seed": list(self.seeds),
            "validation": self.validation,
        }

    def differences(self, other: "SweepPlan") -> set[str]:
        """The settings that differ. One that is stated at its default is no difference."""
        mine, theirs = (TrainConfig().settings() | plan.settings() for plan in (self, other))
        return {name for name in mine.keys() | theirs.keys() if mine.get(name) != theirs.get(name)}

    def training_of(self, run: str) -> Training | None:
        """The training whose weights a run has."""
        return next((one for one in self.trainings if run in map(one.run_name, one.targets)), None)

    def to_toml(self) -> str:
        return config_text(self.settings())

    @property
    def criteria(self) -> list[str]:
        """Those by which runs are compared, also where no rule is fitted."""
        return list(dict.fromkeys(target.criterion for target in self.targets)) or [_CRITERION]

    def _training(self, seed: int, method: str, epsilon: float | None, *values: Any) -> Training:
        varied = dict(zip(self._varied, values, strict=True))
        settings = self._shared | varied | {"seed": seed, "method": method, "dp_epsilon": epsilon}
        settings["validation"] = self.validation
        settings |= self._with_sgd if settings.get("optimizer") == "sgd" else {}
        # An option that this training does not read would only repeat it, and spend ε again.
        for name in varied.keys() & _only_for_others(method, epsilon):
            del varied[name], settings[name]
        dropped = tuple(varied.pop("drop")[len(self._shared["drop"]) :]) if "drop" in varied else ()
        words = [f"{option(name).lstrip('-')} {_exact(value)}" for name, value in varied.items()]
        variant = ", ".join(filter(None, [*words, drop_text(dropped)]))
        # A setting that suits no training stays in, and is refused as `train` would refuse it.
        if epsilon is None and len(self.epsilons) > 1:
            settings |= (
                dict.fromkeys(("dp_delta", "dp_clip_norm", "noise_test_counts")) | _OWN_NOISE
            )
        kind = TrainConfig(method=method)
        if not kind.is_federated and len(self.methods) > 1:
            settings |= {"encrypt": False, "fewest_sites": None} | _OWN_NOISE
            if kind.trains_alone:
                settings |= {"known_group": False, "calibrate": None, "proxies": None}
                unused = "site_checks", "select_share", "min_recall", "patience", "monitor"
                settings |= dict.fromkeys(unused)
                if settings.get("local_steps") == 1:
                    del settings["local_steps"]
                return Training(TrainConfig(**settings), (None,), variant, dropped)
        if self.targets:
            first, *others = self.targets
            also = list(map(str, others))
            settings |= {"fair": first.criterion, "fair_also": also, **first.bounds}
        return Training(TrainConfig(**settings), (*self.targets, None), variant, dropped)


def drop_text(dropped: Sequence[str]) -> str:
    """How a variant ends."""
    return f"drop {' and '.join(dropped)}" * bool(dropped)


def _drops(stated: Any) -> tuple[list[str], ...]:
    """The alternatives, if there are any: lists, or texts of which one has `none` between commas.

    Each begins with the columns that are in all of them, and the first has only those.
    """
    values = stated if isinstance(stated, list | tuple) else [stated]
    if any(isinstance(one, list | tuple) for one in values):
        each = [TrainConfig(drop=one).drop for one in values]
    else:
        parts = [[name.strip() for name in str(one).split(",")] for one in values if one]
        if not any(NONE in map(str.lower, own) for own in parts):
            return ()
        each = [tuple(name for name in own if name and name.lower() != NONE) for own in parts]
    named = [{name_key(name): name for name in own} for own in each]
    common = {key: name for key, name in named[0].items() if all(key in own for own in named)}
    distinct: dict[frozenset[str], list[str]] = {}
    for own in (common, *named):
        further = [name for key, name in own.items() if key not in common]
        distinct.setdefault(frozenset(own), [*common.values(), *further])
    return tuple(distinct.values())


def variant_for(method: str, epsilon: float | None, variant: str) -> str:
    """Another method's variant, without the options that this one does not read."""
    unread = tuple(f"{option(name).lstrip('-')} " for name in _only_for_others(method, epsilon))
    return ", ".join(word for word in variant.split(", ") if not word.startswith(unread))


def _only_for_others(method: str, epsilon: float | None) -> set[str]:
    own = {"slice_rule": "dbfed", "group_priors": "dbfed"}
    own |= {"fairfed_beta": "fairfed", "fedprox_mu": "fedprox"}
    others = {name for name, owner in own.items() if owner != method and method in BUILT_IN}
    others |= {"patience", "monitor"} if method == "local" else set()
    return others | ({"dp_clip_norm"} if epsilon is None else set())


def _distinct(name: str, values: Any) -> tuple[Any, ...]:
    """Each training's config checks them, beside the settings that they depend on."""
    if not values:
        raise InputError(f"{option(name)} is an empty list. Give it a value, or leave it out.")
    return tuple(value for place, value in enumerate(values) if value not in values[:place])


def _fullness(config: TrainConfig) -> tuple[bool, bool]:
    return config.is_federated, not config.trains_alone


def _checked(name: str, values: Any, **beside: Any) -> tuple[Any, ...]:
    """Each distinct value, as a TrainConfig reads it."""
    values = values if isinstance(values, list | tuple) else [values]
    if not values:
        raise InputError(f"{option(name)} is an empty list. Give it a value, or leave it out.")
    stated = (None if str(value).lower() == NONE else value for value in values)
    configs = (TrainConfig(**{name: value}, **beside) for value in stated)
    return tuple(dict.fromkeys(getattr(config, name) for config in configs))


def _seeds(named: Any, count: Any) -> tuple[int, ...]:
    seeds = _checked("seed", 0 if named is None else named)
    if count is None:
        return tuple(range(_SEEDS)) if named is None else seeds
    if type(count) is not int or not 1 <= count <= MOST_TRAININGS:
        raise InputError(f"--seeds is a count from 1 to {MOST_TRAININGS}, not {count!r}. Try 3.")
    counted = tuple(range(seeds[0], seeds[0] + count))
    if len(seeds) > 1 and seeds != counted:
        raise InputError("--seeds counts from one --seed. Give one, or leave out --seeds.")
    return counted


def _targets(criteria: Any, bounds: Mapping[str, Any]) -> tuple[Target, ...]:
    if len(bounds) > 1:
        raise InputError(f"{' and '.join(map(option, bounds))} each set the targets. Give one.")
    name, values = next(iter(bounds.items()), ("max_gap", None))
    if criteria is None:
        implied = [criterion for floor, (criterion, _) in FLOORS.items() if floor == name]
        criteria = implied or (NONE if values is None else _CRITERION)
    criteria = [criterion for criterion in _checked("fair", criteria) if criterion]
    values = _checked(name, values, fair=criteria[0] if criteria else None)
    stated = (TrainConfig(fair=fair, **{name: one}) for fair, one in product(criteria, values))
    return tuple(dict.fromkeys(config.targets[0] for config in stated))


def _validation_share(share: Any) -> float:
    if type(share) not in (int, float) or not 0 <= share <= 0.5:
        raise InputError(f"--validation is a share from 0 to 0.5, not {share!r}. Try 0.1.")
    return float(share)


def _exact(value: float | str) -> str:
    return value if isinstance(value, str) else repr(value).removesuffix(".0")
