"""`plan`. It makes a run's real privacy plans, and trains on made-up rows alone."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from hashlib import sha256
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from secure_dbfed.config import groups
from secure_dbfed.config.reading import column_choices
from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.config.stated import ConfigLike, settings_of
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import TEST_COUNTS, with_extras
from secure_dbfed.core.sharing import own_part
from secure_dbfed.core.units import unit_of
from secure_dbfed.data import roles
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.partitions import TEST_SHARE, require_few_clients
from secure_dbfed.data.schema import Schema, require_shareable, require_stated
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError
from secure_dbfed.planning.groups import Noise, Shares, outlooks, rows_needed, shares_in
from secure_dbfed.planning.made_up import made_up_rows, plain_schema
from secure_dbfed.planning.page import plan_page
from secure_dbfed.planning.people import Weight, weights
from secure_dbfed.planning.sections import Charge, Loss, Option, PlanReport
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.results.totals import drafts_behind
from secure_dbfed.runs import budget
from secure_dbfed.runs.simulation import as_trained, planned, resolved
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.runs.survey import PrivateSurveyor
from secure_dbfed.runs.training import train
from secure_dbfed.stages.people import ROWS_OF_PEOPLE
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.folder import fresh_path
from secure_dbfed.store.private import make_folder
from secure_dbfed.store.report import Section, Training
from secure_dbfed.store.starting import require_empty

EPSILONS = 1.0, 3.0, 8.0

_MOST_CELLS = 1_500_000  # that are made up, which takes seconds
_MADE_UP_TESTS, _FEWEST_ROWS = 5000, 20
_MOST_EACH = 1000  # rows of a person
_COMMON_CLASS = 0.75  # of two, unless the shares are stated
_OF_COLUMNS = "target", "sensitive", "drop", "bins"
_PLANNED = set(groups.names_in(*groups.SHARED_GROUPS)) - {"dp_epsilon", "accept"}


def plan(
    config: ConfigLike = None,
    *,
    rows: Sequence[int],
    test_rows: int | None = None,
    shares: Shares | None = None,
    rows_per_person: float | None = None,
    out: str | Path | None = None,
    progress: bool = False,
) -> Section:
    """Write what runs would cost and show, to `out`, and return the content of its report.json.

    `config` is as for `train`. It needs a `schema`, and its `dp_epsilon` may be a list. `rows` has
    the size of each site's file, and `test_rows` that of a separate test file. `shares` are those
    expected of the classes and the groups, as in {"sex": {"Female": 0.3}}. With a person column
    the sizes count people, who have `rows_per_person` on average.
    """
    settings = settings_of(config)
    epsilons = np.ravel(settings.pop("dp_epsilon", None) or EPSILONS).tolist()
    ledger, limit = settings.pop("budget", None), settings.pop("lifetime_epsilon", None)
    each = [TrainConfig(**settings, dp_epsilon=one) for one in dict.fromkeys(epsilons)]
    if (ledger and limit is None) or not 0 < (1 if limit is None else limit) < math.inf:
        raise InputError("Give a positive --lifetime-epsilon, which a --budget file lacks.")
    schema, folder = _schema_of(each[0]), Path(out) if out else fresh_path("plan")
    require_few_clients(len(rows))
    fewest = min(sum(rows), _FEWEST_ROWS if test_rows is None else test_rows)
    if fewest < _FEWEST_ROWS or not all(0 < own <= 10**9 for own in rows):
        raise InputError(
            "Give each site's --rows, from 1 up to a billion. Their sum, and any --test-rows, "
            f"must be at least {_FEWEST_ROWS}."
        )
    require_empty(folder)
    trained = [round(own * (1 if test_rows else 1 - TEST_SHARE)) for own in rows]
    tested = test_rows or max(sum(rows) - sum(trained), 1)
    person = not column_choices(each[0]).by_row and (each[0].person or schema.person)
    if rows_per_person is not None and not (person and 1 <= rows_per_person <= _MOST_EACH):
        raise InputError(
            f"--rows-per-person is an average from 1 to {_MOST_EACH}. It needs --person, or a "
            "schema with a person column."
        )
    with TemporaryDirectory() as scratch, showing_progress(progress):
        study = _Study(
            schema, trained, tested, shares or {}, bool(person), rows_per_person, Path(scratch)
        )
        path = Path(ledger or Path(scratch, "budget.json"))
        options = [study.option(one, path, limit) for one in track(each, "Trying each ε")]
    assert schema.target is not None
    usual = TrainConfig().settings()
    report = PlanReport(
        format_version=1,
        kind="plan",
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        schema_sha256=sha256(schema.to_toml().encode()).hexdigest(),
        target=schema.target,
        sensitive=list(schema.sensitive),
        inputs=[column.name for column in schema.inputs],
        unit=unit_of(bool(person)),
        rows=list(rows),
        rows_per_person=rows_per_person,
        test_rows=tested,
        class_shares=dict(zip(roles.class_names(schema), study.class_shares, strict=True)),
        states_class_shares=None not in shares_in(schema, schema.target, shares or {}),
        states_lifetime=limit is not None,
        schema_epsilon=next((one.epsilon for one in study.drafts), None),
        settings={
            n: v for n, v in each[0].settings().items() if n in _PLANNED and v != usual.get(n)
        },
        options=options,
    )
    make_folder(folder)
    write_atomically(folder / "report.html", plan_page(report))
    write_atomically(folder / "report.json", to_json(report.content()))
    return report.content()


def _schema_of(config: TrainConfig) -> Schema:
    if config.schema_file is None:
        raise InputError("Give --schema. Write one by hand, or have describe make one.")
    if config.adapts or config.noise_test_counts is False:
        raise InputError("plan is for train and serve, with test rows that ε covers.")
    schema = Schema.read(config.schema_file)
    require_shareable(schema)
    open_ = [one.name for one in schema.open_columns if one.name != schema.person]
    remedy = "State them, or have describe make the schema."
    require_stated(schema, config.schema_file, open_, "plan reads no rows", remedy)
    for name in _OF_COLUMNS:
        stated = getattr(config, name)
        if stated and stated != getattr(schema, name, None):
            raise InputError(f"In a plan the schema decides about columns. Drop {option(name)}.")
    labelled = {"positive_label": config.positive_label or schema.positive_label}
    return schema.model_copy(update=labelled).with_roles_settled()


@dataclass
class _Study:
    schema: Schema
    sizes: Sequence[int]  # of each site's training rows
    test_rows: int
    shares: Shares
    by_person: bool
    rows_per_person: float | None
    scratch: Path

    def __post_init__(self) -> None:
        assert self.schema.target is not None
        stated = shares_in(self.schema, self.schema.target, self.shares)
        outlooks(self.schema, self.shares, self.test_rows, [])  # a mistake shows at once
        rest = (1 - sum(filter(None, stated))) / max(1, stated.count(None))
        self.class_shares = [rest if one is None else one for one in stated]
        if stated == [None, None]:
            self.class_shares = [_COMMON_CLASS] * 2
            self.class_shares[roles.described(self.schema)["positive"]] = 1 - _COMMON_CLASS
        self._plain, self._path = plain_schema(self.schema), self.scratch / "schema.toml"
        self._path.write_text(self._plain.to_toml(), "utf-8")
        part = min(1, _MOST_CELLS / len(self._plain.columns) / sum(self.sizes))
        self._made_up = [max(math.ceil(part * own), _FEWEST_ROWS // 2) for own in self.sizes]
        # A few rows give a result that depends on their luck.
        self._seeds = range(int(np.clip(12_000 // sum(self.sizes), 1, 5)))
        self._references: dict[tuple[str | None, int], np.ndarray] = {}
        sites, test = self._rows(0)
        with _quietly():
            config = TrainConfig(schema=self._path, device="cpu")
            dataset = load_dataset(config, Supplied(sites, test))[1]
        people = np.arange(len(dataset.test)) if self.by_person else None
        self._dataset = replace(dataset, test=replace(dataset.test, people=people))
        self.drafts = [*map(_described, drafts_behind(replace(dataset, schema=self.schema)))]

    def option(self, stated: TrainConfig, ledger: Path, limit: float | None) -> Option:
        assert stated.dp_epsilon is not None
        sizes = dict(zip(self._dataset.clients, self.sizes, strict=True))
        counting = PrivateSurveyor(stated.dp_epsilon, stated.dp_delta).for_counts
        dataset: Dataset = replace(self._dataset, survey=Survey(sizes=sizes, epsilon=counting))
        if stated.validation_share:
            dataset = replace(dataset, validation=dataset.test)
        dataset = as_trained(stated, dataset)
        config, plans = resolved(stated, dataset), planned(stated, dataset)
        sites, classes = len(plans["test"]), len(dataset.classes)
        # Across machines a run keeps budget aside, in case a site is lost in its last sums.
        apart = planned(stated, dataset, may_lose_sites=True) if sites > 1 else plans
        least, most = (_deviation(one["test"], TEST_COUNTS) for one in (plans, apart))
        light = heavy = Weight()
        if self.by_person:
            deviation = _deviation(plans["training"], ROWS_OF_PEOPLE)
            light, heavy = weights(sum(self.sizes), deviation, self.rows_per_person)
        noises = Noise(least * light.noise, light.effect), Noise(most * heavy.noise, heavy.effect)

        def charge(limit: float) -> Charge:
            lifetime = LifetimeLedger(ledger, limit, budget.LIFETIME_DELTA, unit_of(self.by_person))
            due = (
                budget.due(lifetime, [[*chain(*one.values())]], self.drafts)
                for one in (plans, apart)
            )
            counted = lifetime.counted_with(*next(due))
            # A site also pays for the count with which it answers an offer.
            at_site = max(counted, lifetime.counted_with(*next(due), with_extras((), counting, 0)))
            return Charge(
                counted_epsilon=counted,
                counted_at_a_site=at_site,
                counted_before=lifetime.balance()["counted_epsilon"],
                lifetime_epsilon=limit,
                fits=at_site <= limit,
            )

        found = charge(limit or stated.dp_epsilon)
        while limit is None and not found.fits:  # how a ledger counts depends on its limit
            found = charge(math.ceil(found.counted_at_a_site * 10.1) / 10)
        assert config.model and config.dp_delta
        return Option(
            epsilon=stated.dp_epsilon,
            delta=config.dp_delta,
            model=config.model,
            releases=plans["training"][0].releases,
            test_count_noise=least * light.most,
            test_count_noise_at_most=most * heavy.most,
            loss=self._loss(stated, config.model),
            group_rows_needed=rows_needed(noises, classes),
            outcome_rows_needed=rows_needed(noises, classes, of_outcome=True),
            groups=outlooks(self.schema, self.shares, self.test_rows, noises),
            lifetime=found,
        )

    def _loss(self, stated: TrainConfig, model: str) -> Loss:
        """Against the same model without noise, on the same rows."""
        settings = {name: value for name, value in stated.settings().items() if name in _PLANNED}
        settings |= {"model": model, "monotone": None, "schema": self._path, "device": "cpu"}
        if not stated.shares_noise:  # encryption changes no model
            settings |= {"encrypt": False, "fewest_sites": None}
        privacy = groups.names_in(groups.PrivacySettings)
        exact = {name: value for name, value in settings.items() if name not in privacy}
        settings |= {"dp_epsilon": stated.dp_epsilon, "noise_test_counts": False}
        for seed in self._seeds:
            if (model, seed) not in self._references:
                self._references[model, seed] = self._trained(exact, seed)
        best = np.mean([self._references[model, seed] for seed in self._seeds], 0)
        auc, accuracy = (best - np.mean([self._trained(settings, s) for s in self._seeds], 0)).clip(
            0
        )
        return Loss(auc=auc, accuracy=accuracy, auc_without_noise=best[0], rows=sum(self._made_up))

    def _trained(self, settings: dict[str, Any], seed: int) -> np.ndarray:
        sites, test = self._rows(seed)
        # Made-up groups say nothing about fairness, and a check could only raise a false alarm.
        accepted = [f"{site}:{check}" for site in sites for check in ("outcome", "values")]
        with TemporaryDirectory(dir=self.scratch) as folder, _quietly():
            run = train(settings | {"accept": accepted}, data=sites, test=test, out=f"{folder}/run")
        return np.array([run.report["scores"]["auc"] or 0.5, run.report["accuracy"]])

    def _rows(self, seed: int) -> tuple[dict[str, Any], Any]:
        ends = np.cumsum([0, *self._made_up]).tolist()
        table = made_up_rows(self._plain, ends[-1] + _MADE_UP_TESTS, self.class_shares, seed)
        sites = {f"site-{n}": table[low:high] for n, (low, high) in enumerate(pairwise(ends), 1)}
        return sites, table[ends[-1] :]


def _deviation(plans: Sequence[PrivacyPlan], what: str) -> float:
    """In the sum over all sites."""
    return own_part(plans[0].release(what), len(plans)) * math.sqrt(len(plans))


def _described(draft: Training) -> Training:
    """A ledger holds the whole description that a schema came from, not only its draft."""
    from secure_dbfed.core.accounting import single_release_noise  # slow to import

    ((release,),) = draft.releases
    counting = PrivateSurveyor(draft.epsilon, draft.delta).for_counts
    whole = single_release_noise(draft.epsilon - counting, draft.delta)
    if release.noise_multiplier <= whole:  # the draft was all that its ε paid for
        return draft
    rest = release.model_copy(update={"noise_multiplier": whole})
    return draft.model_copy(update={"releases": (with_extras([rest], counting, 0),)})


@contextmanager
def _quietly() -> Iterator[None]:
    """Warnings about made-up rows would be taken for warnings about the study."""
    log = logging.getLogger("secure_dbfed")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
