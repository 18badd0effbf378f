"""All that a run hands over for its results and its report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.data.examples import Dataset
from secure_dbfed.fairness.findings import FittedRules
from secure_dbfed.fairness.sections import Proxy, Selection
from secure_dbfed.federation.journal import HeldOut
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.stage import Stage, State
from secure_dbfed.results.own_metrics import Models
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.stages.network.learner import Learner
from secure_dbfed.stages.network.stage import Trained
from secure_dbfed.store.arrays import Arrays
from secure_dbfed.store.attendance import Keys, Span
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import ClientPrivacy, PrivacyTotal


@dataclass(frozen=True)
class OneSite:
    """What only a site across machines has to say."""

    run: str
    name: str
    absences: Sequence[Span]
    spending: Sequence[ClientPrivacy]  # of every site, as the coordinator or the plan states it


@dataclass(frozen=True)
class Outcome:
    config: TrainConfig
    dataset: Dataset
    folder: RunFolder  # the run's own, also where results are rebuilt elsewhere
    site_rows: Mapping[str, int]  # of the whole federation, absent sites too
    learner: Learner
    state: State
    forfeited: tuple[int, ...]
    sums: int
    trained: Trained
    fit: FittedRules
    placed: Selection | None  # what any cut-off does to the training rows
    proxies: list[Proxy] | None
    evaluated: Evaluated | None  # None where each site judges by itself
    result_of: Callable[[type[Stage[Any]]], Any]  # any other stage
    scored: Callable[[], Models]  # the exact test rows in this process
    model_arrays: Callable[[], Arrays]
    ledgers: Sequence[Ledger]
    held_out: HeldOut
    has_test_file: bool
    lifetime: LifetimeLedger | None
    meter: Meter | None  # under encryption
    keys: Sequence[Keys]
    site: OneSite | None
    sweep_total: PrivacyTotal | None

    @property
    def judges_own_rows(self) -> bool:
        """Whether the run's metrics are exact figures of the test rows in this process."""
        return self.site is None and not self.config.noise_test_counts
