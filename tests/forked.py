"""Python processes that start with PyTorch already imported, which spares each some seconds.

A template process imports the libraries once, and forks for each program. The program still imports foveal itself, is
a child of its caller with its own pipes and signals, and exits as any other does. It differs from a new interpreter in
two ways: it starts sooner, and it shares the template's hash seed. Where either matters, use `subprocess.Popen`.
"""

import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from foveal.base.process import set_up_own_process

TEMPLATE_NAME = "template"
LIBRARIES = """
import cv2, cyclopts, faster_coco_eval, jinja2, numpy.random, pydantic, rich.console, shapely, tifffile, timm, torch
import scipy.cluster.hierarchy, scipy.fft, scipy.spatial, starlette.applications, uvicorn
"""
_READ_AT_IMPORT = ("HF_", "OMP_", "OPENCV_", "PYTHON")
"""The prefixes of the variables that Python and the libraries read only as they start."""
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_REQUEST = 1 << 18

_NewPopen = subprocess.Popen
_template_environment = dict(os.environ)
_template = None
"""The socket to this process's template, once it has one."""
_asking = threading.Lock()


class Popen(_NewPopen):
    """Forks the template where that can stand in for the command, and otherwise starts it as usual."""

    def __init__(self, *arguments, with_children=False, **options):
        """`with_children`, the Python processes that the program starts are forked too."""
        self._with_children = with_children
        super().__init__(*arguments, **options)

    def _execute_child(self, *arguments):
        command, _, _, _, _, folder, environment, _, _, _, *pipes = arguments[:16]
        command, environment = list(map(str, command)), dict(os.environ if environment is None else environment)
        program = _program_of(command)
        if sys.platform != "linux" or not program or _fixed(environment) != _fixed(_template_environment):
            return super()._execute_child(*arguments)
        request = {
            "program": program,
            "environment": environment,
            "folder": str(folder or Path.cwd()),
            "caller": os.getpid(),
            "new_session": arguments[21],
            "with_children": self._with_children,
        }
        its_ends = pipes[0], pipes[3], pipes[5]
        self.pid = _ask(request, [number if end == -1 else end for number, end in enumerate(its_ends)])
        self._child_created = True
        self._close_pipe_fds(*pipes)


def launcher(*arguments, **options):
    """Start a program such as torchrun, whose own Python processes are forked too."""
    return Popen(*arguments, with_children=True, **options)


def _program_of(command):
    """What follows `python`, or None for another program or for a flag that a running interpreter cannot take."""
    python, *words = command
    while words and words[0] in ("-P", "-u"):
        del words[0]
    return words if python == sys.executable and (words[0] in ("-c", "-m") or words[0][0] != "-") else None


def _fixed(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


def _ask(request, streams):
    """Have the template start a program, and return its process id."""
    global _template
    with _asking:
        if not _template:
            _template, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with its_end:
                _NewPopen([sys.executable, "-P", "-u", __file__], stdin=its_end, env=_template_environment)
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # the program is orphaned at once, and so becomes this one's child
        try:
            socket.send_fds(_template, [json.dumps(request).encode()], streams)
            return int(_template.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(requests):
    """Be a template until its caller ends. This returns only in a forked process, with its program."""
    global _template
    Path("/proc/self/comm").write_text(TEMPLATE_NAME)
    while True:
        message, streams, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
        if not message:
            os._exit(0)
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            _close(streams)
            continue
        if os.fork():
            os._exit(0)
        request = json.loads(message)
        if request["with_children"]:  # only a descendant's orphans can become its children, so it needs its own
            _template, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if not os.fork():
                _close([*streams, requests.detach(), _template.detach()])
                requests, _template = its_end, None
                continue
            its_end.close()
            subprocess.Popen = Popen
        _take_on(request, streams)
        with requests:
            requests.send(str(os.getpid()).encode())
        return request["program"]


def _close(descriptors):
    for each in descriptors:
        os.close(each)


def _take_on(request, streams):
    """Give this process all that a new one would have had."""
    Path("/proc/self/comm").write_text("python")
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    _close(streams)
    # The template's own objects remember what kind of file they had.
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    if request["new_session"]:
        os.setsid()
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    while os.getppid() != request["caller"]:
        time.sleep(0.001)
        os.kill(request["caller"], 0)  # this raises if the caller has ended meanwhile


def _run(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    set_up_own_process()
    exec(LIBRARIES, {})
    gc.freeze()  # or each fork's collector would copy the pages that it visits
    _run(*_serve(socket.socket(fileno=os.dup(0))))
