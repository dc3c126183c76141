"""Pose files as programs and spreadsheets write them."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from foveal import UsageError
from foveal.clouds.geometry import compose
from foveal.clouds.poses import read_log, read_poses

TURNS = Rotation.from_quat(np.random.default_rng(0).normal(size=(3, 4)))
POSES = compose(TURNS.as_matrix(), np.array([[0, 0, 0], [1.5, -2, 3], [4, 5.25, -6]]))
SCANS = [Path(f"scans/{name}.ply") for name in ("10.5", "11.5", "12.5")]
TIMES, SHIFTS, XYZW = np.array([10.5, 11.5, 12.5]), POSES[:, :3, 3], TURNS.as_quat()
WXYZ = np.roll(XYZW, 1, axis=1)


def lines(*columns, delimiter=" "):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in np.column_stack(columns))


FORMS = {
    "4x4 by row": lines(POSES.reshape(3, 16)),
    "4x4 by column": lines(POSES.mT.reshape(3, 16)),
    "4x4 on four lines": "\n".join(map(lines, POSES)),
    "4x4 on four lines by column": "\n".join(map(lines, POSES.mT)),
    "a time before the matrix": lines(TIMES[::-1], POSES[::-1, :3].reshape(3, 12)),
    "decimal commas": "Site 4 poses\n" + lines(POSES[:, :3].reshape(3, 12), delimiter=";").replace(".", ","),
    "a header": '"time","x","y","z","qx","qy","qz","qw"\n' + lines(TIMES, SHIFTS, XYZW, delimiter=",") + ",,,\n",
    "w first": "# timestamp tx ty tz qw qx qy qz\n" + lines(TIMES, SHIFTS, WXYZ),
    "more columns": "#index, timestamp [s], p_x [m], p_y [m], p_z [m], q_w [], q_x [], q_y [], q_z [], v_x [m s^-1]\n"
    + lines([0, 1, 2], TIMES[::-1], SHIFTS[::-1], WXYZ[::-1], [9, 9, 9], delimiter=","),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_poses(name, tmp_path):
    (tmp_path / "poses.txt").write_text(FORMS[name])
    assert np.allclose(read_poses(tmp_path / "poses.txt", SCANS), POSES)


def test_a_log_may_be_written_by_column(tmp_path):
    (tmp_path / "gt.log").write_text("".join(f"0 {at} 3\n{lines(pose.T)}" for at, pose in enumerate(POSES)))
    assert np.allclose(list(read_log(tmp_path / "gt.log", 4).values()), POSES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(np.array([*POSES[:2], POSES[2].T]).reshape(3, 16)), "line 3: the matrix is not"),
        (lines(POSES[:, :3].mT.reshape(3, 12)), "line 1: the matrix is not"),
        ("#REF! 0 0 0 0 0 0 1\n" + lines(TIMES, SHIFTS, XYZW), "line 1"),
    ],
    ids=["by row and by column", "3x4 by column", "a spreadsheet's error"],
)
def test_a_pose_that_would_be_misread_is_named(text, message, tmp_path):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_poses(tmp_path / "poses.txt", SCANS)
