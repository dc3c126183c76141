"""A line of text in any common script, drawn the same on every system.

Pillow takes one font at a time, and joins Arabic letters only where the system has FriBiDi. So HarfBuzz does both.
"""

import functools
import itertools
import re
import unicodedata
from importlib import resources
from typing import NamedTuple

import uharfbuzz as hb
from PIL import Image

# The first has the alphabets, and the others Simplified and Traditional Chinese, Japanese and Korean.
_FONTS = ("KurintoSans", "KurintoSansSC", "KurintoSansTC", "KurintoSansJP", "KurintoSansKR")
_ABOVE_BASELINE, _BELOW_BASELINE = 1.1, 0.45  # in font sizes: room for stacked accents and for Arabic's tails
# Unicode's direction classes: letters of each direction, digits, signs beside a number and marks within one.
_KINDS = {"L": "L", "R": "R", "AL": "R", "EN": "1", "AN": "1", "ET": "%", "CS": ",", "ES": ","}


class _Run(NamedTuple):
    """Text of one script, font and direction."""

    text: str
    font: str
    level: int
    """Its level in Unicode's bidirectional algorithm. An odd level runs right to left."""


def render_text(text: str, size: int) -> Image.Image:
    """Draw `text` as an image of mode L that holds how much of each pixel is covered. `size` is in pixels."""
    raster = hb.RasterDraw()
    x = 0.0
    for run in _left_to_right(_runs(_drawable(text))):
        font = _font(run.font)
        scale = size / font.face.upem
        buffer = hb.Buffer()
        buffer.add_str(run.text)
        buffer.direction = "rtl" if run.level % 2 else "ltr"
        buffer.guess_segment_properties()
        hb.shape(font, buffer)
        for glyph, place in zip(buffer.glyph_infos, buffer.glyph_positions, strict=True):
            baseline = round(size * _ABOVE_BASELINE) - place.y_offset * scale
            raster.transform = scale, 0, 0, -scale, x + place.x_offset * scale, baseline
            raster.draw_glyph(font, glyph.codepoint)
            x += place.x_advance * scale
    width, height = int(x) + 2, round(size * (_ABOVE_BASELINE + _BELOW_BASELINE))
    raster.extents = hb.RasterExtents(0, 0, width, height, width)
    return Image.frombytes("L", (width, height), raster.render().buffer)


@functools.cache
def _font(name: str) -> hb.Font:
    path = resources.files("weblate_fonts") / f"static/weblate_fonts/kurinto/ttf/{name}-Rg.ttf"
    return hb.Font(hb.Face(path.read_bytes()))


def _font_with(character: str) -> str | None:
    return next((name for name in _FONTS if _font(name).get_nominal_glyph(ord(character))), None)


def _drawable(text: str) -> str:
    """Put the text on one line, and write a character that no font has as its code, such as `U+1F600`."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(each if _font_with(each) or _is_attached(each) else f"[U+{ord(each):04X}]" for each in text)


def _is_attached(character: str) -> bool:
    """Whether it is an accent, a joiner or the like, which is shaped with the letter before it."""
    return unicodedata.category(character) in ("Mn", "Cf")


def _runs(text: str) -> list[_Run]:
    keys: list[tuple[str, int, str]] = []
    for character, level in zip(text, _levels(text), strict=True):
        # A letter's name begins with its script, by whose rules HarfBuzz shapes a run.
        script = unicodedata.name(character, "").partition(" ")[0] if unicodedata.category(character)[0] in "LM" else ""
        own = _font_with(character) or _FONTS[0], level, script
        keys.append(keys[-1] if keys and _is_attached(character) else own)
    return [
        _Run("".join(character for character, _ in pairs), font, level)
        for (font, level, _), pairs in itertools.groupby(zip(text, keys, strict=True), lambda pair: pair[1])
    ]


def _levels(text: str) -> list[int]:
    """Each character's level, by those of Unicode's rules that a line without direction marks needs."""
    kinds = "".join(_KINDS.get(unicodedata.bidirectional(character), "_") for character in text)
    base = next((kind for kind in kinds if kind in "LR"), "L")
    kinds = re.sub(r"%*1+(,1+)*%*", lambda number: "1" * len(number[0]), kinds)
    kinds = base + re.sub("[%,]", "_", kinds) + base
    kinds = re.sub("L[^R]*", lambda span: span[0].replace("1", "L"), kinds)  # a number goes with the word before it
    kinds = re.sub("(?<=L)_+(?=L)", lambda gap: "L" * len(gap[0]), kinds)
    kinds = re.sub("(?<=[R1])_+(?=[R1])", lambda gap: "R" * len(gap[0]), kinds)
    levels = {"L": 0 if base == "L" else 2, "R": 1, "1": 2}
    return [levels[kind] for kind in kinds[1:-1].replace("_", base)]


def _left_to_right(runs: list[_Run]) -> list[_Run]:
    def reversed_from(level: int, runs: list[_Run]) -> list[_Run]:
        groups = itertools.groupby(runs, lambda run: run.level >= level)
        return [run for is_reversed, group in groups for run in list(group)[:: -1 if is_reversed else 1]]

    return reversed_from(1, reversed_from(2, runs))
