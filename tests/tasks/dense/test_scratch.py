"""Training from random weights, and HRNet, which is the default for it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from foveal.engine.hardware import Hardware
from foveal.engine.trainer import Trainer
from foveal.nn.backbones import backbone_named
from foveal.predict.network import DenseArchitecture
from foveal.recipe.dense.network import DenseNetwork
from foveal.recipe.dense.recipe import Scales, pixel_recipe
from foveal.recipe.plan import Facts, plan
from foveal.tasks import TASKS


@pytest.fixture
def pyramid():
    torch.manual_seed(0)
    return DenseNetwork(DenseArchitecture("hrnet_w18_small", 64), classes=3).pyramid


@pytest.mark.parametrize("training", [False, True])
def test_hrnet_s_head_is_the_published_one_on_the_weights_that_runs_store(pyramid, training):
    images = torch.rand(2, 3, 64, 96, dtype=torch.float64)
    _, *branches = pyramid.double().train(training).backbone(pyramid.normalise(images))
    joined = torch.cat([F.interpolate(each, (16, 24), mode="bilinear") for each in branches], dim=1)
    stored = pyramid.state_dict(keep_vars=True)
    kernel = stored["decoder.fuse.0.weight"]
    norm = (
        stored[f"decoder.fuse.1.{name}"].data.uniform_(0.5, 1) for name in ("running_mean", "running_var", "weight")
    )
    published = F.batch_norm(F.conv2d(joined, kernel), *norm, training=training).relu()
    own = pyramid(images)[-1]
    assert published.any()
    torch.testing.assert_close(own, published)
    gradients = (torch.autograd.grad(each.sum(), [kernel, pyramid.backbone.conv1.weight]) for each in (own, published))
    torch.testing.assert_close(*gradients)


def test_a_new_hrnet_s_residual_blocks_pass_their_input_on(pyramid):
    maps = torch.rand(1, 16, 8, 8)
    assert torch.equal(pyramid.backbone.stage4[0].branches[0](maps), maps)


@pytest.mark.parametrize(
    ("settings", "optimizer", "lr"),
    [
        ({}, "muon", 1e-2),
        ({"model": "test_vit"}, "muon", 4e-3),
        ({"optimizer": "adamw"}, "adamw", 4e-3),
        ({"init": "earlier"}, "adamw", 4e-3),
        ({"pretrained": True}, "muon", 4e-3),
    ],
)
def test_only_muon_on_a_new_convolutional_network_gets_the_high_rate(settings, optimizer, lr):
    config = TASKS["segment"].config(**{"out": "unused", "model": "hrnet_w18_small", "pretrained": False} | settings)
    recipe = pixel_recipe(config, backbone_named(config.model), Hardware(), Scales([400], 1, None))
    planned = plan(config, recipe, Facts(100, 10), Hardware(), None)
    assert (planned.optimizer, planned.lr) == (optimizer, lr)


def test_crops_seek_out_a_rare_class_from_random_weights_but_not_from_trained_ones(tmp_path):
    generator = np.random.default_rng(0)
    mask = np.zeros((256, 256), np.uint8)
    mask[60:72, 170:182] = 1
    mask[200:] = 255
    for name in ("train/a", "train/b", "val/c"):
        for kind, pixels in (("images", generator.integers(256, size=(256, 256, 3), dtype=np.uint8)), ("masks", mask)):
            (file := tmp_path / "data" / kind / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)

    def share_that_shows_it(**settings):
        spec = TASKS["segment"]
        task = spec.task_on(tmp_path / "data")
        tiny = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "steps": 1}
        Trainer(task, spec.config(crop_size=32, thin=False, flip=True, ignore=255, **tiny, **settings)).fit()
        crops = task.train_data()
        return np.mean([1 in crops[at % len(crops)].classes for at in range(400)])

    # Half of the crops are cut around one of the two classes, and 3% of the others show the square by chance.
    assert 0.18 < share_that_shows_it(out=tmp_path / "new") < 0.36
    assert share_that_shows_it(out=tmp_path / "on", init=tmp_path / "new") < 0.08
