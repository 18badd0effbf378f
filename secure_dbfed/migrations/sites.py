"""What a site's folder from an earlier release leaves unsaid."""

from collections.abc import Sequence
from typing import Literal


def unnoted_keys(noted: Sequence[str], *, has_sent: bool) -> list[Literal["unmasked"]]:
    """A site notes its keys before it sends. If it has sent without, its release had no masks."""
    return ["unmasked"] if has_sent and not noted else []
