"""Run every benchmark in turn, each in a fresh process, and write their results as one page.

python benchmarks/run.py DATA --out DIR [NAME...]       DATA holds the data sets of docs/benchmarks.md

All take about fifteen hours on two cores, which must be otherwise idle. Those that DIR has results for are passed over.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from foveal.base.files import write_text

BOXED = ("aquarium", "blood-cells")
STAGES = ("--search 2", "--budgets 2 5 --keep {runs}")
OTHER_PHOTOS = "--others {data}/camvid/images {data}/aquarium {data}/blood-cells/JPEGImages"
# A command is a script of this folder, or foveal itself. Later benchmarks use the runs that earlier ones keep.
BENCHMARKS = {
    "classify": ["classify.py {data}/eurosat {data}/trashnet --minutes 5 --budgets 0.5 1 2 --seeds 3 --keep {runs}"],
    "unfamiliar": [
        f"unfamiliar.py {{data}}/trashnet {OTHER_PHOTOS}",
        f"unfamiliar.py {{data}}/trashnet {OTHER_PHOTOS} --models {{runs}}/trashnet",
        f"unfamiliar.py {{data}}/eurosat {OTHER_PHOTOS} --size 140",
    ],
    "detect": [
        *(f"detect.py {{data}}/{name} --results {{runs}}/boxes.jsonl {flags}" for name in BOXED for flags in STAGES),
        *(f"counts.py {{runs}}/{name}-5 {{data}}/{name}" for name in BOXED),
        "detect_growth.py",
    ],
    "rotated": ["rotated.py {data}/rooftops --out {runs}/rotated --minutes 5"],
    "keypoints": ["keypoints.py {data}/mouse-keypoints --out {runs}/keypoints --minutes 3"],
    "segment": ["segment.py segment {data}/camvid --minutes 5 --keep {runs}"],
    "hrnet": ["hrnet.py {data}/camvid --out {runs}/hrnet --minutes 30"],
    "thin": ["segment.py segment {data}/road-cracks --minutes 3 --peer U-Net --keep {runs}"],
    "depths": ["depths.py {data}/eurosat"],
    "instances": [
        "segment.py instances {data}/pennfudan --minutes 5 --keep {runs}",
        "segment.py instances {data}/rooftops --minutes 10 --keep {runs}",
    ],
    "scale": ["scale.py {runs}/pennfudan {data}/pennfudan", "scale.py {runs}/rooftops {data}/rooftops --join"],
    "areas": [
        "areas.py {runs}/road-cracks {data}/road-cracks",
        "areas.py {runs}/camvid {data}/camvid",
    ],
    "outline": [
        "foveal train outline {data}/coco-mini --out {runs}/first --minutes 10",
        "foveal adapt {runs}/first {data}/rooftops --objects 300 --out {runs}/adapted",
        "foveal train outline {data}/rooftops --out {runs}/recurrent --model recurrent --minutes 20",
        "outline.py {data}/coco-mini {runs}/first {runs}/adapted --no-sam",
        "outline.py {data}/rooftops {runs}/first {runs}/adapted {runs}/recurrent",
    ],
    "self-critical": ["self_critical.py {data}/pennfudan {data}/rooftops --out {runs}/self-critical --unbroken"],
    "register": [
        "foveal train register {data}/indoor-scans --out {runs}/scans --minutes 5",
        "foveal train register {data}/campus-scans --out {runs}/sweeps --minutes 5",
        "register.py {data}/indoor-scans {runs}/scans --kiss 0.05 --open3d 0.05",
        "register.py {data}/campus-scans {runs}/sweeps {runs}/scans --outdoors --kiss 0.3 0.5",
    ],
    "register-sampling": [
        *(f"foveal train register {{data}}/indoor-scans --out {{runs}}/scans-{n} --minutes 5 --seed {n}" for n in "12"),
        "register.py {data}/indoor-scans {runs}/scans {runs}/scans-1 {runs}/scans-2 --sampling",
    ],
    "align": [
        "align.py scenes {data}/indoor-scans --out {runs}/surveys",
        "align.py scenes {data}/campus-scans --out {runs}/surveys --outdoors",
        "align.py growth {data}/campus-scans/train/east-side --out {runs}/surveys --run {runs}/sweeps",
    ],
    "large-clouds": ["large_clouds.py {runs}/scans {data}/indoor-scans/val"],
    "large-image": ["large_image.py {runs}/camvid {data}/camvid/images --out {runs}/large-image"],
    "large-map": [
        "foveal train segment {data}/rooftops --out {runs}/roofs --steps 200 --model mobilenetv4_conv_small --scale 1",
        "large_map.py {runs}/roofs {data}/rooftops/images --out {runs}/large-map",
    ],
    "text-clouds": ["text_clouds.py"],
    "annotator": [
        "annotate.py {data}/rooftops {runs}/first",
        "annotate_limits.py {runs}/first",
        "annotate_saving.py",
        "brush.py",
    ],
    "suggest": ["suggest.py {data}/eurosat {data}/trashnet {data}/aquarium --work {runs}/loop"],
    "audit": ["audit.py {data}/eurosat {data}/trashnet {data}/aquarium --work {runs}/loop --minutes 2.5"],
    "labelling": [
        "labelling.py classes {data}/trashnet --full {runs}/trashnet",
        "labelling.py boxes {data}/blood-cells --minutes 2",
        "labelling.py latency {data}/blood-cells",
    ],
    "inference": [
        "foveal train classify {data}/trashnet --out {runs}/resnet18 --model resnet18 --size 224 --epochs 2",
        "inference.py {runs}/resnet18 {runs}/eurosat {runs}/trashnet {runs}/camvid {runs}/pennfudan {runs}/first",
    ],
    "students": ["students.py {data} --out {runs}"],
    "serve": ["serve.py {runs}/trashnet-student.onnx {data}/trashnet/val"],
    "int8": [
        "foveal train classify {data}/eurosat --out {runs}/probe --model resnet18 --size 64"
        " --tune-layers 0 --steps 300",
        "int8.py {runs}/probe {data}/eurosat --images 2000",
        "int8.py {runs}/eurosat {data}/eurosat",
        "int8.py {runs}/camvid {data}/camvid --images 12",
    ],
    "step-speed": ["step_speed.py {data}"],
    "growth": ["growth.py {data}/eurosat/train"],
    "overhead": ["overhead.py"],
    "kills": ["faults.py"],
    "gpu": ["gpu.py {data}"],
}


def output_of(command: list[str]) -> str:
    """Which is also shown as it comes, since a benchmark may take an hour."""
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return "".join(lines)


def results_of(name: str, data: Path, runs: Path) -> str:
    sections = [f"## {name}, {time.strftime('%Y-%m-%d')}"]
    for command in BENCHMARKS[name]:
        program, *arguments = (word.format(data=data, runs=runs) for word in command.split())
        start = ["-m", program] if program == "foveal" else [str(Path(__file__).with_name(program))]
        said = output_of([sys.executable, *start, *arguments])
        sections.append(f"`{command.format(data='DATA', runs='RUNS')}`")
        if program != "foveal":
            sections.append(said.strip() if "|---" in said else f"```\n{said}```")
    return "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {' '.join(BENCHMARKS)}")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    files, failed = {name: arguments.out / f"{name}.md" for name in BENCHMARKS}, []
    for name in arguments.names or BENCHMARKS:
        try:
            if not files[name].exists():
                write_text(files[name], results_of(name, arguments.data, arguments.out / "runs"))
        except subprocess.CalledProcessError as error:
            failed.append(f"{name}: {error}")
        page = "\n".join(file.read_text() for file in files.values() if file.exists())
        write_text(arguments.out / "table.md", f"# Results\n\n{page}")
    print(f"Wrote {arguments.out / 'table.md'}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
