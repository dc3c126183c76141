"""`foveal demo outline`."""

from foveal.datasets.generated import write_scenes as write_data

__all__ = ["SETTINGS", "write_data"]

SETTINGS = {"pretrained": False, "minutes": 0.9}
