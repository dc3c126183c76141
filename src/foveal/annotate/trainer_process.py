"""The process that learns from accepted objects, so that no prediction waits for it, and the server's end of it.

The two exchange one JSON object a line: orders go to its standard input, and its status comes from its standard output.
Either may outlive the other. The process saves and ends when its input does, as happens if the server is killed.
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
from pathlib import Path
from typing import IO, Any

from foveal.base.process import set_up_own_process

Message = dict[str, Any]

_LOWEST_PRIORITY = 19
_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL)
"""The errors of a write to a process that has ended. Windows gives EINVAL."""


class TrainerProcess:
    def __init__(
        self,
        store: Path,
        model: Path,
        device: str,
        threads: int,
        contrast: dict[str, Any],
        on_message: Callable[[Message], None],
    ) -> None:
        self.status: Message = {"busy": False}
        """The latest value of each key that the process has sent."""
        command = [sys.executable, "-P", "-m", __name__, str(store), str(model), device, str(threads)]
        command.append(json.dumps(contrast))
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)
        self._is_closing = False
        self._listener = threading.Thread(target=self._listen, args=[on_message], name="trainer", daemon=True)
        self._listener.start()

    def _listen(self, on_message: Callable[[Message], None]) -> None:
        assert self._process.stdout
        for message in map(json.loads, self._process.stdout):
            self.status = self.status | message
            on_message(message)
        if not self._is_closing:
            self.status = {"busy": False, "error": self.status.get("error", "The terminal says why.")}

    def wake(self, **order: int) -> None:
        """Have it look at the store, or go back to a `version`. If it has stopped, only `status` says so."""
        assert self._process.stdin
        _send(self._process.stdin, order)

    def close(self) -> None:
        """End the process, and wait until it has saved."""
        assert self._process.stdin
        self._is_closing = True
        self._process.stdin.close()
        if "trial" not in self.status:  # it is still starting, and has nothing to save
            self._process.kill()
        self._listener.join()
        self._process.wait()


def _send(pipe: IO[bytes], message: Message) -> None:
    """Write to an unbuffered pipe, unless its reader has ended."""
    try:
        pipe.write(json.dumps(message).encode() + b"\n")
    except OSError as error:
        if error.errno not in _PIPE_CLOSED:
            raise


def _main(store: str, model: str, device: str, threads: str, contrast: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too; the server ends it in order
    set_up_own_process()
    from foveal.annotate.trainer import train  # torch is imported only once the collector is set up

    orders: queue.Queue[Message | None] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            orders.put(json.loads(line))
        orders.put(None)

    threading.Thread(target=listen, daemon=True).start()
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as pipe:
        train(
            Path(store), Path(model), device, int(threads), json.loads(contrast), orders, functools.partial(_send, pipe)
        )


if __name__ == "__main__":
    _main(*sys.argv[1:])
