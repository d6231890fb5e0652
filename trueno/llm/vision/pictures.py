"""Reads a picture, in any form that a message may give it, as the pixels that a person sees."""

import base64
import binascii
import hashlib
import io
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError, TruenoError
from trueno.core.optional import require
from trueno.llm.files.reading import map_file
from trueno.quant.host import as_numbers

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 64 * 2**20
MOST_PIXELS = 2**26
#: How many times as long as it is wide a picture may be.
MOST_ELONGATED = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_CHANNEL_COUNTS = (1, 3, 4)


class Size(NamedTuple):
    height: int
    width: int


class Picture:
    """A file's bytes, which are decoded only when they are needed, or a copy of given pixels."""

    def __init__(self, source: object) -> None:
        pillow = require("PIL.Image", "a picture")
        self._content: bytes | Image
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            self._content = marked = file_content(source)
        else:
            with _decoding():
                image = source if isinstance(source, pillow.Image) else _from_array(source)
                _check_size(image)
                self._content = _as_seen(image)
            marked = repr(self._content.size).encode() + self._content.tobytes()
        #: Equal for equal pictures that are given in the same form.
        self.digest = hashlib.sha256(marked).digest()

    def measure(self) -> Size:
        """Its size when it is upright. This reads all of a file, and so finds any damage."""
        if not isinstance(self._content, bytes):
            return Size(self._content.height, self._content.width)
        with _decoding():
            image = _opened(self._content)
            size = Size(image.height, image.width)
            image.draft(None, (1, 1))  # A JPEG decodes much faster at an eighth of its size.
            image.load()
            orientation = image.getexif().get(require("PIL.ExifTags", "a picture").Base.Orientation)
        return Size(size.width, size.height) if orientation in (5, 6, 7, 8) else size

    def pixels(self) -> "Image":
        if not isinstance(self._content, bytes):
            return self._content
        with _decoding():
            return _as_seen(_opened(self._content))


def file_content(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> bytes:
    if isinstance(source, str) and source.lstrip().lower().startswith(("data:", "http:", "https:")):
        source = from_data_url(source)
    elif isinstance(source, str | os.PathLike):
        source = memoryview(map_file(Path(os.path.expanduser(source))))
    if len(source) > MOST_BYTES:
        raise InvalidValueError(f"it has {len(source):,} bytes, and the limit is {MOST_BYTES:,}")
    return bytes(source)


def from_data_url(url: str) -> bytes:
    header, _, content = url.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InvalidValueError(
            f"the URL {reprlib.repr(url)} is not fetched; "
            "send the picture itself, as data:image/png;base64,..."
        )
    try:
        # Encoders differ in their line breaks, their last two digits and their padding.
        return base64.urlsafe_b64decode(unquote(content) + "==")
    except (binascii.Error, ValueError):
        raise InvalidValueError("its data URL is not valid base64") from None


@contextmanager
def _decoding() -> Iterator[None]:
    pillow = require("PIL.Image", "a picture")
    try:
        yield
    except TruenoError:
        raise
    except pillow.UnidentifiedImageError:
        raise InvalidValueError("it is not a PNG, JPEG, WebP or GIF file") from None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise InvalidValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InvalidValueError(f"the file is cut short or damaged: {error}") from None


def _opened(content: bytes) -> "Image":
    """Only its header has been read."""
    image: Image = require("PIL.Image", "a picture").open(io.BytesIO(content), formats=_FORMATS)
    _check_size(image)
    return image


def _check_size(image: "Image") -> None:
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise InvalidValueError(
            f"it has {width:,} by {height:,} pixels, more than the limit of {MOST_PIXELS:,} pixels"
        )
    if not 0 < max(image.size) <= MOST_ELONGATED * min(image.size):
        raise InvalidValueError(
            f"it has {width:,} by {height:,} pixels, "
            f"and one side may be at most {MOST_ELONGATED} times the other"
        )


def _as_seen(image: "Image") -> "Image":
    """A copy that is upright and RGB, with white behind whatever is transparent."""
    pillow = require("PIL.Image", "a picture")
    image = require("PIL.ImageOps", "a picture").exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255, and not scale them.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InvalidValueError(f"the mode {image.mode!r} has no fixed white; convert it to 'L'")
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    seen: Image = image.convert("RGB")
    return seen


def _from_array(source: object) -> "Image":
    try:
        array = as_numbers(source)
    except InvalidTypeError:
        raise InvalidTypeError(
            f"a picture is a path, bytes, a Pillow image or an array, not {reprlib.repr(source)}"
        ) from None
    if array.ndim == 3 and array.shape[-1] not in _CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, -1)  # PyTorch has the channels first.
    if not array.size or not (array.ndim == 2 or array.shape[2:] in [(1,), (3,), (4,)]):
        raise InvalidValueError(
            "an array must be (height, width), or have 1, 3 or 4 channels first or last"
        )
    white = 1 if array.dtype.kind in "bf" else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise InvalidValueError(f"an array of {array.dtype} must have values from 0 to {white}")
    levels = np.rint(array * 255.0) if white == 1 else array
    grey_or_colour = levels[..., 0] if levels.shape[2:] == (1,) else levels
    image: Image = require("PIL.Image", "a picture").fromarray(grey_or_colour.astype(np.uint8))
    return image
