"""The server's answers against `Model.predict` on the same files."""

import base64
import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco
from served import serving

import foveal
from foveal.workflows.model import Model


@pytest.fixture(scope="module")
def files(scenes, tmp_path_factory):
    """Images that are not square: plain, turned by EXIF, transparent, of 16 bits and of floats."""
    folder = tmp_path_factory.mktemp("forms")
    first, second, third, fourth = (Image.open(path).convert("RGB").crop((0, 8, 128, 112)) for path in scenes[:4])
    first.save(folder / "plain.webp")
    exif = Image.Exif()
    exif[274] = 6
    first.save(folder / "turned.jpg", exif=exif)
    second.putalpha(Image.linear_gradient("L").resize(second.size))
    second.save(folder / "clear.png")
    tifffile.imwrite(folder / "deep.tif", np.asarray(third).astype(np.uint16) * 257, photometric="rgb")
    tifffile.imwrite(folder / "float.tif", np.asarray(fourth.convert("L"), np.float32) / 255)
    return sorted(folder.iterdir())


def answers_for(client, files, query=""):
    with ThreadPoolExecutor(len(files)) as pool:
        return list(pool.map(lambda path: client.predict(path.read_bytes(), query), files))


def overlay_in(answer):
    return Image.open(io.BytesIO(base64.b64decode(answer["overlay"])))


def test_classes(run_of, files):
    model = foveal.load(run_of("classify"))
    with serving(model) as client:
        answers = answers_for(client, files)
        assert client.ask("GET", "/health")[1]["classes"] == model.classes
    assert len({round(answer["confidence"], 4) for answer in answers}) == len(files)
    for answer, own in zip(answers, model.predict(files), strict=True):
        assert (answer["label"], list(answer["probabilities"])) == (own.label, list(own.probabilities))
        assert answer["probabilities"] == pytest.approx(own.probabilities, abs=1e-5)


def test_the_limit_on_pixels_counts_the_model_s_own_scale(run_of, files):
    model = foveal.load(run_of("segment"))
    enlarging = {"architecture": dataclasses.replace(model.predictor.architecture, scale=4.0), "scale_gauge": None}
    description = model.predictor.description.model_copy(update=enlarging)
    model.predictor = dataclasses.replace(model.predictor, description=description)
    with serving(model, max_megapixels=0.1) as client:
        assert "before a scale of 4" in client.predict(files[0].read_bytes(), expect=413)["error"]
        assert client.predict(files[0].read_bytes(), "scale=1")


def test_pixels(run_of, files):
    model = foveal.load(run_of("segment"))
    with serving(model, workers=2) as client:
        answers = answers_for(client, files)
        assert list(client.predict(files[0].read_bytes(), "draw=true")["legend"]) == model.classes[1:]
    assert any(len(answer["masks"]) > 1 for answer in answers)
    for answer, own in zip(answers, model.predict(files), strict=True):
        painted = sum(coco.decode(rle) * (1 + model.classes.index(name)) for name, rle in answer["masks"].items())
        assert np.array_equal(painted - 1, own.mask) and own.mask.shape == (answer["height"], answer["width"])
        assert answer["areas"] == {name: (own.mask == at).sum() for at, name in enumerate(model.classes)}


@pytest.mark.parametrize("task", ["detect", "instances"])
def test_objects_with_options_from_flags_and_from_the_query(task, run_of, files, tmp_path):
    model = foveal.load(run_of(task))
    with serving(model, min_score=0.01) as client:
        answers = answers_for(client, files)
        threshold = answers[0]["objects"][0]["score"]
        others = answers_for(client, files, f"min_score={threshold}&scale=0.75")
        drawn = client.predict(files[-1].read_bytes(), "draw=true")
        assert "scale must be at most 16" in client.predict(files[0].read_bytes(), "scale=17", 400)["error"]
        defaults = {each["name"]: each["schema"] for each in client.api["paths"]["/predict"]["post"]["parameters"]}
    assert defaults["min_score"]["default"] == 0.01 and others != answers

    for given, model.min_score, model.scale in ((others, threshold, 0.75), (answers, 0.01, None)):
        for answer, own in zip(given, model.predict(files), strict=True):
            assert (answer["width"], answer["height"]) == own.size
            for one, other in zip(answer["objects"], own.objects, strict=True):
                assert (one["label"], one["category_id"], one["score"]) == (other.label, other.category_id, other.score)
                left, top, right, bottom = one["xyxy"]
                assert one["bbox"] == pytest.approx(other.box_xywh) == [left, top, right - left, bottom - top]
                if task == "instances":
                    assert np.array_equal(coco.decode(one["segmentation"]), other.mask)
                    assert one["area"] == other.mask.sum()
    model.write_predictions(files[-1], tmp_path, draw=True)
    assert overlay_in(drawn).size == (104, 128)
    assert np.array_equal(overlay_in(drawn), Image.open(tmp_path / "overlays/turned.jpg"))


def test_outlines(outline_run, files):
    model, boxes, content = foveal.load(outline_run), [(10, 10, 50, 60), (40.5, 30, 60, 70)], files[-1].read_bytes()
    with serving(model) as client:
        answer = client.predict(content, "box=10,10,50,60&box=40.5,30,60,70&draw=1")
        whole = client.predict(content)
        assert "outside the image of 104×128" in client.predict(content, "box=110,0,9,9", 422)["error"]
        assert "four numbers" in client.predict(content, "box=1,2,3", 422)["error"]
        assert "recurrent" in client.predict(content, "beam=2", 400)["error"]
    for given, (own,) in ((answer, model.predict(files[-1], [boxes])), (whole, model.predict(files[-1]))):
        assert [each["vertices"] for each in given["objects"]] == [list(map(list, each.vertices)) for each in own]
    assert overlay_in(answer).size == (104, 128)


def test_a_stack_is_predicted_page_by_page(run_of, scenes, tmp_path):
    pages = np.stack([np.asarray(Image.open(path).convert("L")) for path in scenes[:2]])
    tifffile.imwrite(stack := tmp_path / "stack.tif", pages, photometric="minisblack")
    model = foveal.load(run_of("classify"))
    with serving(model) as client:
        for query in ("", "page=3"):
            assert "2 pages" in client.predict(stack.read_bytes(), query, 422)["error"]
        answers = [client.predict(stack.read_bytes(), f"page={page}")["confidence"] for page in (1, 2)]
    assert answers == pytest.approx([each.confidence for each in model.predict(stack)], abs=1e-5)


def test_a_model_of_many_bands_reads_them_as_it_did_in_training(scenes, tmp_path):
    generator = np.random.default_rng(0)
    for number in range(12):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        values = generator.integers(900, 2000 + 900 * (number % 2), (5, 20, 24), dtype=np.uint16)
        tifffile.imwrite(path := folder / f"{number}.tif", values, photometric="minisblack", planarconfig="separate")
    settings = {"model": "test_resnet", "pretrained": False, "size": 32, "steps": 2, "device": "cpu"}
    model = foveal.load(foveal.train("classify", tmp_path / "data", out=tmp_path / "run", **settings).folder)
    with serving(model) as client:
        answer = client.predict(path.read_bytes(), "draw=true")
        assert "pass the original file" in client.predict(scenes[0].read_bytes(), expect=422)["error"]
    assert answer["probabilities"] == pytest.approx(model.predict(path)[0].probabilities, abs=1e-6)


def test_what_cannot_be_served_is_refused_at_the_start(run_of, outline_run):
    model = foveal.load(run_of("classify"))
    with pytest.raises(foveal.UsageError, match="--min-score is not for this run's task"):
        model.serve(port=0, min_score=0.5)
    with pytest.raises(foveal.UsageError, match="Did you mean queue"):
        model.serve(port=0, queu=5)
    with pytest.raises(foveal.UsageError, match="--beam is for the recurrent model"):
        foveal.load(outline_run).serve(port=0, beam=2)
    with serving(model) as client, pytest.raises(foveal.UsageError, match="Pass another --port"):
        model.serve(port=client.port)
    clouds = model.predictor.description.model_copy(update={"task": "register"})
    with pytest.raises(foveal.UsageError, match="for register cannot be served"):
        Model(model.path, model.predictor.of(model.predictor.network, clouds)).serve(port=0)
