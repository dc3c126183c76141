"""The runtime as a user gets it: its wheel, built from its sdist, beside nothing but what it depends on."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[1]
_COMMANDS = """
import contextlib, io, json, sys
from foveal.cli.main import main
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        print(json.dumps([main(command), said.getvalue()]))
"""


def project_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def build(target, source, out):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", out]
    return subprocess.run(command, cwd=source, capture_output=True, text=True)


def _with_their_own(requirements):
    """The installed distributions that these requirements bring, by name."""
    found, wanted = {}, list(map(Requirement, requirements))
    while wanted:
        each = wanted.pop()
        if each.name not in found and (not each.marker or each.marker.evaluate({"extra": ""})):
            found[each.name] = metadata.distribution(each.name)
            wanted += map(Requirement, found[each.name].requires or [])
    return found


class Runtime:
    def __init__(self, folder):
        build("sdist", PROJECT / "runtime", folder).check_returncode()
        with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
            sdist.extractall(folder / "sdist", filter="data")
        build("wheel", next((folder / "sdist").iterdir()), folder).check_returncode()
        self.wheel = next(folder.glob("*.whl"))
        self.site = folder / "site"
        with zipfile.ZipFile(self.wheel) as wheel:
            wheel.extractall(self.site)
        self.distributions = _with_their_own(project_of(PROJECT / "runtime")["dependencies"])
        tops = {file.parts[0]: each for each in self.distributions.values() for file in each.files}
        for top in tops.keys() - {"..", "__pycache__"}:
            (self.site / top).symlink_to(tops[top].locate_file(top))

    def _command(self, code, *arguments):
        """`-I` and `-S` keep every other package out."""
        prelude = f"import sys; sys.path.append({str(self.site)!r})\n"
        return [sys.executable, "-I", "-S", "-c", prelude + code, *map(str, arguments)]

    def run(self, code, *arguments):
        done = subprocess.run(self._command(code, *arguments), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def commands(self, *commands):
        """The exit code and the standard error of each."""
        return list(map(json.loads, self.run(_COMMANDS, json.dumps(commands, default=str)).splitlines()))

    @contextlib.contextmanager
    def serving(self, file):
        command = self._command("from foveal.cli.main import main; main()", "serve", file, "--port", 0)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                port = next(found[1] for line in server.stderr if (found := re.search(r"http://\S+:(\d+)", line)))
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)) as connection:
                    yield connection
            finally:
                server.terminate()
