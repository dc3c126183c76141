"""A rare class is predicted on as many pixels as it has, whatever weight it is trained with."""

import numpy as np
import pytest
import torch
from photos import TINY
from PIL import Image, ImageDraw
from sided import write_masks

import foveal
from foveal.tasks.segment.task import area_offsets


def cracks(generator, labels):
    mask = Image.new("L", (64, 64))
    ImageDraw.Draw(mask).line(generator.uniform(0, 64, 6).tolist(), labels[0], width=2)
    pixels = generator.normal(140, 15, (64, 64, 3)) - 70 * np.asarray(mask)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


@pytest.mark.parametrize("settings", [{}, {"class_weights": "balanced", "ema": 0.9}], ids=str)
def test_thin_cracks_get_their_true_area(tmp_path, settings):
    data = write_masks(tmp_path / "data", cracks, (1,), count=100)
    run = foveal.train(
        "segment", data, out=tmp_path / "run", steps=50, val_every=999, **TINY | {"size": 64, "lr": 0.01} | settings
    )
    predicted = sum(int(each.mask.sum()) for each in foveal.load(run.folder).predict((data / "images").iterdir()))
    assert predicted == pytest.approx(sum(int(np.sum(Image.open(each))) for each in data.glob("masks/*")), rel=0.15)
    assert foveal.load(run.folder).evaluate(data)["miou"] == pytest.approx(run.metrics["miou"], abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_offsets_give_each_of_many_classes_its_area(seed):
    generator = torch.Generator().manual_seed(seed)
    shares = torch.rand(6, generator=generator) ** 2 + 0.03
    truth = torch.multinomial(shares, 32 * 40 * 40, True, generator=generator).view(32, 40, 40)
    logits = torch.randn(32, 6, 40, 40, generator=generator) + 2.0 * (truth[:, None] == torch.arange(6)[:, None, None])
    offsets = area_offsets([(logits, truth)], shares.sum() / 6 / shares)
    predicted = (logits + offsets[:, None, None]).argmax(1)
    assert predicted.flatten().bincount().tolist() == pytest.approx(truth.flatten().bincount().tolist(), rel=0.03)
