"""Trying a second engine for a network on the work at hand: whether it gives the same outputs, and is faster."""

import contextlib
import statistics
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import numpy as np

from foveal.base.errors import UsageError
from foveal.predict import agreement
from foveal.predict.network import Network

_LEAST_SECONDS = 3.0
_LEAST_CALLS = 100
"""A trial costs a second or so and 15 calls. It waits for this much work, so that a short job never pays for it."""
_BATCHES = 3
"""Two engines are compared on this many batches."""
_ROUNDS = 2
_LEAST_GAIN = 0.05
"""The share of the time that the rival must save. Less may be noise."""


class Trial:
    """A network that starts on one engine, and moves to a rival if that gives the same outputs in less time.

    Nothing is stored, since the winner depends on the CPU, the threads and the sizes of the inputs.
    No fault of the rival reaches the caller: it gives a warning, and the first engine does all further work.
    """

    def __init__(self, first: Network, open_rival: Callable[[], Network], outputs: Sequence[str]) -> None:
        self.network = first
        """The engine that is in use."""
        self._first = first
        self._open_rival = [open_rival]
        self._outputs = outputs
        self._batches: list[list[np.ndarray]] = []
        self._seconds = 0.0
        self._calls = 0
        self._lock = threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        if (rival := self.network) is not self._first:
            with self._leaving_a_faulty_rival():
                if agreement.are_finite(outputs := rival(*inputs)):
                    return outputs
                raise FloatingPointError("its outputs are not finite")
        start = perf_counter()
        outputs = self._first(*inputs)
        if self._open_rival and (open_rival := self._if_due(inputs, outputs, perf_counter() - start)):
            with self._leaving_a_faulty_rival():
                self._hold(open_rival)
        return outputs

    @contextlib.contextmanager
    def _leaving_a_faulty_rival(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a broken installation may raise anything
            self.network = self._first
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"The second engine cannot run this file, so the first goes on. {cause}", stacklevel=1)

    def _if_due(
        self, inputs: Sequence[np.ndarray], outputs: agreement.Outputs, seconds: float
    ) -> Callable[[], Network] | None:
        """Count a call. The one thread that is to hold the trial gets the rival, and the others go on meanwhile."""
        with self._lock:
            self._seconds += seconds
            self._calls += 1
            is_due = self._seconds >= _LEAST_SECONDS and self._calls >= _LEAST_CALLS
            if self._open_rival and is_due and agreement.is_telling(self._outputs, outputs):
                self._batches.append([each.copy(order="K") for each in inputs])
                if len(self._batches) == _BATCHES:
                    return self._open_rival.pop()
        return None

    def _hold(self, open_rival: Callable[[], Network]) -> None:
        batches, self._batches = self._batches, []
        rival = open_rival()
        for batch in batches:  # the first call at each size prepares its kernels
            rival(*batch)
        shares = []
        for _ in range(_ROUNDS):  # they take turns, since a machine's speed drifts
            wanted, own_seconds = _timed(self._first, batches)
            found, seconds = _timed(rival, batches)
            shares.append(seconds / own_seconds)
        is_equal = agreement.difference(self._outputs, zip(found, wanted, strict=True)) <= agreement.TOLERANCE
        if is_equal and statistics.mean(shares) <= 1 - _LEAST_GAIN:
            self.network = rival


class Checked:
    """A network on the engine that the user has named. Its first outputs must be those of a trusted engine."""

    def __init__(self, network: Network, trusted: Network, outputs: Sequence[str], complaint: str) -> None:
        self.network = network
        self._trusted: Network | None = trusted
        self._outputs = outputs
        self._complaint = complaint
        self._checked = 0

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        found = self.network(*inputs)
        if not agreement.are_finite(found):
            raise UsageError(self._complaint)
        if trusted := self._trusted:
            wanted = trusted(*inputs)
            if not agreement.difference(self._outputs, [(found, wanted)]) <= agreement.TOLERANCE:
                raise UsageError(self._complaint)
            self._checked += agreement.is_telling(self._outputs, wanted)
            if self._checked >= _BATCHES:
                self._trusted = None
        return found


def _timed(network: Network, batches: list[list[np.ndarray]]) -> tuple[list[tuple[np.ndarray, ...]], float]:
    start = perf_counter()
    outputs = [network(*batch) for batch in batches]
    return outputs, perf_counter() - start
