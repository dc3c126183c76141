"""The guard, on held-out objects that the model proposed itself."""

import pytest

import foveal
from foveal.datasets.reader import read_labelled
from foveal.engine.hardware import Hardware
from foveal.labels import masks
from foveal.predict.crops import Example, Frame
from foveal.tasks.outline.config import AdaptConfig
from foveal.tasks.outline.online import Learner


@pytest.mark.parametrize(("lr", "is_taken"), [(1e-3, True), (5.0, False)])
def test_sound_weights_pass_and_ruined_ones_do_not(outline_run, shapes, lr, is_taken):
    predictor = foveal.load(outline_run, "cpu").predictor
    learner = Learner(predictor.network.module, [], AdaptConfig(lr=lr, batch_size=8), Hardware())
    for number, labelled in enumerate(read_labelled(shapes).images[:15]):
        image, labels = labelled.read()
        frame = Frame.around(masks.box_xywh(labels.objects[-1].rle), image.size)
        example = Example.of(image, frame, predictor.architecture.size, predictor(image, [frame]).objects[0])
        learner.add(number, example, is_proposed=True, is_edited=number % 2 == 0)
    for _ in range(12):
        learner.step()
    assert learner.review().is_taken == is_taken
