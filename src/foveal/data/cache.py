"""Decoded data, kept in memory up to a limit."""

import threading
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


A = TypeVar("A", bound=_Sized)


class ArrayCache(Generic[A]):
    """Keeps what comes first. Epochs visit all samples alike, so evicting would gain nothing."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes << 20
        self._arrays: dict[Hashable, A] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> A | None:
        return self._arrays.get(key)

    def put(self, key: Hashable, array: A) -> bool:
        """Returns whether the cache now holds it."""
        with self._lock:
            if array.nbytes <= self._room and key not in self._arrays:
                self._room -= array.nbytes
                self._arrays[key] = array
            return key in self._arrays

    def __reduce__(self) -> tuple[Any, ...]:
        """A forked worker shares the arrays. A spawned one would copy them, past the limit, so it gets none."""
        return ArrayCache, (0,)
