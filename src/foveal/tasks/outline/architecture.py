"""What `model.json` says of an outline network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    backbone: str
    size: int
    """The side of a crop."""
    blocks: int | None = None
    preset: str | None = None
    """The size of the recurrent model; None for the default one."""
