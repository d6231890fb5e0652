"""A picture as people save it gives the pixels that they see, or an error that names the cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.llm.towers import encoded, picture
from trueno.core.errors import InvalidTypeError, InvalidValueError, MissingFileError
from trueno.llm.vision import pictures
from trueno.llm.vision.pictures import Picture

IMAGE = picture(30, 44)
PIXELS = np.asarray(IMAGE)
PNG = encoded(IMAGE)


def seen(source):
    read = Picture(source)
    pixels = np.asarray(read.pixels())
    assert (*read.measure(), 3) == pixels.shape
    return pixels


def test_every_form_gives_the_same_pixels(tmp_path):
    path, text = tmp_path / "é cat.jpg", base64.b64encode(PNG).decode()
    path.write_bytes(PNG)
    urls = [text, text.rstrip("="), base64.encodebytes(PNG).decode(), text.replace("+", "%2B")]
    urls.append(base64.urlsafe_b64encode(PNG).decode())
    forms = [path, str(path), PNG, bytearray(PNG), IMAGE, encoded(IMAGE, "WEBP", lossless=True)]
    forms += [PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.transpose(2, 0, 1)]
    for form in (*forms, *(f"data:image/png;base64,{url}" for url in urls)):
        np.testing.assert_array_equal(seen(form), PIXELS)


def test_grey_palette_and_cmyk_become_rgb():
    grey = PIXELS[..., 0]
    deep = encoded(Image.fromarray(grey.astype(np.uint16) * 257))
    for form in (grey, grey[..., None], encoded(Image.fromarray(grey)), deep):
        np.testing.assert_array_equal(seen(form), np.dstack([grey] * 3))
    palette = IMAGE.quantize(16)
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    for kind in ("PNG", "GIF"):
        np.testing.assert_array_equal(seen(encoded(palette, kind)), colours)
    cmyk = encoded(IMAGE.convert("CMYK"), "JPEG", quality=100)
    np.testing.assert_allclose(seen(cmyk), PIXELS, atol=6)


def test_white_lies_behind_what_is_transparent():
    alpha = PIXELS[..., :1]
    expected = PIXELS * (alpha / 255) + 255 - alpha
    both = np.dstack([PIXELS, alpha])
    for form in (both, encoded(Image.fromarray(both))):
        np.testing.assert_allclose(seen(form), expected, atol=1)
    palette = IMAGE.quantize(4)
    assert (seen(encoded(palette, transparency=2))[np.asarray(palette) == 2] == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_as_its_exif_says(kind):
    stored = seen(encoded(IMAGE, kind))
    upright = {3: np.rot90(stored, 2), 5: stored.swapaxes(0, 1), 6: np.rot90(stored, -1)}
    for orientation, expected in upright.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        np.testing.assert_array_equal(seen(encoded(IMAGE, kind, exif=exif)), expected)


def test_later_changes_to_an_array_or_an_image_do_not_reach_it():
    array, image = PIXELS.copy(), IMAGE.copy()
    read = [Picture(array), Picture(image)]
    array[0, 0] += 1
    image.putpixel((0, 0), (1, 2, 3))
    assert all((np.asarray(each.pixels()) == PIXELS).all() for each in read)
    assert read[0].digest == read[1].digest != Picture(array).digest
    assert Picture(PIXELS.reshape(44, 30, 3)).digest != read[0].digest


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a PNG"),
        (b"%PDF-1.4", "not a PNG"),
        (encoded(IMAGE, "TIFF"), "not a PNG"),
        (PNG[:-200], "cut short or damaged"),
        (PNG[:99] + bytes(40) + PNG[139:], "cut short or damaged"),
        (encoded(picture(300, 300), "JPEG")[:-2000], "cut short or damaged"),
        (encoded(IMAGE, "WEBP")[:-50], "cut short or damaged"),
        (claiming(32_000, 32_000), "limit of 67,108,864 pixels"),
        (claiming(9000, 9000), "9,000 by 9,000 pixels"),
        (np.zeros((1, 201), np.uint8), "at most 200 times"),
        (np.zeros((0, 5, 3), np.uint8), "an array must be"),
        (np.zeros((5, 5, 5), np.uint8), "an array must be"),
        (PIXELS.astype(np.float32), "values from 0 to 1"),
        (np.full((4, 4), np.nan), "values from 0 to 1"),
        (IMAGE.convert("F"), "no fixed white"),
        ("http://127.0.0.1:9/cat.png", "is not fetched"),
        ("data:image/png;base64,A", "not valid base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused_by_its_cause(source, cause):
    with pytest.raises(InvalidValueError, match=cause):
        Picture(source).measure()


def test_other_slips_are_named(tmp_path, monkeypatch):
    with pytest.raises(MissingFileError, match=r"cat\.png"):
        Picture(tmp_path / "cat.png")
    with pytest.raises(InvalidTypeError, match="a picture is a path, bytes"):
        Picture({"url": "x"})
    monkeypatch.setattr(pictures, "MOST_BYTES", 99)
    with pytest.raises(InvalidValueError, match="the limit is 99"):
        Picture(PNG)
