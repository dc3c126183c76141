"""A real `foveal annotate` process, and requests to it."""

import dataclasses
import http.client
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode

import forked
import psutil

from foveal.annotate.config import AnnotateConfig
from foveal.annotate.opening import open_project, places
from foveal.annotate.routes import Export, Routes
from foveal.report.reporter import Reporter

SQUARE = [[10, 10], [40, 10], [40, 40], [10, 40]]
WITHOUT_PRIORITIES = "import os, runpy; vars(os).pop('setpriority', None); runpy.run_module('foveal', None, '__main__')"


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def square(name="a", **fields):
    return {"id": name, "class": 1, "parts": [SQUARE], "accepted": True} | fields


def opened(images, **settings):
    """The folder of images and the store, as `foveal annotate` starts with them."""
    config = AnnotateConfig(**settings)
    where = places(images, config)
    where.labels.mkdir(exist_ok=True)
    return open_project(where, config, Reporter(silent=True))[:2]


def exported(project, to):
    return Path(Routes(*project, assistant=None).export(Export(format=to))["folder"])


def edit(store, name, change):
    """`change` is given the image's objects, to alter in place."""
    change((labels := store.labels(name)).objects)
    store.save(name, labels)


def label(project, name, objects):
    """Give an image these objects, each a class's name and its other keys, and mark it done."""
    photos, store = project
    known = {each["name"]: each["id"] for each in store.classes()}
    ids = known | {own: store.add_class(own) for own in dict(objects) if own not in known}
    objects = [{"id": str(at), "class": ids[own], "accepted": True, **keys} for at, (own, keys) in enumerate(objects)]
    store.save(name, dataclasses.replace(store.labels(name), objects=objects, done=True, size=photos.size(name)))


class Server:
    def __init__(self, images, *flags, port=0, env=None, full_priority=False, slow_jobs=False):
        """`full_priority` is for a test that waits for learning, which other busy tests would otherwise starve.

        Its jobs then start at once, unless the test has `slow_jobs`, to act in the seconds that their imports take.
        """
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        program = ["-c", WITHOUT_PRIORITIES] if full_priority else ["-m", "foveal"]
        flags = flags if "--sam" in flags else (*flags, "--no-sam")
        flags = flags if "--order" in flags else (*flags, "--order", "name")
        command = [sys.executable, *program, "annotate", images, "--port", port, "--no-browser", *flags]
        with_children = full_priority and not slow_jobs
        self.process = forked.Popen(list(map(str, command)), stderr=self._log, env=env, with_children=with_children)
        until(lambda: "Open http" in self.said or self.process.poll() is not None)
        assert self.process.poll() is None, self.said
        self.port = int(re.search(r"http://\S+:(\d+)/", self.said)[1])
        self.url = f"http://127.0.0.1:{self.port}/"

    @property
    def said(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(120)
        assert "Traceback" not in self.said, self.said

    def jobs(self):
        """The processes that the server has started."""
        return [each for each in psutil.Process(self.process.pid).children() if each.name() != forked.TEMPLATE_NAME]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def raw(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def ask(self, method, route, expect=200, **fields):
        path, body = (
            (f"/api/{route}?{urlencode(fields)}", None) if method == "GET" else (f"/api/{route}", json.dumps(fields))
        )
        status, content = self.raw(method, path, body)
        assert status == expect, content
        return json.loads(content)

    def objects(self, name):
        return self.ask("GET", "labels", name=name)["objects"]

    def save(self, name, objects, done=False):
        revision = self.ask("GET", "labels", name=name)["revision"]
        return self.ask("PUT", "labels", name=name, revision=revision, objects=objects, done=done)
