"""Small classification data, and the command line run in this process."""

import json

import numpy as np
from PIL import Image

from foveal.cli.main import main

TINY = {"model": "test_resnet", "pretrained": False, "size": 32, "device": "cpu", "precision": "fp32"}
TINY_FLAGS = ["--model", "test_resnet", "--no-pretrained", "--size", "32", "--device", "cpu"]


def write_photos(root, counts, seed=0):
    """`counts` maps a folder to its number of images. Each class has its own colour, under noise."""
    generator = np.random.default_rng(seed)
    for folder, count in counts.items():
        colour = np.random.default_rng(list(folder.rpartition("/")[2].encode())).integers(40, 215, 3)
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = colour + generator.normal(0, 20, 3) + generator.normal(0, 20, (20, 24, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / folder / f"{number}.png")
    return root


TAGS = ["blue", "green", "red"]


def write_tagged(root, images, side=32, noise=20):
    """Images in which each of `TAGS` lights its own channel, and `labels.csv`. Every fourth is val."""
    generator = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    lines = ["path,label,split"]
    for number in range(images):
        has = np.array([number % 2 == 0, number % 3 == 0, number % 5 == 0])
        colour = 80 + 90 * has[::-1] + generator.normal(0, noise, 3)
        pixels = colour + generator.normal(0, 20, (side, side, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{number}.png")
        lines.append(f"{number}.png,{'|'.join(np.array(TAGS)[has])},{'train' if number // 2 % 4 else 'val'}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def cli_json(capsys, *arguments, expect=0):
    capsys.readouterr()
    assert cli(*arguments, "--json") == expect
    return json.loads(capsys.readouterr().out)


def cli_result(capsys, *arguments):
    """The exit code, standard output and standard error."""
    capsys.readouterr()
    return cli(*arguments), *capsys.readouterr()
