"""The order of labelling, and the random draw of validation images."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from annotator import Server, until
from hypothesis import given
from hypothesis import strategies as st
from looping import add_colours, label, train_config, wait_for_embeddings, write_colours
from PIL import Image

from foveal.annotate.chooser import VAL_SHARES, Chooser
from foveal.datasets.store import Store
from foveal.workflows.selection import Embeddings


def splits_in(labels):
    with contextlib.closing(Store(labels / "labels.sqlite")) as store:
        return store.training_splits()


def test_the_queue_from_first_image_to_last(tmp_path):
    truth = write_colours(images := tmp_path / "photos", 90)
    originals = {f"copy-{name[:3]}.jpg": name for name in list(truth)[::3]}
    for copy, name in originals.items():
        Image.open(images / name).save(images / copy, quality=95)
        truth[copy] = truth[name]
    (images / "val").mkdir()
    truth["val/001.png"] = truth.pop("001.png")
    shutil.move(images / "001.png", images / "val")
    (images / "broken.png").write_bytes(b"")

    flags = "--task", "classify", "--order", "model", *train_config(tmp_path)
    with Server(images, *flags, full_priority=True, slow_jobs=True) as server:
        add_colours(server)
        early = server.ask("GET", "queue", count=20)
        assert not early["ready"] and len({truth[name] for name in early["names"] if name in truth}) > 1
        wait_for_embeddings(server)

        screen = server.ask("GET", "queue", count=12)["names"]
        assert {truth[name] for name in screen} == {1, 2, 3}, "by name, the first 30 are of one class"
        alike = server.ask("GET", "queue", count=12, alike=1)["names"]
        assert sorted(alike) == sorted(screen)
        assert np.count_nonzero(np.diff([truth[name] for name in alike])) == 2
        label(server, truth, order := screen[:4])
        assert server.ask("POST", "queue", count=7, without=screen[4:5])["names"] == screen[5:]

        server.ask("GET", "labels", expect=422, name="broken.png")
        while screen := server.ask("GET", "queue", count=12)["names"]:
            label(server, truth, screen)
            order += screen
        for bad in ({"count": 0}, {"count": 501}, {"count": "many"}, {"alike": 2}, {"without": "000.png"}):
            assert next(iter(bad)) in server.ask("POST", "queue", expect=400, **bad)["error"]

    assert sorted(order) == sorted(truth)
    assert len({originals.get(name, name) for name in order[:90]}) == 90, "copies come last"
    splits = splits_in(tmp_path / "photos-labels")
    assert splits["val/001.png"] == "val"
    assert all(splits[copy] == splits[name] for copy, name in originals.items())
    for count in (10, 30, 60, 120):
        assert sum(splits[name] == "val" for name in order[:count]) == pytest.approx(count / 10, abs=1)


def test_without_weights_the_order_is_random_and_says_so(tmp_path):
    truth = write_colours(images := tmp_path / "photos", 30)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    with Server(images, "--task", "classify", "--order", "model", env=offline, full_priority=True) as server:
        answer = until(lambda: (answer := server.ask("GET", "queue", count=30))["ready"] and answer)
        assert "order is random" in answer["note"] and "could not be downloaded" in answer["note"]
    assert answer["names"] != sorted(answer["names"]) == list(truth)
    with Server(images, "--order", "random") as server:
        assert server.ask("GET", "queue", count=30) == answer | {"note": None, "progress": 1}


def embeddings_of(vectors, groups):
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    return Embeddings(vectors, vectors, np.array(groups))


@given(st.integers(0, 999), st.integers(1, 70), st.integers(1, 20), st.sampled_from(list(VAL_SHARES)))
def test_every_image_comes_once_and_the_model_has_no_say_in_val(seed, images, screen, task):
    generator = np.random.default_rng(seed)
    names = [f"{seed}-{number}" for number in range(images)]
    groups = generator.integers(images, size=images)
    imported = {name: str(generator.choice(["train", "val", "test"])) for name in names[: images // 10]}
    outcomes = []
    for _ in range(2):
        chooser = Chooser(names, embeddings_of(generator.normal(size=(images, 4)), groups), task, imported)
        done = {}
        while chosen := chooser.choose(screen, done, [], (), dict(zip(names, generator.random(images), strict=True))):
            assert len(set(chosen) - set(done)) == len(chosen) == min(screen, images - len(done))
            done |= {name: [generator.integers(3)] for name in chosen}
        assert len(done) == images
        outcomes.append(chooser.splits_of(done))
    assert outcomes[0] == outcomes[1] and imported.items() <= outcomes[0].items()
    for group in set(groups) - set(groups[: len(imported)]):
        assert len({outcomes[0][names[at]] for at in np.flatnonzero(groups == group)}) == 1


def test_a_detector_s_doubt_steers_the_choice():
    vectors = np.random.default_rng(0).normal(size=(200, 8))
    vectors[:100, 0] += 6
    vectors[100:, 0] -= 6
    names = [str(number) for number in range(200)]
    chooser = Chooser(names, embeddings_of(vectors, range(200)), "detect", {})
    for doubted in (names[:100], names[100:]):
        chosen = chooser.choose(10, {}, [], (), {name: float(name in doubted) for name in names})
        trained = [name for name, split in chooser.splits_of(chosen).items() if split == "train"]
        assert len(trained) == 8 and sum(name in doubted for name in trained) >= 7


def test_one_long_clip_is_validated_on_whole_stretches():
    names = [f"frame-{number}.jpg" for number in range(240)]
    chooser = Chooser(names, embeddings_of(np.random.default_rng(0).normal(size=(240, 8)), [0] * 240), "detect", {})
    is_val = np.array([split == "val" for split in chooser.splits_of(names).values()])
    assert is_val.sum() == 48 and np.count_nonzero(np.diff(is_val)) <= 8
