"""Reads one of a case's images, from a file or from the case file itself."""

import base64
import hashlib
import io
import os
import re
import unicodedata
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlparse

from lora_parity.core.errors import InputError
from lora_parity_harness.images.prompts import data_address
from lora_parity_harness.requests import Media

#: The limits for one image.
MOST_PIXELS = 50_000_000
MOST_BYTES = 30_000_000
#: A report shows an image with at most this many pixels on its longer side.
THUMBNAIL_SIDE = 96
#: These formats are read, under Pillow's names. Many cameras write MPO, which is JPEG with further pictures after it.
_MIME_TYPES = {
    "PNG": "image/png",
    "JPEG": "image/jpeg",
    "MPO": "image/jpeg",
    "WEBP": "image/webp",
    "GIF": "image/gif",
    "BMP": "image/bmp",
    "TIFF": "image/tiff",
}
_FORMAT_NAMES = "PNG, JPEG, WebP, GIF, BMP or TIFF"
_ON_THE_NETWORK = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
#: Some tables hold an image as base64 alone. A path has a dot in it, and is seldom this long.
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{80,}={0,2}")


@dataclass(frozen=True)
class ImageContent:
    """An image that Pillow has decoded. Engines are given its bytes as they are, since decoding is their job too."""

    media: Media
    digest: str
    width: int
    height: int


@dataclass(frozen=True)
class CaseImage:
    """An image that a case names. It is read only if the case is used, since a dataset may have very many."""

    #: Its file, or its bytes in base64.
    source: Path | str
    #: The place in the case file that names it.
    where: str

    @classmethod
    def named(cls, name: object, folder: Path, where: str) -> "CaseImage":
        """Returns the image for a path, a `data:` address, or an object that holds either. Raises ValueError."""
        if isinstance(name, dict):
            if name.get("bytes"):
                return cls(str(name["bytes"]), where)
            name = name.get("url") or name.get("path")
        if not isinstance(name, str) or not name.strip():
            raise ValueError("an image must be given as a path, or as a `data:` address.")
        text = name.strip()
        if _ON_THE_NETWORK.match(text):
            raise ValueError(
                "an image is an address on the network, and this tool fetches none. "
                "Download it, and give its path from the case file's folder."
            )
        if text.lower().startswith("data:"):
            header, _, content = text.partition(",")
            if not header.lower().endswith(";base64"):
                raise ValueError("an image's `data:` address must be in base64, like `data:image/png;base64,...`.")
            return cls(content, where)
        if _BARE_BASE64.fullmatch(text):
            return cls(text, where)
        return cls(_path_of(text, folder), where)

    @cached_property
    def content(self) -> ImageContent:
        """The image itself. Raises InputError if it can't be read, or is past a limit."""
        title = f"the image {self.source}" if isinstance(self.source, Path) else "an image"
        try:
            return _decoded(self._bytes())
        except ValueError as error:
            raise InputError(f"{self.where}: {title} {error}") from error

    @cached_property
    def thumbnail(self) -> str:
        """The `data:` address of a small copy, which has none of the file's tags."""
        from PIL import Image, ImageOps

        with Image.open(io.BytesIO(base64.b64decode(self.content.media.base64))) as image:
            small = ImageOps.exif_transpose(image).convert("RGB")
        small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        small.info = {}
        content = io.BytesIO()
        small.save(content, "JPEG", quality=70, optimize=True)
        return data_address(Media("image/jpeg", base64.b64encode(content.getvalue()).decode()))

    def _bytes(self) -> bytes:
        too_large = ValueError(f"has more than {MOST_BYTES // 10**6} MB, which is the limit. Make it smaller.")
        if isinstance(self.source, str):
            if len(self.source) * 3 // 4 > MOST_BYTES:
                raise too_large
            try:
                return base64.b64decode(self.source.rstrip().rstrip("=") + "==")
            except ValueError as error:
                raise ValueError("is not valid base64.") from error
        try:
            if not self.source.is_file():
                raise ValueError("is not there. A relative path starts from the case file's folder.")
            if self.source.stat().st_size > MOST_BYTES:
                raise too_large
            return self.source.read_bytes()
        except OSError as error:
            raise ValueError(f"can't be read: {error.strerror}.") from error


def _path_of(text: str, folder: Path) -> Path:
    """Returns the file that a path or a `file:` address names. One that was written on Windows has backslashes."""
    if text.lower().startswith("file:"):
        address = urlparse(text)
        text = unquote(address.netloc.removeprefix("localhost") + address.path)
    if "\0" in text:
        raise ValueError("an image's path holds a NUL character.")
    path = Path(text.replace("\\", "/"))
    path = path.expanduser() if path.parts[:1] == ("~",) else folder / path
    # macOS takes é as one character or as two in a name, so a dataset from there may have one in a row and one on disk.
    spellings = [path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))]
    return next(filter(os.path.exists, spellings), path)


def _decoded(content: bytes) -> ImageContent:
    """Returns the image that some bytes hold. Raises ValueError with what is wrong, which follows the image's name."""
    from PIL import Image, UnidentifiedImageError

    too_large = ValueError(f"has more than {MOST_PIXELS // 10**6} million pixels, which is the limit. Make it smaller.")
    formats = [name for name in _MIME_TYPES if name != "MPO"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(io.BytesIO(content), formats=formats) as image:
                is_too_large = image.width * image.height > MOST_PIXELS
                if not is_too_large:
                    image.load()
    except UnidentifiedImageError as error:
        raise ValueError(f"is not in a format that this tool reads. Save it as {_FORMAT_NAMES}.") from error
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Exception as error:  # Pillow has no one class for all that a damaged file makes it raise.
        raise ValueError(f"is damaged: {error}.") from error
    if is_too_large:
        raise too_large
    media = Media(_MIME_TYPES[str(image.format)], base64.b64encode(content).decode())
    return ImageContent(media, hashlib.sha256(content).hexdigest()[:24], image.width, image.height)
