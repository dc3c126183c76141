"""What the command line passes to the API, which these tests replace."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from photos import cli

import foveal
from foveal import api
from foveal.tasks import TASKS

ROOT = Path(__file__).parents[2]
CALLS = "demo inspect train resume compare export adapt distill annotate convert suggest audit align"


class Called(Exception):
    pass


@pytest.fixture
def call(monkeypatch, tmp_path):
    """Gives the positional and keyword arguments with which a command line reaches the API."""

    def stop(*arguments, **keywords):
        raise Called(arguments, keywords)

    def call(line):
        with pytest.raises(Called) as called:
            cli(*shlex.split(line, comments=True))
        return called.value.args

    for name in CALLS.split():
        monkeypatch.setattr(api, name, stop)
    model = SimpleNamespace(evaluate=stop, write_predictions=stop, serve=stop)
    monkeypatch.setattr(api, "load", lambda *_: model)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return call


def documented_commands():
    """The commands in the code blocks of all pages, and those of the reference with their optional parts."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"^```.*?^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
            yield from re.findall(r"(?:^|/|-m )foveal (.*)", block.replace("\\\n", ""), re.MULTILINE)
    for usage in re.findall(r"^\| `foveal (.*?)`", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE):
        yield re.sub(r"[][]", "", usage).replace("TASK", "segment").replace("FORMAT", "coco")


def test_every_command_in_the_docs_is_understood(call):
    lines = [line for line in documented_commands() if "--help" not in line]
    assert len(lines) > 40
    for line in lines:
        arguments, keywords = call(re.sub(r"\|\w+", "", line))  # the first of several choices
        if line.startswith("train"):
            del keywords["config"]
            TASKS[arguments[0]].config.from_values({"out": "run"} | keywords)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--epochs=3 --lr 1e-3", {"epochs": 3, "lr": 0.001}),
        ("--epochs 3 --epochs 4", {"epochs": 4}),
        ("--no-pretrained --flip", {"pretrained": False, "flip": True}),
        ("--flip --no-flip", {"flip": False}),
        ("--ignore -1", {"ignore": -1}),
        ("--mask-values '0, 255' --keep-best loss", {"mask_values": [0, 255], "keep_best": ["loss"]}),
        ("--model none --weights [1] --init=-a=b", {"model": "none", "weights": "[1]", "init": "-a=b"}),
    ],
)
def test_only_the_flags_that_are_given_have_a_value(call, flags, settings):
    for line in (f"train segment data {flags}", f"train segment {flags} data"):
        assert call(line) == (("segment", "data"), {"config": None} | settings)


@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("predict run a b --out out --draw", ["a", "b"]),
        ("predict --draw run a --out=out b", ["a", "b"]),
        ("predict run a --out out --draw -- -b --c", ["a", "-b", "--c"]),
        ("predict run -1 none '[a]' --out out --draw", ["-1", "none", "[a]"]),
        ("predict run --out out --draw", []),
    ],
)
def test_inputs_may_stand_before_between_and_after_flags(call, line, inputs):
    assert call(line) == ((inputs, "out", True), {})


def unwrapped(text):
    """A switch's negative form may be wrapped onto a line of its description."""
    return " ".join(re.sub(r"│|--no-\S+", " ", text).split())


@pytest.mark.parametrize("task", TASKS)
def test_help_lists_every_setting_of_a_task(task, capsys):
    entry = TASKS[task]
    for command, settings in (
        (["train", task], entry.config),
        (["eval"], entry.eval_flags),
        (["predict"], entry.predict_flags),
    ):
        assert cli(*command, "--help") == 0
        text = unwrapped(capsys.readouterr().out)
        for each in settings.declared().values():
            choices = f" [choices: {', '.join(each.choices)}]" if each.choices else ""
            default = "" if each.default in (None, ()) or each.is_tuple else f" [default: {each.default}]"
            assert f" {each.flag} " in text and unwrapped(each.help + choices + default) in text


def test_the_version(capsys):
    assert cli("--version") == 0
    assert capsys.readouterr().out == f"foveal {foveal.__version__}\n"
