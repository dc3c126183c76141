"""The verdict on a run says what was measured, and its commands can be run."""

import itertools
import json
import math
import re
import shlex
import statistics

import pytest
from label_files import build
from photos import TINY_FLAGS, cli_result
from sklearn.metrics import average_precision_score

from foveal.base.errors import Findings
from foveal.report.page import run_page
from foveal.report.panels import Confusion, Scores, Table
from foveal.report.run_verdict import Commands, Measured, judge
from foveal.report.verdict import Subject, Verdict
from foveal.tasks import TASKS

COMMANDS = Commands("longer", "evaluate", "check", "audit")
CLASSES = {"cat": (0.95, 500), "fox": (0.4, 6), "dog": (0.8, 494), "owl": (0.0, 0)}


def verdict(top1=0.9, margin=0.02, samples=1000, val=(), losses=(), has_seen_all=True, more=None, **subject):
    """The text and the commands of the verdict on a classifier. `val` and `losses` are at steps 100, 200 and so on."""
    per_class = {name: {"f1": f1, "support": support} for name, (f1, support) in CLASSES.items()}
    metrics = {"top1": top1, "samples": samples, "per_class": per_class} | (more or {})
    scores = Scores(metrics, {"top1": [top1 - margin, top1 + margin]}, metrics, 100, "top1")
    curves = {
        name: [(100 * at, y) for at, y in enumerate(own, 1)]
        for name, own in (("val/top1", val), ("train/loss", losses))
    }
    confusion = Confusion("", list(CLASSES), [[480, 0, 20, 0], [1, 2, 3, 0], [90, 0, 404, 0], [0] * 4])
    facts = {"train_images": 4000, "examples": {"cat": 1970, "dog": 2006, "fox": 24}, "is_auditable": True} | subject
    found = judge(
        Measured(
            Subject(TASKS["classify"].meanings, "image", **facts), scores, [confusion], curves, has_seen_all, COMMANDS
        )
    )
    return " ".join([*found.summary, *(each.text for each in found.advice)]), [each.command for each in found.advice]


def test_it_says_how_good_how_sure_and_where_weak():
    text, commands = verdict()
    assert text.startswith("It gives the right class for 90.0% of images. This rests on 1,000 images of val.")
    assert "from 88.0% to 92.0%" in text and "too wide" not in text
    assert "weakest classes are fox (f1 0.40, on only 6 in val) and dog (f1 0.80)" in text
    assert "Where fox goes wrong, it is most often taken for dog." in text
    assert "no example of owl" in text
    assert "above all of fox (now in 24)." in text
    assert [command.split()[:2] for command in commands] == [["foveal", "suggest"], ["audit"]]


@pytest.mark.parametrize(
    ("run", "words", "first_command"),
    [
        (
            {"val": [0.5, 0.8, 0.9]},
            "still improving: its best top1 was 0.8000 up to step 200, and 0.9000 after",
            "longer",
        ),
        ({"val": [0.5, 0.895, 0.9]}, "had levelled off", "foveal suggest"),
        ({"val": [0.9, 0.8, 0.7]}, "got worse late in the run", "foveal suggest"),
        ({"val": [0.9], "losses": [5, 4, 3, 2, 1.5]}, "Its training loss fell by 25%", "longer"),
        ({"val": [0.9], "losses": [5, 4, 3, 2, 2]}, "had stopped falling", "foveal suggest"),
        ({"has_seen_all": False}, "has not seen all of its training data", "longer"),
        ({"is_sampled": True}, "Train for longer, on all the data", "longer"),
        ({"top1": 0.49}, "not usable yet. It gives the right class for 49.0% of images. Always answering cat", "check"),
        ({"top1": 0.8, "margin": 0.1, "samples": 700}, "About 2,800 would measure it to ±5 points", ""),
        ({"top1": 0.8, "margin": 0.1, "samples": 700, "val_total": 9000}, "too wide", "evaluate"),
        ({"more": {"top1_without_copies": 0.7}}, "Without it, the accuracy is 70.0%", "foveal suggest"),
        ({"is_all_leaked": True}, "All of val has copies or near copies in train", ""),
    ],
)
def test_what_to_do_first_follows_from_the_run(run, words, first_command):
    text, commands = verdict(**run)
    assert words in text
    assert " ".join(commands[0].split()[:2]) == first_command


@pytest.mark.parametrize("run", [{"has_seen_all": False}, {"is_sampled": True}, {"is_cut_short": True}])
def test_a_run_that_left_labels_unused_is_told_to_use_them_and_not_to_get_more(run):
    text, commands = verdict(val=[0.9] * 3, **run)
    assert "has not seen all" in text and commands == ["longer", "audit"]


def test_a_score_whose_interval_reaches_down_to_guessing_is_set_beside_it():
    assert "Always answering cat would give 50.0%" in verdict(top1=0.51)[0]
    assert "Always answering" not in verdict(top1=0.53)[0]


def test_a_mean_ap_is_set_beside_that_of_random_orders():
    supports = {"a": 1, "b": 3}
    guessed = statistics.fmean(
        average_precision_score([at in own for at in range(6)], range(6))
        for support in supports.values()
        for own in list(itertools.combinations(range(6), support)) * (60 // math.comb(6, support))
    )
    per_class = {name: {"f1": 0.5, "support": support} for name, support in (supports | {"c": 0}).items()}

    def summary(score):
        metrics = {"map": score, "f1": 0.5, "samples": 6, "per_class": per_class}
        return judge(Measured(Subject(TASKS["classify"].meanings), Scores(metrics, {}, metrics, 1, "map"))).summary

    assert "not usable" in summary(guessed - 1e-6)[0] and "not usable" not in summary(guessed + 1e-6)[0]
    assert summary(0.3)[1] == f"Guessing would give a mean AP of {guessed:.2f}."


def test_the_page_shows_the_reported_scores_of_classes_beside_a_task_s_own_columns():
    measured, reported = ({"per_class": {"a": {"f1": a}, "b": {"f1": 0.8}}, "samples": 9} for a in (0.9, 0.7))
    table = Table("Classes", ["class", "f1", "threshold"], [["b", 0.8, 0.25], ["a", 0.9, 0.35]])
    page = run_page("", Verdict(["Fine."]), Findings(), Scores(reported, {}, measured, 1), [table], {}, {})
    assert re.findall(r"0\.\d{4}\b", page.partition("Classes, worst first")[2]) == [
        "0.7000",
        "0.3500",
        "0.8000",
        "0.2500",
    ]


def test_a_perfect_model_is_given_nothing_to_do():
    assert verdict(top1=1.0, margin=0)[1] == []


def test_a_loss_is_better_when_it_falls():
    scores = Scores({"loss": 1.0, "samples": 50}, {"loss": [0.9, 1.1]}, {}, 3)
    found = judge(Measured(Subject(), scores, curves={"val/loss": [(1, 3.0), (2, 2.0), (3, 1.0)]}))
    assert found.summary[0] == "The model's loss on val is 1.0000."
    assert "still improving" in found.summary[-1]


def test_the_console_the_page_and_the_result_agree_and_the_command_trains_on(tmp_path, capsys):
    table = "path,label,kind\n" + "".join(f"{at}.png,x,{'ab'[at % 2]}\n" for at in range(20))
    data = build(tmp_path / "my data", {f"{at}.png": None for at in range(20)} | {"labels.csv": table})
    run = tmp_path / "run"
    flags = ["--label-column", "kind", "--steps", 1, "--batch-size", 2, "--tune-layers", 1, *TINY_FLAGS]
    _, console, _ = cli_result(capsys, "train", "classify", data, "--out", run, *flags)
    stored = json.loads((run / "result.json").read_text())["verdict"]
    assert str(tmp_path) not in json.dumps(stored)
    assert all(sentence in console for sentence in stored["summary"])
    assert stored["summary"][0] in (run / "report.html").read_text()

    (command,) = (shlex.split(line) for line in console.splitlines() if "--init" in line)
    assert cli_result(capsys, *command[1:])[0] == 0
    assert json.loads((tmp_path / "run-2/result.json").read_text())["steps"] == 2
