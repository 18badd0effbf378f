"""The parts that reports are made of, and which of their fields a page may show."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, InstanceOf

T = TypeVar("T")

OTHER = "(other)"  # how a report names all values that a schema does not list
NO_GROUP = "(no group)"  # and the rows whose group was not recorded
SMALLEST_SHOWN = 10  # people in a cell of anything that may be shared

_FIT_TO_SHARE = object()
# Declares a field fit for a page that is passed on. No other field reaches one.
Shared = Annotated[T, _FIT_TO_SHARE]


@dataclass(frozen=True)
class Hidden:
    """A figure that a page leaves out.

    It formats like a number, so that the same words serve a page and the terminal.
    """

    at_least: float = 0.0
    at_most: float | None = None  # a gap has both bounds or neither, since one alone would flatter

    def __format__(self, spec: str) -> str:
        floor = math.floor(round(self.at_least * 1000, 6)) / 1000  # bounds are rounded outwards
        if self.at_most is not None:
            ceiling = math.ceil(round(self.at_most * 1000, 6)) / 1000
            return f"between {floor:{spec}} and {ceiling:{spec}}"
        return f"≥ {floor:{spec}}" if floor > 0 else "hidden"


# None is a figure that is undefined or withheld. Only the copy for a page has any that are hidden.
Figure = float | InstanceOf[Hidden] | None
Count = int | InstanceOf[Hidden]
Interval = list[float] | InstanceOf[Hidden] | None


def shown(value: float | Hidden | None) -> float | None:
    return None if isinstance(value, Hidden) else value


class Part(BaseModel):
    # Other releases may have written more fields. They are kept, and no page sees them.
    model_config = ConfigDict(extra="allow", defer_build=True, protected_namespaces=())

    def content(self) -> dict[str, Any]:
        """As it is stored, and as Python callers get it."""
        return self.model_dump(mode="json", exclude_unset=True)


def only_shared(value: T) -> T:
    """A copy in which each part has its `Shared` fields alone. To read another is an error."""
    copy: Any = value
    if isinstance(value, Part):
        copy = type(value).model_construct()
        vars(copy).clear()
        for name, field in type(value).model_fields.items():
            if _FIT_TO_SHARE in field.metadata:
                vars(copy)[name] = only_shared(getattr(value, name))
    elif isinstance(value, dict):
        copy = {name: only_shared(one) for name, one in value.items()}
    elif isinstance(value, list | tuple):
        copy = type(value)(map(only_shared, value))
    return copy  # type: ignore[no-any-return]
