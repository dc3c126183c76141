"""`foveal suggest`, on colours that even a network with random weights tells apart."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photos import TINY_FLAGS, cli_json
from PIL import Image
from tinted import COLOURS, TINY, tinted

import foveal
from foveal.labels.labels import Labels, Objects
from foveal.workflows.selection import Embeddings, alike_order, class_doubt, doubt_of, next_images


@pytest.fixture
def pool(tmp_path):
    """One colour is most of it, so that a random few would hardly show every colour."""
    (folder := tmp_path / "pool").mkdir()
    for colour, count in zip(COLOURS, (30, 5, 5), strict=True):
        for number in range(count):
            tinted(colour, number).save(folder / f"{colour}-{number}.png")
    return folder


def suggested(pool, count, **settings):
    foveal.suggest(pool, count=count, out=pool.parent / "next.txt", **TINY, **settings)
    return [Path(line) for line in (pool.parent / "next.txt").read_text().splitlines()]


def colours_of(paths):
    return [path.name.partition("-")[0] for path in paths]


def test_the_first_few_cover_every_kind_of_image_and_the_commonest_comes_first(pool, capsys):
    before = sorted(pool.iterdir())
    out = pool.parent / "lists" / "next.txt"
    printed = cli_json(capsys, "suggest", pool, "--count", 4, "--out", out, *TINY_FLAGS)
    paths = list(map(Path, out.read_text().splitlines()))
    assert printed["images"] == list(map(str, paths))
    assert len(paths) == 4 and all(path.is_file() for path in paths)
    assert colours_of(paths)[0] == "red" and set(colours_of(paths)) == set(COLOURS)
    assert sorted(pool.iterdir()) == before


def test_copies_and_unreadable_files_are_skipped_and_said_to_be(pool, capsys):
    shutil.copy(pool / "green-0.png", pool / "green-0 (copy).png")
    Image.open(pool / "blue-0.png").resize((96, 96)).save(pool / "blue-0 large.jpg", quality=92)
    (pool / "broken.png").write_bytes(b"no image")
    names = Counter(path.name[:7].rstrip(". ") for path in suggested(pool, 100))
    assert names["green-0"] == names["blue-0"] == 1 and names.total() == 40
    said = capsys.readouterr().err
    assert "broken.png" in said and "Only 40 images of the 100" in said


def test_what_is_labelled_is_not_chosen_and_covers_its_like(pool):
    (labelled := pool.parent / "labelled" / "red").mkdir(parents=True)
    for number in range(30):
        shutil.copy(pool / f"red-{number}.png", labelled / f"renamed {number}.png")
    assert set(colours_of(suggested(pool, 40, labelled=labelled.parent))) == {"green", "blue"}


def test_a_run_knows_its_images_by_content_and_its_doubts_steer(pool, tmp_path):
    for colour in COLOURS:
        (folder := tmp_path / "data" / colour).mkdir(parents=True)
        for number in range(4):
            shutil.copy(pool / f"{colour}-{number}.png", folder)
    run = foveal.train("classify", tmp_path / "data", out=tmp_path / "run", steps=2, fit_head=True, **TINY).folder
    shutil.rmtree(tmp_path / "data")
    paths = suggested(pool, 40, run=run)
    assert len(paths) == 28 and all(int(path.stem.partition("-")[2]) >= 4 for path in paths)


def test_the_val_and_test_images_of_a_run_are_neither_chosen_nor_drawn(pool, tmp_path):
    for number, split in enumerate(("train", "train", "val", "test")):
        for colour in COLOURS:
            (folder := tmp_path / "data" / split / colour).mkdir(parents=True, exist_ok=True)
            shutil.copy(pool / f"{colour}-{number}.png", folder)
    run = foveal.train("classify", tmp_path / "data", out=tmp_path / "run", steps=1, **TINY).folder
    for known in ({"run": run}, {"labelled": tmp_path / "data"}):
        result = foveal.suggest(pool, count=40, val=20, out=tmp_path / "next.txt", **TINY, **known)
        numbers = [int(Path(each).stem.partition("-")[2]) for each in result["images"] + result["val"]]
        assert len(numbers) == result["unlabelled"] == 28 and min(numbers) == 4


def test_masks_are_left_out_but_photos_in_a_folder_that_is_named_like_one_are_not(pool):
    for folder in ("masks", "shipping_labels"):
        (pool / folder).mkdir()
    tinted("green", 70).save(pool / "masks/red-0.png")
    tinted("green", 71).save(pool / "shipping_labels/parcel.png")
    assert {path.parent.name for path in suggested(pool, 100)} == {"pool", "shipping_labels"}


def test_validation_images_are_a_random_draw_apart_from_the_chosen(pool):
    drawn = []
    for seed in range(12):
        chosen = suggested(pool, 5, val=8, seed=seed)
        val = list(map(Path, (pool.parent / "next.val.txt").read_text().splitlines()))
        assert len(set(val)) == 8 and set(val).isdisjoint(chosen)
        drawn += colours_of(val)
    assert drawn.count("red") / len(drawn) == pytest.approx(0.75, abs=0.1)


def test_no_image_is_embedded_twice_unless_it_changed(pool, monkeypatch):
    from foveal.workflows.embeddings import Embedder

    first = suggested(pool, 5)
    embedded, rows = [], Embedder.rows
    monkeypatch.setattr(Embedder, "rows", lambda self, batch: embedded.append(len(batch)) or rows(self, batch))
    assert suggested(pool, 5) == first and not embedded
    (pool / "red-1.png").rename(pool / "moved.png")
    tinted("blue", 99).save(pool / "red-0.png")
    suggested(pool, 5)
    assert embedded == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pool: {"out": pool / "next.txt"}, "inside the data folder"),
        (lambda pool: {"out": pool.parent}, "is a folder"),
        (lambda pool: {"labelled": (other := shutil.copytree(pool, pool.parent / "l")), "out": other / "x"}, "inside"),
        (lambda pool: {"count": 0}, "--count"),
        (lambda pool: {"labelled": pool}, "not labelled yet"),
        (lambda pool: {"labelled": pool.parent / "none"}, "not a folder with images"),
        (lambda pool: {"cache": shutil.copy(pool / "red-0.png", pool.parent)}, "not foveal's cache"),
    ],
)
def test_mistakes_are_named(pool, change, message):
    with pytest.raises(foveal.UsageError, match=message):
        foveal.suggest(pool, **{"count": 3, "out": pool.parent / "next.txt", **TINY} | change(pool))


def embeddings_of(points, groups=None):
    vectors = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    return Embeddings(vectors, vectors, np.arange(len(points)) if groups is None else np.array(groups))


@given(st.integers(0, 1000), st.integers(4, 30), st.integers(0, 3))
def test_each_choice_gains_as_much_coverage_as_brute_force_finds(seed, images, labelled):
    embeddings = embeddings_of(np.random.default_rng(seed).normal(size=(images, 5)))
    vectors = embeddings.vectors.astype(float)
    kernel = np.exp(-np.square(vectors[:, None] - vectors).sum(2) / 2)
    taken = list(range(labelled))
    for index in next_images(embeddings, list(taken), images):
        coverage = [kernel[[*taken, other]].max(0).sum() for other in range(images)]
        assert index not in taken and coverage[index] == pytest.approx(max(coverage), rel=1e-5)
        taken.append(index)
    assert len(taken) == images


def test_doubt_leads_to_the_boundary_between_classes():
    angles = np.linspace(0, 2, 101)
    embeddings = embeddings_of(np.column_stack([np.cos(angles), np.sin(angles), np.ones(101)]))
    classes = {0: ["a"], 30: ["a"], 50: ["b"], 100: ["b"]}
    doubt = class_doubt(embeddings, classes)
    assert 30 < doubt.argmax() < 55
    assert next_images(embeddings, classes, 1)[0] > 65  # the widest gap
    assert next_images(embeddings, classes, 1, np.abs(np.arange(101) - 40) < 6.0)[0] in range(35, 46)
    assert class_doubt(embeddings, {0: ["a"], 1: ["a"]}) is None


def test_copies_come_last_and_those_of_barred_images_never():
    embeddings = embeddings_of(np.random.default_rng(0).normal(size=(6, 4)), [0, 0, 2, 2, 4, 5])
    assert next_images(embeddings, [0], 6, barred=[2])[2:] == [1]
    assert sorted(next_images(embeddings, [0], 6, barred=[2], with_copies=False)) == [4, 5]


def test_in_a_long_clip_only_frames_that_are_alike_are_copies():
    angles = np.linspace(0, 3, 31)  # a cosine of 0.8 is six frames apart
    embeddings = embeddings_of(np.column_stack([np.cos(angles), np.sin(angles)]), [0] * 31)
    assert sorted(next_images(embeddings, [0], 31, barred=[30])) == list(range(1, 24))
    assert all(6 < each < 24 for each in next_images(embeddings, [0], 31, barred=[30], with_copies=False))


def test_like_images_become_neighbours():
    angles = np.random.default_rng(0).permutation(12) / 10
    order = alike_order(embeddings_of(np.column_stack([np.cos(angles), np.sin(angles)])), range(12))
    assert list(angles[order]) in (sorted(angles), sorted(angles, reverse=True))


def test_a_model_doubts_close_calls_more_than_clear_ones():
    def with_scores(*scores):
        return Labels(
            (9, 9), objects=Objects(np.zeros(len(scores), int), np.ones((len(scores), 4)), score=np.array(scores))
        )

    pairs = [
        (Labels((9, 9), classes=np.array([0.5, 0.4, 0.1])), Labels((9, 9), classes=np.array([0.9, 0.1, 0]))),
        (with_scores(0.5, 0.4), with_scores(0.95, 0.9)),
        (with_scores(0.9), with_scores()),
        [Labels((3, 3), pixels=np.ones((3, 3)), logits=np.arange(18.0).reshape(2, 3, 3) * k) for k in (0.01, 1)],
    ]
    assert all(0 <= doubt_of(clear) < doubt_of(close) <= 1 for close, clear in pairs)
