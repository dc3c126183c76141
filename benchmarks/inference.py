"""Exported files against PyTorch: how closely they match, and what int8 costs and gains.

python benchmarks/inference.py RUN...       each RUN's data must be where it was trained
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import launch
import machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    print(machine.describe(), end="\n\n")
    launch.header("run", "model", "difference", "layers in int8", "score", "in int8", "ms: PyTorch", "ONNX", "int8")
    for run in parser.parse_args().runs:
        with tempfile.TemporaryDirectory() as scratch:
            command = ["-m", "foveal", "export", run, "--out", Path(scratch) / "model.onnx", "--int8", "--json"]
            result = launch.last_line_of([sys.executable, *command])
        model, layers = json.loads((run / "model.json").read_text())["architecture"], result["layers"]
        pytorch, in_float, in_int8 = result["milliseconds"].values()
        launch.row(
            run.name,
            f"{model['backbone'].rpartition('/')[2]}, {model['size']} px",
            f"{result['difference']:.0e}",
            f"{layers['int8']} of {sum(layers.values())}",
            f"`{result['metric']}` {result['scores']['float']:.3f}",
            f"{result['scores']['int8']:.3f}",
            f"{pytorch:.1f}",
            f"{in_float:.1f}",
            f"{in_int8:.1f} ({pytorch / in_int8:.1f}×)",
        )


if __name__ == "__main__":
    main()
