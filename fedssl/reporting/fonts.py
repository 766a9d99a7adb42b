"""Letters that matplotlib's own font lacks, such as those of Chinese class names."""

import functools
import sys
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from fedssl.runtime.text import listed


def add_fallbacks(figure: Figure) -> None:
    """Give the figure's texts installed fonts that have their letters, or say that none has."""
    texts = figure.findobj(Text)
    usual = _letters_in(font_manager.findfont(font_manager.FontProperties()))
    lacking = {c for text in texts for c in text.get_text() if not c.isspace()} - usual
    if not lacking:
        return
    families, left = _families_for(frozenset(lacking))
    for text in texts:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    if left and not _noticed:
        _noticed.update(left)
        print(
            f"No installed font has {listed(sorted(left))}, so PNG and PDF figures show boxes: "
            "install one that does, such as Noto Sans CJK, or use SVG.",
            file=sys.stderr,
        )


_noticed: set[str] = set()


@functools.cache
def _families_for(letters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """And the letters that none has. matplotlib's own list misses fonts installed since."""
    found = {path: letters & _letters_in(path) for path in sorted(font_manager.findSystemFonts())}
    families = []
    while best := max(found, key=lambda path: len(found[path] & letters), default=None):
        if not found[best] & letters:
            break
        covered = found.pop(best)
        with suppress(RuntimeError):  # a font of bitmaps, as emoji are
            font_manager.fontManager.addfont(best)
            families.append(font_manager.get_font(best).family_name)
            letters -= covered
    return families, letters


def _letters_in(path: str) -> set[str]:
    try:
        return set(map(chr, font_manager.get_font(path).get_charmap()))
    except (OSError, RuntimeError):
        return set()
