import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from foveal.predict import pyramids
from foveal.tasks.instances import model


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.integers(0, 2**32 - 1))
def test_prediction_grows_the_masks_that_training_grows(rows, columns, level, seed):
    generator = np.random.default_rng(seed)
    shapes = [(sum(pyramids.CHANNELS), rows * step, columns * step) for step in (2, 4, 8)]
    cells = [generator.normal(scale=2, size=shape).astype(np.float32) for shape in shapes]
    log_sharpness = generator.normal(size=3).astype(np.float32)
    row, column = generator.integers(shapes[level][1:])

    levels = pyramids.levels_of(cells)
    (trained_levels,) = model.by_image([torch.from_numpy(each)[None] for each in cells])
    for own, trained in zip(levels, trained_levels, strict=True):
        np.testing.assert_allclose(np.concatenate(own), torch.cat(trained), atol=1e-3)

    roots = [torch.tensor([row * shapes[at][2] + column] if at == level else [], dtype=torch.long) for at in range(3)]
    (expected,) = model.grow(trained_levels, roots, torch.from_numpy(log_sharpness))[-1]
    grown = pyramids.grow(levels, pyramids.Root(level, row, column), log_sharpness)
    np.testing.assert_allclose(grown, expected, rtol=1e-4, atol=1e-3)
