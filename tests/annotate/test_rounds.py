"""The Train button: its rounds, their suggestions, and what the panel makes of their scores."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys
import time
import tomllib

import psutil
import pytest
from annotator import Server, until
from browsers import needs_chromium
from looping import add_colours, label, settled, train_config, wait_for_embeddings, write_colours
from playwright.sync_api import expect

import foveal
from foveal.annotate.learning_curve import advice
from foveal.annotate.rounds import Round
from foveal.base.errors import UsageError
from foveal.engine.folder import RunFolder

CLASSIFY = {"size": 32, "steps": 40, "lr": 0.01, "crop": 1.0}


def finished_round(number, labels, score, margin, is_fair=True):
    interval = [score - margin, score + margin]
    return Round(number, "classify", {}, labels, is_fair, True, "top1", score, interval, labels // 10)


def write_history(labels, *rounds):
    for each in rounds:
        (labels / f"rounds/round-{each.number}").mkdir(parents=True)
    history = {"format": 1, "rounds": [dataclasses.asdict(each) for each in rounds]}
    (labels / "rounds/rounds.json").write_text(json.dumps(history))


def is_unlocked(run):
    try:
        with RunFolder(run).locked():
            return True
    except UsageError:
        return False


def test_a_round_is_an_ordinary_run_whose_predictions_spare_edits(tmp_path):
    truth = write_colours(images := tmp_path / "photos", 60)
    flags = "--task", "classify", "--order", "model", *train_config(tmp_path, **CLASSIFY)
    with Server(images, *flags, full_priority=True) as server:
        add_colours(server)
        assert "needs 4 done images" in server.ask("POST", "training", expect=400, start=True)["error"]
        label(server, truth, own := list(truth)[:5])
        assert "two classes" in server.ask("POST", "training", expect=400, start=True)["error"]
        for bad in ({}, {"start": True, "stop": True}, {"start": True, "minutes": 0}):
            server.ask("POST", "training", expect=400, **bad)

        wait_for_embeddings(server)
        *screen, late, edited = server.ask("GET", "queue", count=27)["names"]
        label(server, truth, screen)
        server.save(edited, edit := [{"id": "mine", "class": truth[edited] % 3 + 1, "accepted": True}])
        assert server.ask("POST", "training", start=True)["running"]["labels"] == 30
        label(server, truth, [late])
        (round,) = settled(server)["rounds"]

        assert server.objects(edited) == edit
        others = truth.keys() - {*own, *screen, late, edited}
        suggested = {name: server.objects(name) for name in others}
    model = foveal.load(run := tmp_path / "photos-labels/rounds/round-1")
    assert round["run"] == str(run) and (round["metric"], round["validated"], round["fair"]) == ("top1", 3, True)
    assert round["interval"][0] < round["score"] <= round["interval"][1]
    assert "only 3 validation images" in round["warnings"][0]
    for name, (guess,) in suggested.items():
        (result,) = model.predict(images / name)
        assert guess["class"] == ["red", "green", "blue"].index(result.label) + 1 and not guess["accepted"]
    assert sum(objects[0]["class"] == truth[name] for name, objects in suggested.items()) > 0.8 * len(others)
    seen = {name: entry.split()[1] for name, entry in json.loads((run / "data.json").read_text())["items"].items()}
    assert seen.keys() == {*own, *screen}, "it trains on the labels as they were at the click"
    assert model.evaluate(run.with_name("round-1-labels"))["samples"] == list(seen.values()).count("val") == 3
    assert not (run / "checkpoints").exists()


def test_a_round_suggests_several_classes_an_image(tmp_path):
    truth = write_colours(images := tmp_path / "photos", 60)
    wanted = {name: {1: [1], 2: [1, 2], 3: []}[colour] for name, colour in truth.items()}
    flags = "--task", "classify", *train_config(tmp_path, **CLASSIFY)
    with Server(images, *flags, full_priority=True) as server:
        add_colours(server)
        others = list(truth)[::4]
        for name in truth.keys() - others:
            server.save(name, [{"id": str(at), "class": at, "accepted": True} for at in wanted[name]], done=True)
        server.ask("POST", "training", start=True)
        status = settled(server)
        assert not status["error"] and not status["suggesting"]["error"]
        suggested = {name: [each["class"] for each in server.objects(name)] for name in others}
    (round,) = status["rounds"]
    assert round["metric"] == "map" and round["validated"] and round["interval"]
    assert sum(sorted(suggested[name]) == wanted[name] for name in others) > 0.8 * len(others)


def test_a_killed_round_resumes_and_boxes_are_suggested_at_its_threshold(shapes, tmp_path):
    images = shutil.copytree(shapes / "images/train", tmp_path / "photos")
    coco = json.loads((shapes / "annotations/instances_train.json").read_text())
    flags = "--task", "detect", *train_config(tmp_path, steps=40, size=64, checkpoint_every=5, val_every=1000)
    run = tmp_path / "photos-labels/rounds/round-1"

    server = Server(images, *flags, full_priority=True)
    for image in coco["images"][:10]:
        boxes = [each["bbox"] for each in coco["annotations"] if each["image_id"] == image["id"]]
        objects = [{"id": str(at), "class": 1, "box": box, "accepted": True} for at, box in enumerate(boxes)]
        server.save(image["file_name"], objects, done=True)
    server.ask("POST", "training", start=True)
    until(lambda: server.ask("GET", "training")["running"]["progress"])
    server.kill()
    until(lambda: is_unlocked(run))
    assert not (run / "result.json").exists(), "it ended with the server"

    with Server(images, *flags, full_priority=True) as server:  # as a service manager ends it, with its children
        until(lambda: server.ask("GET", "training")["running"]["progress"])
        children = server.jobs()
        for child in children:
            child.terminate()
        psutil.wait_procs(children, 60)
    assert run.exists() and not (run / "result.json").exists()

    with contextlib.ExitStack() as still_saving:
        still_saving.enter_context(RunFolder(run).locked())
        with Server(images, *flags, full_priority=True, slow_jobs=True) as server:
            until(lambda: server.ask("GET", "training")["running"]["progress"])
            time.sleep(2)
            assert not server.ask("GET", "training")["error"], "it waits for the process of the killed server"
            still_saving.close()
            until(lambda: server.ask("GET", "training")["rounds"])
    with Server(images, *flags, full_priority=True, slow_jobs=True) as server:
        assert server.ask("GET", "training")["suggesting"]["left"] == 31
        assert settled(server)["rounds"][0]["metric"] == "box_ap"
        suggested = {image["file_name"]: server.objects(image["file_name"]) for image in coco["images"][10:]}
    with Server(images, *flags) as server:
        assert server.ask("GET", "training")["suggesting"]["left"] == 0

    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, 41))
    model = foveal.load(run)
    assert any(suggested.values())
    for name, objects in suggested.items():
        wanted = [each.score for each in model.predict(images / name)[0].objects]
        assert [each["score"] for each in objects] == pytest.approx(wanted, abs=1e-3)


def test_a_mistake_in_the_train_config_is_named_at_the_start(tmp_path):
    write_colours(images := tmp_path / "photos", 3)
    flags = "--task", "classify", "--no-browser", "--port", "0", *train_config(tmp_path, stepz=1)
    ended = subprocess.run([sys.executable, "-m", "foveal", "annotate", images, *flags], capture_output=True, text=True)
    assert ended.returncode == 2 and "train.toml" in ended.stderr and "Did you mean steps" in ended.stderr


@needs_chromium
def test_the_panel_trains_stops_fails_and_plots(tmp_path, open_tab):
    truth = write_colours(images := tmp_path / "photos", 30)
    flags = "--task", "classify", *train_config(tmp_path, size=32)
    rounds = tmp_path / "photos-labels/rounds"
    with Server(images, *flags) as server:
        add_colours(server)
    write_history(rounds.parent, *(finished_round(at, 4 * at, 0.1 * at, 0.05) for at in (1, 2, 3)))

    with Server(images, *flags, full_priority=True) as server:
        page = open_tab(server).page
        expect(page.locator("#train-score")).to_have_text("Accuracy 0.30 (0.25 to 0.35)")
        expect(page.locator("#train-warnings")).to_contain_text("round-3 has no model.json", timeout=120_000)
        page.click("#train")
        expect(page.locator("#train-error")).to_contain_text("needs 4 done images")
        label(server, truth, truth)
        expect(page.locator("#train-error")).to_be_hidden()

        page.click("#train")
        expect(page.locator("#train")).to_have_text("Stop")
        page.click("#train")
        expect(page.locator("#training")).to_have_attribute("data-state", "idle")
        assert not list(rounds.glob("round-4*"))

        train_config(tmp_path, model="<i>no-such-net</i>")
        page.click("#train")
        expect(page.locator("#train-error")).to_contain_text("<i>no-such-net</i>", timeout=120_000)
        assert not list(rounds.glob("round-4*"))

        train_config(tmp_path, size=32, lr=0.01)
        page.fill("#train-minutes", "0.1")
        page.click("#train")
        expect(page.locator("#train-state")).to_contain_text("left", timeout=120_000)
        expect(page.locator("#train-plot circle")).to_have_count(4, timeout=120_000)
        expect(page.locator("#train-advice")).to_contain_text("from 12 to 30 images")
        expect(page.locator("#train-run code")).to_have_text(str(rounds / "round-4"))
        expect(page.locator("#train-error")).to_be_hidden()
    assert tomllib.loads((rounds / "round-4/config.toml").read_text())["minutes"] == 0.1
    assert sorted(path.name for path in rounds.glob("round-?")) == ["round-2", "round-3", "round-4"]


@pytest.mark.parametrize(
    ("points", "words"),
    [
        ([(100, 0.5, 0.1)], "Train again at 150"),
        ([(100, 0.5, 0.1), (120, 0.9, 0.1)], "Train again at 150"),
        ([(100, 0.5, 0.1), (200, 0.7, 0.1)], "still pay: +0.20 from 100 to 200"),
        ([(100, 0.5, 0.1), (200, 0.55, 0.1)], "may be chance"),
        ([(100, 0.5, 0.1), (200, 0.49, 0.1)], "Too few validation images"),
        ([(100, 0.5, 0.1), (900, 0.9, 0.03), (1900, 0.9, 0.02), (2000, 0.91, 0.02)], "stopped paying: +0.01 from 900"),
        ([(100, 0.2, 0.1, False), (200, 0.9, 0.1)], "Train again at 300"),
    ],
)
def test_the_advice_on_labelling_more(points, words):
    assert words in advice([finished_round(number, *point) for number, point in enumerate(points)])


def test_the_advice_compares_only_scores_of_one_metric():
    several = dataclasses.replace(finished_round(2, 200, 0.9, 0.1), metric="map")
    assert "Train again at 300" in advice([finished_round(1, 100, 0.5, 0.1), several])
