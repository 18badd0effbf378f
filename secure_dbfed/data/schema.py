"""What each column means. Declared public, it is all that input preparation may use."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from secure_dbfed.data.calendars import date_of, days_of
from secure_dbfed.data.spelling import category_places, code_key, key_among, name_key, value_key
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.parts import OTHER
from secure_dbfed.storage import Document, read_document

MOST_COLUMNS = 5000
MOST_CATEGORIES = 1000
MOST_CLASSES = 100
MOST_GROUPS = 100
MOST_INPUTS = 20_000
MOST_DEFAULT_KNOTS, SHARED_KNOTS = 32, 2000  # for one number, and for all of them together

# A value is written into a drafted schema only if this many rows share it, or lie beyond it.
FEWEST_ROWS = 5

POOLED = OTHER
MISSING_MARKERS = ("?", "NA", "n/a", "#N/A", "NaN", "null")
# Missing whatever the markers are, as an empty cell is.
EXCEL_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!")

_TABLES = re.compile(r"\n\[(merge|meanings)\]$", re.MULTILINE)
_HEADER = """\
# A secure-dbfed schema. While `public` is false, it counts as read from private rows and lies
# outside ε. Set it to true once every bound and category below is known without those rows.

"""
_PRIVATE_HEADER = """\
# A secure-dbfed schema, drafted with differential privacy. It may be shared.
# Add only what is known without the rows, and keep [private_draft], which says what it cost.

"""


def _texts(given: object) -> object:
    """One value may stand without brackets, and true or false without quotes."""
    values = given if isinstance(given, list | tuple) else [given]
    return [str(value) if isinstance(value, bool) else value for value in values]


Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]


class Column(Document):
    """A column with only a name is drafted from the data."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field(min_length=1)
    type: Literal["number", "date", "category", "ignore"] | None = None
    min: float | None = None  # that of a date is written as a date, and held as days since 1970
    max: float | None = None
    day_first: bool | None = None  # whether 01/02/2024 is in February
    scale: Literal["linear", "log"] = "linear"
    integer: bool = False
    knots: int | None = Field(default=None, ge=2, le=256)
    fine_knots: int | None = Field(default=None, ge=2, le=1024)  # a second, closer set of them
    cuts: tuple[float, ...] = ()  # make a number a target or a group; a cut ends its bin
    categories: Texts | None = None
    merge: dict[str, Texts] | None = None  # for a category, the other values that count as it
    pooled: bool = False  # values that are not listed count as "(other)"
    missing: Texts = ()  # beside the schema's markers
    # The share of rows with a value, and of those values that are listed or in bounds. They never
    # come from exact rows, since a user may declare the schema public.
    filled: float | None = Field(default=None, ge=0, le=1)
    known: float | None = Field(default=None, ge=0, le=1)
    reason: str | None = None  # why it is ignored
    # Words for readers. They change no model and cost no budget.
    unit: str | None = Field(default=None, max_length=100)
    meanings: dict[str, Annotated[str, Field(max_length=500)]] | None = None  # by category

    @model_validator(mode="before")
    @classmethod
    def _dates_as_days(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        bounds = {end: given[end] for end in ("min", "max") if given.get(end) is not None}
        is_dated = any(isinstance(bound, date) for bound in bounds.values())
        if given.get("type") is None and (is_dated or given.get("day_first") is not None):
            given = given | {"type": "date"}
        if given.get("type") != "date" and not (is_dated and given["type"] == "ignore"):
            return given
        try:
            dates = {end: datetime.fromisoformat(str(bound)) for end, bound in bounds.items()}
        except ValueError as error:
            fault = "its min and max must be dates, such as 2024-01-31"
            raise ValueError(f"column {given.get('name')!r}: {fault}.") from error
        return given | {end: days_of(bound) for end, bound in dates.items()}

    @field_validator("merge")
    @classmethod
    def _each_value_once(cls, merge: dict[str, Texts] | None) -> dict[str, Texts] | None:
        each = ({*map(code_key, (name, *values))} for name, values in (merge or {}).items())
        keys = Counter(key for own in each for key in own)
        if twice := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"it merges {listing(twice)} into two categories.")
        if "" in keys:
            raise ValueError("an empty cell is always missing, so it cannot be merged.")
        return merge or None

    @model_validator(mode="after")
    def _merged(self) -> Self:
        """The categories may be listed before or after merging, and are held as after it."""
        if not self.merge:
            return self
        if self.is_quantity or self.cuts or self.min is not None or self.max is not None:
            raise ValueError(f"column {self.name!r}: only categories are merged. Give it cuts.")
        vars(self)["type"] = self.type or "category"
        if self.categories is not None:
            merged = dict.fromkeys([*map(self.merged, self.categories), *self.merge])
            vars(self)["categories"] = tuple(merged)
        return self

    def merged(self, value: str) -> str:
        """The category that this value counts as, or else the value."""
        pairs = self.merged_values
        places = category_places([text for text, _ in pairs])
        return pairs[places[key]][1] if (key := key_among(value, places)) in places else value

    @property
    def merged_values(self) -> list[tuple[str, str]]:
        """Each with its category, which is among them."""
        return [(one, name) for name, own in (self.merge or {}).items() for one in (name, *own)]

    @property
    def spellings(self) -> list[str]:
        """All the values that it lists."""
        own = *(self.categories or ()), *(text for text, _ in self.merged_values)
        return list({code_key(text): text for text in own}.values()) if self.merge else list(own)

    @property
    def places(self) -> dict[str, int]:
        """The place among the categories, by `key_among` these of any cell that has one."""
        places, names = category_places(texts := self.spellings), self.categories or ()
        if not self.merge:
            return places
        return {key: names.index(self.merged(texts[place])) for key, place in places.items()}

    @field_serializer("min", "max")
    def _days_as_dates(self, bound: float | None) -> Any:
        return date_of(bound) if self.type == "date" and bound is not None else bound

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        fault = None
        categories = self.categories or ()
        if self.min is not None and self.max is not None and self.min >= self.max:
            fault = "its min must be below its max"
        elif any(low >= high for low, high in pairwise(self.cuts)):
            fault = "its cuts must rise"
        elif self.type == "number" and categories and not self.cuts:
            fault = 'a number has no categories; give it type = "category"'
        elif self.type == "date" and (categories or self.cuts):
            fault = "a date has neither categories nor cuts"
        elif "" in map(value_key, categories):
            fault = "an empty cell is always missing, so it cannot be a category"
        elif self.pooled and POOLED in map(value_key, categories):
            fault = f"it is pooled, which already adds the category {POOLED!r}"
        elif len(categories) > MOST_CATEGORIES:
            fault = f"it has more than the limit of {MOST_CATEGORIES:,} categories"
        elif twice := [key for key, n in Counter(map(code_key, categories)).items() if n > 1]:
            fault = f"it lists {listing(twice)} twice (letter case does not count)"
        if fault:
            raise ValueError(f"column {self.name!r}: {fault}.")
        return self

    def meaning_of(self, value: str) -> str | None:
        meanings = {code_key(name): text for name, text in (self.meanings or {}).items()}
        return meanings.get(code_key(value)) or None

    @property
    def is_quantity(self) -> bool:
        """Once it is read, a date is a number like any other."""
        return self.type in ("number", "date")

    @property
    def written_range(self) -> str:
        assert self.min is not None and self.max is not None
        ends = self.min, self.max
        return " to ".join(str(date_of(end)) if self.type == "date" else f"{end:g}" for end in ends)

    @property
    def complete(self) -> bool:
        if self.is_quantity:
            return self.min is not None and self.max is not None
        return self.type == "ignore" or (self.type == "category" and self.categories is not None)


class PrivateDraft(Document):
    """What a draft from noised histograms cost. All of them count as one Gaussian release."""

    unit: str
    noise_multiplier: float = Field(gt=0)
    threshold_delta: float = Field(ge=0, lt=1)
    # Only from `schema` and `describe`. A run's own draft lies within that run's ε.
    id: str | None = None  # by which a total or a budget file counts it once
    epsilon: float | None = None
    delta: float | None = None


class Schema(Document):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    format_version: int = 2
    # True if declared, and false if drafted from exact rows. Without it, what is stated was
    # typed by hand or drafted privately, and what is open may still be drafted.
    public: bool | None = None
    private_draft: PrivateDraft | None = None
    target: str | None = None
    sensitive: Texts = ()
    person: str | None = None  # the column that says whose row it is
    positive_label: str | None = None
    missing: Texts = MISSING_MARKERS  # an empty cell is always missing
    columns: tuple[Column, ...] = Field(min_length=1, max_length=MOST_COLUMNS)

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = Counter(name_key(column.name) for column in self.columns)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"it lists the column {listing(twice)} twice.")
        return self

    @classmethod
    def read(cls, path: Path) -> "Schema":
        return read_document(path, cls, "Correct it, or draft one with `secure-dbfed schema`.")

    def to_toml(self) -> str:
        head = self.model_dump(exclude_none=True, exclude={"columns"})
        stated = (c.model_dump(exclude_defaults=True, exclude_none=True) for c in self.columns)
        header = _PRIVATE_HEADER if self.private_draft else _HEADER
        columns = (_TABLES.sub(r"[columns.\1]", tomli_w.dumps(c)) for c in stated)
        return header + "\n[[columns]]\n".join([tomli_w.dumps(head), *columns])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def roles(self) -> list[str]:
        return [name for name in (self.target, *self.sensitive) if name is not None]

    @property
    def inputs(self) -> list[Column]:
        roles = set(map(name_key, [*self.roles, self.person or ""]))
        return [c for c in self.columns if c.type != "ignore" and name_key(c.name) not in roles]

    @property
    def open_columns(self) -> list[Column]:
        """Those that lack a type, bounds or categories. A target or a group needs only its cuts."""
        roles = set(map(name_key, self.roles))
        return [
            c for c in self.columns if not c.complete and not (c.cuts and name_key(c.name) in roles)
        ]

    @property
    def is_from_exact_rows(self) -> bool:
        return self.public is False

    def require_complete_if_public(self) -> None:
        if self.public and (open_ := self.open_columns):
            raise InputError(
                f"The schema is declared public, but {listing(c.name for c in open_)} lack a type, "
                "bounds or categories, which would be read from private rows. Complete them."
            )

    def with_roles_settled(self) -> "Schema":
        """A private draft pools every column in case a row needs it, but no class is "other"."""
        if not (self.private_draft and self.target):
            return self
        return self.replacing(self.column(self.target).model_copy(update={"pooled": False}))

    def column(self, name: str) -> Column:
        key = name_key(name)
        for column in self.columns:
            if name_key(column.name) == key:
                return column
        raise InputError(f"There is no column {name!r}. {suggestion(name, self.names)}")

    def without_target(self) -> "Schema":
        """For the rows of a site that has no labels."""
        label = self.column(self.target) if self.target else None
        columns = tuple(column for column in self.columns if column != label)
        return self.model_copy(update={"columns": columns, "target": None, "positive_label": None})

    def replacing(self, *changed: Column) -> "Schema":
        by_name = {column.name: column for column in changed}
        columns = tuple(by_name.get(column.name, column) for column in self.columns)
        return self.model_copy(update={"columns": columns})

    def without_words(self) -> "Schema":
        """Without units and meanings."""
        blank = {"unit": None, "meanings": None}
        return self.replacing(*(column.model_copy(update=blank) for column in self.columns))

    def with_words_of(self, other: "Schema") -> "Schema":
        """With the units and meanings that the same schema has been given elsewhere."""

        def worded(column: Column, given: Column) -> Column:
            filled = {name: text for name, text in (given.meanings or {}).items() if text}
            meanings = (column.meanings or {}) | filled or None
            return column.model_copy(
                update={"unit": given.unit or column.unit, "meanings": meanings}
            )

        return self.replacing(*map(worded, self.columns, other.columns))

    def also_missing(self, markers: Sequence[str]) -> "Schema":
        added = (markers,) if isinstance(markers, str) else markers
        return self.model_copy(update={"missing": tuple(dict.fromkeys((*self.missing, *added)))})

    def missing_keys(self, column: Column) -> set[str]:
        """A listed category is never missing: `NA` may be North America."""
        markers = set(map(value_key, (*self.missing, *column.missing, *EXCEL_ERRORS)))
        return markers - set(map(value_key, column.spellings)) | {""}


def in_a_schema(what: str) -> str:
    """How to overrule a private draft, whose own file would be charged again if it were edited."""
    return f"train with a --schema that names every column, and states {what} for this one."


def require_stated(schema: Schema, path: Path, open_: Sequence[str], why: str, remedy: str) -> None:
    """For a command that cannot draft the `open_` columns, and says `why`."""
    if not (schema.target and schema.sensitive):
        raise InputError(f"{path} must name the target and the sensitive column. {remedy}")
    if open_:
        raise InputError(
            f"{path} leaves the type, bounds or categories of {listing(open_)} open, and {why}. "
            f"{remedy}"
        )


def require_shareable(schema: Schema) -> None:
    """Under differential privacy, a model may not carry bounds and categories from exact rows."""
    if schema.is_from_exact_rows:
        raise InputError(
            "The schema was drafted from exact rows (public = false), so ε would not cover it. "
            "Leave out --schema, and `train` drafts one within its ε. Or draft one with "
            "`secure-dbfed schema --dp-epsilon E`. Or check that every bound and category in it "
            "is known without the rows, and set public = true."
        )
