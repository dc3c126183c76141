"""Jobs in a real process of their own."""

import os
import signal
import subprocess
import sys

import pytest
from annotator import until

from foveal.annotate.background import BackgroundProcess

JOBS = """
import os, pathlib, signal, time
from foveal import UsageError

def echo(orders, send, prefix):
    print("a library's chatter", flush=True)
    while (order := orders.get()) is not None:
        send({"heard": prefix + order["word"]})
    send({"ended": True})

def fail(orders, send, how):
    if how == "usage":
        raise UsageError("a.png cannot be read.")
    {"bug": lambda: 1 / 0, "exit": lambda: os._exit(3), "kill": lambda: os.kill(os.getpid(), signal.SIGKILL)}[how]()

def outlive(orders, send, mark, on_signal):
    signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path(mark).write_text("signal"), os._exit(0)))
    send({"begun": True})
    for _ in range(1200 * on_signal):
        time.sleep(0.1)
    pathlib.Path(mark).write_text(str(orders.get()))
"""
SERVER = """
import os, signal, sys, time
from foveal.annotate.background import BackgroundProcess
del os.setpriority
terminate = sys.argv[2] == "signal"
arguments = {"mark": sys.argv[1], "on_signal": terminate}
BackgroundProcess("jobs:outlive", arguments, lambda _: os.kill(os.getpid(), signal.SIGKILL), terminate)
time.sleep(120)
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delattr(os, "setpriority")  # busy tests would starve the job


def test_orders_are_answered_whatever_the_job_prints():
    messages = []
    process = BackgroundProcess("jobs:echo", {"prefix": "re"}, messages.append)
    process.order(word="ad")
    process.close()
    process.order(word="too late")
    assert messages == [{"heard": "read"}, {"ended": True}]
    assert (process.status, process.is_running) == ({"heard": "read", "ended": True}, False)


@pytest.mark.parametrize(
    ("how", "cause"),
    [("usage", "a.png cannot be read."), ("bug", "ZeroDivisionError"), ("exit", "exit code 3"), ("kill", "was killed")],
)
def test_a_job_that_fails_gives_one_message_with_the_cause(how, cause, capfd):
    messages = []
    process = BackgroundProcess("jobs:fail", {"how": how}, messages.append)
    until(lambda: not process.is_running)
    process.close()
    [message] = messages
    assert cause in message["error"]
    assert ("terminal" in message["error"]) == ("Traceback" in capfd.readouterr().err)


@pytest.mark.parametrize("told_by", ["None", "signal"])
def test_a_job_is_told_to_end_when_the_server_is_killed(told_by, tmp_path):
    mark = tmp_path / "mark"
    assert subprocess.run([sys.executable, "-c", SERVER, mark, told_by]).returncode == -signal.SIGKILL
    assert until(lambda: mark.exists() and mark.read_text()) == told_by
