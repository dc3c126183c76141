import json
import shutil

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from photos import cli_result
from PIL import Image
from pycocotools import mask as coco

import foveal
from foveal.datasets.reader import read_labelled
from foveal.labels import masks, polygons
from foveal.labels.labels import Object, Region
from foveal.metrics.outlines import Truth
from foveal.predict.crops import Example, Frame, polygon_of


@pytest.fixture(scope="module")
def model(outline_run):
    return foveal.load(outline_run)


@pytest.fixture(scope="module")
def photo(shapes):
    return Image.open(shapes / "images/val/val-0000.png").convert("RGB")


def val_labels(shapes):
    return json.loads((shapes / "annotations/instances_val.json").read_text())


def predict(capsys, run, images, boxes, folder, *flags):
    (folder / "boxes.json").write_text(json.dumps(boxes))
    result = cli_result(
        capsys, "predict", run, images, "--boxes", folder / "boxes.json", "--out", folder / "out", *flags
    )
    return json.loads((folder / "out/annotations.json").read_text()), result


def test_the_score_is_pycocotools_on_what_predict_writes(outline_run, model, shapes, tmp_path, capsys):
    truth = val_labels(shapes)
    written, _ = predict(capsys, outline_run, shapes / "images", truth, tmp_path, "--draw")
    pairs = [(a, b) for a, b in zip(written["annotations"], truth["annotations"], strict=True) if b["area"] >= 100]
    ious = [coco.iou(coco.frPyObjects(a["segmentation"], 128, 128), [b["segmentation"]], [0])[0, 0] for a, b in pairs]
    metrics = model.evaluate(shapes)
    assert (metrics["samples"], metrics["degenerate"]) == (len(pairs), 0)
    assert metrics["iou"] == pytest.approx(np.mean(ious), abs=1e-3)
    assert metrics["iou"] > 0.65
    assert metrics["vertices"] == pytest.approx(np.mean([len(a["segmentation"][0]) / 2 for a, _ in pairs]), abs=0.1)
    assert len(list((tmp_path / "out/overlays").iterdir())) == len(truth["images"])


def test_odd_boxes_are_clipped_or_named_and_every_field_is_kept(outline_run, shapes, tmp_path, capsys):
    bboxes = {
        1: [-20, 100, 70, 90],
        2: [9, 9, 0, 30],
        3: [200, 5, 9, 9],
        4: [60, 60, 3, 3],
        5: [0, 0, 128, 128],
        6: None,
    }
    annotations = [{"id": at, "image_id": "7", "bbox": box, "area": 1, "mine": ["é", at]} for at, box in bboxes.items()]
    crowd = {
        "id": 8,
        "image_id": 7,
        "bbox": [1, 1, 50, 50],
        "iscrowd": 1,
        "segmentation": {"counts": [1], "size": [1, 1]},
    }
    images = [{"id": 7, "file_name": "C:\\photos\\val-0000.png", "licence": 3}, {"id": 9, "file_name": "gone.png"}]
    absent = {"id": 10, "image_id": 9, "bbox": [1, 1, 5, 5]}
    given = {"info": {"by": "me"}, "images": images, "annotations": [*annotations, crowd, absent]}
    written, (code, _, messages) = predict(capsys, outline_run, shapes / "images/val", given, tmp_path)

    rings = {each["id"]: each.pop("segmentation") for each in written["annotations"][:6]}
    assert (code, written) == (0, given)
    assert rings[2] == rings[3] == rings[6] == []
    for number in (1, 4, 5):
        polygon = shapely.Polygon(np.reshape(rings[number], (-1, 2)))
        assert polygon.is_valid and polygon.area > 0 and shapely.box(0, 0, 128, 128).covers(polygon)
    for words in ("annotation 2 in", "has no area", "annotation 3 in", "lies outside", "annotation 6 in", "gone.png"):
        assert words in messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict RUN IMAGES --out OUT", "Pass --boxes"),
        ("predict RUN IMAGES --out OUT --boxes BOXES --detail 3", "--detail must be at most 1"),
        ("predict RUN IMAGES --out OUT --boxes BOXES --min-score 0.5", "--min-score is not for"),
        ("predict RUN TRAIN --out OUT --boxes BOXES", "is not among the inputs"),
        ("predict RUN --out OUT --boxes BOXES --beam 3 IMAGES", "--beam is for the recurrent"),
        ("predict RUN --out OUT --boxes BOXES", "INPUT is needed"),
        ("eval RUN DATA --threshold 0.9", "for --clicks"),
        ("train outline DATA --out OUT --stages joint", "Pass --model recurrent"),
        ("train outline DATA --out OUT --model recurrent --stages joint", "Pass --init"),
        ("train outline DATA --out OUT --model recurrent --stages techer", "Did you mean teacher?"),
        ("train outline DATA --out OUT --model resnet18 --size 100", "multiple of 32"),
        ("adapt RUN DATA", "--out is needed"),
        ("adapt RUN DATA --out OUT --objects 2", "Adapting takes 3"),
        ("adapt RUN DATA --out OUT --reward", "for the recurrent model"),
        ("adapt RUN DATA --out RUN", "the task is adapt and was outline"),
    ],
)
def test_a_mistake_exits_2_and_says_what_to_do(arguments, message, outline_run, shapes, tmp_path, capsys):
    places = {"RUN": outline_run, "DATA": shapes, "OUT": tmp_path / "out", "IMAGES": shapes / "images/val"}
    places |= {"TRAIN": shapes / "images/train", "BOXES": shapes / "annotations/instances_val.json"}
    code, _, messages = cli_result(capsys, *(places.get(word, word) for word in arguments.split()))
    assert code == 2
    assert message in messages


sides = st.floats(31, 200) | st.floats(3, 6)


@given(st.tuples(st.floats(0, 120), st.floats(0, 120), sides, sides), st.integers(0, 10**6), st.integers(0, 6))
def test_any_box_gives_a_valid_polygon_through_the_fixed_vertices(model, photo, box, seed, count):
    fixed = [tuple(each) for each in np.random.default_rng(seed).uniform(0, 128, (count, 2))]
    vertices = model.outline(photo, box, fixed).vertices
    assert shapely.Polygon(vertices).is_valid
    assert set(fixed) <= set(vertices)


def test_fixed_corners_move_the_rest_of_the_polygon_and_improve_it(model, shapes):
    gains, moved = [], []
    for photo, labels in (image.read() for image in read_labelled(shapes).images):
        for item in labels.objects:
            truth, box = Truth(item.rle, polygon_of(item)), masks.box_xywh(item.rle)
            corners = polygons.simplified(truth.polygon, 5)
            first, redrawn = (model.outline(photo, box, fixed).vertices for fixed in ((), corners))
            gains.append(np.diff(truth.ious([np.array(first), np.array(redrawn)])))
            moved.append(bool(set(redrawn) - set(first) - set(map(tuple, corners))))
    assert np.mean(gains) > 0 and np.mean(moved) > 0.5


def test_detail_trades_vertices_for_fit(outline_run, shapes):
    model, scores = foveal.load(outline_run), []
    for model.detail in (0, 1):
        scores.append(model.evaluate(shapes))
    assert scores[0]["vertices"] < 0.7 * scores[1]["vertices"]
    assert scores[0]["iou"] < scores[1]["iou"]


def test_a_model_that_finds_nothing_gives_the_box_and_scores_zero(outline_run, shapes, photo):
    model = foveal.load(outline_run)
    model.predictor.network.module.head.output.bias.fill_(-1000)
    assert model.outline(photo, (10, 20, 30, 40)) == foveal.Outline(((10, 20), (40, 20), (40, 60), (10, 60)), True)
    metrics = model.evaluate(shapes)
    assert (metrics["iou"], metrics["degenerate"]) == (0, metrics["samples"])


def test_a_turned_photo_is_outlined_as_it_is_displayed(model, photo, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert model.predict(tmp_path / "turned.png", [[(10, 30, 60, 40)]]) == [[model.outline(photo, (10, 30, 60, 40))]]


@given(st.integers(0, 7), st.integers(0, 1000))
def test_the_pixels_the_mask_and_the_polygon_of_a_crop_stay_together(turn, seed):
    ring = np.array([[3.0, 0], [90, 12], [50, 30], [20, 70]]) + seed % 40
    rle = masks.from_polygons([ring], (140, 120))
    image = Image.fromarray(masks.decode(rle).astype(np.uint8) * 255).convert("RGB")
    example = Example.of(
        image, Frame.around(masks.box_xywh(rle), image.size), 96, Object.of_region(0, Region(image.size, (ring,)))
    )
    view = example.loosened(np.random.default_rng(seed), 0.03).turned(turn)
    x, y = np.meshgrid(*[(np.arange(96) + 0.5) / 96] * 2)
    inside = shapely.contains_xy(shapely.Polygon(view.polygon), x, y)
    in_image = shapely.contains_xy(shapely.box(*view.reach.ravel()).buffer(-0.02), x, y)
    assert np.mean((view.pixels[..., 3] > 127) != inside) < 0.015
    assert np.mean(((view.pixels[..., 0] > 127) != inside)[in_image]) < 0.015
    assert polygons.signed_area(view.polygon) > 0


@pytest.mark.parametrize("side", [20, 3000])
def test_a_crop_keeps_all_of_its_object(side):
    rle = masks.from_patch(np.ones((side, side), bool), 500, 500, (4000, 4000))
    example = Example.of(
        Image.new("RGB", (4000, 4000)), Frame.around(masks.box_xywh(rle), (4000, 4000)), 144, Object.of_rle(0, rle)
    )
    assert example.plain().pixels[..., 3].mean() / 255 == pytest.approx(0.8**2, rel=0.003)


def test_the_simulated_annotator_counts_what_a_person_would():
    square = np.array([[10.0, 10], [50, 10], [50, 50], [10, 50]])
    truth, unchanged = Truth(masks.from_polygons([square], (64, 64)), square), lambda _: square[:3]
    spiked = np.insert(square, 2, [400, 30], axis=0)
    assert truth.mend(square, 0.8, unchanged).edits == 0
    assert truth.mend(square[:3], 0.8, unchanged)[1:] == (1, 1.0)
    assert truth.mend(spiked, 0.8, unchanged)[1:] == (1, 1.0)
    shrunk = (square - 30) / 2 + 30
    assert truth.mend(shrunk, 0.99, lambda _: shrunk).edits == 4
    assert truth.mend(shrunk, 0.99, lambda _: square).edits == 1
    assert (truth.clicks_by_hand(0.8), truth.clicks_by_hand(0.4)) == (4, 3)


def test_eval_reports_clicks(outline_run, shapes, capsys):
    easy, hard = (
        json.loads(cli_result(capsys, "eval", outline_run, shapes, "--json", "--clicks", "--threshold", at)[1])
        for at in (0.7, 0.93)
    )
    assert easy["edits"] < hard["edits"] == pytest.approx(hard["clicks"] - 2)
    assert 3 <= easy["clicks_by_hand"] < hard["clicks_by_hand"]


def test_a_frozen_dinov2_trains_on_cached_views_and_stays_as_it_was(shapes, tmp_path, crash_at):
    settings = {"model": "dinov2-small", "blocks": 2, "pretrained": False, "tune_layers": 0, "size": 48, "views": 3}
    settings |= {"steps": 4, "checkpoint_every": 2, "max_objects": 12, "val_samples": 4, "replay": 0}
    whole = foveal.train("outline", shapes, out=tmp_path / "whole", **settings).folder
    with crash_at(3):
        foveal.train("outline", shapes, out=tmp_path / "broken", **settings)
    resumed = foveal.resume(tmp_path / "broken").folder
    assert (whole / "last.safetensors").read_bytes() == (resumed / "last.safetensors").read_bytes()
    assert not (whole / "replay.crops").exists()

    adapted = foveal.load(
        foveal.adapt(whole, shapes, out=tmp_path / "adapted", objects=8).folder
    ).predictor.network.module
    for name, tensor in foveal.load(whole).predictor.network.module.backbone.state_dict().items():
        assert tensor.equal(adapted.backbone.state_dict()[name])


def test_objects_that_are_all_too_small_are_refused(tmp_path, shapes):
    shutil.copytree(shapes / "images/val", tmp_path / "data/images")
    labels = val_labels(shapes)
    labels["annotations"] = [each | {"segmentation": [[1, 1, 8, 1, 8, 8]]} for each in labels["annotations"]]
    (tmp_path / "data/labels.json").write_text(json.dumps(labels))
    with pytest.raises(foveal.UsageError, match="no object of 100 pixels"):
        foveal.train("outline", tmp_path / "data", out=tmp_path / "run", pretrained=False)
