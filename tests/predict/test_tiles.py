import itertools

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from foveal.predict.tiles import OVERLAP, TILE, class_map, image_logits, tiles_of


@given(st.integers(1, 120), st.integers(1, 40))
def test_tiles_overlap_and_their_cores_cover_an_image_once(columns, rows):
    cover = np.zeros((rows * 32, columns * 32), np.uint8)
    for tile in tiles_of((columns * 32, rows * 32)):
        (left, top, right, bottom), core = tile.box, tile.core
        assert max(right - left, bottom - top) <= TILE and right <= columns * 32 and bottom <= rows * 32
        assert left == 0 or core[0] - left >= (OVERLAP - 32) / 2
        cover[core[1] : core[3], core[0] : core[2]] += 1
    assert (cover == 1).all()


def test_tiles_that_agree_give_the_logits_of_the_whole_image():
    pixels = np.random.default_rng(0).integers(256, size=(960, 1600, 3), dtype=np.uint8)
    logits = image_logits(lambda tile: (tile[..., ::4, ::4].astype(np.float32),), Image.fromarray(pixels), (1600, 960))
    np.testing.assert_allclose(logits, pixels[::4, ::4].transpose(2, 0, 1), rtol=1e-5)


def test_tiles_that_disagree_blend_without_a_step():
    values = itertools.cycle([0, 1])

    def network(tile):
        return (np.full_like(tile[:, :1, ::4, ::4], next(values), np.float32),)

    (logits,) = image_logits(network, Image.new("RGB", (1600, 960)), (1600, 960))
    assert (logits.min(), logits.max()) == (0, 1)
    assert max(np.abs(np.diff(logits, axis=axis)).max() for axis in (0, 1)) < 0.05


@given(st.integers(1, 6), st.tuples(st.integers(1, 700), st.integers(1, 200)), st.sampled_from(["float32", "float16"]))
@example(300, (90, 70), "float32")
def test_the_class_map_is_the_argmax_of_bilinear_logits(classes, size, dtype):
    logits = np.random.default_rng(0).normal(size=(classes, 24, 40)).astype(dtype)
    enlarged = F.interpolate(torch.from_numpy(logits).float()[None], size[::-1], mode="bilinear")[0].numpy()
    chosen = np.take_along_axis(enlarged, class_map(logits, size)[None].astype(int), axis=0)[0]
    np.testing.assert_allclose(chosen, enlarged.max(0), atol=1e-4)
