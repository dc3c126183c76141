"""What `predict` may do to its folder, for every task."""

import contextlib
import csv
import errno
import json
import os
import re
import shutil
import signal
import stat
import sys
from pathlib import Path

import forked
import numpy as np
import pytest
from photos import cli, cli_result
from PIL import Image
from safetensors.torch import load_file, save_file
from toy import launch
from untrained import TINY

import foveal
from foveal.base import process
from foveal.datasets.parsing.rasters import read_values
from foveal.labels import masks
from foveal.labels.labels import Labels, Object, Objects
from foveal.labels.palette import with_palette
from foveal.workflows import model as loading

TABLES = {
    "classify": "predictions.json",
    "detect": "annotations.json",
    "keypoints": "annotations.json",
    "segment": "classes.txt",
    "instances": "annotations.json",
    "outline": "annotations.json",
    "register": "transforms.json",
}
every_task = pytest.mark.parametrize("task", TINY)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_inputs(task, folder, stems="012"):
    """Inputs with these stems in `folder`, and the arguments of `predict` that name them."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list(folder.name.encode()))
    if task == "register":
        for stem in stems:
            np.save(folder / f"{stem}.npy", random.random((200, 3)))
        (folder / "pairs.txt").write_text("".join(f"{stem}.npy\t{stem}.npy\n" for stem in stems))
        return ["--pairs", folder / "pairs.txt"]
    for stem in stems:
        Image.fromarray(random.integers(0, 256, (40, 48, 3), np.uint8)).save(folder / f"{stem}.png")
    if task != "outline":
        return [folder]
    images = [{"id": at, "file_name": f"{stem}.png"} for at, stem in enumerate(stems)]
    boxes = [{"id": at, "image_id": at, "bbox": [5, 5, 30, 30]} for at in range(len(stems))]
    (folder / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes}))
    return [folder, "--boxes", folder / "boxes.json"]


def predicted(task, out="out"):
    """The inputs that the tables in `out` have a result for, each as its folder's name and its stem."""
    out = Path(out)
    if task == "segment":
        rows = list(csv.DictReader((out / "masks.csv").read_text().splitlines()))
        assert sorted(out / row["mask"] for row in rows) == sorted((out / "masks").iterdir())
        paths = [row["path"] for row in rows]
    else:
        table = json.loads((out / TABLES[task]).read_text())
    if task == "classify":
        paths = [row["path"] for row in csv.DictReader((out / "predictions.csv").read_text().splitlines())]
        assert paths == [row["path"] for row in table]
    elif task in ("detect", "keypoints", "instances"):
        paths = [image["file_name"] for image in table["images"]]
    elif task == "outline":
        pairs = zip(table["images"], table["annotations"], strict=True)
        paths = [f"day1/{image['file_name']}" for image, box in pairs if "segmentation" in box]
    elif task == "register":
        paths = [row["source"] for row in table]
    return [f"{Path(path).parent.name}/{Path(path).stem}" for path in paths]


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@contextlib.contextmanager
def before_the_second_result(task, model, action):
    """Call `action` while the model works on its second input."""
    name = {"register": "_registered", "outline": "__call__"}.get(task, "stream")
    original, seen = getattr(type(model.predictor), name), []

    def count(result):
        seen.append(result)
        if len(seen) == 2:
            action()
        return result

    def hooked(*arguments):
        return map(count, original(*arguments)) if name == "stream" else count(original(*arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(foveal.api, "load", lambda *_: model)
        patch.setattr(type(model.predictor), name, hooked)
        yield


@every_task
def test_the_same_input_again_replaces_its_outputs_however_it_is_named(task, runs):
    assert cli("predict", runs[task], *write_inputs(task, "day1"), "--out", "out", "--draw") == 0
    names = contents().keys()
    assert cli("predict", runs[task], *write_inputs(task, Path("day1").absolute()), "--out", "out", "--draw") == 0
    assert contents().keys() == names
    assert predicted(task) == ["day1/0", "day1/1", "day1/2"]


@every_task
def test_no_output_that_was_changed_is_replaced(task, runs, capsys):
    command = "predict", runs[task], *write_inputs(task, "day1", "0"), "--out", "out", "--draw"
    assert cli(*command) == 0
    written = contents()
    for path, content in written.items():
        path.write_bytes(content + b" ")
        code, _, said = cli_result(capsys, *command)
        assert (code, contents()) == (2, written | {path: content + b" "})
        assert f"{path.name}, changed since" in said
        path.write_bytes(content)
    for path in written:
        path.unlink()
        assert cli(*command) == 0
    assert contents().keys() == written.keys()


def test_a_mask_that_is_corrected_while_predict_runs_stays(runs):
    command = "predict", runs["segment"], *write_inputs("segment", "day1"), "--out", "out"
    assert cli(*command) == 0
    mask = Path("out/masks/2.png")
    write_inputs("segment", "day1")
    with before_the_second_result("segment", foveal.load(runs["segment"]), lambda: mask.write_bytes(b"mine")):
        assert cli(*command) == 2
    assert mask.read_bytes() == b"mine"


@pytest.mark.parametrize(("task", "name"), [*list(TABLES.items())[1:], ("segment", "masks/0.png")])
def test_another_task_s_predictions_give_no_right_to_the_user_s_files(task, name, runs, capsys):
    Path("out/masks").mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert cli("predict", runs["classify"], *write_inputs("classify", "day0"), "--out", "out") == 0
    before = contents()
    code, _, said = cli_result(capsys, "predict", runs[task], *write_inputs(task, "day1"), "--out", "out")
    assert (code, contents()) == (2, before)
    assert "which foveal predict did not write" in said


@pytest.mark.parametrize("task", [task for task in TINY if task != "outline"])
def test_other_inputs_of_the_same_names_are_added(task, runs, capsys):
    first, second = (
        ("predict", runs[task], *write_inputs(task, day, "01"), "--out", "out") for day in ("day1", "day2")
    )
    assert cli(*first, "--draw") == 0
    own_files = {path: content for path, content in contents().items() if len(path.parts) > 2}
    code, _, said = cli_result(capsys, *second, "--draw")
    assert code == 0 and own_files.items() <= contents().items()
    assert "2 earlier inputs" in said and "is named 0" in said
    assert predicted(task) == ["day2/0", "day2/1", "day1/0", "day1/1"]
    names = contents().keys()
    assert sum(len(path.parts) > 2 for path in names) == 2 * len(own_files)
    assert cli(*second, "--draw") == cli(*first, "--draw") == 0
    assert contents().keys() == names


@pytest.mark.parametrize("case", ["boxes", "images", "task", "pair"])
def test_a_file_that_serves_one_input_is_refused_to_another(case, runs, capsys):
    for day in ("day1", "day2"):
        write_inputs("register" if case == "pair" else "outline", day)
    outline = runs["outline"], "day1", "--boxes", "day1/boxes.json"
    first, second = {
        "boxes": lambda: (outline, (*outline[:3], "day2/boxes.json")),
        "images": lambda: (outline, (runs["outline"], "day2", *outline[2:])),
        "task": lambda: (outline, (runs["instances"], "day1")),
        "pair": lambda: [(runs["register"], f"{day}/0.npy", f"{day}/1.npy") for day in ("day1", "day2")],
    }[case]()
    assert cli("predict", *first, "--out", "out") == 0
    before = contents()
    code, _, said = cli_result(capsys, "predict", *second, "--out", "out")
    assert (code, contents()) == (2, before)
    assert "holds the predictions for" in said and "day1" in said


@pytest.mark.parametrize("task", ["classify", "segment", "instances"])
def test_a_folder_never_holds_rows_of_two_lists_of_classes(task, runs):
    model, other = foveal.load(runs[task]), foveal.load(runs[task])
    other.classes[-1] = "another"
    model.write_predictions(write_inputs(task, "day1"), "out")
    before = contents()
    with pytest.raises(foveal.UsageError, match="other classes"):
        other.write_predictions(write_inputs(task, "day2"), "out")
    assert contents() == before
    assert other.write_predictions(["day1", "day2"], "out") == len(predicted(task)) == 6


@every_task
def test_a_folder_of_format_1_loses_nothing(task, runs, capsys):
    """Such a folder does not say what was written, so any file in it may be a correction."""
    Path("out").mkdir()
    Path("out/.foveal-predictions").write_text("foveal predict may replace its outputs in this folder.\n")
    Path("out", TABLES[task]).write_text("corrected")
    command = "predict", runs[task], *write_inputs(task, "day1", "0"), "--out", "out"
    code, _, said = cli_result(capsys, *command)
    assert (code, contents()) == (2, {Path("out", TABLES[task]): b"corrected"})
    assert "before it kept a record" in said
    Path("out", TABLES[task]).rename("kept")
    assert cli(*command) == 0


def test_a_second_process_is_refused_while_the_first_writes(runs):
    second = [sys.executable, "-m", "foveal", "predict", runs["classify"], *write_inputs("classify", "day2")]
    results = []

    def start_another():
        results.append(launch([*second, "--out", "out"], expect=2, start=forked.Popen))

    with before_the_second_result("classify", foveal.load(runs["classify"]), start_another):
        assert cli("predict", runs["classify"], *write_inputs("classify", "day1"), "--out", "out") == 0
    assert "in use by another foveal process" in results[0].stderr
    assert predicted("classify") == ["day1/0", "day1/1", "day1/2"]


@every_task
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_keeps_the_rows_so_far(task, name, runs):
    number = getattr(signal, name)
    command = "predict", runs[task], *write_inputs(task, "day1"), "--out", "out"
    before = signal.signal(number, signal.default_int_handler)  # so that one that is missed does not end the tests
    try:
        with before_the_second_result(task, foveal.load(runs[task]), lambda: signal.raise_signal(number)):
            assert cli(*command) == 128 + number
    finally:
        signal.signal(number, before)
    assert predicted(task) == ["day1/0", "day1/1"]


@every_task
def test_a_failure_keeps_the_rows_so_far_and_the_command_can_be_repeated(task, runs):
    def fail():
        raise MemoryError

    command = "predict", runs[task], *write_inputs(task, "day1"), "--out", "out"
    with before_the_second_result(task, foveal.load(runs[task]), fail), pytest.raises(MemoryError):
        cli(*command)
    assert predicted(task) == ["day1/0"]
    assert cli(*command) == 0
    assert predicted(task) == ["day1/0", "day1/1", "day1/2"]


@pytest.mark.parametrize("task", ["classify", "segment", "instances", "outline"])
def test_the_longest_file_names_work(task, runs):
    stems = ["a" * 246, "é" * 125 + "x", "é" * 125 + "X"]  # the last two need a number, which does not fit
    stems = stems[:2] if task == "outline" else stems  # whose file names images in any letter case
    assert cli("predict", runs[task], *write_inputs(task, "day1", stems), "--out", "out", "--draw") == 0
    assert sorted(predicted(task)) == sorted(f"day1/{stem}" for stem in stems)
    assert len(list(Path("out/overlays").iterdir())) == len(stems)
    assert Path("out/overlays", f"{stems[0]}.jpg").exists()


@pytest.mark.parametrize(("number", "exit_code"), [(errno.EINVAL, 0), (errno.EIO, 1)])
def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(number, exit_code, runs, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    run = runs["segment"]
    monkeypatch.setattr(os, "fsync", sync)
    assert cli("predict", run, *write_inputs("segment", "day1"), "--out", "out") == exit_code


def test_predictions_csv_reads_back_as_labels_from_any_folder(runs, tmp_path, monkeypatch):
    write_inputs("classify", "photos/day1", "0123456789")
    assert cli("predict", runs["classify"], "photos", "--out", "results/out") == 0
    shutil.copy("results/out/predictions.csv", "results/copy.csv")
    monkeypatch.chdir("results/out")
    for table in ("predictions.csv", "../copy.csv"):
        metrics = foveal.load(runs["classify"]).evaluate(table, "all")
        assert (metrics["samples"], metrics["top1"]) == (10, 1)


@pytest.mark.parametrize("saved_as", ["written", "RGB", "renumbered"])
def test_masks_show_in_colour_keep_their_values_and_read_back_as_labels(saved_as, runs, monkeypatch):
    model, inputs = foveal.load(runs["segment"]), write_inputs("segment", "project/images")
    result = model.predict("project/images/0.png")[0]
    result.mask[:] = np.arange(48)[::-1] % len(model.classes)
    monkeypatch.setattr(type(model.predictor), "labels_at", lambda *_: Labels((48, 40), pixels=result.mask))
    model.write_predictions(inputs, "project")
    for path in Path("project/masks").iterdir():
        assert np.array_equal(Image.open(path), result.mask)
        shown = Image.open(path).convert("RGB")
        colours = np.unique(np.reshape(shown, (-1, 3)), axis=0).astype(int)
        distances = np.abs(colours[:, None] - colours).max(2)
        assert len(colours) == len(model.classes) and np.sort(distances)[:, 1].min() > 50
        if saved_as != "written":  # as image editors and optimisers do
            (shown if saved_as == "RGB" else shown.quantize()).save(path)
    foveal.convert("project", "masks", "copy")
    assert Path("copy/classes.txt").read_text().splitlines() == model.classes
    assert [np.array_equal(Image.open(path), result.mask) for path in Path("copy/masks").rglob("*.png")] == [True] * 3


@pytest.mark.parametrize("task", ["classify", "instances"])
def test_captions_tell_names_of_other_scripts_apart(task, runs, monkeypatch):
    """A box for each missing letter would make the names of one length look alike."""
    model, inputs, overlays = foveal.load(runs[task]), write_inputs(task, "day1", "0"), set()
    if task == "instances":
        found = Object.of_rle(1, masks.from_polygons([np.array([[2, 2], [40, 2], [40, 30]])], (48, 40)), score=0.5)
        monkeypatch.setattr(
            type(model.predictor), "labels_at", lambda *_: Labels((48, 40), objects=Objects.of([found]))
        )
    names = ["éé", "èè", "да", "ум", "猫狗", "行人", "قط", "دب"]
    for name in names:
        model.classes[:] = [name] * len(model.classes)
        model.write_predictions(inputs, "out", draw=True)
        overlays.add(Path("out/overlays/0.jpg").read_bytes())
    assert len(overlays) == len(names)


@every_task
def test_inputs_that_moved_with_the_folder_are_the_same_inputs(task, runs, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    command = "predict", runs[task], *write_inputs(task, "day1", "0"), "--out", "out", "--draw"
    assert cli(*command) == 0
    names = contents().keys()
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("old").rename("new"))
    assert cli(*command) == 0
    assert (contents().keys(), predicted(task)) == (names, ["day1/0"])


def test_a_folder_that_moved_alone_still_knows_its_inputs(runs):
    first, second = (write_inputs("segment", f"{day}/images", "0") for day in ("day1", "day2"))
    assert cli("predict", runs["segment"], *first, "--out", "day1/out") == 0
    Path("day1/out").rename("day2/out")
    assert cli("predict", runs["segment"], *second, *first, "--out", "day2/out") == 0
    rows = csv.DictReader(Path("day2/out/masks.csv").read_text().splitlines())
    assert {Path(row["path"]).parts[-3]: row["mask"] for row in rows} == {
        "day1": "masks/0.png",
        "day2": "masks/0-2.png",
    }


def test_predictions_csv_of_format_1_reads_back_too(runs):
    """Its paths start from the folder that `predict` was run in."""
    write_inputs("classify", "project/photos", "01")
    model, out = foveal.load(runs["classify"]), Path("project/results/out").absolute()
    out.mkdir(parents=True)
    (out / ".foveal-predictions").touch()
    (out / "predictions.csv").write_text(
        "path,label,confidence\n" + "".join(f"photos/{stem}.png,{model.classes[0]},0.9\n" for stem in "01")
    )
    assert model.evaluate(out / "predictions.csv", "all")["samples"] == 2
    write_inputs("classify", "photos", "01")
    with pytest.raises(foveal.UsageError, match="could be any of"):
        model.evaluate(out / "predictions.csv", "all")


def test_a_mask_that_was_deleted_leaves_the_list_of_masks(runs):
    assert cli("predict", runs["segment"], *write_inputs("segment", "day1", "01"), "--out", "out") == 0
    Path("out/masks/0.png").unlink()
    assert cli("predict", runs["segment"], *write_inputs("segment", "day2", "0"), "--out", "out") == 0
    assert predicted("segment") == ["day2/0", "day1/1"]


def test_every_value_of_a_mask_reads_back_from_its_colour():
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for has_background in (True, False):
        for mode in ("P", "RGB"):
            with_palette(values, has_background).convert(mode).save("mask.png")
            assert np.array_equal(read_values(Path("mask.png"), (16, 16)), values)


@contextlib.contextmanager
def counting_inputs(task, model):
    """Gives a list that gains an entry for each input that the model works on."""
    name = {"register": "_registered", "outline": "__call__", "classify": "read"}.get(task, "labels_at")
    original, seen = getattr(type(model.predictor), name), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model.predictor), name, lambda *given: seen.append(1) or original(*given))
        yield seen


@every_task
def test_a_stopped_command_goes_on_and_ends_with_the_same_outputs(task, runs):
    command = "predict", runs[task], *write_inputs(task, "day1", "0123")
    assert cli(*command, "--out", "whole") == 0
    model = foveal.load(runs[task])
    with before_the_second_result(task, model, lambda: signal.raise_signal(signal.SIGINT)):
        assert cli(*command, "--out", "out") == 130
    with counting_inputs(task, model) as seen:
        assert cli(*command, "--out", "out") == 0
    assert len(seen) == 2
    assert_same_outputs("out", "whole")


def assert_same_outputs(one, other):
    """A batch's size may change the last digits of a class's probability."""
    first, second = (
        {path.relative_to(out): re.sub(rb"(\.\d{3})\d+", rb"\1", content) for path, content in contents(out).items()}
        for out in (one, other)
    )
    assert first == second and not list(Path(one).rglob("*.partial"))


@pytest.mark.parametrize(
    ("change", "redone"),
    [("nothing", 0), ("image", 1), ("overlay", 1), ("new image", 1), ("option", 3), ("weights", 3), ("tables", 3)],
)
def test_only_what_is_up_to_date_is_passed_over(change, redone, runs):
    run, flags = shutil.copytree(runs["segment"], "run"), {}
    foveal.load(run).write_predictions(write_inputs("segment", "day1"), "out", draw=True)
    if change == "image":  # it keeps its size and its time, as a file from an archive may
        before = (path := Path("day1/1.png")).stat()
        path.write_bytes(Path("day1/2.png").read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "overlay":
        Path("out/overlays/1.jpg").unlink()
    elif change == "new image":
        write_inputs("segment", "day1", "3")
    elif change == "option":
        flags["scale"] = 2
    elif change == "weights":
        weights = load_file("run/model.safetensors")
        save_file({name: 2 * own for name, own in weights.items()}, "run/model.safetensors", {"foveal_format": "1"})
    elif change == "tables":
        for name in ("classes.txt", "masks.csv", "areas.csv"):
            Path("out", name).unlink()
    with counting_inputs("segment", model := foveal.load(run)) as seen:
        count = model.write_predictions("day1", "out", draw=True, **flags)
    assert len(seen) == redone and count == len(predicted("segment")) == len(list(Path("out/overlays").iterdir()))


@every_task
def test_ranks_share_the_inputs_and_leave_the_outputs_of_one_process(task, runs, monkeypatch):
    command = "predict", runs[task], *write_inputs(task, "day1", "012")
    assert cli(*command, "--out", "whole") == 0
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank, count in ((3, 0), (1, 1), (2, 1), (0, 1)):
        monkeypatch.setenv("RANK", str(rank))
        with counting_inputs(task, foveal.load(runs[task])) as seen:
            assert (cli(*command, "--out", "out"), len(seen)) == (0, count)
    assert_same_outputs("out", "whole")


def test_ranks_replace_the_outputs_of_a_model_with_other_classes_together(runs):
    model, inputs = foveal.load(runs["segment"]), write_inputs("segment", "day1")
    model.write_predictions(inputs, "out")
    model.classes[-1] = "another"
    assert [model.write_predictions(inputs, "out", share=(rank, 2)) for rank in (1, 0)] == [1, 2]
    assert predicted("segment") == ["day1/0", "day1/1", "day1/2"] and "another" in Path("out/classes.txt").read_text()


KILLED_AT_ITS_TENTH = """
import os, signal, sys
from foveal.cli.main import main
from foveal.predict import dense, output_folder

output_folder._SECONDS_BETWEEN_COMMITS = 0.01
labels_at, seen = dense.SegmentPredictor.labels_at, []

def hooked(*arguments):
    seen.append(1)
    if len(seen) == 10 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return labels_at(*arguments)

dense.SegmentPredictor.labels_at = hooked
sys.exit(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_ranks_work_at_once_and_one_that_is_killed_loses_only_its_last_moments(runs):
    for folder in ("day1/a", "day1/b"):  # the same names twice, which the ranks must number alike
        write_inputs("segment", folder, list(map(str, range(15))))
    command = "predict", runs["segment"], "day1", "--draw", "--out"
    assert cli(*command, "whole") == 0
    ranks = [
        forked.Popen(
            [sys.executable, "-c", KILLED_AT_ITS_TENTH, *command, "out"],
            env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    assert [each.wait() for each in ranks] == [0, -signal.SIGKILL]
    with counting_inputs("segment", foveal.load(runs["segment"])) as seen:
        assert cli(*command, "out") == 0
    assert 6 <= len(seen) < 15
    assert_same_outputs("out", "whole")


def test_a_file_that_arrives_between_two_ranks_costs_no_other_its_row(runs):
    model, inputs = foveal.load(runs["classify"]), write_inputs("classify", "day1", "1234")
    model.write_predictions(inputs, "out", share=(0, 2))
    write_inputs("classify", "day1", "0")
    model.write_predictions(inputs, "out", share=(1, 2))
    assert predicted("classify") == [f"day1/{stem}" for stem in "1234"]
    assert sum(model.write_predictions(inputs, "out", share=(rank, 2)) for rank in (0, 1)) == 5
    assert predicted("classify") == [f"day1/{stem}" for stem in "01234"]


def test_a_changed_output_is_refused_by_the_rank_that_would_replace_it(runs):
    model, inputs = foveal.load(runs["segment"]), write_inputs("segment", "day1")
    model.write_predictions(inputs, "out")
    Path("out/masks/1.png").write_bytes(b"mine")
    assert model.write_predictions(inputs, "out", share=(0, 2)) == 2
    with pytest.raises(foveal.UsageError, match=r"1\.png, changed since"):
        model.write_predictions(inputs, "out", share=(1, 2))


@pytest.mark.parametrize(("given", "threads"), [("1", "4"), ("3", "3")])
def test_ranks_share_the_cores_of_their_node(given, threads, runs, monkeypatch):
    model, seen = foveal.load(runs["classify"]), []
    monkeypatch.setattr(foveal.api, "load", lambda *_: seen.append(os.environ["OMP_NUM_THREADS"]) or model)
    monkeypatch.setattr(process, "usable_cores", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    assert cli("predict", runs["classify"], *write_inputs("classify", "day1", "0"), "--out", "out") == 0
    assert (seen, os.environ["OMP_NUM_THREADS"]) == ([threads], given)


def test_a_pair_that_failed_is_tried_again(runs):
    def fail():
        raise foveal.UsageError("Its reader is not installed.")

    def failed():
        return [row["transform"] is None for row in json.loads(Path("out/transforms.json").read_text())]

    command = "predict", runs["register"], *write_inputs("register", "day1", "01"), "--out", "out"
    with before_the_second_result("register", model := foveal.load(runs["register"]), fail):
        assert (cli(*command), failed()) == (0, [False, True])
    with counting_inputs("register", model) as seen:
        assert (cli(*command), len(seen), failed()) == (0, 1, [False, False])


def test_weights_that_are_replaced_while_they_load_do_not_get_the_old_outputs(runs, monkeypatch):
    def load_and_replace(*arguments):
        predictor = original(*arguments)
        weights = {name: 2 * own for name, own in load_file("run/model.safetensors").items()}
        save_file(weights, "new.safetensors", {"foveal_format": "1"})
        Path("new.safetensors").replace("run/model.safetensors")
        return predictor

    run, original = shutil.copytree(runs["segment"], "run"), loading.predictor_of_run
    with monkeypatch.context() as patch:
        patch.setattr(loading, "predictor_of_run", load_and_replace)
        foveal.load(run).write_predictions(write_inputs("segment", "day1", "0"), "out")
    with counting_inputs("segment", model := foveal.load(run)) as seen:
        model.write_predictions("day1", "out")
    assert len(seen) == 1
