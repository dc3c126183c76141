"""Classes that differ by side are learnt under the default settings, and others still get mirrored images."""

import itertools
import tomllib

import pytest
from photos import TINY
from PIL import Image
from sided import arrow_pair, lungs, noise, write_arrows, write_masks

import foveal

DENSE = TINY | {"size": 64, "lr": 0.01, "val_every": 999}


def mirrors(run):
    return tomllib.loads((run.folder / "config.toml").read_text())["flip"]


def test_left_and_right_arrows_are_told_apart(tmp_path):
    data = write_arrows(tmp_path / "data", {"a": 0, "b": 180}, count=80)
    run = foveal.train("classify", data, out=tmp_path / "run", steps=250, val_every=999, crop=1, lr=0.01, **TINY)
    assert run.metrics["top1"] > 0.85
    assert "might turn 'a' into 'b'" in (run.folder / "train.log").read_text()


@pytest.mark.parametrize(
    ("directions", "flip", "expected"),
    [((90, 270), None, True), ((90, 270, 0, 180), None, False), ((90, 90), None, False), ((0, 180), True, True)],
    ids=["up and down", "four ways", "not told apart", "asked for"],
)
def test_whole_images_are_mirrored_where_that_is_seen_to_be_safe(tmp_path, directions, flip, expected):
    data = write_arrows(tmp_path / "data", dict(zip("abcd", directions, strict=False)))
    assert mirrors(foveal.train("classify", data, out=tmp_path / "run", steps=1, flip=flip, **TINY)) == expected


@pytest.mark.parametrize("draw", [lungs, arrow_pair])
@pytest.mark.parametrize(("labels", "expected"), [((1, 2), False), ((1, 0), False), ((1, 1), True)])
def test_regions_are_mirrored_unless_their_twins_have_another_label(tmp_path, draw, labels, expected):
    data = write_masks(tmp_path / "data", draw, labels, count=15)
    assert mirrors(foveal.train("segment", data, out=tmp_path / "run", steps=1, **DENSE)) == expected


def test_left_and_right_lungs_are_told_apart(tmp_path):
    data = write_masks(tmp_path / "data", lungs, (1, 2))
    assert foveal.train("segment", data, out=tmp_path / "run", steps=80, **DENSE).metrics["miou"] > 0.8


def test_scenes_of_shapes_are_mirrored(shapes, tmp_path):
    assert mirrors(foveal.train("instances", shapes, out=tmp_path, steps=1, val_samples=1, **DENSE))


def test_a_run_from_when_mirroring_was_the_default_goes_on_mirroring(tmp_path, crash_at):
    data, settings = write_arrows(tmp_path / "data", {"a": 0, "b": 180}), TINY | {"steps": 3, "checkpoint_every": 1}
    with crash_at(2):
        foveal.train("classify", data, out=tmp_path / "run", flip=True, **settings)
    recipe = tmp_path / "run/config.toml"
    recipe.write_text(recipe.read_text().replace("format = 2", "format = 1"))
    assert mirrors(foveal.train("classify", data, out=tmp_path / "run", **settings))


def test_small_and_rare_regions_count_too(tmp_path):
    turns = itertools.cycle([True] + [False] * 24)

    def draw(generator, labels):
        image, mask = noise(generator, 256), Image.new("L", (256, 256))
        if next(turns):
            corner = tuple(generator.integers(0, 230, 2).tolist())
            for whole, part in zip((image, mask), arrow_pair(generator, labels, side=24), strict=True):
                whole.paste(part, corner)
        return image, mask

    data = write_masks(tmp_path / "data", draw, (1, 2), count=250)
    settings = DENSE | {"size": 256, "batch_size": 2, "val_samples": 1}
    assert not mirrors(foveal.train("segment", data, out=tmp_path / "run", steps=1, **settings))


def test_too_few_images_to_tell_are_not_mirrored(tmp_path):
    data = write_arrows(tmp_path / "data", {"a": 0, "b": 180}, count=4)
    assert not mirrors(foveal.train("classify", data, out=tmp_path / "run", steps=1, **TINY))
