"""Running foveal and its peers as their users would: each in a fresh process. And printing tables."""

import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path


def foveal(task: str, data: Path, out: Path, minutes: float, *flags: str) -> dict:
    """The metrics of `foveal eval` on all of val, with the `seconds` that the train command took."""
    command, start = [sys.executable, "-m", "foveal"], time.monotonic()
    train = [*command, "train", task, data, "--out", out, "--minutes", str(minutes), *flags]
    subprocess.run(train, check=True, stdout=sys.stderr)  # standard output is for the table
    seconds = time.monotonic() - start
    return last_line_of([*command, "eval", out, data, "--json"]) | {"seconds": seconds}


def peer(script: str, *arguments: object) -> dict:
    """The JSON that a script of this folder prints last."""
    return last_line_of([sys.executable, Path(__file__).with_name(script), *map(str, arguments)])


def last_line_of(command: list) -> dict:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print("", *(f" {cell} " for cell in cells), "", sep="|", flush=True)


class Annotator:
    """A real `foveal annotate`, on a free port of loopback."""

    def __init__(self, images: Path, *flags: str | Path) -> None:
        command = [sys.executable, "-m", "foveal", "annotate", images, *flags, "--port", "0", "--no-browser"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.url = next(found[0] for line in self.process.stderr if (found := re.search(r"http://\S+", line)))
        threading.Thread(target=sys.stderr.writelines, args=[self.process.stderr], daemon=True).start()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, method: str, route: str, **body: object) -> dict:
        return json.loads(self.fetch(method, route, **body))

    def fetch(self, method: str, route: str, **body: object) -> bytes:
        content = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, content, {"Content-Type": "application/json"}, method=method)
        return self._opener.open(request).read()

    def __enter__(self) -> "Annotator":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
