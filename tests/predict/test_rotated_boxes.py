"""The geometry of rotated boxes in the network, their suppression, and what the predictor makes of a tile's."""

import numpy as np
import pytest
import torch
import turned
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from foveal.labels import rectangles
from foveal.predict.boxes import find_boxes, rotated_boxes
from foveal.predict.tiles import tiles_of
from foveal.recipe.boxes import overlaps, rotation
from foveal.recipe.boxes.suppression import final_boxes


def tensor(rows):
    return torch.tensor(turned.as_turned(np.array(rows, float))).float()


def assert_each_once(corners, rows, least_iou):
    ious = np.array([[turned.iou(each, turned.rectangle(*row)) for row in rows] for each in corners])
    assert sorted(ious.argmax(1)) == list(range(len(rows))) and ious.max(1).min() > least_iou


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_the_network_s_iou_is_exact_and_has_gradients(seed):
    rows = turned.random_rows(np.random.default_rng(seed), 8, spread=40)
    xyxy = tensor(rows).requires_grad_()
    ious = overlaps.iou(xyxy[:, None], xyxy[None])
    wanted = [[turned.iou(turned.rectangle(*one), turned.rectangle(*other)) for other in rows] for one in rows]
    assert ious.detach().numpy() == pytest.approx(np.array(wanted), abs=1e-4)
    assert torch.autograd.grad(ious.sum(), xyxy)[0].isfinite().all()


@pytest.mark.parametrize("sides", [(30, 30), (80, 10)])
@pytest.mark.parametrize("degrees", turned.AWKWARD_DEGREES)
def test_guesses_on_both_sides_of_a_seam_become_one_box_between_them(sides, degrees):
    guesses = [(99, 99, *sides, degrees - 1), (99, 99, *sides[::-1], degrees + 91), (99, 99, *sides, degrees - 180)]
    xyxy, _, _ = final_boxes(torch.full((1, 3, 1), 0.9), tensor(guesses)[None])
    assert_each_once(rotation.corners(xyxy[0]).numpy(), [(99, 99, *sides, degrees)], 0.99)
    seen = rotation.in_frame(tensor(guesses), tensor([(99, 99, *sides, degrees)]))
    assert seen.numpy() == pytest.approx(tensor([(99, 99, *sides, each) for each in (-1, 1, 0)]).numpy(), abs=1e-4)


def test_thin_diagonal_neighbours_keep_their_scores():
    """Their upright boxes have an IoU of 0.8, and so have those of the one that crosses them all."""
    rows = [(100 + 6 * at, 200 - 6 * at, 160, 8, 45) for at in range(10)] + [(127, 173, 160, 8, -45)]
    xyxy, score, _ = final_boxes(torch.full((1, 55, 1), 0.9), tensor(rows * 5)[None])
    assert_each_once(rotation.corners(xyxy[0]).numpy(), rows, 0.99)
    assert score.min() > 0.89


def test_a_box_that_few_cells_agree_on_scores_less():
    rows = [(50, 50, 40, 20, 30)] + [(150, 50, 40, 20, 30)] * 8
    _, score, _ = final_boxes(torch.full((1, 9, 1), 0.8), tensor(rows)[None])
    assert score[0].tolist() == pytest.approx([0.8, 0.8 * (0.8 / 4) ** 0.25], abs=1e-4)


def found_by_oracle(rows, size, working):
    """Each tile gives the rectangle around what it shows of each object, at the object's own angle."""
    tiles = iter(tiles_of(working))

    def network(_):
        left, top, right, bottom = next(tiles).box
        window = turned.rectangle((left + right) / 2, (top + bottom) / 2, right - left, bottom - top, 0)
        pieces = [np.zeros((4, 2))]
        for row in rows:
            if turned.area(shown := turned.shared(turned.rectangle(*row), window)) > 30:
                axes = (turned.rectangle(0, 0, 1, 1, row[4]) - turned.rectangle(0, 0, 1, 1, row[4])[0])[[1, 3]]
                least, most = (each(np.array(shown) @ axes.T, axis=0) for each in (np.min, np.max))
                piece = turned.rectangle(*(least + most) / 2 @ axes, *most - least, row[4])
                pieces.append((piece - (left, top)) / (right - left, bottom - top))
        corners, scores = np.array(pieces), 0.9 * (np.arange(len(pieces)) > 0)
        xyxy = np.hstack([corners.min(1), corners.max(1)]).clip(0, 1)
        return xyxy[None], scores[None], np.zeros((1, len(pieces)), int), np.ones(1), corners[None]

    return find_boxes(network, Image.new("RGB", size), working, rotated_boxes)


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.sampled_from([*turned.AWKWARD_DEGREES, 20, 70, 120]))
def test_neighbours_of_any_length_come_out_of_the_tiles_once_and_whole(seed, degrees):
    generator = np.random.default_rng(seed)
    length = np.exp(generator.uniform(np.log(30), np.log(1200)))
    centre = generator.uniform(length / 2 + 80, 1504 - length / 2 - 80, 2)
    step = 32 * np.array([-np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    rows = [(*centre + at * step, length, 30, degrees) for at in (-1, 0, 1)]
    found = found_by_oracle(rows, (1504, 1504), (1504, 1504))
    assert_each_once(found.corners, rows, 0.97)
    turned.assert_tidy(found.corners)


def test_an_uneven_resize_leaves_true_rectangles_in_the_image_s_pixels():
    rows = [(60, 60, 80, 20, 40), (180, 60, 40, 40, 45), (250, 200, 90, 20, -80)]
    found = found_by_oracle(rows, (550, 500), (256, 256))
    turned.assert_tidy(found.corners)
    stretched = [turned.rectangle(*row) * (550 / 256, 500 / 256) for row in rows]
    assert min(map(turned.iou, found.corners, stretched)) > 0.92
    assert found.xyxy == pytest.approx(np.hstack([found.corners.min(1), found.corners.max(1)]))


@pytest.mark.parametrize("size", [(64, 64), (1120, 448)])
def test_an_empty_image_has_no_corners(size):
    assert found_by_oracle([], size, size).corners.shape == (0, 4, 2)


def test_a_cut_box_keeps_its_angle_and_shrinks_to_what_shows():
    rows = np.array([(50, 50, 40, 10, 30), (100, 50, 40, 10, 90), (100, 50, 80, 10, 45), (110, 110, 60, 4, -45)], float)
    cut = rectangles.cut(turned.as_turned(rows), (0, 0, 100, 100))
    back = 17.5 * 0.5**0.5
    wanted = np.array([rows[0], (97.5, 50, 40, 5, 90), (100 - back, 50 - back, 45, 10, 45), (0, 0, 0, 0, -45)])
    assert cut == pytest.approx(turned.as_turned(wanted))
