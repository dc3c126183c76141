"""Where a run spends its time, for `--profile`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_OTHER = "everything else"
_active: ContextVar["Profile | None"] = ContextVar("profile", default=None)


class Profile:
    """Seconds by section. A section's time leaves out that of the sections inside it, so all add up to the whole."""

    def __init__(self, starting_up: float, wait: Callable[[], None]) -> None:
        """`wait` lets a GPU finish, or its work would be charged to whichever section came next."""
        self.seconds = defaultdict(float, {"starting up": starting_up})
        self._wait, self._current, self._since = wait, _OTHER, time.monotonic()

    def switch_to(self, name: str) -> str:
        """Returns the section that was running."""
        self._wait()
        before, now = self._current, time.monotonic()
        self.seconds[before] += now - self._since
        self._current, self._since = name, now
        return before

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def __str__(self) -> str:
        self.switch_to(self._current)
        total, longest_first = sum(self.seconds.values()), sorted(self.seconds.items(), key=lambda item: -item[1])
        rows = [f"{seconds:8.1f} s {seconds / total:5.0%}  {name}" for name, seconds in longest_first]
        return "\n".join([f"Where the {total:.1f} s went:", *rows])


@contextlib.contextmanager
def section(name: str) -> Iterator[None]:
    """Charge a block, or as a decorator a function, to `name`. It does nothing unless a profile is recording."""
    if (profile := _active.get()) is None:
        yield
        return
    before = profile.switch_to(name)
    try:
        yield
    finally:
        profile.switch_to(before)
