"""Where and when a command runs. None of it is part of the run's state."""

from dataclasses import dataclass

from foveal.base.clock import Clock
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.world import World
from foveal.report.reporter import Reporter


@dataclass(frozen=True)
class Runtime:
    hardware: Hardware
    world: World
    clock: Clock
    reporter: Reporter
    folder: RunFolder

    def now(self) -> float:
        """The seconds spent, by the main process's clock."""
        return self.world.agree(self.clock.elapsed)
