"""What `foveal.load` returns, as a program uses it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import foveal
from foveal.nn import dinov2


def test_options_are_attributes_that_leave_the_earlier_predictor_as_it_was(stored_model):
    model = foveal.load(stored_model("instances")[0], "cpu")
    shared = model.predictor
    model.min_score = 0.9
    assert (model.min_score, shared.options.min_score) == (0.9, 0.3) and "min_score" in dir(model)
    with pytest.raises(foveal.UsageError, match="--min-score must be at most 1"):
        model.min_score = 2
    with pytest.raises(AttributeError, match="min_scor"):
        model.min_scor = 0.5
    image = np.zeros((32, 32, 3), np.uint8)
    assert model.predict(images=[image]) == model.predict(image)


def test_a_description_that_lacks_a_key_is_named_with_it(stored_model):
    path = stored_model("segment")[0] / "model.json"
    stored = json.loads(path.read_text())
    del stored["architecture"]["size"]
    path.write_text(json.dumps(stored))
    with pytest.raises(foveal.UsageError, match=r"model\.json does not describe a model \(size: Field required\)"):
        foveal.load(path.parent)


def test_a_backbone_is_right_though_another_thread_runs_it_at_another_size():
    """The other thread comes in just after the positions for one size are stored."""

    class Interrupted(dinov2.Dinov2):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "_positions" and others:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(list, self(others.pop(), {0})).result()

    others, wide = [], torch.rand(1, 3, 28, 56)
    backbone = Interrupted(dinov2.SMALL, 1).eval().requires_grad_(False)
    others.append(torch.rand(1, 3, 56, 28))
    (interrupted,) = backbone(wide, {0})
    assert not others
    torch.testing.assert_close(interrupted, *backbone(wide, {0}))
