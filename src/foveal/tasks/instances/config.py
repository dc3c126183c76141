"""The settings of `instances`."""

from dataclasses import dataclass

from foveal.tasks.dense.config import DenseConfig


@dataclass(frozen=True, kw_only=True)
class InstancesConfig(DenseConfig):
    pass
