"""Faults in the rows stop training, but not a draft: editing the draft is often the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from secure_dbfed.errors import InputError


@dataclass
class Faults:
    tolerated: bool = False
    found: list[str] = field(default_factory=list)  # private: they quote or count cells

    @contextmanager
    def checking(self) -> Iterator[None]:
        """If faults are tolerated, a refusal ends only this block, and is noted."""
        try:
            yield
        except InputError as error:
            if not self.tolerated:
                raise
            # A later check may meet the same fault, and give less advice.
            if not any(known.startswith(str(error)) for known in self.found):
                self.found.append(str(error))
