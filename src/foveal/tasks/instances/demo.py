"""`foveal demo instances`."""

from foveal.datasets.generated import write_scenes as write_data

__all__ = ["SETTINGS", "write_data"]

SETTINGS = {"pretrained": False, "model": "resnet10t", "minutes": 0.9}
