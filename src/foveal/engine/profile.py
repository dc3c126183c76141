"""Where a run spends its time, for `--profile`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_active: ContextVar["_Profile | None"] = ContextVar("profile", default=None)


class _Profile:
    """Seconds by section. A section's time leaves out that of the sections inside it, so all add up to the whole."""

    def __init__(self, starting_up: float, wait: Callable[[], None]) -> None:
        self._seconds = defaultdict(float, {"starting up": starting_up})
        self._wait = wait
        self._current = "everything else"
        self._since = time.monotonic()

    def switch_to(self, name: str) -> str:
        """Start to charge the section `name`, and return the one that was running."""
        self._wait()  # or a GPU's work would be charged to whichever section came next
        now = time.monotonic()
        self._seconds[self._current] += now - self._since
        self._since = now
        before, self._current = self._current, name
        return before

    def table(self) -> str:
        self.switch_to(self._current)
        total = sum(self._seconds.values())
        longest_first = sorted(self._seconds.items(), key=lambda item: -item[1])
        rows = [f"{seconds:8.1f} s {seconds / total:5.0%}  {name}" for name, seconds in longest_first]
        return "\n".join([f"Where the {total:.1f} s went:", *rows])


@contextlib.contextmanager
def profiled(starting_up: float, wait: Callable[[], None], note: Callable[[str], None]) -> Iterator[None]:
    """Time the block's sections, and `note` their table when it ends or a signal stops it. `wait` lets a GPU finish."""
    profile = _Profile(starting_up, wait)
    token = _active.set(profile)
    try:
        yield
    except KeyboardInterrupt:
        note(profile.table())
        raise
    finally:
        _active.reset(token)
    note(profile.table())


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
