"""foveal against a peer, with the same minutes and cores, and foveal again with a third of the minutes.

python benchmarks/segment.py segment DATA --minutes 5       against segmentation-models-pytorch's FPN
python benchmarks/segment.py segment DATA --peer U-Net      against its U-Net, for thin structures
python benchmarks/segment.py instances DATA --minutes 5     against torchvision's Mask R-CNN
"""

import argparse
import tempfile
from pathlib import Path

import launch
import machine

PEERS = {"segment": "FPN", "instances": "Mask R-CNN"}
KEYS = {"segment": ["miou"], "instances": ["mask_ap", "mask_ap50"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(PEERS))
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--peer", choices=["FPN", "U-Net"], help="for segment")
    parser.add_argument("--keep", type=Path, help="a folder to keep foveal's runs in")
    arguments = parser.parse_args()
    task, data, minutes = arguments.task, arguments.data, arguments.minutes

    def show(name: str, result: dict) -> None:
        scores = "  ".join(f"{key} {result[key]:.3f}" for key in KEYS[task])
        if task == "segment" and len(result["per_class"]) == 2:
            scores += f"  the object's iou {[*result['per_class'].values()][1]['iou']:.3f}"
        print(f"{data.name:10} {name:16} {scores}  {result['seconds']:4.0f} s  {result.get('how', '')}", flush=True)

    print(machine.describe())
    with tempfile.TemporaryDirectory() as scratch:
        runs = arguments.keep or Path(scratch)
        show("foveal, a third", launch.foveal(task, data, runs / f"{data.name}-third", minutes / 3))
        peer = arguments.peer or PEERS[task]
        show(peer, launch.peer("segment_peers.py", peer, data, minutes))
        show("foveal", launch.foveal(task, data, runs / data.name, minutes))


if __name__ == "__main__":
    main()
