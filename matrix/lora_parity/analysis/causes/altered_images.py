"""Makes of an image what a loader with other habits would have made of it, for trials and for the `image` check."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from lora_parity_harness.requests import Media

if TYPE_CHECKING:
    from PIL.Image import Image

#: The EXIF tag by which a camera says how its picture must be turned. The values 2 to 8 turn or mirror it.
ORIENTATION = 0x0112

#: Returns another image, or None if the habit makes no difference to this one.
Alteration = Callable[[Media], "Media | None"]


def _opened(media: Media) -> Image:
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(media.base64)))


def _upright(media: Media) -> Image:
    from PIL import ImageOps

    return ImageOps.exif_transpose(_opened(media))


def _saved(image: Image) -> Media:
    """Returns the image as a PNG file with nothing but its pixels."""
    pixels = image.convert("RGB")
    pixels.info = {}
    content = io.BytesIO()
    pixels.save(content, "PNG", compress_level=1)
    return Media("image/png", base64.b64encode(content.getvalue()).decode())


def is_turned(media: Media) -> bool:
    """Returns whether the image has a tag that turns or mirrors it."""
    return _opened(media).getexif().get(ORIENTATION) in range(2, 9)


def unturned(media: Media) -> Media | None:
    """Returns the pixels as they are stored, whatever the tag says."""
    return _saved(_opened(media)) if is_turned(media) else None


def on_background(colour: str) -> Alteration:
    """Returns the alteration that lays a transparent image on a colour. The reference only drops its transparency."""

    def lay_on_colour(media: Media) -> Media | None:
        from PIL import Image

        image = _upright(media)
        if not image.has_transparency_data:
            return None
        return _saved(Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")))

    return lay_on_colour


def in_grey(media: Media) -> Media:
    return _saved(_upright(media).convert("L"))


def in_bgr(media: Media) -> Media:
    """Returns the image with red and blue changed over, as OpenCV reads it."""
    from PIL import Image

    red, green, blue = _upright(media).convert("RGB").split()
    return _saved(Image.merge("RGB", (blue, green, red)))


def unlike(media: Media) -> Media:
    """Returns a pattern of colours that has the image's size, and nothing else of it."""
    from PIL import Image

    downwards = Image.linear_gradient("L")
    pattern = Image.merge("RGB", (downwards, Image.radial_gradient("L"), downwards.rotate(90)))
    return _saved(pattern.resize(_upright(media).size))
