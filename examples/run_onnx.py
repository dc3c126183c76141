"""Run an exported `classify`, `detect` or `segment` model with onnxruntime, NumPy and Pillow alone.

python examples/run_onnx.py MODEL.onnx IMAGE...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
task, classes, steps = (json.loads(metadata[key]) for key in ("task", "classes", "preprocessing"))
if steps["channels"] != "RGB":
    sys.exit("This example reads photos. For deep images, apply the file's `contrast`: see docs/export.md.")


def outputs_of(image: Image.Image, size: tuple[int, int]) -> list[np.ndarray]:
    pixels = np.asarray(image.resize(size, Image.Resampling[steps["resample"].upper()]), np.float32) / 255
    return [each[0] for each in session.run(None, {"image": pixels.transpose(2, 0, 1)[None]})]


def working_size(image: Image.Image) -> tuple[int, int]:
    """For the image in one piece. foveal cuts it into tiles where a side passes `steps["tile"]`."""
    scale, grid = steps["scale"] or steps["mean_side"] / (image.width * image.height) ** 0.5, steps["multiple_of"]
    width, height = (max(1, round(side * scale / grid)) * grid for side in image.size)
    return width, height


def classify(image: Image.Image) -> str:
    if (scale := steps["short_side"] / min(image.size)) < 1:
        image = image.resize([round(side * scale) for side in image.size], Image.Resampling.BICUBIC)
    names = [each.name for each in session.get_outputs()]
    outputs = dict(zip(names, outputs_of(image, (steps["squash_to"],) * 2), strict=True))
    logits, familiarity = outputs["logits"], outputs.get("familiarity", 1.0)
    if "thresholds" in outputs:
        probabilities = 1 / (1 + np.exp(-logits))
        is_given = probabilities >= outputs["thresholds"]
        label = "|".join(np.array(classes)[is_given])
        confidence = familiarity * np.where(is_given, probabilities, 1 - probabilities).prod()
    else:
        label, confidence = classes[logits.argmax()], 1 / np.exp(logits - logits.max()).sum()
    return f"{'unfamiliar: ' if familiarity < 0.5 else ''}{label} {confidence:.3f}"


def detect(image: Image.Image) -> str:
    shares, scores, class_ids, min_score = outputs_of(image, working_size(image))
    is_sure = scores.round(4) >= min_score
    objects = zip(class_ids[is_sure], scores[is_sure], shares[is_sure] * np.tile(image.size, 2), strict=True)
    return ", ".join("{} {:.3f} {:.1f} {:.1f} {:.1f} {:.1f}".format(classes[at], p, *xyxy) for at, p, xyxy in objects)


def segment(image: Image.Image) -> str:
    (logits,) = outputs_of(image, working_size(image))
    planes = map(Image.fromarray, logits)
    mask = np.argmax([each.resize(image.size, Image.Resampling.BILINEAR) for each in planes], axis=0)
    return ", ".join(f"{name} {np.mean(mask == at):.3f}" for at, name in enumerate(classes))


for path in sys.argv[2:]:
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    print(path, {"classify": classify, "detect": detect, "segment": segment}[task](upright), sep="\t")
