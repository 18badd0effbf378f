"""Keep drafted categories within the limits, by pooling the rarest values."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection

from secure_dbfed.data.schema import (
    MOST_CATEGORIES,
    MOST_DEFAULT_KNOTS,
    MOST_INPUTS,
    SHARED_KNOTS,
    Schema,
)


def commonest(keys: Collection[str], counts: Counter[str], most: int) -> set[str]:
    """Ties go by name, so that the order of the rows does not matter."""
    return set(sorted(keys, key=lambda key: (-counts[key], key))[:most])


def most_categories(schema: Schema, drafted: Collection[str]) -> int:
    """How many categories each of the `drafted` columns may keep, within the limit on inputs."""
    numbers = [column for column in schema.inputs if column.is_quantity]
    sizes = {c.name: len(c.categories or ()) for c in schema.inputs if c.type == "category"}

    def width(most: int) -> int:
        return sum(2 + (min(n, most) if name in drafted else n) for name, n in sizes.items())

    if width(MOST_CATEGORIES) + len(numbers) <= MOST_INPUTS:
        return MOST_CATEGORIES
    # Knots are chosen later, so room is left for the most that the numbers can get.
    knots = max(2, min(MOST_DEFAULT_KNOTS, SHARED_KNOTS // max(1, len(numbers))))
    room = MOST_INPUTS - sum(
        2 + (column.knots or knots) + (column.fine_knots or 0) for column in numbers
    )
    return bisect_right(range(1, MOST_CATEGORIES + 1), room, key=width) or MOST_CATEGORIES
