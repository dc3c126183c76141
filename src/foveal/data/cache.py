"""Decoded data, kept in memory up to a limit."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np


class ArrayCache:
    """Keeps what comes first. Epochs visit all samples alike, so evicting would gain nothing."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes << 20
        self._arrays: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> np.ndarray | None:
        return self._arrays.get(key)

    def put(self, key: Hashable, array: np.ndarray) -> None:
        with self._lock:
            if array.nbytes <= self._room and key not in self._arrays:
                self._room -= array.nbytes
                self._arrays[key] = array

    def __reduce__(self) -> tuple[Any, ...]:
        """A forked worker shares the arrays. A spawned one would copy them, past the limit, so it gets none."""
        return ArrayCache, (0,)
