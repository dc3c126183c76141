"""`foveal demo instances`."""

from foveal.tasks.labelled.demo import write_data

__all__ = ["SETTINGS", "write_data"]

SETTINGS = {"pretrained": False, "model": "resnet10t", "minutes": 0.9}
