import dataclasses
import math
from pathlib import Path, PurePath

import numpy as np
import pytest

from foveal import TrainConfig, UsageError


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("epochs", np.int64(3), 3),
        ("lr", np.float32(0.5), 0.5),
        ("lr", 1, 1.0),
        ("ema", 1, 1.0),
        ("seed", 2**63 - 1, 2**63 - 1),
        ("keep_best", "loss", ("loss",)),
        ("keep_best", ["loss", "f1"], ("loss", "f1")),
        ("init", PurePath("/a/../b"), Path("/b").absolute()),
        ("init", "/caf\udce9", Path("/caf\udce9").absolute()),  # a name that is not UTF-8
        ("init", "~/a", Path.home() / "a"),
    ],
)
def test_a_value_is_stored_in_its_declared_type(name, given, stored):
    value = getattr(TrainConfig(out="run", **{name: given}), name)
    assert value == stored and type(value) is type(stored)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("epochs", True, "--epochs takes a whole number, not True."),
        ("epochs", 2.0, "--epochs takes a whole number, not 2.0."),
        ("epochs", "2", "--epochs takes a whole number, not '2'."),
        ("lr", True, "--lr takes a number, not True."),
        ("lr", np.True_, "--lr takes a number, not True."),
        ("lr", math.nan, "--lr must be a finite number, not nan."),
        ("lr", math.inf, "--lr must be a finite number, not inf."),
        ("lr", 0, "--lr must be above 0, not 0."),
        ("batch_size", 0, "--batch-size must be at least 1, not 0."),
        ("ema", 1.5, "--ema must be at most 1, not 1.5."),
        ("ema", None, "--ema takes a number, not None."),
        ("profile", 1, "--profile takes true or false, not 1."),
        ("device", 0, "--device takes text, not 0."),
        ("keep_best", ["loss", 1], "--keep-best takes text, not 1."),
        ("init", 3, "--init takes a path, not 3."),
        ("init", "", "--init is empty. Give a path, or leave it out."),
        (
            "optimizer",
            "adamv",
            "--optimizer is one of adamw, adam, muon, sgd, nesterov, not 'adamv'. Did you mean adam?",
        ),
    ],
)
def test_a_wrong_value_is_refused_with_what_the_setting_takes(name, given, message):
    with pytest.raises(UsageError) as error:
        TrainConfig(out="run", **{name: given})
    assert str(error.value) == message


def test_a_path_keeps_its_links(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    monkeypatch.chdir(tmp_path)
    assert TrainConfig(out="link/run").out == Path.cwd() / "link/run"


def test_a_subclass_may_add_fields_of_any_type():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(TrainConfig):
        shares: dict | None = None

    assert Mine(out="run", shares={"a": 1}).shares == {"a": 1}
