"""A job in a process of its own, so that no request waits for it, and the server's end of that process.

The two exchange one JSON object a line: orders go to its standard input, and messages come from its standard output.
Either may outlive the other. The job is told to end when its input does, as happens if the server is killed.
"""

import errno
import functools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pkgutil import resolve_name
from typing import IO, Any

from foveal.base.errors import RunFailed, UsageError
from foveal.base.process import set_up_own_process

Message = dict[str, Any]
Orders = queue.Queue[Message | None]

_LOWEST_PRIORITY = 19
_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL)
"""The errors of a write to a process that has ended. Windows gives EINVAL."""
_SIGKILL = 9
_SHUTDOWN_SECONDS = 10.0


class BackgroundProcess:
    """Runs `job(orders, send, **arguments)`, where `job` is named as `package.module:function`.

    `orders` gives None when the job should end. With `terminate`, its process then gets SIGTERM too, which suits a job
    that reads no orders. If the job fails or is killed, the last message is `{"error": its cause}`.
    """

    def __init__(
        self, job: str, arguments: Message, on_message: Callable[[Message], None], terminate: bool = False
    ) -> None:
        self.status: Message = {}
        """The latest value of each key that the process has sent."""
        self.is_running = True
        self._on_message = on_message
        self._closing = threading.Event()
        self._writing = threading.Lock()
        command = [sys.executable, "-P", "-m", __name__, job, json.dumps(arguments), json.dumps(terminate)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)
        self._listener = threading.Thread(target=self._listen, name=job, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.endswith(b"\n"):  # a kill may cut the last one short
                self._take(json.loads(line))
        code = self._process.wait()
        # A service manager ends the server and its jobs at once. That is no failure, so the server gets time to say so.
        grace = _SHUTDOWN_SECONDS if code in (-signal.SIGTERM, 128 + signal.SIGTERM) else 0
        if code and "error" not in self.status and not self._closing.wait(grace):
            self._take({"error": _cause_of(code)})
        self.is_running = False

    def _take(self, message: Message) -> None:
        self.status = self.status | message
        self._on_message(message)

    def order(self, **fields: Any) -> None:
        """Send an order. If the process has ended, only `status` says so."""
        assert self._process.stdin
        with self._writing:
            if not self._closing.is_set():
                _send(self._process.stdin, fields)

    def close(self) -> None:
        """Tell the job to end, and wait until it has."""
        assert self._process.stdin
        with self._writing:
            self._closing.set()
            self._process.stdin.close()
        self._listener.join()

    def kill(self) -> None:
        """End a job that has nothing to save."""
        self._closing.set()
        self._process.kill()
        self.close()


def _cause_of(exit_code: int) -> str:
    if exit_code == -_SIGKILL:
        return "Its process was killed, as happens when memory runs out."
    if exit_code < 0:
        return f"Its process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})."
    return f"Its process ended with exit code {exit_code}."


def _send(pipe: IO[bytes], message: Message) -> None:
    """Write to an unbuffered pipe, unless its reader has ended."""
    try:
        pipe.write(json.dumps(message).encode() + b"\n")
    except OSError as error:
        if error.errno not in _PIPE_CLOSED:
            raise


def _read_orders(orders: Orders, terminate: bool) -> None:
    """It reads unbuffered, since Python aborts at its exit if a thread holds the lock of `sys.stdin`."""
    for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False):
        orders.put(json.loads(line))
    orders.put(None)
    if terminate:
        signal.raise_signal(signal.SIGTERM)


def _main(job: str, arguments: str, terminate: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too; the server ends it in order
    set_up_own_process()  # before the job imports PyTorch
    send = functools.partial(_send, os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no message
    orders = Orders()
    threading.Thread(target=_read_orders, args=[orders, json.loads(terminate)], daemon=True).start()
    try:
        resolve_name(job)(orders, send, **json.loads(arguments))
    except KeyboardInterrupt as interrupt:  # a training run has saved itself on a signal
        sys.exit(getattr(interrupt, "exit_code", 130))
    except (UsageError, RunFailed, OSError) as error:
        send({"error": str(error)})
        sys.exit(1)
    except Exception as error:
        send({"error": f"{error!r}. The terminal has the traceback."})
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
