"""Small images as users have them, each as the bytes of its file."""

import base64
import io

from PIL import Image

ORIENTATION = 0x0112


def picture(size=(168, 112)):
    """A pattern that looks different whichever way it is turned."""
    downwards = Image.linear_gradient("L")
    return Image.merge("RGB", (downwards, downwards.rotate(90), Image.radial_gradient("L"))).resize(size)


def saved(image, file_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, file_format, **options)
    return content.getvalue()


def plain(colour, size=(40, 30)):
    return saved(Image.new("RGB", size, colour))


def turned_photo():
    """A JPEG from a phone that was held upright: its pixels lie on their side, and a tag says so."""
    tags = Image.Exif()
    tags[ORIENTATION] = 6
    return saved(picture(), "JPEG", exif=tags)


def with_transparency():
    image = picture()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return saved(image)


def address(content, mime_type="image/png"):
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
