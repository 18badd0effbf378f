"""The settings of a run. Each field is the `train` option of the same name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import ValidationError, model_validator

from secure_dbfed import registry
from secure_dbfed.aggregation.parameters import MOST_CLIENTS, require_site_count
from secure_dbfed.config import groups
from secure_dbfed.config.files import config_text
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.fairness.criteria import BOUNDS, FLOORS, Aim, Target
from secure_dbfed.migrations.settings import CONFIG
from secure_dbfed.storage import Document, explain

LEAST_EPSILON, MOST_EPSILON = 0.01, 100.0

SUMMING_METHODS = "dbfed", "fedavg", "pooled"  # those that are not local by nature

_FOR_NETWORKS = "preset", "local_epochs", "batch_size", "lr", "lr_schedule", "weight_decay"
_OF_ADDITIVE = {
    "local_steps": (None, 1),
    "optimizer": ("adam",),  # the default, which says nothing
    "dp_clip_norm": (None, 1),
    "dp_engine": ("auto",),
}
_FEWEST_SITES = 3
_VALIDATION = 0.1
_WITH_WEIGHTS = None, "resnet18", "resnet34"
_ONLY_FOR_ADAPTATION = groups.names_in(*groups.ADAPT_GROUPS)
_NEED_OWN_NOISE = {
    "fairfed": "weighs each site by that site's own counts",
    "fedprox": "is made for local steps",
}


class _Versioned(Document):
    upgrades = CONFIG

    format_version: int = 2


class TrainConfig(  # pydantic takes the fields from the last of these first
    groups.CardSettings,
    groups.MachineSettings,
    groups.PrivacySettings,
    groups.ValidationSettings,
    groups.TrainingSettings,
    groups.DecisionSettings,
    groups.CheckSettings,
    groups.FairnessSettings,
    groups.NetworkSettings,
    groups.AdaptationSettings,
    groups.MethodSettings,
    groups.ReadingSettings,
    groups.BudgetSettings,
    groups.PersonSettings,
    groups.ColumnSettings,
    groups.DomainSettings,
    groups.HoldOutSettings,
    groups.DataSettings,
    groups.TaskSettings,
    _Versioned,
):
    """Settings left at None are chosen from the size of the data. A bad one raises InputError."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**_with_criterion(with_test_counts(settings)))
        except ValidationError as error:
            raise InputError(_as_option(error)) from None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        registry.require_known(self.method)
        if self.adapts:
            registry.from_adaptation("settings:require_fit")(self)
        elif stray := [n for n in _ONLY_FOR_ADAPTATION if getattr(self, n) is not None]:
            raise ValueError(f"{option(stray[0])} belongs to adapt. Leave it out.")
        if self.dp_epsilon is None:
            if self.dp_delta is not None or self.dp_clip_norm is not None:
                raise ValueError("--dp-delta and --dp-clip-norm need --dp-epsilon. Add it.")
            if self.noise_test_counts:
                raise ValueError("--noise-test-counts needs --dp-epsilon. Add it.")
        elif not LEAST_EPSILON <= self.dp_epsilon <= MOST_EPSILON:
            raise ValueError(
                f"--dp-epsilon must be positive, from {LEAST_EPSILON} to {MOST_EPSILON:g}, not "
                f"{self.dp_epsilon:g}. Try 8 or 1, or leave it out to train without privacy."
            )
        if self.partition != "iid" and not self.partition_column and self.alpha is None:
            raise ValueError(
                f"--partition {self.partition} is not understood. Use iid, column:NAME, or "
                "dirichlet:ALPHA with a positive ALPHA such as 0.5."
            )
        tests = [n for n in ("test", "test_site", "test_after") if getattr(self, n) is not None]
        if len(tests) > 1:
            raise ValueError(
                f"{' and '.join(map(option, tests))} each name the test rows. Give one."
            )
        if self.test_site == "" or not all(self.boundary or ()):
            raise ValueError("Write --test-site north, or --test-after seen=2023-12-31.")
        if self.local_steps and self.local_epochs:
            raise ValueError("--local-steps takes the place of --local-epochs. Give only one.")
        if self.monotone and self.model not in (None, registry.ADDITIVE):
            raise ValueError("--monotone needs --model additive. Leave out --model.")
        if (self.monotone or self.model == registry.ADDITIVE) and (fault := self.against_additive):
            raise ValueError(f"{'--monotone' if self.monotone else '--model additive'} {fault}")
        if self.local_steps == 1 and self.trains_alone:
            raise ValueError(
                "--local-steps 1 sums the sites' gradients, and --method local sends nothing. "
                "Use --local-epochs, or more steps."
            )
        if self.monitor and not self.patience:
            raise ValueError("--monitor needs --patience. Add it.")
        if self.patience and not self.validation_share:
            raise ValueError("--patience needs validation rows. Give --validation 0.1.")
        if self.patience and self.trains_alone:
            raise ValueError("--method local has no shared model to stop. Leave out --patience.")
        if self.freeze_backbone and not self.pretrained:
            raise ValueError("--freeze-backbone would keep random weights. Add --pretrained.")
        if self.pretrained and not (self.names_hub_model or self.model in _WITH_WEIGHTS):
            raise ValueError("--pretrained needs --model resnet18, resnet34 or a name on the hub.")
        if self.names_hub_model and not (self.pretrained or str(self.model).startswith("timm/")):
            raise ValueError(f"--model {self.model} comes with its weights. Add --pretrained.")
        if self.train_last_blocks and not self.freeze_backbone:
            raise ValueError("--train-last-blocks keeps the rest frozen. Add --freeze-backbone.")
        if self.feature_depths and not self.pretrained:
            raise ValueError("--feature-depths is for a pretrained backbone. Add --pretrained.")
        if self.all_races and self.dataset != "utkface":
            raise ValueError("--all-races belongs to --dataset utkface. Leave it out.")
        if self.fewest_sites and not self.is_federated:
            raise ValueError(f"--method {self.method} makes no sums. Leave out --fewest-sites.")
        if self.colluding_sites and not self.shares_noise:
            raise ValueError("--colluding-sites needs --noise shared. Add it.")
        if self.shares_noise and (fault := self._against_shared_noise()):
            raise ValueError(f"--noise shared {fault}")
        if self.encrypt and self.clients and self.clients > MOST_CLIENTS:
            require_site_count(self.clients)
        if self.encrypt and not self.is_federated:
            raise ValueError(
                f"--method {self.method} sends nothing to encrypt. Leave out --encrypt."
            )
        if not self.fair and (self.max_gap is not None or self.fair_also or self.known_group):
            raise ValueError(
                "--max-gap, --fair-also and --known-group need a criterion. Add one, such as "
                "--fair demographic-parity."
            )
        if len(bounds := [option(n) for n in BOUNDS if getattr(self, n) is not None]) > 1:
            raise ValueError(f"{' and '.join(bounds)} each set the fairness target. Give one.")
        for floor, (criterion, _) in FLOORS.items():
            if getattr(self, floor) and self.fair != criterion:
                raise ValueError(f"{option(floor)} goes with --fair {criterion}, not {self.fair}.")
        if self.targets and self.trains_alone:
            raise ValueError("--fair needs sums over all sites. Choose another --method.")
        if self.select_share and self.min_recall:
            raise ValueError("--select-share and --min-recall both place the cut-off. Give one.")
        if (self.aim or self.calibrate) and self.trains_alone:
            raise ValueError(
                "Calibration and a cut-off need sums over all sites. Choose another --method."
            )
        if (self.proxies or self.site_checks) and self.trains_alone:
            raise ValueError(
                f"{'--proxies' if self.proxies else '--site-checks'} takes a sum, and --method "
                "local sends nothing. Leave it out."
            )
        if self.aim and self.calibrate is False:
            raise ValueError("A cut-off comes from the calibration. Leave out --no-calibrate.")
        if (self.budget is None) != (self.lifetime_epsilon is None):
            raise ValueError("--budget and --lifetime-epsilon belong together. Give both.")
        if self.budget and self.budget.suffix != ".json":
            raise ValueError(f"--budget must be a file that ends in .json, not {self.budget}.")
        if self.budget and self.dp_epsilon is None:
            raise ValueError(
                "A run without differential privacy would void --budget. Give every run a "
                "--dp-epsilon."
            )
        for name, cuts in self.bins.items():
            if list(cuts) != sorted(set(cuts)):
                raise ValueError(f"--bins for {name!r} must rise, as in {name}=30,50.")
        return self

    @property
    def adapts(self) -> bool:
        return self.method == registry.ADAPT

    @property
    def describes(self) -> bool:
        return self.job == "describe"

    @property
    def validates(self) -> bool:
        return self.job == "validate"

    @property
    def against_additive(self) -> str | None:
        """Why these settings need another model than the additive one, if they do."""
        if self.method not in SUMMING_METHODS:
            return f"does not suit --method {self.method}. Use dbfed or fedavg."
        stated = [name for name in _FOR_NETWORKS if getattr(self, name)]
        stated += [name for name, own in _OF_ADDITIVE.items() if getattr(self, name) not in own]
        if stated:
            return (
                f"takes all rows in each step, at a rate of its own. Leave out {option(stated[0])}."
            )
        return None

    def _against_shared_noise(self) -> str | None:
        if self.dp_epsilon is None:
            return "needs --dp-epsilon. Add it."
        if not self.is_federated or self.method in _NEED_OWN_NOISE:
            why = _NEED_OWN_NOISE.get(self.method, "makes no sums")
            return f"does not suit --method {self.method}, which {why}. Use dbfed or fedavg."
        if not self.encrypt:
            return "needs --encrypt, since one site's upload has too little noise. Add it."
        if self.local_steps != 1 and (self.local_steps or self.names_local_training):
            return (
                "holds only with one step a round, and these options ask for local training. "
                "Give --local-steps 1, and no --local-epochs."
            )
        return None

    @property
    def names_hub_model(self) -> bool:
        return "/" in (self.model or "")

    @property
    def has_library_backbone(self) -> bool:
        """As against a built-in ResNet, of which only the last layer gives features."""
        runs_frozen = self.freeze_backbone and not self.caches_features
        return self.names_hub_model or (self.feature_depths or 1) > 1 or runs_frozen

    @property
    def caches_features(self) -> bool:
        return self.freeze_backbone and not (self.train_last_blocks or self.augment)

    @property
    def standardises_features(self) -> bool:
        return self.caches_features and self.has_library_backbone

    @property
    def validation_share(self) -> float:
        return _VALIDATION * bool(self.patience) if self.validation is None else self.validation

    @property
    def monitored(self) -> str:
        """Clipping makes a model overconfident, so its loss can rise while it still improves."""
        return self.monitor or ("auc" if self.dp_epsilon else "loss")

    @property
    def shares_noise(self) -> bool:
        return self.noise == "shared"

    @property
    def names_local_training(self) -> bool:
        """Such a run has the defaults of local epochs, which have no fine inputs."""
        return bool(self.local_epochs or (self.preset and not self.local_steps))

    def require_honest_site(self, sites: int) -> None:
        if self.shares_noise and (colluders := self.colluding_sites or 1) >= sites:
            raise InputError(
                f"With {sites} site(s) of which {colluders} may collude, none is left to add "
                "noise. Lower --colluding-sites, or use --noise own."
            )

    def require_both_sides(self, sites: Sequence[str]) -> None:
        if self.adapts and not set() < set(self.unlabelled_site or ()) < set(sites):
            raise InputError(
                "--method adapt needs sites with labels, and others that --unlabelled-site names. "
                f"The sites are {listing(sites)}."
            )

    def require_accepted_among(self, sites: Sequence[str]) -> None:
        for site in (one.rpartition(":")[0] for one in self.accept or () if not self.pools_rows):
            if site not in sites:
                raise InputError(f"--accept names no site: {site!r}. {suggestion(site, sites)}")

    def require_test_site_among(self, sites: Sequence[str]) -> None:
        """Across machines it takes part in every sum, with zeros until it is tested on."""
        if self.test_site and (self.test_site not in sites or len(sites) < 3):
            raise InputError(
                "--test-site must be one of the sites, and leave at least two to train. The sites "
                f"are {listing(sites)}."
            )
        if self.test_site and self.method not in (*SUMMING_METHODS, "fedprox"):
            raise InputError(
                f"Across machines, --method {self.method} cannot leave a site out. Use dbfed, "
                "fedavg or fedprox."
            )

    def fewest_among(self, sites: int) -> int:
        """How many of a federation's sites must be there."""
        if self.job or self.test_site:  # no rounds to leave between, or one site with all test rows
            return sites
        return self.fewest_sites or (max(2, min(_FEWEST_SITES, sites)) if self.encrypt else sites)

    @property
    def trains_alone(self) -> bool:
        """Each client has a model of its own, and sends nothing."""
        return self.method == "local"

    @property
    def pools_rows(self) -> bool:
        return self.method == "pooled"

    @property
    def is_federated(self) -> bool:
        return not (self.trains_alone or self.pools_rows)

    @property
    def aim(self) -> Aim | None:
        """Of any cut-off."""
        if self.min_recall:
            return Aim("recall", self.min_recall)
        return Aim("share", self.select_share) if self.select_share else None

    @property
    def aims_at_group_recall(self) -> bool:
        return any(target.setting == "min_group_recall" for target in self.targets)

    @property
    def holds_back_rows(self) -> bool:
        """Under DP a fifth of the rows would drown in the noise, so the aim gets a margin."""
        aims_at_recall = bool(self.min_recall) or self.aims_at_group_recall
        return aims_at_recall and self.dp_epsilon is None and not self.job

    @property
    def targets(self) -> list[Target]:
        """The fairness target of the model, and then the others that the run prepares."""
        first = [Target.stated(self.fair, self)] if self.fair else []
        return list(dict.fromkeys([*first, *map(Target.parse, self.fair_also)]))

    @property
    def alpha(self) -> float | None:
        kind, _, text = self.partition.partition(":")
        try:
            return float(text) if kind == "dirichlet" and 0 < float(text) < math.inf else None
        except ValueError:
            return None

    @property
    def partition_column(self) -> str | None:
        kind, _, name = self.partition.partition(":")
        return name if kind == "column" and name else None

    @property
    def boundary(self) -> tuple[str, str] | None:
        """The column and the value of `test_after`."""
        name, _, value = (self.test_after or "").rpartition("=")
        return None if self.test_after is None else (name.strip(), value.strip())

    @property
    def chooses_test_rows(self) -> bool:
        return bool(self.test_site or self.test_after)

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def changed(self, **settings: Any) -> "TrainConfig":
        return TrainConfig(**self.settings() | settings)

    def to_toml(self) -> str:
        return config_text(self.settings())


def with_test_counts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `exact_test_counts` stated as its opposite, `noise_test_counts`."""
    rest = dict(settings)
    if (exact := rest.pop("exact_test_counts", None)) is None:
        return rest
    if not isinstance(exact, bool) or rest.get("noise_test_counts") == exact:
        raise InputError("Give --exact-test-counts or --noise-test-counts, and not both.")
    return rest | {"noise_test_counts": False} if exact else rest


def _with_criterion(settings: dict[str, Any]) -> dict[str, Any]:
    """A floor is about the rates of one criterion, which need not be named."""
    implied = [criterion for name, (criterion, _) in FLOORS.items() if settings.get(name)]
    return settings | {"fair": implied[0]} if implied and not settings.get("fair") else settings


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _as_option(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] in {"extra_forbidden", "value_error"}:
        return explain(error, TrainConfig)
    name = str(fault["loc"][0])
    hint = {"dp_epsilon": " Try 8 or 1.", "dp_delta": " It lies between 0 and 1: try 1e-5."}
    demand = fault["msg"].removeprefix("Input ")
    return f"{option(name)} {demand}, not {fault['input']!r}.{hint.get(name, '')}"
