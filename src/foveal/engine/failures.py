"""A failure on one process becomes a failure on all, so that they can save the run together."""

import contextlib
from collections.abc import Iterator

from foveal.base.errors import RunFailed, UsageError
from foveal.engine.world import World


@contextlib.contextmanager
def failing_together(world: World) -> Iterator[None]:
    """If the block raises on any process, it raises on every one. The block must not talk to the others itself."""
    try:
        yield
    except UsageError as error:
        world.gather(UsageError(str(error)))
        raise
    except Exception as error:
        world.gather(RunFailed(f"Process {world.rank} failed: {error!r}"))
        raise
    for failure in world.gather(None):
        if failure is not None:
            raise failure
