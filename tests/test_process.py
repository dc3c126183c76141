"""As a library, foveal leaves the settings of the process to the program. Run as a script, this file checks that."""

import gc
import importlib
import json
import logging
import os
import pkgutil
import random
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

# These change the process as they are imported, which is their own affair.
LIBRARIES = ["torch._dynamo", "timm", "cv2", "scipy.spatial", "faster_coco_eval", "onnx", "rich.console"]


def test_importing_loading_and_predicting_change_nothing_in_the_process(stored_model):
    runs = [stored_model(name)[0] for name in ("classify", "instances")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OPENCV_", "ORT_"))}
    done = subprocess.run([sys.executable, __file__, *runs], env=environment, check=True, stdout=subprocess.PIPE)
    seen = json.loads(done.stdout)
    assert seen["after predicting"] == seen["before"]
    assert seen["telemetry switch as onnxruntime is imported"] == ["1"]
    changed = {name for name, value in seen["after setting up"].items() if value != seen["before"][name]}
    assert changed >= {"environment", "gc"} | ({"malloc"} if sys.platform == "linux" else set())


def settings(c_functions):
    import cv2
    import torch
    from PIL import Image

    state = {
        "malloc": "mallopt" in c_functions,
        "environment": dict(os.environ),
        "warnings": warnings.filters,
        "logging": (logging.root.level, logging.root.handlers, logging.root.manager.disable),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "generators": hash((random.getstate(), np.random.get_state()[1].tobytes(), *torch.get_rng_state().tolist())),
        "numpy": np.geterr(),
        "opencv": cv2.getNumThreads(),
        "pillow": Image.MAX_IMAGE_PIXELS,
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "backends": (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled),
        "hooks": torch.nn.modules.module._global_forward_pre_hooks,
    }
    return {name: repr(value) for name, value in state.items()}


def main(runs):
    c_functions, switches = set(), []

    def audit(event, arguments):
        if event == "ctypes.dlsym":
            c_functions.add(arguments[1])
        if event == "import" and arguments[0] == "onnxruntime":
            switches.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
            assert switches[-1], "onnxruntime would start its telemetry"

    sys.addaudithook(audit)
    for name in LIBRARIES:
        importlib.import_module(name)
    seen = {"before": settings(c_functions), "telemetry switch as onnxruntime is imported": switches}

    import foveal

    importlib.import_module("foveal.workflows.int8")  # first, since it imports parts of onnxruntime by itself
    for module in pkgutil.walk_packages(foveal.__path__, "foveal."):
        importlib.import_module(module.name)
    for run in runs:
        foveal.load(run).predict(np.zeros((64, 64, 3), np.uint8))
    seen["after predicting"] = settings(c_functions)

    importlib.import_module("foveal.base.process").set_up_own_process()
    seen["after setting up"] = settings(c_functions)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(map(Path, sys.argv[1:]))
