"""What comes out of a site's rows, and what the sum over all sites gives back."""

from dataclasses import dataclass
from typing import Any

from secure_dbfed.errors import InputError


@dataclass(frozen=True)
class Answer:
    """One site's answer. Under DP it has been noised and charged, so it may be sent or kept."""

    values: Any  # an array, or for `Train` one array for each weight
    variance: float | None  # of the noise in each value; None for `Train`
    share: float | None = None  # for `Train`


class SharedAnswer(Answer):
    """An answer with only a part of the noise. It can go into a masked sum, and nowhere else."""

    _values: Any
    release: str  # sites get a sum only if all of them put in the same release
    is_count: bool  # then the total is rounded to whole numbers

    def __init__(self, answer: Answer, release: str, *, is_count: bool = False) -> None:
        vars(self).update(vars(answer), release=release, is_count=is_count)
        vars(self)["_values"] = vars(self).pop("values")

    @property
    def values(self) -> Any:
        raise InputError(
            "The method reads a site's own answer. With --noise shared that has too little noise, "
            "and can only be returned as it is, to be summed. Use --noise own."
        )

    def __repr__(self) -> str:
        return f"SharedAnswer({self.release!r})"


@dataclass(frozen=True)
class Total:
    """The sum of what the sites sent, in the same form."""

    values: Any
    variance: float | None  # of the noise in each value; None unless the answers stated theirs
    contributors: tuple[str, ...]  # the names of the sites in the sum
    is_update: bool = False  # the sum of the answers to `Train`
