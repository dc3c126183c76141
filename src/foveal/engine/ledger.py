"""Steps become records, once the device has told what they did."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foveal.base.errors import RunFailed, some
from foveal.engine.outcome import Pending
from foveal.engine.runtime import Runtime

FAULT_STREAK = 10

Record = dict[str, Any]


class Taken(NamedTuple):
    pending: Pending
    names: Callable[[], list[str]]
    """Gives the names of the samples in the step's batch."""


class Ledger:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._open: list[tuple[Record, Taken | None]] = []

    def add(self, record: Record, taken: Taken | None) -> None:
        self._open.append((record, taken))

    def settle(self, faults: int, leaving: int = 0) -> int:
        """Report all but the newest `leaving` steps. Takes and returns how many in a row were skipped."""
        while len(self._open) > leaving:
            record, taken = self._open.pop(0)
            if taken:
                faults = self.complete(record, taken, faults)
            self._runtime.reporter.record(record)
        return faults

    def complete(self, record: Record, taken: Taken, faults: int) -> int:
        """Wait for a step's outcome, and add it to its record. Takes and returns how many in a row were skipped."""
        outcome = taken.pending.result()
        record |= outcome.as_record()
        faults = faults + 1 if outcome.faulty else 0
        if faults:
            record["skipped"] = self._report_fault(record["step"], taken.names(), faults)
        return faults

    def _report_fault(self, step: int, names: list[str], faults: int) -> list[str]:
        self._runtime.reporter.warn(f"Step {step} was skipped as not finite. Its batch held {some(names, 64)}.")
        if faults >= FAULT_STREAK:
            raise RunFailed(
                f"{FAULT_STREAK} steps in a row had a loss or gradient that is not finite.\n"
                f"Look at the files named in {self._runtime.folder.path / 'train.log'}, "
                "or train again with a lower --lr or with --precision fp32."
            )
        return names
