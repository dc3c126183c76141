"""The pipes between the server and the tutor, each of which outlives the other."""

import errno
import json
from typing import IO, Any

_CLOSED = (errno.EPIPE, errno.EINVAL)
"""What a write raises once the other process has ended. Windows gives EINVAL."""


def write_line(pipe: IO[bytes], message: dict[str, Any]) -> None:
    """Send a message down an unbuffered pipe, unless its reader has ended."""
    try:
        pipe.write(json.dumps(message).encode() + b"\n")
    except OSError as error:
        if error.errno not in _CLOSED:
            raise
