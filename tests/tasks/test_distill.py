import json
import shutil
import tomllib

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from films import write_video
from PIL import Image
from safetensors.torch import load_file, save_file
from toy import last_bytes, records

import foveal
from foveal.cli.main import main
from foveal.datasets.generated import SHAPES, draw_scene, write_class_folders, write_scenes
from foveal.labels import masks
from foveal.labels.labels import VOID
from foveal.predict.scale import Resizer
from foveal.recipe.dense.pseudo_labels import Labeller, PseudoLabels
from foveal.report.panels import cell_text
from foveal.tasks import TASKS
from foveal.workflows import latency

TINY = {"model": "test_resnet", "pretrained": False, "precision": "fp32", "device": "cpu", "flip": True}
SIDE = 64

pytestmark = pytest.mark.usefixtures("brief_timing")


def scenes(count, side=SIDE):
    generator = np.random.default_rng(side)
    return [draw_scene(generator, side, SHAPES[at % 3 :][:2], (0.15, 0.24))[0] for at in range(count)]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """`teachers(task)` is a run's folder and its data."""
    root = tmp_path_factory.mktemp("teachers")

    def teacher(task):
        data = root / f"{task}-data"
        if not data.exists():
            (write_class_folders if task == "classify" else write_scenes)(data, images=24, side=SIDE)
            foveal.train(task, data, out=root / task, steps=40, size=SIDE, val_every=1000, **TINY)
        return root / task, data

    return teacher


def settings_of(run):
    return tomllib.loads((run / "config.toml").read_text())


@pytest.mark.parametrize("task", ["classify", "detect", "segment", "instances"])
def test_a_student_is_an_ordinary_run_that_resumes_exactly(task, teachers, tmp_path, crash_at):
    teacher, data = teachers(task)
    (extra := tmp_path / "extra").mkdir()
    images = scenes(6)
    for at, image in enumerate(images[:3]):
        image.save(extra / f"{at}.png")
    write_video(extra / "clip.mp4", list(map(np.asarray, images[3:])))
    settings = TINY | {"unlabelled": extra, "steps": 7, "checkpoint_every": 2, "val_every": 1000, "batch_size": 4}
    student = foveal.distill(teacher, out=tmp_path / "whole", **settings)

    steps = records(student.folder)
    assert [each["stage"] == "finish" for each in steps] == [False] * 6 + [True]
    assert all(each["terms"]["hint"] > 0 for each in steps[-1:])
    assert "seen 6 of 6 unlabelled images" in (student.folder / "train.log").read_text()
    assert load_file(student.folder / "model.safetensors").keys() == load_file(teacher / "model.safetensors").keys()
    metric = TASKS[task].scoring.load().metric
    for run in (teacher, student.folder):
        score = foveal.load(run).evaluate(data)[metric]
        role = "teacher" if run == teacher else "student"
        assert f"{role}: {metric} {cell_text(score)}," in (student.folder / "train.log").read_text()
    assert "Teacher and student" in student.report.read_text()

    with crash_at(3):
        foveal.distill(teacher, out=tmp_path / "killed", **settings)
    assert last_bytes(foveal.resume(tmp_path / "killed").folder) == last_bytes(student.folder)


def test_val_has_nothing_that_the_teacher_or_the_earlier_student_trained_on(tmp_path):
    write_class_folders(tmp_path / "all", images=60, side=SIDE)
    data, settings = tmp_path / "all/train", TINY | {"steps": 1, "size": SIDE}

    def digests(run, split):
        entries = json.loads((run / "data.json").read_text())["items"].values()
        return {entry.split()[0] for entry in entries if entry.split()[1] == split}

    for first, name in enumerate(("teacher", "earlier")):
        for path in sorted(data.glob("*/*"))[first::3]:
            (folder := tmp_path / f"{name}-data/train" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
        shutil.copytree(tmp_path / "all/val", tmp_path / f"{name}-data/val")
        foveal.train("classify", tmp_path / f"{name}-data", out=tmp_path / name, **settings)
    teacher, earlier = tmp_path / "teacher", tmp_path / "earlier"
    student = foveal.train("classify", data, out=tmp_path / "student", teacher=teacher, init=earlier, **settings)
    val = digests(student.folder, "val")
    assert val and val.isdisjoint(digests(teacher, "train") | digests(earlier, "train"))


def test_no_held_out_image_is_learnt_as_an_unlabelled_one(teachers, tmp_path):
    teacher, own = teachers("classify")
    shutil.copytree(own, data := tmp_path / "data")
    (data / "test/star").mkdir(parents=True)
    (extra := tmp_path / "extra").mkdir()
    scenes(1, side=80)[0].save(data / "test/star/secret.png")
    scenes(1, side=80)[0].save(extra / "secret.jpg")
    (extra / "linked").symlink_to(data)
    held_out = sorted(data.glob("val/*/*"))
    shutil.copy(held_out[0], extra / "copy.png")
    Image.open(held_out[1]).resize((90, 90)).save(extra / "edited.jpg", quality=80)
    shutil.copy(next(data.glob("train/*/*")), extra / "trained.png")
    (extra / "damaged.jpg").write_bytes(b"\xff\xd8 nothing")
    (extra / "damaged.mp4").write_bytes(b"nothing")
    scenes(1)[0].save(extra / "new.png")
    student = foveal.distill(teacher, data=data, out=tmp_path / "run", unlabelled=extra, steps=2, **TINY).folder
    learnt = json.loads((student / "data.json").read_text())["items"]
    assert [name for name in learnt if name.startswith("unlabelled/")] == ["unlabelled/new.png"]
    log = (student / "train.log").read_text()
    assert "damaged.jpg cannot be read" in log and "damaged.mp4 cannot be read" in log and "Left out 3" in log


@pytest.mark.parametrize("task", ["detect", "instances"])
def test_doubtful_objects_are_neither_objects_nor_background(task, teachers):
    predictor = foveal.load(teachers(task)[0]).predictor
    (image,) = scenes(1)
    scores = predictor.with_options(min_score=0)([image])[0].objects.score
    predictor = predictor.with_options(min_score=float(scores[0]))
    classes = ["other", *reversed(predictor.description.classes)]
    labels = PseudoLabels(Labeller(predictor, classes, Resizer(predictor.architecture, None))(image))(image.size)
    sure, (wanted,) = labels.objects.without_crowds(), predictor.results([image])
    assert [classes[at] for at in sure.class_id] == [each.label for each in wanted.objects]
    assert 0 < len(sure) < len(labels.objects) == (scores >= scores[0] / 2).sum()
    if task == "instances":
        assert np.array_equal(masks.decode(sure[0].rle), wanted.objects[0].mask)
        assert (labels.class_map[masks.decode(labels.objects[-1].rle)] == VOID).all()
        assert classes[np.bincount(labels.class_map[labels.class_map != VOID]).argmax()] == "background"


def test_doubtful_pixels_and_unknown_classes_are_void(teachers):
    predictor = foveal.load(teachers("segment")[0]).predictor
    (image,) = scenes(1)
    (wanted,) = predictor.with_options(probabilities=True).results([image])
    classes = wanted.classes[-2::-1]
    pixels = PseudoLabels(Labeller(predictor, classes, Resizer(predictor.architecture, None))(image))(image.size).pixels
    is_kept = pixels != VOID
    assert np.array_equal(np.array(classes)[pixels[is_kept]], np.array(wanted.classes)[wanted.mask[is_kept]])
    confidence = wanted.probabilities.max(0)
    assert confidence[is_kept].mean() > 0.7 > confidence[~is_kept & (wanted.mask < len(classes))].mean()


@pytest.mark.parametrize(
    ("task", "own"), [("detect", {}), ("segment", {"thin": True, "turn": True}), ("instances", {})]
)
def test_hints_move_with_every_crop(task, own, tmp_path):
    """Red rises to the right and green downwards, and the hint is the colour itself."""
    write_scenes(data := tmp_path / "data", images=4, side=192)
    y, x = np.mgrid[:192, :192]
    for at, path in enumerate(data.glob("images/*/*.png")):
        Image.fromarray(np.dstack([x + 30, y + 30, x * 0 + 60 * at]).astype(np.uint8)).save(path)
    settings = TINY | own | {"steps": 1, "crop_size": 96, "colour": 0, "mosaic": 0.5, "zoom": 2.5, "size": 160}
    foveal.Trainer(task := TASKS[task].task_on(data), task.spec.config(out=tmp_path / "run", **settings)).fit()
    crops = task.train_data()
    tiles = (torch.tensor(task.tiles[at].image).permute(2, 0, 1).float() for at in range(len(task.tiles)))
    crops.hints = [F.avg_pool2d(each, 8).permute(1, 2, 0) for each in tiles][:2]
    np.random.seed(0)
    given = []
    for crop in (crops[at % len(crops)] for at in range(60)):
        middles = crop.image[:, 8::16, 8::16].permute(1, 2, 0)
        errors = (crop.hint - middles)[crop.hint.any(2)].abs().amax(1)
        given.append(crop.hint.any(2).float().mean())
        assert not len(errors) or errors.quantile(0.8) < 4
    assert 0.4 < np.mean(given) < 0.7  # two of three tiles have hints, and padding has none


def test_a_student_keeps_its_norms_and_starts_from_the_teacher_s_heads(teachers, tmp_path):
    teacher, _ = teachers("detect")
    torch.manual_seed(0)
    save_file(pretrained := timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    settings = TINY | {"pretrained": True, "weights": tmp_path, "steps": 2}
    student = foveal.distill(teacher, out=tmp_path / "run", **settings).folder
    weights, lent = load_file(student / "model.safetensors"), load_file(teacher / "model.safetensors")
    own = {name: each for name in pretrained if (each := weights.get(f"encoder.backbone.{name}")) is not None}
    moved = {name for name in own if not torch.equal(own[name], pretrained[name])}
    assert moved and all(own[name].ndim == 4 and name.startswith(("layer2", "layer3", "layer4")) for name in moved)
    assert F.cosine_similarity(*(each["refiner.mix.0.weight"].flatten() for each in (weights, lent)), dim=0) > 0.95
    assert settings_of(student)["looks"] == 1


def test_a_student_reads_labels_as_its_teacher_did(tmp_path):
    for at in range(10):
        for kind, image in {"images": scenes(10)[at], "masks": Image.new("L", (SIDE, SIDE), 40 + at % 2 * 30)}.items():
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "data" / kind / f"{at}.png")
    settings = TINY | {"steps": 1, "flip": False}
    teacher = foveal.train("segment", tmp_path / "data", out=tmp_path / "teacher", mask_values=[70, 40], **settings)
    (tmp_path / "data").rename(tmp_path / "moved")
    del settings["flip"]
    with pytest.raises(foveal.UsageError, match="Pass --data"):
        foveal.distill(teacher.folder, out=tmp_path / "run", **settings)
    student = foveal.distill(teacher.folder, data=tmp_path / "moved", out=tmp_path / "run", **settings)
    assert settings_of(student.folder).items() >= {"mask_values": [70, 40], "flip": False}.items()


@pytest.mark.parametrize(
    ("limit", "chosen"),
    [(3, None), (12, ("test_resnet", 96)), (45, ("test_resnet", 96)), (50, ("test_efficientnet", 64))],
)
def test_latency_picks_the_largest_student_and_size_that_meet_it(limit, chosen, teachers, tmp_path, monkeypatch):
    def timer(self, teacher, backbone):
        return lambda size: (size / 32) ** 2 * (10 if backbone == "test_efficientnet" else 1)

    monkeypatch.setattr(latency, "STUDENTS", ("test_resnet", "test_efficientnet"))
    monkeypatch.setattr(latency, "_milliseconds_around_network", lambda *_: 1.0)
    monkeypatch.setattr(latency.LatencyTarget, "_timer", timer)
    monkeypatch.setattr(latency.LatencyTarget, "check", lambda self: None)
    settings = TINY | {"model": None, "steps": 1, "latency": limit, "out": tmp_path / "run"}
    if not chosen:
        with pytest.raises(foveal.UsageError, match=r"cannot be met.* 5\.0 ms at 64 px"):
            foveal.distill(teachers("segment")[0], **settings)
        return
    stored = settings_of(foveal.distill(teachers("segment")[0], **settings).folder)
    assert (stored["model"], stored["max_size"]) == chosen and stored["size"] <= chosen[1]
    monkeypatch.setattr(latency.LatencyTarget, "_timer", None)  # the same command again measures nothing
    assert foveal.distill(teachers("segment")[0], **settings).steps == 1


def test_latency_is_measured_on_exported_networks(teachers, tmp_path, capsys):
    flags = "--model test_resnet --no-pretrained --steps 1 --latency 100000 --out"
    assert main(["distill", str(teachers("classify")[0]), *flags.split(), str(tmp_path)]) == 0
    assert "Exported, the student takes" in "".join(capsys.readouterr())
    assert settings_of(tmp_path)["max_size"] == 96


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("distill {outline} --out {out}", "Only these tasks have students: classify, detect, keypoints, segment"),
        ("distill {data} --out {out}", "has no model.json"),
        ("distill {run} --out {out} --unlabelled {out}/none", "does not exist"),
        ("distill {run} --out {out} --latency 9 --size 64", "--latency chooses the size"),
        ("distill {run} --out {run}", "holds a run with other settings"),
        ("train segment {data} --out {out} --teacher {run} --unlabelled {data} --views 2", "drop --unlabelled"),
        ("train segment {data} --out {out} --unlabelled {data}", "--unlabelled needs a --teacher"),
        ("train detect {data} --out {out} --teacher {run}", "is a segment run"),
    ],
)
def test_mistakes_are_named(command, message, teachers, tmp_path, capsys):
    run, data = teachers("segment")
    (outline := tmp_path / "outline").mkdir()
    (outline / "model.json").write_text('{"format": 2, "task": "outline"}')
    places = {"run": run, "data": data, "out": tmp_path / "out", "outline": outline}
    assert main([word.format(**places) for word in f"{command} --model test_resnet --no-pretrained".split()]) == 2
    assert message in capsys.readouterr().err
