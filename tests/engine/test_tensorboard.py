"""What a TensorBoard shows that stays open while a run dies and is resumed."""

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from toy import fit, records

SETTINGS = {"steps": 30, "checkpoint_every": 10, "val_every": 100}


def shown(board):
    return [(event.step, event.tensor_proto.float_val[0]) for event in board.Reload().Tensors("train/loss")]


def recorded(run):
    return [(record["step"], pytest.approx(record["loss"])) for record in records(run)]


def test_an_open_tensorboard_follows_each_resume_and_has_every_step_once(tmp_path, crash_at):
    board = EventAccumulator(str(tmp_path / "tensorboard"))
    for step in (7, 3, 18, 12, 15, 29):
        with crash_at(step):
            fit(tmp_path, **SETTINGS)
        assert shown(board) == recorded(tmp_path)
    fit(tmp_path, **SETTINGS)
    assert shown(board) == recorded(tmp_path) == shown(EventAccumulator(str(tmp_path / "tensorboard")))
    assert len(shown(board)) == 30
