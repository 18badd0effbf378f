"""Earlier spellings in a schema. They cannot be renamed, since a model holds their digest.

Version 1 needs no step. It lacks `private_draft`, and every release wrote `public` into its drafts,
so a file without that key was typed by hand, as in version 2.
"""

import ast
from contextlib import suppress


def category_text(name: str) -> str:
    """Release 0.2.0 wrote a cell of bytes as `b'yes'`, and such a cell is now read as `yes`.

    Releases before 0.4.0 kept pandas' reading of SAS's zero, which is now read as `0`.
    """
    if name.startswith("5.3976") and name.lower().endswith("e-79"):
        return "0"
    if name.startswith(("b'", 'b"')):
        with suppress(SyntaxError, ValueError):
            if isinstance(raw := ast.literal_eval(name), bytes):
                return raw.decode(errors="backslashreplace")
    return name
