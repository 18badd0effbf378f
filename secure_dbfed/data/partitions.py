"""Where each row goes: to which site, and to training, validation or testing.

Each row or person is placed by itself, so one person more moves nobody else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from secure_dbfed.data.examples import Dataset, Examples, Notices, Units
from secure_dbfed.data.hashing import one_for_each, text_hashes, uniform
from secure_dbfed.data.spelling import sort_key, value_key
from secure_dbfed.data.survey import Survey, Surveyor
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.migrations import splits

TEST_SHARE = 0.2
MOST_CLIENTS = 1000
TRAINING, VALIDATION, TEST = range(3)
LEFT_OUT = -1

_SITE, HOLDING_BACK = 3, 4  # with the parts above, the salts of a unit's draws
_MOST_DRAWS = 1000


@dataclass(frozen=True)
class Owners:
    """The sites that the data names."""

    names: Sequence[str]
    codes: np.ndarray  # each row's place among them, or -1
    are_public: bool = True  # otherwise they are a column's values, in every spelling


@dataclass(frozen=True)
class Split:
    clients: int
    alpha: float | None  # of a Dirichlet partition
    seed: int
    site: str | None = None  # all rows are this site's, and other sites hold the rest
    validation: float = 0.0
    surveyor: Surveyor | None = None  # for a new private run
    survey: Survey | None = None  # of a run that has begun
    test_site: str | None = None
    describes: bool = False  # no row is held out, and each keeps its cells
    is_drafted: bool = False  # the schema is a private draft

    @property
    def may_be_empty(self) -> bool:
        """Others have a say in the classes, so a refusal would tell them that no row has one."""
        return self.site is not None and (self.describes or (self.is_drafted and self.is_private))

    @property
    def is_private(self) -> bool:
        return bool(self.surveyor or (self.survey and self.survey.sizes))

    @property
    def by_position(self) -> bool:
        return bool(self.survey and self.survey.by_position)

    def require_variety(self, labels: np.ndarray, groups: np.ndarray) -> None:
        """One site of several may well hold a single class or group."""
        if self.site is None and groups.max() < 0:
            raise InputError(
                "No row has a group. Fill some in, or name another --sensitive column."
            )
        for codes, what in ((labels, "value of the target"), (groups[groups >= 0], "group")):
            if self.site is None and codes.min() == codes.max():
                raise InputError(f"The rows hold only one {what}. Check the column and its --bins.")

    def parts(self, keys: np.ndarray, *, holds_out: bool) -> np.ndarray:
        is_test = uniform(keys, self.seed, TEST) < TEST_SHARE * holds_out
        is_aside = uniform(keys, self.seed, VALIDATION) < self.validation
        return np.select([is_test, is_aside], [TEST, VALIDATION], TRAINING)

    def place(
        self, units: Units, usable: np.ndarray, owners: Owners | None, *, holds_out: bool
    ) -> "Placement":
        """`usable` marks the rows that can be learnt from, as far as their own cells tell."""
        is_chosen = bool(self.test_site) or units.lateness is not None
        if is_chosen and not holds_out:
            raise InputError("This data has test rows of its own, so no others can be chosen.")
        parts = self.parts(units.keys, holds_out=holds_out and not is_chosen)
        if self.site:
            owners = Owners([self.site], np.zeros(len(parts), np.int64))
        survey, moved, test_site, lateness = self.survey, 0, None, units.lateness
        if self.test_site:
            test_site, lateness, owners = self._leaving_out(units, usable, owners)
        if lateness is not None:
            parts = _with_chosen_tests(parts, lateness, units, usable)
            usable = usable & (parts != LEFT_OUT) & ~((parts == TEST) & bool(test_site))
        trained = usable & (parts == TRAINING)
        counted = units.one_row_each(trained)
        if owners is None:
            names = [f"client-{client}" for client in range(self.clients)]
            sites = self.dealt(units, counted)
        else:
            if not self.by_position:
                before, owners = owners.codes, _at_one_site(units, owners, usable)
                moved = int((before != owners.codes)[usable].sum())
            if not owners.are_public:
                if self.surveyor:
                    survey = self.surveyor.find_sites(owners.names, owners.codes[counted])
                    survey = _by_value(survey)
                owners = owners_among(list((survey and survey.sizes) or ()), owners)
            names = list(owners.names)
            sites = np.where(owners.codes < 0, self.evenly(units.keys, len(names)), owners.codes)
        if survey is None:
            survey = self.surveyor.count(names, sites[counted]) if self.surveyor else Survey()
        if test_site:
            sites = np.where(parts == TEST, 0, sites)
        if test_site == self.site and self.site and survey.sizes:  # all know that it trains on none
            survey = survey.model_copy(update={"sizes": {self.site: 1}})
        held = TEST_SHARE * (holds_out and not is_chosen)
        return Placement(
            self, units, names, sites, parts, trained, owners, survey, held, moved, test_site
        )

    def _leaving_out(
        self, units: Units, usable: np.ndarray, owners: Owners | None
    ) -> tuple[str, np.ndarray, Owners]:
        """The test site's name, 1 for each of its rows, and the sites that train."""
        assert self.test_site is not None
        if owners is None:
            sites = self.dealt(units, units.one_row_each(usable))
            owners = Owners([f"client-{client}" for client in range(self.clients)], sites)
        is_tested = owners_among([self.test_site], owners).codes == 0
        if self.site:
            return self.test_site, np.full(len(usable), 1.0 * (self.site == self.test_site)), owners
        if not (is_tested & usable).any():
            names = owners.names if owners.are_public else ()
            known = suggestion(self.test_site, names) if names else "Check its spelling."
            raise InputError(f"No row belongs to the --test-site {self.test_site!r}. {known}")
        if is_tested[usable].all():
            raise InputError("--test-site leaves no site to train. Give the other sites' rows too.")
        is_kept = np.array([value_key(name) != value_key(self.test_site) for name in owners.names])
        places = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)
        others = replace(
            owners, names=[*compress(owners.names, is_kept)], codes=places[owners.codes]
        )
        # Under DP, how the rows spell it is not known.
        name = owners.names[int(is_kept.argmin())] if owners.are_public else self.test_site
        return name, is_tested.astype(float), others

    def evenly(self, keys: np.ndarray, sites: int, *salts: int) -> np.ndarray:
        return np.asarray(uniform(keys, self.seed, _SITE, *salts) * sites, np.int64)

    def dealt(self, units: Units, counted: np.ndarray) -> np.ndarray:
        """Under DP a site may come out empty, since another draw would depend on the rows."""
        if self.clients > len(counted):
            raise InputError(
                f"There are more sites ({self.clients:,}) than training rows or people "
                f"({len(counted):,}). Lower --clients."
            )
        require_few_clients(self.clients)
        for draw in range(_MOST_DRAWS):
            sites = self._draw(units, draw)
            is_full = np.bincount(sites[counted], minlength=self.clients).all()
            if is_full or self.is_private or self.by_position:
                return sites
        raise InputError(
            f"Each of {_MOST_DRAWS} draws of the partition leaves a site empty, with no "
            "rows. Raise the Dirichlet alpha, or lower --clients."
        )

    def _draw(self, units: Units, draw: int = 0) -> np.ndarray:
        """Even shares, or Dirichlet shares of each stratum that follow from its name alone."""
        if self.alpha is None:
            return self.evenly(units.keys, self.clients, draw)
        strata = units.strata
        if units.are_people:
            strata = strata[one_for_each(units.keys, strata)]
        chances, sites = (
            uniform(units.keys, self.seed, _SITE, draw),
            np.empty(len(strata), np.int64),
        )
        for stratum in np.unique(strata):
            generator, rows = np.random.default_rng([self.seed, draw, stratum]), strata == stratum
            ends = generator.dirichlet(np.full(self.clients, self.alpha)).cumsum()[:-1]
            sites[rows] = np.searchsorted(ends, chances[rows], side="right")
        return sites


@dataclass(frozen=True)
class Placement:
    """Of all rows of the training files, usable or not."""

    split: Split
    units: Units
    names: Sequence[str]
    sites: np.ndarray
    parts: np.ndarray
    trained: np.ndarray  # marks the usable training rows
    owners: Owners | None
    survey: Survey
    held: float  # the share that is held out at random
    moved: int  # rows, to the one site at which their person counts
    test_site: str | None = None

    @property
    def all_units(self) -> int:
        """Under DP, about how many rows or people the files hold."""
        return round(self.survey.total / (1 - self.held) / (1 - self.split.validation))

    def dataset(
        self,
        examples: Examples,
        kept: np.ndarray,
        test: tuple[Examples, Units, np.ndarray | None] | None,
        notices: Notices,
        **described: Any,
    ) -> Dataset:
        """`examples` are the rows `kept`. A `test` file's come with any sites that they name."""
        split, sites, parts = self.split, self.sites[kept], self.parts[kept]
        if split.by_position:
            sites, parts = self._by_position(examples, kept)
        training = [
            np.flatnonzero((parts == TRAINING) & (sites == n)) for n in range(len(self.names))
        ]
        empty = [name for name, rows in zip(self.names, training, strict=True) if not len(rows)]
        empty *= not split.may_be_empty
        if empty and self.test_site not in empty and (self.owners or not split.is_private):
            remedy = "Remove them" if self.units.lateness is None else "Move --test-after later"
            raise InputError(f"No training rows are left for {listing(empty)}. {remedy}.")
        aside, held = np.flatnonzero(parts == VALIDATION), np.flatnonzero(parts == TEST)
        if split.validation and not len(aside):
            raise InputError(
                "There are too few rows to set any aside. Use --validation 0, without --patience."
            )
        if self.held and not (len(held) or split.may_be_empty):
            raise InputError("There are too few rows to hold any out. Add rows, or give --test.")
        if test is None and not (len(held) or split.site or split.describes):
            raise InputError(
                "No row is left to test on, of a person who is not trained on too. Choose an "
                "earlier --test-after, or another --test-site."
            )
        if unused := int((parts == LEFT_OUT).sum()):
            described["rows_left_out"] = described.get("rows_left_out", 0) + unused
            notices.private.append(
                f"{unused:,} rows are neither trained nor tested on. They would be test rows of "
                "people who are trained on, or have no value for --test-after."
            )
        if test is None:
            tested, test_sites = examples.select(held), sites[held]
            whose = test_sites if self.owners else None
        else:
            tested, units, whose = test
            test_sites = split.evenly(units.keys, len(self.names))
            if whose is not None:
                named = Owners(self.names, np.where(whose < 0, test_sites, whose))
                test_sites = _at_one_site(units, named, np.ones(len(whose), bool)).codes
        is_dealt = (parts == TRAINING) | (not self.test_site)
        if self.owners and (strays := int((self.owners.codes[kept] < 0)[is_dealt].sum())):
            notices.private.append(
                f"{strays:,} rows name a site that is too small to be found under this ε, and are "
                "dealt among the others. To keep such sites, list them as that column's categories "
                "in a schema."
            )
        if self.moved:
            notices.private.append(
                "Some people have rows at several sites. Each counts at one of them, so "
                f"{self.moved:,} rows were moved there."
            )
        return Dataset(
            clients={
                n: examples.select(rows) for n, rows in zip(self.names, training, strict=True)
            },
            test=tested,
            test_sites=test_sites,
            test_owners=whose,
            test_site=self.test_site,
            validation=examples.select(aside) if len(aside) else None,
            validation_sites=sites[aside],
            units=self.units.select(kept[np.concatenate(training)]),
            survey=self.survey,
            notices=notices,
            **described,
        )

    def _by_position(self, examples: Examples, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        split, people, copies = self.split, examples.people, self.units.select(kept).copies
        generator, parts = np.random.default_rng(split.seed), np.full(len(kept), TRAINING)
        sites = self.sites[kept] * (self.owners is not None)
        if self.held:
            parts[splits.held_out(sites, generator, people, copies)] = TEST
        rest = np.flatnonzero(parts == TRAINING)
        people = None if people is None else people[rest]
        if self.owners is None:
            strata = (examples.groups * (examples.labels.max() + 1) + examples.labels)[rest]
            sites = split.evenly(self.units.keys[kept], split.clients)  # for the test rows
            sites[rest] = splits.dealt(strata, split.clients, split.alpha, generator, people)
        aside = splits.set_aside(sites[rest], split.validation, split.seed, people)
        parts[rest[aside]] = VALIDATION
        return sites, parts


def owners_among(names: Sequence[str], written: Owners) -> Owners:
    """The rows' sites by these names, however they are spelt."""
    places = {value_key(name): place for place, name in enumerate(names)}
    codes = np.array([*(places.get(value_key(name), -1) for name in written.names), -1])
    return Owners(names, codes[written.codes])


def _with_chosen_tests(
    parts: np.ndarray, lateness: np.ndarray, units: Units, usable: np.ndarray
) -> np.ndarray:
    """A person with rows on both sides is trained on, and their later rows are left out.

    Nobody may be in two parts. Testing on them would pick the training rows by what came after.
    """
    parts = np.select([lateness == 0, lateness == 1], [parts, TEST], LEFT_OUT)
    if units.are_people:
        parts[(parts == TEST) & np.isin(units.keys, units.keys[usable & (lateness == 0)])] = (
            LEFT_OUT
        )
    return parts


def _at_one_site(units: Units, owners: Owners, usable: np.ndarray) -> Owners:
    """All the rows of a person go to one of their sites, so that they are charged once."""
    if not units.are_people:
        return owners
    names = np.append(text_hashes(owners.names), np.uint64(0))
    keys = np.where(usable, units.keys, ~units.keys)  # other rows have no say
    return replace(owners, codes=owners.codes[one_for_each(keys, names[owners.codes])])


def _by_value(survey: Survey) -> Survey:
    """Spellings of one site are merged, and the sites are put in order."""
    names: dict[str, str] = {}
    sizes: dict[str, int] = {}
    for name, size in sorted((survey.sizes or {}).items(), key=lambda one: sort_key(one[0])):
        first = names.setdefault(value_key(name), name)
        sizes[first] = sizes.get(first, 0) + size
    return survey.model_copy(update={"sizes": sizes})


def require_few_clients(clients: int) -> None:
    if clients > MOST_CLIENTS:
        raise InputError(
            f"{clients:,} sites are more than the limit of {MOST_CLIENTS:,}. "
            "Lower --clients, or partition by a column with fewer values."
        )
