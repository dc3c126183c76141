"""For each task, the data and the settings of a run of one step."""

IMAGES = {"model": "test_resnet", "pretrained": False}
TINY = {
    "classify": ({"images": 10, "side": 32}, IMAGES | {"size": 32}),
    "detect": ({"images": 5, "side": 64}, IMAGES),
    "keypoints": ({"images": 5, "side": 64}, IMAGES | {"width": 24}),
    "segment": ({"images": 5, "side": 64}, IMAGES),
    "instances": ({"images": 5, "side": 64}, IMAGES),
    "outline": ({"images": 5, "side": 96}, IMAGES | {"size": 64}),
    "register": ({"rooms": 2, "scans": 2, "points": 600}, {"cells": 200, "width": 8, "val_samples": 1}),
}
