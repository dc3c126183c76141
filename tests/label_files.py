"""Small labelled data sets for tests, and ways to look at what was read from them."""

import json
import zlib

import numpy as np
from PIL import Image
from pycocotools import mask as oracle

from foveal.labels import masks

WIDTH, HEIGHT = 12, 8


def block(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    return mask


def corners(left, top, right, bottom):
    """The polygon that fills to `block` of the same numbers."""
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def stripes(*values, dtype=np.uint8):
    """A mask of upright bands, one for each value or colour."""
    bands = np.array(values, dtype)[np.arange(WIDTH) * len(values) // WIDTH]
    return np.stack([bands] * HEIGHT)


def photo(name, size=(WIDTH, HEIGHT)):
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (size[1], size[0], 3))
    return Image.fromarray(noise.astype(np.uint8))


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    return image


def build(root, files):
    """Write files by their content: None for a photo, or an array, an image, text, bytes or JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            photo(name).save(path)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        elif isinstance(content, Image.Image):
            content.save(path, exif=content.getexif())
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root


def rle_of(mask):
    rle = oracle.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def annotation(region, category=1, image=1, **more):
    """A COCO annotation of a mask, or of the edges of a block."""
    segmentation = [np.ravel(corners(*region)).tolist()] if isinstance(region, tuple) else rle_of(region)
    return {"image_id": image, "category_id": category, "segmentation": segmentation, **more}


def coco(names, annotations, categories=None):
    return {
        "images": [{"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT} for n, name in enumerate(names, 1)],
        "annotations": [{"id": n, **each} for n, each in enumerate(annotations, 1)],
        "categories": [{"id": n, "name": name} for n, name in (categories or {1: "cat"}).items()],
    }


def labelme(image, *shapes, **more):
    return {"shapes": list(shapes), "imagePath": image, "imageWidth": WIDTH, "imageHeight": HEIGHT, **more}


def shape(label, points, kind="polygon", **more):
    return {"label": label, "points": points, "shape_type": kind, **more}


def objects_of(data, index=0):
    """The class name and the mask of each object of an image, as lists that compare with `==`."""
    found = data.images[index].read_labels().objects
    return [(data.classes[each.class_id], masks.decode(each.rle).tolist()) for each in found]


def expected(*pairs):
    return [(name, mask.tolist()) for name, mask in pairs]


def said(findings):
    return "\n".join(findings.errors + findings.warnings + findings.notes)
