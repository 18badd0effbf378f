"""A site's own rules for the runs that it takes part in."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from secure_dbfed.config.groups import network_name
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.registry import BUILT_IN, require_known
from secure_dbfed.storage import Document, read_document

if TYPE_CHECKING:
    from secure_dbfed.core.lifetime import LifetimeLedger

USUAL_LEDGER = "lifetime-ledger.json"
Network = Annotated[str, AfterValidator(network_name)]


class Policy(Document):
    format_version: int = 1
    max_epsilon: float | None = Field(None, gt=0, strict=True)  # of one run
    lifetime_epsilon: Annotated[float, Field(gt=0, strict=True)] | Literal["none"] | None = None
    max_delta: float = Field(1e-5, gt=0, lt=1)  # of one run, and the lifetime budget's δ
    ledger: Path | None = None
    allow_exact_test_counts: StrictBool = False
    require_encryption: StrictBool | None = None  # see `with_defaults`
    require_person: StrictBool = False
    fewest_sites: int = Field(2, ge=2, strict=True)
    allow_shared_noise: StrictBool = False
    colluding_sites: int | None = Field(None, ge=1, strict=True)  # that shared noise must withstand
    models: tuple[Network, ...] = ("additive", "mlp", "linear", "cnn", "resnet18", "resnet34")
    columns: tuple[str, ...] | None = None  # that a run may read, beside the one that names people
    # A plug-in is code that runs beside the rows, so installing it is not enough.
    methods: tuple[str, ...] = ("dbfed", "fedavg", "fairfed", "fedprox", "adapt")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.ledger and self._limit is None:
            raise ValueError("ledger is the record of a lifetime budget. Add lifetime_epsilon.")
        if self.allow_exact_test_counts and self._limit is not None:
            raise ValueError(
                "exact test counts would void lifetime_epsilon, since one run's test rows may be "
                "another's training rows. Remove one of the two."
            )
        if self.allow_shared_noise != (self.colluding_sites is not None):
            raise ValueError(
                "allow_shared_noise = true and colluding_sites belong together. Give both, as in "
                "colluding_sites = 1: how many other sites might side with the coordinator."
            )
        return self

    @classmethod
    def read(cls, path: Path) -> "Policy":
        policy = read_document(path, cls, "A policy is a TOML file, as in: lifetime_epsilon = 20")
        if policy._limit is None:
            return policy
        ledger = policy.ledger.expanduser() if policy.ledger else Path(USUAL_LEDGER)
        if ledger.suffix != ".json":
            raise InputError(f"The ledger in {path} must be a file that ends in .json.")
        return policy.model_copy(update={"ledger": (path.resolve().parent / ledger)})

    def with_defaults(self) -> "Policy":
        """A lifetime budget and encryption are required, unless the policy waives them in words."""
        if self.lifetime_epsilon is None:
            raise InputError(
                "The policy sets no lifetime_epsilon, so a coordinator could repeat runs until "
                "their noise averages out. Set one, such as lifetime_epsilon = 20, or waive it "
                'with lifetime_epsilon = "none".'
            )
        return self.model_copy(update={"require_encryption": self.require_encryption is not False})

    @property
    def _limit(self) -> float | None:
        return None if self.lifetime_epsilon == "none" else self.lifetime_epsilon

    @property
    def needs_privacy(self) -> bool:
        return self.max_epsilon is not None or self._limit is not None

    @property
    def lifetime(self) -> "LifetimeLedger | None":
        if self.ledger is None or self._limit is None:
            return None
        from secure_dbfed.core.lifetime import LifetimeLedger

        return LifetimeLedger(self.ledger, self._limit, self.max_delta)

    def check_method(self, name: object) -> None:
        if name not in self.methods:
            if isinstance(name, str) and name in BUILT_IN:
                require_federated(TrainConfig(method=name))
            raise RefusedError(
                f"The site's policy allows the methods {listing(self.methods)}, not "
                f"{listing([name])}. The site must install a method, and name it under methods."
            )
        try:
            require_known(str(name))
        except InputError:
            raise RefusedError(f"The site has not installed the method {name!r}.") from None

    def allows(self, column: str) -> bool:
        return self.columns is None or name_key(column) in map(name_key, self.columns)

    def check_columns(self, names: Iterable[str]) -> None:
        if others := [name for name in names if not self.allows(name)]:
            raise RefusedError(f"The site's policy does not list {listing(others)} under columns.")

    def check_columns_of(self, schema: Schema) -> None:
        self.check_columns(column.name for column in schema.columns if column.type != "ignore")

    def check_model(self, name: str) -> None:
        if name not in self.models:
            raise RefusedError(
                f"The site's policy allows the models {listing(self.models)}, not {name!r}."
            )

    def check_sum_of(self, sites: int, config: TrainConfig) -> None:
        """Where only so many sites have rows in a sum. A lone site's ε holds all the same."""
        if max(sites, 2) < self.fewest_sites:
            raise RefusedError(
                f"The site's policy asks for {self.fewest_sites} sites in every sum, and some sums "
                f"of this run hold the rows of only {sites}."
            )
        if sites == 1 and self.require_encryption and config.dp_epsilon is None:
            raise RefusedError(
                "The site's policy requires encryption, which hides nothing from the other sites "
                "where a sum holds one site's rows alone. Add --dp-epsilon."
            )

    def check(self, config: TrainConfig, sites: int) -> None:
        """Call it again once the defaults are filled in."""
        require_federated(config)
        if config.model and not config.job:
            self.check_model(config.model)
        if config.test_site:
            self.check_sum_of(sites - 1, config)
        if self.require_encryption and not config.encrypt:
            raise RefusedError(
                "The site's policy requires encryption. Add --encrypt, or have the site set "
                "require_encryption = false."
            )
        if self.require_encryption and config.adapts and config.dp_epsilon is None:
            raise RefusedError(
                "The site's policy requires encryption, and in an adaptation that does not hide a "
                "lone source's or target's update from the other sites. Add --dp-epsilon."
            )
        if sites < self.fewest_sites:
            raise RefusedError(
                f"The site's policy asks for at least {self.fewest_sites} sites, not {sites}."
            )
        if config.adapts and self.fewest_sites > 2:
            raise RefusedError(
                f"The site's policy asks for {self.fewest_sites} sites in every sum, and some sums "
                "of an adaptation hold only the sources or only the targets."
            )
        if (config.fewest_sites or sites) < self.fewest_sites:
            raise RefusedError(
                f"The site's policy asks for {self.fewest_sites} sites in every sum. "
                f"Set fewest_sites = {self.fewest_sites} in the config."
            )
        if self.needs_privacy:
            self._check_privacy(config)
        if config.shares_noise:
            self._check_shared_noise(config)

    def _check_shared_noise(self, config: TrainConfig) -> None:
        if self.colluding_sites is None:
            raise RefusedError(
                "The site's policy does not allow shared noise. Use --noise own, or have the site "
                "set allow_shared_noise = true and colluding_sites."
            )
        if (config.colluding_sites or 1) < self.colluding_sites:
            raise RefusedError(
                f"The site's policy asks that shared noise withstands {self.colluding_sites} "
                f"colluding sites. Give --colluding-sites {self.colluding_sites}."
            )

    def _check_privacy(self, config: TrainConfig) -> None:
        if config.dp_epsilon is None:
            raise RefusedError("The site's policy requires differential privacy. Add --dp-epsilon.")
        if self.max_epsilon is not None and config.dp_epsilon > self.max_epsilon:
            raise RefusedError(
                f"The site's policy allows ε={self.max_epsilon:g} for a run, "
                f"not {config.dp_epsilon:g}. Lower --dp-epsilon."
            )
        if (config.dp_delta or 0) > self.max_delta:
            raise RefusedError(
                f"The site's policy allows δ={self.max_delta:g}, not {config.dp_delta:g}. "
                "Lower --dp-delta."
            )

    def check_test_counts(self, offered: TrainConfig) -> None:
        """Unless the offer says otherwise, a new private run noises them."""
        is_exact = offered.noise_test_counts is False
        if is_exact and self.needs_privacy and not self.allow_exact_test_counts:
            raise RefusedError(
                "The site's policy requires noise on test counts. Leave out --exact-test-counts."
            )


def require_federated(config: TrainConfig) -> None:
    if not config.is_federated:
        raise RefusedError(
            f"The {config.method} method needs no federation. Choose another method."
        )
