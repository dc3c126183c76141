"""Generated scenes, and the clips and copies that can be made of them."""

import io

import numpy as np
from PIL import Image, ImageDraw

SIDE = 64


def scene(seed, width=SIDE):
    """A texture that no other seed's resembles."""
    blotches = np.random.default_rng([7, seed]).integers(0, 256, (SIDE // 6, width // 6, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, SIDE), Image.Resampling.BICUBIC)


def noisy(image, generator):
    return Image.fromarray(generator.normal(np.asarray(image), 4).clip(0, 255).astype(np.uint8))


def clip(seed, frames, step=3):
    """A camera that pans by `step` pixels a frame. The ends of a long clip have nothing in common."""
    wide, generator = scene(seed, SIDE + step * frames), np.random.default_rng(seed)
    return [noisy(wide.crop((step * at, 0, step * at + SIDE, SIDE)), generator) for at in range(frames)]


def production_line(count):
    """Distinct parts before one fixed camera."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        image, (x, y, turn) = scene(0), generator.integers(12, SIDE - 12, 3).tolist()
        colour = tuple(generator.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).regular_polygon((x, y, 9), 3 + turn % 3, 7 * turn, fill=colour)
        yield noisy(image, generator)


def reencoded(image):
    image.save(content := io.BytesIO(), "JPEG", quality=60)
    return Image.open(content)


EDITS = {
    "identical": lambda image: image,
    "re-encoded": reencoded,
    "resized": lambda image: image.resize((100, 90)),
    "shifted": lambda image: image.crop((3, 2, SIDE, SIDE)),
}


def write_set(root, task, images):
    """`images` maps `[SPLIT/]CLASS/STEM` to an image. For a task with masks, the class is the side of an object."""
    for name, image in images.items():
        *split, label, stem = name.split("/")
        files = {f"{name}.png": image}
        if task != "classify":
            mask = np.zeros((image.height, image.width), np.uint8)
            mask[8:40, slice(4, 28) if label == "a" else slice(30, 54)] = 1
            place = "/".join([*split, f"{label}-{stem}.png"])
            files = {f"images/{place}": image, f"instances/{place}": Image.fromarray(mask)}
        for path, content in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            content.save(root / path)
    return root
