"""When two spellings are the same column or the same value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

from secure_dbfed.migrations.schemas import category_text

NUMBER = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)([+-]?\d{1,30})(?:[.,](\d*?)0*)?")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


@lru_cache(maxsize=2**15)
def name_key(name: str) -> str:
    """`Marital Status`, `marital_status` and `marital-status` are one column."""
    return re.sub(r"[\s_-]+", " ", folded(name)).strip() or name


def value_key(value: str) -> str:
    """`Male` is `male`, `>50K.` is `>50K`, and `1.0` and `1,0` are `1`, but `1,000` is not."""
    text = " ".join(folded(value).split())
    text = text.removesuffix(".") or text
    if number := NUMBER.fullmatch(text):
        return f"{int(number[1])}" if not number[2] else f"{number[1]}.{number[2]}"
    return text


def code_key(value: str) -> str:
    """With the zeros that tell two codes apart: `038` is not `38`, nor `250.10` `250.1`."""
    number = NUMBER.fullmatch(folded(value).strip().removesuffix("."))
    if number and number[2]:
        return number[0].replace(",", ".")
    return number[1] if number and re.fullmatch("0[0-9]+", number[1]) else value_key(value)


def key_among(value: str, listed: Collection[str]) -> str:
    """Zeros count only where two codes differ by nothing else. Elsewhere `01` is `1`."""
    return code if listed and (code := code_key(value)) in listed else value_key(value)


def category_places(categories: Sequence[str]) -> dict[str, int]:
    """The place of each category, by `key_among` these of any cell that means it."""
    alike = Counter(map(value_key, categories))
    return {
        code_key(name) if alike[value_key(name)] > 1 else value_key(name): place
        for names in (map(category_text, categories), categories)
        for place, name in enumerate(names)
    }


def sort_key(value: str) -> list[tuple[int, float, str]]:
    """Numbers by size, also inside text: `3-9` comes before `10-19`."""
    parts = re.split(r"((?:^-)?\d+(?:\.\d+)?)", value_key(value))
    return [(0, float(p), "") if i % 2 else (1, 0.0, p) for i, p in enumerate(parts) if p]


def folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
