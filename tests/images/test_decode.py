"""Files as phones and browsers save them, and files that are no use."""

import random
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from manylora.errors import RequestError
from manylora.images.decode import FORMATS, ImageDecoder
from tests.support.pictures import file_of, picture

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def seen(source):
    decoder = ImageDecoder(2**26)
    opened = decoder.open(source)
    image = decoder.decode(opened)
    assert (image.mode, image.size) == ("RGB", opened.size)
    return np.asarray(image).astype(int)


def flag(mode="RGB", right=BLUE):
    image = Image.new("RGBA", (32, 16), RED)
    image.paste(right, (16, 0, 32, 16))
    return image.convert(mode)


def halves(source):
    pixels = seen(source)
    return np.array([pixels[8, 4], pixels[8, 28]])


def png_of_size(width, height):
    """A small file whose header claims this size."""
    data = bytearray(file_of(picture()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_a_photo_is_turned_upright(format, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        path = tmp_path / "photo"
        path.write_bytes(file_of(picture(), format, exif=exif))
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        assert expected.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))
        np.testing.assert_array_equal(seen(path.read_bytes()), expected)
        with Image.open(path) as image:
            np.testing.assert_array_equal(seen(image), expected)


def test_damaged_metadata_does_not_stop_a_photo():
    assert seen(file_of(flag(), "JPEG", exif=b"Exif\0\0broken")).shape == (16, 32, 3)


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        *((flag(), format, {}) for format in FORMATS),
        (flag("CMYK"), "JPEG", {}),
        (flag(), "JPEG", {"progressive": True}),
        (flag().quantize(), "PNG", {}),
        *(
            (flag(), format, {"save_all": True, "append_images": [flag(right=WHITE)]})
            for format in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
)
def test_colours_survive_and_an_animation_gives_its_first_frame(image, format, options):
    assert abs(halves(file_of(image, format, **options)) - [RED, BLUE]).max() < 12


def test_what_is_transparent_is_white():
    clear = flag("RGBA", right=(0, 0, 0, 0))
    files = [
        *(file_of(clear, format, lossless=True) for format in ("PNG", "WEBP", "GIF")),
        file_of(clear.quantize()),
        file_of(flag(), transparency=BLUE),
    ]
    for source in [clear, *files]:
        np.testing.assert_array_equal(halves(source), [RED, WHITE])
    assert halves(file_of(clear.convert("LA")))[1].tolist() == list(WHITE)
    assert halves(flag("RGBA", right=(0, 0, 0, 128)))[1].tolist() == [127] * 3


def test_sixteen_bits_and_one_bit_keep_their_greys():
    levels = np.repeat([[0x2000, 0xC000]], 16, axis=1).repeat(16, axis=0).astype(np.uint16)
    grey = Image.fromarray(levels)
    assert halves(file_of(grey))[:, 0].tolist() == [0x20, 0xC0]
    assert halves(file_of(grey, transparency=0x2000))[:, 0].tolist() == [255, 0xC0]
    assert halves(file_of(Image.fromarray(levels > 0x8000)))[:, 0].tolist() == [0, 255]


def test_arrays_are_taken_with_their_channels_first_or_last():
    pixels = np.array(picture())
    for source in (pixels, torch.from_numpy(pixels).permute(2, 0, 1)):
        np.testing.assert_array_equal(seen(source), pixels)
    for source in (pixels / 255, np.zeros((9, 64), np.float32), 7, {"image_embeds": 1}):
        with pytest.raises(RequestError, match="holds no picture"):
            seen(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8200, 11_000, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    with pytest.raises(RequestError, match=r"too many pixels.*--max-image-pixels"):
        ImageDecoder(2**26).open(png_of_size(side, side))


def test_other_formats_and_endless_strips_are_refused():
    for format in ("TIFF", "EPS", "PDF", "ICO"):
        with pytest.raises(RequestError, match="not a JPEG"):
            seen(file_of(picture(), format))
    with pytest.raises(RequestError, match="a side must have"):
        seen(png_of_size(1, 100_000))


def test_a_jpeg_that_repeats_a_scan_is_refused_before_it_is_decoded():
    data = file_of(flag(), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="over 100 progressive scans"):
        ImageDecoder(2**26).open(data[:-2] + last_scan * 100 + data[-2:])


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_or_damaged_file_is_a_request_error(format):
    data = file_of(picture(64, 64), format)
    for length in (0, 10, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="damaged"):
            seen(data[:length])
    rng = random.Random(0)
    decoder = ImageDecoder(2**16)
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(200)] = rng.randrange(256)
        try:
            assert decoder.decode(decoder.open(bytes(damaged))).mode == "RGB"
        except RequestError as error:
            assert str(error).startswith("It")
