"""Labels and predictions drawn over images."""

from collections.abc import Iterable, Mapping, Sequence

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageOps

from foveal.base.pictures import Picture, shown
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, VISIBLE, VOID, Objects, Skeleton
from foveal.labels.palette import palette
from foveal.report.text_rendering import render_text

PANE = 340
"""The long side of a picture in a report, in pixels."""
LARGEST = 2048
"""The short side that an overlay file is shrunk to, in pixels."""
VOID_ENTRY = ("unlabelled", "black")
"""The entry of a legend for the pixels that `overlay` darkens."""
_WHITE = (255, 255, 255)
_FRACTION_BITS = 4
_FARTHEST = 1e6
_MOST_PAINTED = 50_000_000
"""The masks of an image with more pixels are not painted at its own size, which takes eight bytes a pixel."""


def fitted(picture: Picture, side: int) -> Image.Image:
    """Scale an image to a long side of `side`. One so thin that it would vanish is stretched to a square."""
    image = shown(picture)
    is_too_thin = min(image.size) * side < max(image.size)
    return image.resize((side, side)) if is_too_thin else ImageOps.contain(image, (side, side))


def side_by_side(images: Sequence[Image.Image]) -> Image.Image:
    padded = [np.pad(np.asarray(each), ((0, 0), (0, 4), (0, 0)), constant_values=255) for each in images]
    return Image.fromarray(np.hstack(padded))


def captioned(image: Image.Image, text: str) -> Image.Image:
    """Put a band with `text` above the image, which is enlarged if it is tiny."""
    framed = ImageOps.expand(image if max(image.size) >= 256 else fitted(image, 256), (0, 24, 0, 0), fill="black")
    letters = render_text(text, 15)
    letters.thumbnail((max(framed.width - 12, 1), letters.height))
    framed.paste("white", (6, (24 - letters.height) // 2), letters)
    return framed


def legend(classes: Sequence[str]) -> list[tuple[str, str]]:
    colours = zip(classes, palette(len(classes)), strict=True)
    return [(name, f"#{bytes(colour).hex()}") for name, colour in colours if name != BACKGROUND]


def overlay(
    image: Image.Image, classes: np.ndarray, names: Sequence[str], outlined: Sequence[masks.Rle] = ()
) -> Image.Image:
    """Tint the image by a map of classes of any size. Void is darkened, and background is left as it is."""
    classes = _shrunk(classes, image.size).astype(np.int32)
    colours = np.vstack([palette(len(names)), np.zeros((1, 3), np.uint8)])  # VOID indexes the last
    is_clear = classes == (names.index(BACKGROUND) if BACKGROUND in names else VOID - 1)
    pixels = _tinted(image, colours[classes], ~is_clear)
    pixels[_edges(_mask_ids(outlined, image.size))] = 255
    return Image.fromarray(pixels)


def objects(
    image: Image.Image, rles: Sequence[masks.Rle], captions: Sequence[str] = (), colours: np.ndarray | None = None
) -> Image.Image:
    """Draw each mask with its caption, in `colours` [N, 3] or else in a colour of its own."""
    mask_ids = _mask_ids(rles, image.size)
    colours = palette(len(rles) + 1)[1:] if colours is None else colours
    pixels = _tinted(image, np.pad(colours, ((1, 0), (0, 0)))[mask_ids], mask_ids > 0)
    pixels[_edges(mask_ids)] = 255
    picture = Image.fromarray(pixels)
    for rle, caption in zip(rles, captions, strict=False):
        x, y, _, _ = np.array(masks.box_xywh(rle)) * image.width / rle["size"][1]
        write_on(picture, caption, x, y)
    return picture


def boxes(
    image: Image.Image,
    xyxy: np.ndarray,
    colours: np.ndarray,
    captions: Sequence[str] = (),
    corners: np.ndarray | None = None,
) -> Image.Image:
    """Draw boxes [N, 4] that are given in the image's pixels, in `colours` [N, 3]. The first lies on top.

    One that has `corners` [N, 4, 2] other than NaN is drawn by those, with its caption at the highest.
    """
    pixels, thickness = np.array(image), _thickness(image)
    is_rotated = np.zeros(len(xyxy), bool) if corners is None else np.isfinite(corners).all((1, 2))
    anchors = xyxy[:, :2].copy()
    for at in np.flatnonzero(is_rotated)[::-1]:
        assert corners is not None
        cv2.polylines(pixels, [_fixed(corners[at])], True, colours[at].tolist(), thickness, cv2.LINE_AA, _FRACTION_BITS)
        anchors[at] = corners[at, corners[at, :, 1].argmin()]
    draw = ImageDraw.Draw(picture := Image.fromarray(pixels))
    for at in np.flatnonzero(~is_rotated)[::-1]:
        draw.rectangle(xyxy[at].tolist(), outline=tuple(colours[at].tolist()), width=thickness)
    for (x, y), caption in reversed(list(zip(anchors, captions, strict=False))):
        write_on(picture, caption, x, y)
    return picture


def keypoints(image: Image.Image, objects: Objects, skeletons: Mapping[int, Skeleton]) -> Image.Image:
    """Draw the keypoints of objects in the image's pixels, each in its own colour. A hidden one is a ring."""
    pixels, thickness = np.array(image), _thickness(image)
    for each in objects:
        if each.keypoints is None:
            continue
        places, visibility = _fixed(np.nan_to_num(each.keypoints[:, :2])).tolist(), each.keypoints[:, 2]
        for one, other in skeletons[each.class_id].edges if each.class_id in skeletons else ():
            if visibility[one] > 0 and visibility[other] > 0:
                cv2.line(pixels, places[one], places[other], _WHITE, (thickness + 1) // 2, cv2.LINE_AA, _FRACTION_BITS)
        radius = (thickness + 1) << _FRACTION_BITS
        for at, colour in enumerate(keypoint_colours(len(places)).tolist()):
            if visibility[at] > 0:
                width = cv2.FILLED if visibility[at] == VISIBLE else 1
                cv2.circle(pixels, places[at], radius, colour, width, cv2.LINE_AA, _FRACTION_BITS)
    return Image.fromarray(pixels)


def keypoint_colours(count: int) -> np.ndarray:
    """[count, 3] by a keypoint's place in its skeleton. The first colour of the palette is left to the box."""
    return palette(count + 1)[1:]


def keypoint_legend(skeletons: Iterable[Skeleton]) -> list[tuple[str, str]]:
    pairs = (zip(each.names, keypoint_colours(len(each.names)), strict=True) for each in skeletons)
    return list(dict.fromkeys((name, f"#{bytes(colour).hex()}") for own in pairs for name, colour in own))


def _thickness(image: Image.Image) -> int:
    return 1 + (max(image.size) + 400) // 900


def _fixed(points: np.ndarray) -> np.ndarray:
    """Points [N, 2] as OpenCV draws them: from pixels' centres, and in fixed point."""
    return np.round((points.clip(-_FARTHEST, _FARTHEST) - 0.5) * (1 << _FRACTION_BITS)).astype(np.int32)


def write_on(picture: Image.Image, caption: str, x: float, y: float, colour: tuple[int, ...] = _WHITE) -> None:
    """Write with a black rim, from the top left corner `x`, `y` or as near it as fits."""
    size = max(13, max(picture.size) // 80)  # a Chinese character takes about 13 pixels to be read
    letters = ImageOps.expand(render_text(caption, size), 1)
    corner = max(0, min(int(x), picture.width - letters.width)), max(0, min(int(y), picture.height - letters.height))
    picture.paste("black", corner, letters.filter(ImageFilter.MaxFilter(3)))
    picture.paste(colour, corner, letters)


def polygons(image: Image.Image, rings: Sequence[np.ndarray], colours: Sequence[str] = ()) -> Image.Image:
    """Draw polygons that are given in the image's pixels, with a dot on each vertex."""
    pixels = np.array(image)
    thickness = 1 + max(image.size) // 1200
    radius = (2 * thickness) << _FRACTION_BITS
    rgb = [ImageColor.getrgb(each) for each in colours] or palette(len(rings)).tolist()
    for ring, colour in zip(rings, rgb, strict=True):
        points = _fixed(ring)
        cv2.polylines(pixels, [points], True, colour, thickness, cv2.LINE_AA, _FRACTION_BITS)
        for point in points.tolist():
            cv2.circle(pixels, point, radius, colour, cv2.FILLED, cv2.LINE_AA, _FRACTION_BITS)
    return Image.fromarray(pixels)


def with_roots(image: Image.Image, roots: Sequence[tuple[float, float, int]]) -> Image.Image:
    """Draw a dot at each (x, y, stride), larger for a coarser level."""
    draw = ImageDraw.Draw(image)
    for x, y, stride in roots:
        draw.circle((x, y), 1.5 + stride / 6, fill="white", outline="black")
    return image


def _tinted(image: Image.Image, colours: np.ndarray, where: np.ndarray) -> np.ndarray:
    pixels = np.asarray(image)
    return np.where(where[..., None], pixels // 2 + colours // 2, pixels)


def _mask_ids(rles: Sequence[masks.Rle], size: masks.Size) -> np.ndarray:
    """Number each pixel by the mask that shows there, from 1. Small masks lie on top."""
    if not rles:
        return np.zeros(size[::-1], np.int32)
    order = sorted(range(len(rles)), key=lambda at: -masks.area(rles[at]))
    height, width = rles[0]["size"]
    if width * height > _MOST_PAINTED:
        return _painted_small([rles[at] for at in order], [at + 1 for at in order], size)
    return _shrunk(masks.paint([rles[at] for at in order], [at + 1 for at in order], (width, height)), size)


def _painted_small(rles: Sequence[masks.Rle], numbers: Sequence[int], size: masks.Size) -> np.ndarray:
    """Paint masks straight into a picture of a smaller `size`."""
    ids = np.zeros(size[::-1], np.int32)
    for rle, number in zip(rles, numbers, strict=True):
        height, width = rle["size"]
        columns, rows = np.divmod(masks.pixels(rle).astype(np.int64), height)
        ids[rows * size[1] // height, columns * size[0] // width] = number
    return ids


def _shrunk(labels: np.ndarray, size: masks.Size) -> np.ndarray:
    return cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)


def _edges(mask_ids: np.ndarray) -> np.ndarray:
    return (np.diff(mask_ids, axis=0, append=mask_ids[-1:]) != 0) | (
        np.diff(mask_ids, axis=1, append=mask_ids[:, -1:]) != 0
    )


def cloud(points: np.ndarray, normals: np.ndarray, colours: np.ndarray, axes: np.ndarray, side: int) -> Image.Image:
    """Draw points that lie about one unit apart as shaded discs, seen along the last of the `axes` [3, 3]."""
    seen = points @ axes
    low, high = np.percentile(seen[:, :2], (0.2, 99.8), axis=0)
    scale = 0.94 * side / max((high - low).max(), 1e-9)
    places = np.clip((seen[:, :2] - (low + high) / 2) * scale + side / 2, -side, 2 * side)
    shaded = colours * (0.45 + 0.55 * np.abs(normals @ (axes @ np.array([0.35, 0.45, 0.82]))))[:, None]
    pixels = np.full((side, side, 3), 255, np.uint8)
    radius = round(16 * min(max(0.62 * scale, 0.8), side / 60))
    for at in np.argsort(seen[:, 2]):
        cv2.circle(pixels, (places[at] * 16).astype(int).tolist(), radius, shaded[at].tolist(), cv2.FILLED, shift=4)
    return Image.fromarray(pixels)
