import json
import shutil
from collections import defaultdict

import cv2
import numpy as np
import pytest
from clips import EDITS, clip, production_line, reencoded, scene, write_set
from photos import TINY, TINY_FLAGS, cli_result
from PIL import Image

import foveal
from foveal.datasets.splits import hold_out

METRICS = {"classify": "top1", "segment": "miou", "instances": "mask_ap", "outline": "iou"}
TWO_READERS = ["classify", "segment"]


def train(task, data, out, **settings):
    return foveal.train(task, data, out=out, **TINY | {"steps": 1, "batch_size": 2, "size": 64} | settings)


def sides(run):
    """The split of each image, by the stem of its file without its class."""
    items = json.loads((run / "data.json").read_text())["items"]
    return {name.split("/")[-1][:-4].split("-")[-1]: facts.split()[1] for name, facts in items.items()}


def sides_of_clips(run):
    found = defaultdict(set)
    for stem, side in sides(run).items():
        found[stem.partition("_")[0]].add(side)
    return found


def clips(numbers, frames=4):
    return {f"{'ab'[n % 2]}/{n}_{at}": frame for n in numbers for at, frame in enumerate(clip(n, frames))}


def scenes(numbers, folder=""):
    return {f"{folder}{'ab'[n % 2]}/{n}": scene(n) for n in numbers}


def scattered(images):
    """Under names that say nothing of their order."""
    order = np.random.default_rng(0).permutation(len(images))
    return {f"{name[0]}/{at}": image for at, (name, image) in zip(order, images.items(), strict=True)}


def checked(task, root, images):
    findings = foveal.check(task, write_set(root, task, images))
    return {split: facts["images"] for split, facts in findings.facts["splits"].items()}, findings


@pytest.mark.parametrize("task", METRICS)
def test_clips_and_copies_stay_on_one_side(task, tmp_path):
    copies = {f"{'ab'[n % 2]}/{n}_{at}": edit(scene(n)) for n in range(6) for at, edit in enumerate(EDITS.values())}
    run = train(task, write_set(tmp_path / "data", task, copies | clips(range(6, 10))), tmp_path / "run")
    assert sorted(map(tuple, sides_of_clips(run.folder).values())) == [("train",)] * 8 + [("val",)] * 2
    assert not any("copies" in name for name in run.metrics)


@pytest.mark.parametrize("task", TWO_READERS)
def test_a_drifting_clip_is_held_out_whole_whatever_its_frames_are_called(task, tmp_path):
    images = scattered(clips(range(6), frames=29))
    counts, findings = checked(task, tmp_path, images)
    assert counts["val"] in (29, 58)
    assert findings.facts["near_copies"] == []


@pytest.mark.parametrize("every", [2, 10])
def test_real_clips_stay_whole(real_data, every, tmp_path):
    images = {}
    for path in real_data("short-videos").glob("*/video.mp4"):
        video = cv2.VideoCapture(str(path))
        frames = [cv2.resize(frame, (96, 72), interpolation=cv2.INTER_AREA) for frame in frames_of(video, every)]
        images |= {f"a/{path.parent.name}_{at}": Image.fromarray(frame) for at, frame in enumerate(frames)}
    run = train("segment", write_set(tmp_path / "data", "segment", images), tmp_path / "run")
    assert sorted(map(tuple, sides_of_clips(run.folder).values())) == [("train",), ("train",), ("val",)]


def frames_of(video, every):
    for at in range(70):
        _, frame = video.read()
        if at % every == 0:
            yield frame


@pytest.mark.parametrize("task", TWO_READERS)
def test_distinct_parts_before_one_camera_are_no_clip_but_their_copies_are_found(task, tmp_path):
    parts = list(production_line(60))
    images = {f"{'ab'[n % 2]}/{n}": part for n, part in enumerate(parts)}
    counts, findings = checked(task, tmp_path / "whole", images)
    assert (counts, findings.facts["near_copies"]) == ({"train": 48, "val": 12}, [])

    images = {f"{'train' if n < 48 else 'val'}/{name}": part for n, (name, part) in enumerate(images.items())}
    images |= {f"val/a/copy{n}": edit(parts[n]) for n, edit in enumerate(EDITS.values())}
    pairs = checked(task, tmp_path / "split", images)[1].facts["near_copies"]
    assert ["copy" in copy for _, copy in pairs] == [True] * len(EDITS)


def test_tiles_and_demo_shapes_that_look_alike_are_no_copies(real_data, shapes, tmp_path):
    for label in ("SeaLake", "Forest"):
        for split in ("train", "val"):
            shutil.copytree(real_data("eurosat") / split / label, tmp_path / split / label)
    assert foveal.check("classify", tmp_path).facts["near_copies"] == []
    assert foveal.check("segment", shapes).facts["near_copies"] == []


@pytest.mark.parametrize("task", TWO_READERS)
def test_too_few_clips_are_cut_with_a_warning_and_one_image_is_not(task, tmp_path):
    counts, findings = checked(task, tmp_path / "clip", clips([0, 1] if task == "classify" else [0], frames=40))
    assert 0.1 <= counts["val"] / sum(counts.values()) <= 0.3
    assert any("too few other scenes" in warning for warning in findings.warnings)

    copies = {f"{label}/{n}": scene(task == "classify" and label == "a") for label in "ab" for n in range(6)}
    counts, findings = checked(task, tmp_path / "copies", copies)
    assert counts == {"train": 12}
    assert any("nothing to validate on" in warning for warning in findings.warnings)


@pytest.mark.parametrize(("task", "metric"), METRICS.items())
def test_copies_across_the_users_split_are_named_and_scored_apart(task, metric, tmp_path, capsys):
    clean = scenes(range(6), "train/") | scenes(range(6, 9), "val/")
    copies = {f"val/a/copy{n}": edit(scene(2 * n)) for n, edit in enumerate(list(EDITS.values())[1:])}
    data, run = write_set(tmp_path / "data", task, clean | copies), tmp_path / "run"
    pairs = foveal.check(task, data).facts["near_copies"]
    assert [(original[-5], copy[-9:-4]) for original, copy in pairs] == [("0", "copy0"), ("2", "copy1"), ("4", "copy2")]

    flags = [*TINY_FLAGS, "--size", 64, "--steps", 2, "--batch-size", 2, "--precision", "fp32"]
    code, out, err = cli_result(capsys, "train", task, data, "--out", run, *flags)
    assert code == 0
    assert "3 of the 6 images to score are copies or near copies" in out + err
    assert f"{metric}_without_copies" in out

    model = foveal.load(run)
    expected, scores = model.evaluate(write_set(tmp_path / "clean", task, clean)), model.evaluate(data)
    assert f"{metric}_without_copies" not in expected
    assert (scores["samples"], scores["samples_without_copies"]) == (6, 3)
    assert scores[f"{metric}_without_copies"] == pytest.approx(expected[metric])


@pytest.mark.parametrize("task", TWO_READERS)
def test_eval_knows_images_by_their_content(task, tmp_path, capsys):
    images = scenes(range(20))
    run = train(task, write_set(tmp_path / "data", task, images), tmp_path / "run").folder

    def scores(name, images):
        return foveal.load(run).evaluate(write_set(tmp_path / name, task, images))

    own = scores("data", {})
    renamed = scores("renamed", scattered(images))
    assert own["samples"] == renamed["samples"] == 4
    assert renamed[METRICS[task]] == pytest.approx(own[METRICS[task]])
    assert scores("namesakes", {name: scene(100 + n) for n, name in enumerate(images)})["samples"] == 20
    trained = next(n for n in range(20) if sides(run)[str(n)] == "train")
    assert scores("grown", images | scenes(range(20, 25)) | {"a/copy": reencoded(scene(trained))})["samples"] == 9
    edited = scores("edited", {name: reencoded(image) for name, image in scattered(images).items()})
    assert (edited["samples"], edited["samples_without_copies"]) == (20, 4)

    (run / "trained.thumbnails").write_bytes(b"damaged")
    assert scores("renamed", {})["samples"] == 4
    assert "trained.thumbnails is damaged" in "".join(capsys.readouterr())
    (run / "trained.thumbnails").unlink()  # as in a run of format 1
    assert scores("renamed", {})["samples"] == 4


@pytest.mark.parametrize("task", TWO_READERS)
def test_a_resumed_or_continued_run_never_validates_on_what_it_trained_on(task, tmp_path, crash_at):
    data, run = write_set(tmp_path / "data", task, clips(range(10), frames=2)), tmp_path / "run"
    with crash_at(2):
        train(task, data, run, steps=3, checkpoint_every=1)
    before = sides(run)
    write_set(data, task, clips(range(10, 20), frames=2))
    write_set(data, task, {f"{'ab'[n % 2]}/{n}_copy": reencoded(clip(n, 2)[1]) for n in range(10)})
    foveal.resume(run)
    resumed = sides(run)
    assert before.items() < resumed.items()

    write_set(data, task, clips(range(20, 30), frames=2))
    continued = train(task, data, tmp_path / "next", init=run).folder
    assert resumed.items() < sides(continued).items()
    assert all(len(each) == 1 for each in sides_of_clips(continued).values())
    assert list(sides(continued).values()).count("val") == pytest.approx(70 / 5, abs=2)


@pytest.mark.parametrize("task", TWO_READERS)
def test_a_run_that_was_split_by_names_resumes_with_those_sides(task, tmp_path, crash_at):
    images = clips(range(6)) | scenes(range(6, 30))
    data, run = write_set(tmp_path / "data", task, images), tmp_path / "run"
    with crash_at(2):
        train(task, data, run, steps=3, checkpoint_every=1)
    record = json.loads((run / "data.json").read_text())
    names = list(record["items"])
    held = hold_out(names, [name[0] for name in names])
    for at, name in enumerate(names):
        digest, _, labels = record["items"][name].split()
        record["items"][name] = f"{digest} {'val' if at in held else 'train'} {labels}"
    (run / "data.json").write_text(json.dumps(record))
    (run / "trained.thumbnails").unlink()
    before = sides(run)

    metrics = foveal.resume(run).metrics
    assert sides(run) == before
    unseen = [stem for stem in before if sides_of_clips(run)[stem.partition("_")[0]] == {"val"}]
    assert metrics["samples_without_copies"] == len(unseen) < metrics["samples"] == len(held)
