"""Labels and predictions drawn over images."""

from PIL import Image, ImageDraw, ImageFont, ImageOps


def captioned(image: Image.Image, text: str) -> Image.Image:
    """The image, enlarged if it is tiny, under a band with `text`."""
    if max(image.size) < 256:
        image = ImageOps.contain(image, (256, 256))
    framed = ImageOps.expand(image, (0, 24, 0, 0), fill="black")
    ImageDraw.Draw(framed).text((6, 3), text, fill="white", font=ImageFont.load_default(15))
    return framed
