"""`foveal demo outline`."""

from foveal.tasks.labelled.demo import write_data

__all__ = ["SETTINGS", "write_data"]

SETTINGS = {"pretrained": False, "minutes": 0.9}
