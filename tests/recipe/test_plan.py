"""Properties of the planner, over seeded random data sets and speeds. It is pure, so nothing is built or timed."""

import dataclasses
import itertools
import random

import pytest
import torch

from foveal.engine.hardware import Hardware
from foveal.nn.backbones import backbone_named
from foveal.recipe.boxes import recipe as detect
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.dense import recipe as dense
from foveal.recipe.plan import Facts, Timing, plan
from foveal.tasks import TASKS
from foveal.tasks.classify import recipe as classify
from foveal.tasks.outline import recipe as outline

CPU = Hardware(torch.device("cpu"))
IMAGE_TASKS = ("classify", "detect", "segment", "instances", "outline")
SECONDS = (3, 20, 100, 600, 4000, 50_000)


def planned(task, seed, seconds, /, model="dinov2-small", train=None, **settings):
    draw = random.Random(seed)
    data = Facts(train or round(10 ** draw.uniform(1, 3.5)), draw.randint(1, 500))
    side = round(10 ** draw.uniform(1.5, 3.3))
    config = TASKS[task].config(out="unused", model=model, minutes=seconds and seconds / 60, **settings)
    backbone = backbone_named(model)
    if task == "classify":
        recipe = classify.recipe(config, backbone, CPU, data.train, side, has_head=False)
    elif task == "outline":
        recipe = outline.recipe(config, outline.architecture_of(config, None, CPU), CPU)
    elif task == "detect":
        facts = detect.BoxFacts(small_side=side / 20, crowding=10 / side**2)
        recipe = detect.recipe(config, backbone, CPU, dense.Scales([side], 4 / 3, side / 5), facts)
    else:
        recipe = dense.recipe(config, backbone, CPU, dense.Scales([side], 1, side / 5 if task == "instances" else None))
    speed = 10 ** draw.uniform(-5.5, -4.5) / (1 if backbone.depth else 20)
    return plan(config, recipe, data, CPU, seconds and Timing(seconds, speed, 1.7 * speed))


@pytest.mark.parametrize("model", ["dinov2-small", "resnet18"])
@pytest.mark.parametrize("task", ["classify", "detect", "segment", "instances"])
def test_more_time_buys_a_larger_size_and_never_a_smaller(task, model):
    ladders = [[planned(task, seed, seconds, model) for seconds in SECONDS] for seed in range(8)]
    for plans in ladders:
        for less, more in itertools.pairwise(plans):
            assert more.size >= less.size and (more.blocks or 0) >= (less.blocks or 0)
    assert any(plans[-1].size > plans[0].size for plans in ladders)


@pytest.mark.parametrize("seconds", [None, 3, 4000])
@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_the_user_s_settings_always_win(task, seconds):
    wanted = {"size": 112, "blocks": 5, "tune_layers": 2, "batch_size": 3, "lr": 0.123, "val_samples": 7}
    wanted |= {"weight_decay": 0.0, "layer_decay": 0.5}
    for name, value in wanted.items():
        assert getattr(planned(task, 0, seconds, **{name: value}), name) == value


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_a_plan_leaves_nothing_to_a_second_one(task):
    """So `config.toml` repeats a run on a machine of another speed."""
    first = planned(task, 1, 20)
    settled = {name: each for name, each in dataclasses.asdict(first).items() if name not in ("out", "minutes")}
    again = planned(task, 1, 4000, **settled)
    assert dataclasses.replace(again, minutes=first.minutes) == first


@pytest.mark.parametrize("task", ["segment", "outline"])
def test_cached_views_fit_in_memory(task):
    taps = {"segment": 4, "outline": 3}[task]
    megabytes_a_view = 1000 * (128 // 16) ** 2 * taps * 384 / 2**20
    for cache_mb in (0, 100, 300, 10_000):
        views = planned(task, 0, 50_000, train=1000, size=128, cache_mb=cache_mb).views
        assert views == min(8, cache_mb // megabytes_a_view)


def test_a_detectors_further_views_leave_its_heads_most_of_the_time():
    for seconds in (200, 400, 800):
        detector, instances = (planned(task, 3, seconds, train=200, size=320) for task in ("detect", "instances"))
        assert detector.views == instances.views


def test_classify_tunes_more_layers_as_the_time_grows():
    layers = [planned("classify", 0, 2**power, train=500, size=112).tune_layers for power in range(1, 14)]
    assert [each for each, _ in itertools.groupby(layers)] == [0, 4, ALL_LAYERS]


@pytest.mark.parametrize("task", ["segment", "instances", "outline"])
def test_asking_for_cached_views_freezes_a_backbone_that_would_be_tuned(task):
    assert planned(task, 0, None, pretrained=False).tune_layers == ALL_LAYERS
    asked = planned(task, 0, None, pretrained=False, views=3)
    assert (asked.tune_layers, asked.views) == (0, 3)
