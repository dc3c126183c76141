"""What suppression and the predictor make of cells that are right about every tile."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from foveal.labels import boxes
from foveal.predict.boxes import find_boxes
from foveal.predict.tiles import tiles_of
from foveal.recipe.boxes.suppression import MOST_CANDIDATES, final_boxes


def suppressed(scores, shares):
    return [each.numpy() for each in final_boxes(torch.tensor(scores).float(), torch.tensor(shares).float())]


def found_by_oracle(xyxy, class_id, size, scale=1):
    """Each tile gives three slightly different boxes of all that it shows of each object."""
    tiles, generator = iter(tiles_of(size)), np.random.default_rng(0)

    def network(pixels):
        window = np.array(next(tiles).box)
        shown = boxes.clipped(xyxy, window)
        rows = np.flatnonzero(boxes.sides(shown).min(1) > 4).repeat(3)
        rough = shown[rows] - np.tile(window[:2], 2) + generator.uniform(-0.2, 0.2, (len(rows), 4))
        scores = np.eye(2)[class_id[rows]] * generator.uniform(0.6, 0.9, (len(rows), 1))
        shares = (rough / np.tile(pixels.shape[:1:-1], 2)).clip(0, 1)
        return *suppressed(np.vstack([scores, [0, 0]])[None], np.vstack([shares, [0, 0, 1, 1]])[None]), np.ones(1)

    return find_boxes(network, Image.new("RGB", (size[0] * scale, size[1] * scale)), size)


def assert_each_once(found, xyxy, class_id, tolerance=0.5):
    nearest = boxes.iou(found.xyxy, xyxy).argmax(1)
    assert sorted(nearest) == list(range(len(xyxy)))
    assert found.xyxy == pytest.approx(xyxy[nearest], abs=tolerance)
    assert (found.class_id == class_id[nearest]).all()
    assert (np.diff(found.score) <= 0).all()


@given(st.integers(0, 10_000), st.sampled_from([(1504, 1120), (704, 320), (2400, 672)]))
def test_an_object_of_any_size_comes_out_once_and_whole(seed, size):
    generator = np.random.default_rng(seed)
    sides = np.minimum(np.exp(generator.uniform(np.log(12), np.log(1500), 2)), size)
    corner = generator.uniform(0, size - sides)
    xyxy, class_id = np.hstack([corner, corner + sides])[None], np.array([1])
    assert_each_once(found_by_oracle(xyxy, class_id, size), xyxy, class_id)


def test_thousands_of_touching_objects_all_come_out_once_in_the_image_s_own_pixels():
    corners = np.indices((60, 45)).reshape(2, -1).T * 25.0
    xyxy, class_id = np.hstack([corners, corners + 24]), np.zeros(2700, int)
    assert_each_once(found_by_oracle(xyxy, class_id, (1504, 1152), scale=2), 2 * xyxy, class_id, tolerance=1)


def test_nested_and_overlapping_objects_across_a_border_stay_apart():
    xyxy = np.array([[200, 50, 900, 400], [450, 150, 650, 300], [530, 200, 570, 240], [500, 130, 720, 290]], float)
    class_id = np.array([0, 0, 0, 1])
    assert_each_once(found_by_oracle(xyxy, class_id, (1120, 448)), xyxy, class_id)


@pytest.mark.parametrize("size", [(64, 64), (1120, 448)])
def test_an_empty_image_has_no_objects(size):
    assert len(found_by_oracle(np.zeros((0, 4)), np.zeros(0, int), size)) == 0


@pytest.mark.parametrize(
    ("pieces", "expected", "least_score"),
    [
        ([(200, 598, 0.9), (416, 900, 0.9)], (200, 900), 0.9),
        ([(100, 580, 0.8), (426, 580, 0.85)], (100, 580), 0.8),
        ([(100, 608, 0.9), (430, 700, 0.02)], (100, 608), 0.5),
        ([(100, 608, 0.9), (416, 950, 0.3)], (100, 950), 0.5),
    ],
)
def test_a_rough_or_doubtful_piece_does_not_spoil_its_object(pieces, expected, least_score):
    """Each of two tiles sees one piece, from a left to a right edge. They overlap from 416 to 608."""
    seen = zip(tiles_of((1024, 512)), pieces, strict=True)

    def network(_):
        tile, (left, right, score) = next(seen)
        shares = [(left - tile.box[0]) / 608, 0.25, (right - tile.box[0]) / 608, 0.75]
        return np.array([[shares]]), np.full((1, 1), score), np.zeros((1, 1), int), np.ones(1)

    (found,) = find_boxes(network, Image.new("RGB", (1024, 512)), (1024, 512))
    assert found.xyxy[::2] == pytest.approx(expected) and found.score >= least_score


def one_by_one(scores, xyxy):
    """The rule of docs/detect.md in plain loops. Gives rows of score, class and box, best first."""
    pairs = [(row[at], at, box) for row, box in zip(scores, xyxy, strict=True) for at in np.argsort(-row)[:2]]
    candidates = sorted((each for each in pairs if each[0] >= 0.01), key=lambda each: -each[0])
    leaders, kept, rows = [], [], []
    for rank, (score, class_id, box) in enumerate(candidates):
        overlaps = np.array(
            [boxes.iou(box[None], other[None]).item() * (at == class_id) for _, at, other in candidates]
        )
        if overlaps[rank] and overlaps[leaders].max(initial=0) < 0.7:
            weights = [each * (each >= 0.7) * voter[0] ** 2 for each, voter in zip(overlaps, candidates, strict=True)]
            faded = score * np.exp(-((overlaps[kept].max(initial=0) / 0.7) ** 2))
            rows.append([faded, class_id, *np.average([each[2] for each in candidates], 0, weights)])
            kept.append(rank)
        if overlaps[:rank].max(initial=0) < 0.7:
            leaders.append(rank)
    return np.reshape(sorted((row for row in rows if row[0] >= 0.01), reverse=True), (-1, 6))


@given(st.integers(0, 10_000), st.integers(1, 4))
def test_each_image_of_a_batch_is_suppressed_as_plain_loops_do_it(seed, classes):
    generator = np.random.default_rng(seed)
    scores = generator.random((3, 16, classes)) ** 4 * np.reshape([1, 0.03, 0], (3, 1, 1))
    shares = (generator.uniform(0, 0.5, (3, 4, 4)) + np.array([0, 0, 0.5, 0.5])).repeat(4, axis=1)
    shares = (shares + generator.normal(0, 0.03, shares.shape)).clip(0, 1)
    shares[:, 0, 2] = shares[:, 0, 0]  # a box without an area
    xyxy, score, class_id = suppressed(scores, shares)
    wanted = [one_by_one(*each) for each in zip(scores, shares, strict=True)]
    length = max(1, *map(len, wanted))
    filled = np.array([np.pad(rows, ((0, length - len(rows)), (0, 0))) for rows in wanted])
    assert np.dstack([score, class_id, xyxy]) == pytest.approx(filled, abs=1e-4)


def test_past_the_limit_of_one_input_the_best_objects_are_kept():
    corners = np.indices((70, 70)).reshape(2, -1).T / 70
    scores = np.random.default_rng(0).uniform(0.1, 1, (1, len(corners), 1))
    _, score, _ = suppressed(scores, np.hstack([corners, corners + 0.01])[None])
    assert score[0] == pytest.approx(np.sort(scores, axis=None)[::-1][:MOST_CANDIDATES])
