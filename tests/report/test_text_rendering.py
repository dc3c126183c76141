"""Captions against Pillow's plain layout, which is given the right font and the letters as they are to be seen."""

from importlib import resources

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from foveal.report.text_rendering import render_text

SIZE = 64


def ink(image):
    return np.asarray(image.crop(image.getbbox()).resize((240, 40)).filter(ImageFilter.BoxBlur(2))).ravel()


@pytest.mark.parametrize(
    ("text", "seen", "font"),
    [
        ("e\u0301te\u0301 93%", "été 93%", ""),
        ("кошка", "кошка", ""),
        ("建筑物", "建筑物", "SC"),
        ("고양이", "고양이", "KR"),
        ("قطة 0.93", "0.93 \ufe94\ufec4\ufed7", ""),  # the final, medial and initial forms
        ("big قطة 2 red", "big 2 \ufe94\ufec4\ufed7 red", ""),
        ("אב (BMW 3) גד", "דג (BMW 3) בא", ""),
        ("a\n😀", "a [U+1F600]", ""),
    ],
)
def test_letters_have_their_shapes_and_their_order(text, seen, font):
    path = resources.files("weblate_fonts") / f"static/weblate_fonts/kurinto/ttf/KurintoSans{font}-Rg.ttf"
    expected = Image.new("L", (12 * SIZE, 2 * SIZE))
    ImageDraw.Draw(expected).text(
        (9, 9), seen, 255, ImageFont.truetype(path, SIZE, layout_engine=ImageFont.Layout.BASIC)
    )
    assert np.corrcoef(ink(render_text(text, SIZE)), ink(expected))[0, 1] > 0.9


def test_no_text_covers_nothing():
    assert render_text(" ", SIZE).getbbox() is None
