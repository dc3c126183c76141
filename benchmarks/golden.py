"""Proof that a refactor changes nothing: short runs of every task, with all that they write and print.

    python benchmarks/golden.py record DATA before    # on the old code
    python benchmarks/golden.py record DATA after     # on the new code
    python benchmarks/golden.py compare before after

Records compare only if one machine made them, from one working folder. `--only` picks cases by a part of their names.
"""

import argparse
import contextlib
import hashlib
import io
import json
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file

from foveal.cli.main import main as command

# The task, its data and its flags. Between them they take each kind of backbone, frozen and tuned, and each split.
CASES = {
    "classify-frozen": ("classify", "classes", "--steps 8 --size 84"),
    "classify-tuned": ("classify", "unsplit", "--steps 4 --size 56 --blocks 4 --tune-layers 2"),
    "classify-timm": ("classify", "classes", "--steps 4 --size 64 --model resnet18"),
    "classify-scratch": ("classify", "unsplit", "--steps 12 --no-pretrained --mixup 0.3"),
    "detect-frozen": ("detect", "people", "--steps 60 --size 160 --blocks 4"),
    "detect-timm": ("detect", "coco", "--steps 6 --size 128 --model resnet18"),
    "segment-frozen": ("segment", "streets", "--steps 12 --size 128 --blocks 4 --batch-size 4"),
    "segment-timm": ("segment", "streets", "--steps 6 --size 128 --model resnet18 --batch-size 4"),
    "instances-frozen": ("instances", "people", "--steps 100 --size 160 --blocks 4"),
    "instances-scratch": ("instances", "coco", "--steps 6 --size 128 --no-pretrained"),
    "outline-frozen": ("outline", "coco", "--steps 20 --size 64 --blocks 3"),
    "outline-recurrent": ("outline", "coco", "--steps 6 --size 64 --model recurrent --no-pretrained --batch-size 2"),
    "register": ("register", "scans", "--steps 8 --cells 400 --width 8 --val-samples 3"),
}
FLAGS = "--device cpu --precision fp32 --threads 1 --workers 0"
CONVERTED = [("streets", "coco"), ("people", "yolo"), ("coco", "coco"), ("coco", "labelme"), ("coco", "masks")]
ROUNDING = 1e-6
"""Scores may differ by this share, as sums in another order do. Weights must be bit-identical."""
TIMES = ("seconds", "memory_mb", "per_second", "progress")


def write_subsets(data: Path, subsets: Path) -> None:
    """A few files of each real data set."""

    def copy(source: str, name: str, count: int, pattern: str) -> None:
        for folder in filter(Path.is_dir, (data / source).glob(pattern)):
            (target := subsets / name / folder.relative_to(data / source)).mkdir(parents=True)
            for path in sorted(filter(Path.is_file, folder.iterdir()))[:count]:
                shutil.copy(path, target)

    copy("trashnet", "classes", 6, "*/*")
    copy("eurosat/train", "unsplit", 8, "*")
    for source, name in (("camvid", "streets"), ("pennfudan", "people")):
        copy(source, name, 5, "*/*")
        shutil.copy(data / source / "classes.txt", subsets / name)
    copy("coco-mini", "coco", 4, "images/*")
    (subsets / "coco/annotations").mkdir()
    kept = {path.name for path in subsets.glob("coco/images/*/*")}
    for path in (data / "coco-mini/annotations").glob("instances*.json"):
        labels = json.loads(path.read_text())
        images = {each["id"]: each for each in labels["images"] if each["file_name"] in kept}
        annotations = [each for each in labels["annotations"] if each["image_id"] in images]
        content = labels | {"images": list(images.values()), "annotations": annotations}
        (subsets / "coco/annotations" / path.name).write_text(json.dumps(content))
    for split in ("train", "val"):
        scene = min((data / "indoor-scans" / split).iterdir(), key=lambda each: len(list(each.iterdir())))
        shutil.copytree(scene, subsets / "scans" / split / scene.name)


def foveal(*words: object) -> str:
    """What the command prints on standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as errors:
        code = command([str(word) for word in words])
    if code:
        sys.exit(errors.getvalue())
    return printed.getvalue()


def record_case(name: str, subsets: Path, out: Path) -> None:
    task, folder, flags = CASES[name]
    data, run = subsets / folder, out / "run"
    foveal("train", task, data, "--out", run, *flags.split(), *FLAGS.split())
    (out / "check.json").write_text(foveal("check", task, data, "--json"))
    if task == "register":
        inputs = sorted(data.glob("val/*/*.ply"))[:2]
    else:
        inputs = [path for path in sorted(data.rglob("*.jpg")) if "train" not in path.parts[len(data.parts) :]][:5]
        (out / "eval.json").write_text(foveal("eval", run, data, "--json"))
    if task == "outline":
        inputs += ["--boxes", next(data.glob("annotations/*val*.json"))]
    foveal("predict", run, *inputs, "--out", out / "predictions", "--draw")
    if name == "outline-frozen":
        foveal("adapt", run, subsets / "people", "--out", out / "adapted", "--objects", 8, "--threads", 1)


def record(data: Path, out: Path, only: str) -> None:
    torch.set_num_threads(1)
    if not (subsets := out.parent / "subsets").exists():
        write_subsets(data, subsets)
    for name in (each for each in (*CASES, "convert") if only in each):
        shutil.rmtree(out / name, ignore_errors=True)
        if name in CASES:
            record_case(name, subsets, out / name)
        else:
            for folder, to in CONVERTED:
                foveal("convert", subsets / folder, "--to", to, "--out", out / name / f"{folder}-to-{to}")
        print(name, flush=True)


def content_of(path: Path, root: Path) -> object:
    """A file as values to compare, without times and its own place. None for what only people read."""
    if path.suffix == ".safetensors":
        return {key: hashlib.sha256(tensor.tobytes()).hexdigest() for key, tensor in load_file(path).items()}
    if path.suffix in (".png", ".jpg"):
        return np.asarray(Image.open(path))
    if path.suffix == ".ply":
        return path.read_bytes()
    if path.suffix not in (".json", ".jsonl", ".toml", ".csv", ".txt", ".yaml"):
        return None
    text = path.read_text().replace(str(root), "")
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return json.loads(text) if path.suffix == ".json" else text.splitlines()


def differences(old: object, new: object, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (each for each in old | new if not each.endswith(TIMES)):
            yield from differences(old.get(key, "nothing"), new.get(key, "nothing"), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{at}]")
    elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
        if (old != new).any():
            yield f"{place}: {(old != new).mean():.3%} of the values differ"
    elif isinstance(old, float) and isinstance(new, float) and math.isclose(old, new, rel_tol=ROUNDING):
        return
    elif repr(old) != repr(new):
        yield f"{place}: {str(old)[:120]} became {str(new)[:120]}"


def compare(old: Path, new: Path, only: str) -> int:
    """Prints the first differences of each file, and returns how many files differ."""
    names = {path.relative_to(root) for root in (old, new) for path in root.glob(f"*{only}*/**/*") if path.is_file()}
    changed = 0
    for name in sorted(each for each in names if not {"tensorboard", "checkpoints"} & set(each.parts)):
        contents = [content_of(root / name, root) if (root / name).exists() else "no file" for root in (old, new)]
        if found := list(differences(*contents, "")):
            changed += 1
            print(f"{name} differs in {len(found)} places", *found[:3], sep="\n    ")
    print(f"{changed} of {len(names)} files differ.")
    return changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folders", nargs=2, type=lambda name: Path(name).absolute())
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    sys.exit(bool({"record": record, "compare": compare}[arguments.action](*arguments.folders, arguments.only)))
