"""The look of every figure. None uses pyplot or the user's own matplotlib settings."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matplotlib import font_manager, get_cachedir, style
from matplotlib.figure import Figure
from matplotlib.text import Text

from secure_dbfed.errors import listing

_log = logging.getLogger(__name__)

_STYLE = {
    "text.parse_math": False,  # a name with $ in it is not a formula
    "svg.fonttype": "none",  # the browser has fonts for more scripts than matplotlib
    "svg.hashsalt": "secure-dbfed",  # in place of random ids, so that pages can be redrawn
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "errorbar.capsize": 3,
    "figure.constrained_layout.use": True,
}


@contextmanager
def styled() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def image(figure: Figure, kind: str, description: str | None = None) -> bytes:
    content = io.BytesIO()
    with styled():
        if kind == "png":  # a PDF that is saved after it keeps the fonts that were found
            _find_fonts(figure)
        # Without a date, a figure that is drawn again is the same file.
        metadata = {
            "png": {"Description": description},
            "svg": {"Description": description, "Date": None},
            "pdf": {"CreationDate": None},
        }[kind]
        figure.savefig(content, format=kind, dpi=130, metadata=metadata)
    return content.getvalue()


def _find_fonts(figure: Figure) -> None:
    """Draw other scripts with an installed font that has them, and warn where none does."""
    default, boxed = font_manager.findfont(font_manager.FontProperties()), []
    for text in figure.findobj(Text):
        lacking = _lacking(default, set(filter(str.isprintable, text.get_text())))
        for font in _upright_fonts() if lacking else ():
            if (rest := _lacking(font.fname, lacking)) != lacking:
                text.set_fontfamily([*text.get_fontfamily(), font.name])
                if not (lacking := rest):
                    break
        if lacking:
            boxed.append(text.get_text())
    if boxed:
        _log.warning(
            "No installed font can draw %s, so a PNG plot shows boxes there. Install one, such as "
            "Noto Sans for that script, and delete the font list in %s.",
            listing(dict.fromkeys(boxed)),
            get_cachedir(),
        )


def _upright_fonts() -> list[font_manager.FontEntry]:
    # Last Resort has a box for every character.
    fonts = (f for f in font_manager.fontManager.ttflist if not f.name.startswith("Last Resort"))
    return sorted(
        (f for f in fonts if f.style == "normal" and f.weight in (400, "normal")),
        key=lambda f: f.name,
    )


def _lacking(path: str, characters: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # a font may be gone since matplotlib listed it
        font = font_manager.get_font(path)
        return {character for character in characters if not font.get_char_index(ord(character))}
    return characters
