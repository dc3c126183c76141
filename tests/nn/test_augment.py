"""Batched augmentation against Pillow and OpenCV, one image at a time."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from foveal.nn import augment, dinov2
from foveal.recipe.dense.data import Canvas, Crop, View

seeds = st.integers(0, 2**32 - 1)


def noise(seed, *shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def draws(seed, count):
    return torch.rand(count, augment.DRAWS, generator=torch.Generator().manual_seed(seed))


@given(seeds)
def test_a_whole_crop_is_the_image_or_its_mirror_image(seed):
    images, drawn = noise(seed, 6, 3, 12, 12), draws(seed, 6)
    wanted = torch.where((drawn[:, 4] < 0.5).view(-1, 1, 1, 1), images.flip(3), images) / 255
    torch.testing.assert_close(augment.cropped(images, drawn, 12, 1.0, flips=True), wanted)
    torch.testing.assert_close(augment.cropped(images, drawn, 12, 1.0, flips=False), images / 255)


@given(seeds)
def test_crops_lie_inside_the_image_with_the_areas_asked_for(seed):
    ramp = torch.arange(256, dtype=torch.uint8).expand(256, 256)
    images = torch.stack([ramp, ramp.T, ramp]).expand(8, -1, -1, -1)
    crops = augment.cropped(images, draws(seed, 8), 32, 0.3, flips=False)
    across, down = crops[:, 0, 0].diff(), crops[:, 1, :, 0].diff()
    for steps in (across, down):  # a crop that left the image would flatten at its edge
        torch.testing.assert_close(steps, steps[:, :1].expand_as(steps), atol=1e-5, rtol=0)
    areas = across[:, 0] * down[:, 0] * 32**2
    assert ((areas > 0.29) & (areas < 1.02)).all()


def test_erasing_covers_one_box_in_the_share_of_images_asked_for():
    grey = augment.erased(torch.zeros(600, 3, 32, 32), draws(0, 600), 0.25)[:, 0] > 0
    assert 0.2 < grey.any(dim=(1, 2)).float().mean() < 0.3
    assert torch.equal(grey, grey.any(2, keepdim=True) & grey.any(1, keepdim=True))
    assert grey.float().mean((1, 2)).max() < 0.37


@given(seeds)
def test_recolouring_is_opencvs_transform(seed):
    np.random.seed(seed)
    images, matrices = noise(seed, 3, 9, 7, 3), torch.stack([augment.colour_matrix(0.5) for _ in range(3)])
    batch = Crop(images.permute(0, 3, 1, 2), matrices, classes=None, owners=None, tokens=None, hint=None)
    own = augment.recoloured(batch).image.permute(0, 2, 3, 1)
    wanted = [cv2.transform(image.numpy(), matrix.numpy()) for image, matrix in zip(images, matrices, strict=True)]
    assert np.abs(own.numpy().astype(int) - wanted).max() <= 1


@given(st.sampled_from([(96, 64), (128, 96), (160, 64)]), st.booleans(), st.integers(0, 40), st.integers(0, 20))
def test_a_window_is_a_crop_of_the_resized_canvas_with_its_labels_in_place(size, is_mirrored, left, top):
    y, x = np.mgrid[:64, :96]
    canvas = Canvas(np.dstack([2 * x, 3 * y, x + y]).astype(np.uint8), np.dstack([x, y]).astype(np.int16))
    image, labels = canvas.window(View(size, is_mirrored), (left, top), 64, stride=2)
    whole = np.asarray(Image.fromarray(canvas.image).resize(size, Image.Resampling.BILINEAR))
    wanted = whole[:, :: -1 if is_mirrored else 1][top : top + 64, left : left + 64]
    inner = np.s_[1 : wanted.shape[0] - 1, 1 : wanted.shape[1] - 1]
    assert np.abs(image[inner].astype(int) - wanted[inner]).max() <= 1
    is_labelled = labels[..., 0] >= 0
    assert is_labelled.sum() == (wanted.shape[0] // 2) * (wanted.shape[1] // 2)
    inside = np.s_[: wanted.shape[0] // 2 - 1, : wanted.shape[1] // 2 - 1]
    assert np.abs(image[1::2, 1::2, :2] / (2, 3) - labels)[inside].max() <= 0.8


@given(st.integers(1, 60), st.integers(1, 60))
def test_positions_are_resampled_as_torch_would(rows, columns):
    table = torch.randn(1, 1 + 37 * 37, 4, generator=torch.Generator().manual_seed(0))
    grid = table[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
    wanted = F.interpolate(grid, (rows, columns), mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(dinov2._resampled(table, rows, columns)[:, 1:], wanted, atol=1e-4, rtol=0)
