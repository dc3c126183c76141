"""Running foveal and its peers as their users would: each in a fresh process."""

import json
import subprocess
import sys
import time
from pathlib import Path


def foveal(task: str, data: Path, out: Path, minutes: float, *flags: str) -> dict:
    """The metrics of `foveal eval` on all of val, with the `seconds` that the train command took."""
    command, start = [sys.executable, "-m", "foveal"], time.monotonic()
    subprocess.run([*command, "train", task, data, "--out", out, "--minutes", str(minutes), *flags], check=True)
    seconds = time.monotonic() - start
    return last_line_of([*command, "eval", out, data, "--json"]) | {"seconds": seconds}


def peer(script: str, *arguments: object) -> dict:
    """The JSON that a script of this folder prints last."""
    return last_line_of([sys.executable, Path(__file__).with_name(script), *map(str, arguments)])


def last_line_of(command: list) -> dict:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
