"""foveal against three detectors on the same cores. Each result is added to a file, so rows can be run one at a time.

python benchmarks/detect.py DATA --results FILE --search 2       each peer for 2 minutes at each of its rates
python benchmarks/detect.py DATA --results FILE                  foveal, and each peer at the best rate in FILE
python benchmarks/detect.py DATA yolo --results FILE --rates 2e-3 --yolo-weights yolo26n.pt
python benchmarks/detect.py DATA --results FILE --table          only print what FILE has for DATA

The search is scored on val, which favours the peers.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import launch
import machine

# The rate to use without a search comes first.
RATES = {"detr": (1e-4, 3e-4, 3e-5), "faster-rcnn": (3e-4, 1e-3, 1e-4), "yolo": (2e-3, 6e-3, 6e-4)}
TRAINERS = ("foveal", *RATES)


def results_in(file: Path, data: Path) -> list[dict]:
    rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return [row for row in rows if row["data"] == data.name]


def foveal_runs(arguments: argparse.Namespace) -> Iterator[dict]:
    for minutes in arguments.budgets:
        with tempfile.TemporaryDirectory() as scratch:
            run = (arguments.keep or Path(scratch)) / f"{arguments.data.name}-{minutes:g}"
            result = launch.foveal("detect", arguments.data, run, minutes)
        yield {"minutes": minutes} | {key: result[key] for key in ("box_ap", "box_ap50", "seconds")}


def peer_runs(name: str, arguments: argparse.Namespace) -> Iterator[dict]:
    weights = str(arguments.yolo_weights) if name == "yolo" and arguments.yolo_weights else None
    rates, sizes = RATES[name], [None]
    if not arguments.search:
        earlier = results_in(arguments.results, arguments.data)
        searched = [row for row in earlier if row["trainer"] == name and row["search"] and row["weights"] == weights]
        best = max(searched, key=lambda row: row["box_ap"], default={"lr": rates[0], "size": None})
        rates, sizes = [best["lr"]], [best["size"]]
    minutes = arguments.search or arguments.minutes
    for size, lr in itertools.product(arguments.sizes or sizes, arguments.rates or rates):
        given = {"--lr": lr, "--size": size, "--weights": weights, "--val-images": arguments.val_images}
        flags = [f"{flag}={value}" for flag, value in given.items() if value]
        result = launch.peer("detect_peers.py", name, arguments.data, minutes, *flags)
        yield {"minutes": minutes, "weights": weights} | result


def show(row: dict) -> None:
    trainer = row["trainer"] + (", search" if row["search"] else "")
    scores = f"{row['box_ap']:.3f}", f"{row['box_ap50']:.3f}"
    launch.row(row["data"], trainer, f"{row['minutes']:g}", *scores, round(row["seconds"]), row.get("how", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("trainers", nargs="*", metavar="TRAINER", help=f"some of: {' '.join(TRAINERS)}")
    parser.add_argument("--results", type=Path, required=True, help="a JSON-lines file to add to")
    parser.add_argument("--table", action="store_true", help="run nothing")
    parser.add_argument("--budgets", type=float, nargs="+", default=[2, 5], help="minutes for foveal")
    parser.add_argument("--minutes", type=float, default=10, help="for each peer")
    parser.add_argument("--search", type=float, metavar="MINUTES", help="try each rate for this long, without foveal")
    parser.add_argument("--rates", type=float, nargs="+", help="for the peers, in place of their own")
    parser.add_argument("--sizes", type=int, nargs="+", help="the images' long side for the peers")
    parser.add_argument("--yolo-weights", type=Path, help="a pretrained yolo26n.pt; else YOLO has random weights")
    parser.add_argument("--val-images", type=int, help="score the peers on a sample of val")
    parser.add_argument("--keep", type=Path, help="a folder to keep foveal's runs in")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.trainers) - set(TRAINERS):
        parser.error(f"there is no trainer {', '.join(unknown)}")
    earlier = results_in(arguments.results, arguments.data) if arguments.table else []
    machines = dict.fromkeys(row["machine"] for row in earlier) or [machine.describe()]
    print(*machines, sep="\n", end="\n\n")
    launch.header("data", "trainer", "minutes", "box AP", "box AP50", "seconds", "how")
    for row in earlier:
        show(row)
    if arguments.table:
        return
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.trainers or (RATES if arguments.search else TRAINERS):
        for result in foveal_runs(arguments) if name == "foveal" else peer_runs(name, arguments):
            about = {"data": arguments.data.name, "trainer": name, "search": bool(arguments.search)}
            row = about | result | {"machine": machine.describe()}
            with arguments.results.open("a") as file:
                print(json.dumps(row), file=file)
            show(row)


if __name__ == "__main__":
    main()
