"""`--init` from a run with other classes keeps what that run learnt of the shared ones, and names the rest."""

import shutil

import numpy as np
import pytest
from photos import TINY, write_photos
from PIL import Image
from sided import lungs, write_masks

import foveal

UNCHANGED = {"steps": 1, "lr": 1e-12, "device": "cpu", "precision": "fp32", "tune_layers": 0}


def log_of(run):
    return (run.folder / "train.log").read_text()


@pytest.mark.parametrize("names", ["bd", "cdef"], ids=["fewer", "as many"])
def test_a_classifier_keeps_the_shared_classes(tmp_path, names):
    first = write_photos(tmp_path / "first", dict.fromkeys("abcd", 10))
    second = write_photos(tmp_path / "second", dict.fromkeys(names, 5), seed=1)
    old = foveal.train("classify", first, out=tmp_path / "old", steps=12, **TINY)
    new = foveal.train("classify", second, out=tmp_path / "new", init=old.folder, fit_head=False, **UNCHANGED)

    def odds(run):
        results = foveal.load(run.folder).predict(sorted((first / "d").iterdir()))
        return [np.log(each.probabilities["d"] / each.probabilities[names[0]]) for each in results]

    assert odds(new) == pytest.approx(odds(old), abs=1e-3)
    assert f"will too: {', '.join(sorted(set('abcd') - set(names)))}." in log_of(new)
    assert ("has not learnt: e, f." in log_of(new)) == ("e" in names)


def test_a_head_on_frozen_features_keeps_what_it_learnt_from_images_that_are_gone(tmp_path):
    """Each class has two colours, and the later data shows only one of them."""
    photos = write_photos(tmp_path / "photos", dict.fromkeys(["a/p", "a/q", "b/r", "b/s", "c/t"], 12))
    for data, folders in (("first", "a/p a/q b/r b/s c/t"), ("second", "a/p b/r")):
        for folder in folders.split():
            (tmp_path / data / folder[0]).mkdir(parents=True, exist_ok=True)
            for path in (photos / folder).iterdir():
                shutil.copy(path, tmp_path / data / folder[0] / f"{folder[-1]}{path.name}")
    settings = {"model": "dinov2-small", "pretrained": False, "blocks": 1, "size": 28, "fit_head": True, "steps": 1}
    old = foveal.train("classify", tmp_path / "first", out=tmp_path / "old", tune_layers=0, **settings)
    new = foveal.train("classify", tmp_path / "second", out=tmp_path / "new", init=old.folder, steps=1)
    model = foveal.load(new.folder)
    right = [
        each.label == folder[0] for folder in ("a/q", "b/s") for each in model.predict((photos / folder).iterdir())
    ]
    assert np.mean(right) > 0.9


def test_a_segmenter_keeps_its_classes_under_other_numbers(tmp_path):
    first, second = write_masks(tmp_path / "first", lungs, (1, 2)), write_masks(tmp_path / "second", lungs, (3, 1))
    (second / "classes.txt").write_text("ground\ntwo\nnew\none\n")
    old = foveal.train(
        "segment", first, out=tmp_path / "old", steps=40, val_every=99, flip=False, **TINY | {"size": 64, "lr": 0.01}
    )
    new = foveal.train("segment", second, out=tmp_path / "new", init=old.folder, **UNCHANGED)
    truth = np.asarray(Image.open(second / "masks/0.png")) == 1
    predicted = foveal.load(new.folder).predict(second / "images/0.png")[0].mask == 1
    assert (truth & predicted).sum() / (truth | predicted).sum() > 0.6
    assert "has not learnt: new." in log_of(new)
