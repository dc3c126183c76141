"""The annotator on the frames of videos."""

from pathlib import Path

import numpy as np
import pytest
from films import moving_square, write_video
from photos import cli, cli_result
from PIL import Image

from foveal.annotate import serving


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The names of the images of each `foveal annotate`, which stops where it would start its model."""

    def stop(photos, *_):
        names.append(photos.names)
        raise KeyboardInterrupt

    names = []
    monkeypatch.setattr(serving, "Assistant", stop)
    monkeypatch.chdir(tmp_path)
    Path("clips").mkdir()
    write_video("clips/a.mp4", moving_square(40))
    return names


@pytest.mark.parametrize(("given", "labels"), [("clips/a.mp4", "a-labels"), ("clips", "clips-labels")])
def test_frames_lie_among_the_labels_and_stay_the_same(given, labels, served):
    for flags in (("--frames", 4), (), ("--frames", 2)):
        assert cli("annotate", given, "--port", 0, *flags) == 130
    first, again, more = served
    assert first == again == [f"a.mp4/a-{number:06d}.jpg" for number in (5, 15, 25, 35)]
    assert set(first) < set(more) and list(Path("clips").iterdir()) == [Path("clips/a.mp4")]
    assert np.abs(np.asarray(Image.open(Path(labels, "frames", first[1])), int) - moving_square(15)[-1]).mean() < 2


def test_another_video_of_the_same_name_does_not_pass_for_the_labelled_one(served, capsys):
    assert cli("annotate", "clips/a.mp4", "--port", 0) == 130
    code, _, said = cli_result(capsys, "annotate", write_video("a.mp4", moving_square(9)), "--port", 0)
    assert code == 2 and "frames of another video" in said


def test_a_broken_video_is_skipped_unless_all_are(served, capsys):
    Path("clips/0.mp4").write_text("no video")
    code, _, said = cli_result(capsys, "annotate", "clips", "--port", 0, "--frames", 2)
    assert (code, len(served[0])) == (130, 2) and "0.mp4 cannot be read" in said
    code, _, said = cli_result(capsys, "annotate", "clips/0.mp4", "--port", 0)
    assert code == 2 and "0.mp4 cannot be read" in said
