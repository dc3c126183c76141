"""The same scene in more pixels, and a larger map, each give the result that the model was trained to give."""

import json
import shutil

import numpy as np
import pytest
from photos import cli, cli_json
from PIL import Image

import foveal
from foveal.datasets.generated import write_scenes

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "lr": 0.01}
SIDE = 96


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_scenes(root := tmp_path_factory.mktemp("scenes"), images=64, side=SIDE)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return foveal.train("segment", data, out=tmp_path_factory.mktemp("run"), steps=60, val_every=99, **TINY).folder


@pytest.fixture(scope="module")
def scenes(data):
    return [Image.open(path) for path in sorted((data / "images/val").iterdir())]


def agreement(one, other):
    return ((one > 0) & (one == other)).sum() / ((one > 0) | (other > 0)).sum()


def resized(mask, side):
    return np.asarray(Image.fromarray(mask).resize((side, side), Image.Resampling.NEAREST))


@pytest.mark.parametrize("zoom", [0.5, 2, 3, 8])
def test_a_scene_at_another_resolution_gives_the_same_mask(run, scenes, zoom):
    model, side = foveal.load(run), round(SIDE * zoom)
    usual = np.stack([each.mask for each in model.predict(scenes)])
    images = [scene.resize((side, side), Image.Resampling.BICUBIC) for scene in scenes]
    zoomed = model.predict(images)
    model.scale = 0
    assert zoomed == model.predict(images)
    # So short a run finds the shapes, but only guesses their classes.
    found = np.stack([resized(each.mask, SIDE) for each in zoomed]) > 0
    assert agreement(usual > 0, found) > (0.9 if zoom > 1 else 0.8)


def test_a_larger_map_keeps_its_scale_unless_the_user_gives_one(run, scenes, tmp_path, capsys):
    rows = [np.hstack(scenes[at : at + 3]) for at in (0, 3, 6)]
    Image.fromarray(np.vstack(rows)).save(large := tmp_path / "map.png")
    masks = {}
    for name, flags in (("auto", ()), ("map", ("--scale", 1)), ("scene", ("--scale", 0))):
        assert cli("predict", run, large, "--out", tmp_path / name, *flags) == 0
        masks[name] = np.asarray(Image.open(tmp_path / name / "masks/map.png"))
        assert ("part of a map" in capsys.readouterr().err) == (name == "auto")
    assert agreement(masks["auto"], masks["map"]) == 1 > 0.7 > agreement(masks["auto"], masks["scene"])
    assert cli("predict", run, large, "--out", tmp_path / "wrong", "--scale", -1) == 2


@pytest.mark.parametrize("margin", [4, 30, 144])
def test_a_map_s_empty_margin_does_not_change_its_scale(run, scenes, margin):
    large = np.vstack([np.hstack(scenes[at : at + 3]) for at in (0, 3, 6)])
    large[:, :margin] = 0
    (told := foveal.load(run)).scale = 1
    assert foveal.load(run).predict(large) == told.predict(large)


def test_a_sensor_s_noise_in_more_pixels_is_not_taken_for_a_larger_map(run, scenes):
    noise = np.random.default_rng(0).normal(0, 8, (3 * SIDE, 3 * SIDE, 3))
    large = [(scene.resize(noise.shape[:2]) + noise).clip(0, 255).astype(np.uint8) for scene in scenes]
    (told := foveal.load(run)).scale = 0
    assert foveal.load(run).predict(large) == told.predict(large)


def test_eval_takes_a_scale(run, data, capsys):
    usual, halved = (cli_json(capsys, "eval", run, data, *flags)["miou"] for flags in ((), ("--scale", 0.35)))
    assert halved < usual - 0.02


def test_a_model_of_format_1_resizes_as_it_did_and_says_so(run, scenes, tmp_path, capsys):
    description = json.loads(((old := shutil.copytree(run, tmp_path / "old")) / "model.json").read_text())
    del description["scale_gauge"]
    (old / "model.json").write_text(json.dumps(description | {"format": 1}))
    scenes[0].resize((3 * SIDE, 3 * SIDE)).save(large := tmp_path / "large.png")
    assert cli("predict", old, large, "--out", tmp_path / "out") == 0
    assert "pass --scale 0" in capsys.readouterr().err
    (model := foveal.load(run)).scale = description["architecture"]["scale"]
    assert foveal.load(old).predict(large) == model.predict(large)
