"""Finds installed fonts for letters that matplotlib's own font lacks, as in Chinese class names."""

import functools
import sys
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from fedssl.runtime.text import listed

# The missing letters that the user has been told of. One notice is enough for a process.
_noticed: set[str] = set()


def add_fallbacks(figure: Figure) -> None:
    """Adds fallback fonts for any letters in the figure that the default font lacks.

    If no installed font has some letter, it prints a notice, once per process.
    """
    texts = figure.findobj(Text)
    available = _letters_in(font_manager.findfont(font_manager.FontProperties()))
    lacking = {c for text in texts for c in text.get_text() if not c.isspace()} - available
    if not lacking:
        return
    families, still_lacking = _families_for(frozenset(lacking))
    for text in texts:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    if still_lacking and not _noticed:
        _noticed.update(still_lacking)
        print(
            f"No installed font has {listed(sorted(still_lacking))}, so PNG and PDF figures show "
            "boxes: install one that does, such as Noto Sans CJK, or use SVG.",
            file=sys.stderr,
        )


@functools.cache
def _families_for(letters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Returns a few font families that have these letters, and the letters that no font has.

    It searches the system, because matplotlib's cached list misses fonts that were installed later.
    """
    fonts = {path: letters & _letters_in(path) for path in sorted(font_manager.findSystemFonts())}
    families = []
    while best := max(fonts, key=lambda path: len(fonts[path] & letters), default=None):
        if not fonts[best] & letters:
            break
        covered = fonts.pop(best)
        with suppress(RuntimeError):  # matplotlib cannot load a font of bitmaps, such as emoji
            font_manager.fontManager.addfont(best)
            families.append(font_manager.get_font(best).family_name)
            letters -= covered
    return families, letters


def _letters_in(path: str) -> set[str]:
    try:
        return set(map(chr, font_manager.get_font(path).get_charmap()))
    except (OSError, RuntimeError):
        return set()
