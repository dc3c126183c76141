"""Settings for a process that is foveal's own. As a library, foveal leaves them to the program that imports it."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Call it before torch is imported. Sweeping torch's objects costs seconds, at the import and at exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
