"""`data.spelling.value_key` backwards: for a key, a regular expression for the cells that have it.

ONNX can match text with RE2, but cannot rewrite it. A property test holds the two together.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from secure_dbfed.data.spelling import NUMBER, folded, value_key

_LAST_CHARACTER = 0x2FFFF  # none beyond it has another form
_LONGEST_FORM = 4  # of one character, but for a few words that Unicode writes as one
_LONGEST_PATTERN = 200_000  # RE2 refuses a program of more than 8 MB


def is_number(key: str) -> bool:
    return bool(NUMBER.fullmatch(key))


def pattern_of(key: str) -> str:
    """That of a number also matches `thousands()`, which must be ruled out first."""
    stop = f"(?:{_text('.')})?"
    if is_number(key):
        return _padded(_number(key) + stop)
    # One final full stop is dropped, so a key that still ends in one had two.
    pattern = _text(key) + stop * bool(key) if value_key(key) == key else _text(f"{key}.")
    return _padded(pattern if len(pattern) < _LONGEST_PATTERN else f"(?i:{literal(key)})")


def has_own_zeros(key: str) -> bool:
    """Whether it is a `code_key` that differs from its `value_key`."""
    return is_number(key) and value_key(key) != key


def thousands() -> str:
    """Texts such as 1,000, whose comma is not taken for a decimal mark."""
    first, digit = _one_of(*"123456789"), _digit(*"0123456789")
    number = f"(?:{first})(?:{digit}){{0,2}}{_text(',')}(?:{digit}){{3}}"
    return _padded(f"(?:{_one_of(*'+-')})?{number}(?:{_text('.')})?")


def literal(text: str) -> str:
    return "".join(c if c.isalnum() or c > "\x7f" else f"\\x{ord(c):02x}" for c in text)


def _number(key: str) -> str:
    whole, _, fraction = key.partition(".")
    mark, zeros = _one_of(*".,"), f"(?:{_text('0')})*"
    if fraction:
        return _text(whole) + mark + _text(fraction) + zeros * (not has_own_zeros(key))
    if has_own_zeros(key):
        return f"{_text(key)}(?:{mark}{zeros})?"
    sign = _text("-") if key[0] == "-" else f"(?:{_one_of(*('+-' if key == '0' else '+'))})?"
    digits = "".join(map(_digit, key.removeprefix("-")))
    return f"{sign}(?:{_digit('0')})*{digits}(?:{mark}{zeros})?"


def _text(text: str) -> str:
    return _stretch(unicodedata.normalize("NFKD", text))


def _stretch(text: str) -> str:
    """One character may stand for several, as é does for e and an accent, and ß for ss."""
    if text == " ":
        return f"(?:{_one_of(text)})+"
    if len(text) < 2:
        return text and _one_of(text)

    def across(cut: int) -> list[tuple[int, int]]:
        return [
            (start, end)
            for start in range(max(0, cut - _LONGEST_FORM + 1), cut)
            for end in range(cut + 1, min(len(text), start + _LONGEST_FORM) + 1)
            if text[start:end] in _forms()
        ]

    middle = len(text) // 2
    near = range(max(1, middle - 3), min(len(text), middle + 4))
    cut = min(near, key=lambda place: len(across(place)))
    ways = [_stretch(text[:cut]) + _stretch(text[cut:])]
    ways += [_stretch(text[:a]) + _one_of(text[a:b]) + _stretch(text[b:]) for a, b in across(cut)]
    return f"(?:{'|'.join(ways)})" if len(ways) > 1 else ways[0]


def _padded(pattern: str) -> str:
    blank = _class([*_forms()[" "], *_forms()[""]])
    return f"{blank}*{pattern}{blank}*"


@cache
def _one_of(*texts: str) -> str:
    """A character that stands for one of the texts, and any invisible ones after it."""
    forms = _forms()
    return _class(c for text in texts for c in forms.get(text, text)) + f"{_class(forms[''])}*"


@cache
def _digit(*digits: str) -> str:
    """A whole number may be written in the digits of any script."""
    everyone = re.findall(r"\d", "".join(map(chr, range(_LAST_CHARACTER))))
    return _one_of(*(c for c in everyone if str(int(c)) in digits))


def _class(characters: Iterable[str]) -> str:
    return f"[{literal(''.join(sorted(set(characters))))}]"


@cache
def _forms() -> dict[str, list[str]]:
    """The characters that mean each text, unless that is only the text itself."""
    forms = defaultdict(list)
    for character in map(chr, range(_LAST_CHARACTER)):
        meant = unicodedata.normalize("NFKD", folded(character))
        if (meant := " " if meant.isspace() else meant) != character:
            forms[meant].append(character)
    return {text: [*own, *[text] * (len(text) == 1)] for text, own in forms.items()}
