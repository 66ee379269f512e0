import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from cluster.images.decoding import ImageError, decode
from cluster.images.sources import read_data_url
from tests.cluster.images.files import noise, saved

RED, GREY, WHITE = (200, 30, 30), (128, 128, 128), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def palette():
    picture = flat("P", 1)
    picture.putpalette([0, 0, 0, *RED])
    return picture


FILES = {
    "progressive JPEG": (saved(flat("RGB", RED), "JPEG", progressive=True), RED),
    "CMYK JPEG": (saved(flat("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "grey JPEG": (saved(flat("L", 128), "JPEG"), GREY),
    "a phone's JPEG of two frames": (saved(flat("RGB", RED), "MPO", save_all=True, append_images=[flat("L", 0)]), RED),
    "broken EXIF": (saved(flat("RGB", RED), "JPEG", exif=b"Exif\0\0nonsense"), RED),
    "half transparent": (saved(flat("RGBA", (0, 0, 0, 127))), GREY),
    "transparent grey": (saved(flat("LA", (0, 0))), WHITE),
    "a transparent colour": (saved(flat("RGB", RED), transparency=RED), WHITE),
    "16 bits": (saved(flat("I;16", 128 * 257)), GREY),
    "transparent 16 bits": (saved(flat("I;16", 300), transparency=300), WHITE),
    "1 bit": (saved(flat("1", 1)), WHITE),
    "palette": (saved(palette()), RED),
    "transparent GIF": (saved(palette(), "GIF", transparency=1), WHITE),
    "moving GIF": (saved(palette(), "GIF", save_all=True, append_images=[flat("P", 0)]), RED),
    "WebP": (saved(flat("RGB", RED), "WEBP"), RED),
    "transparent WebP": (saved(flat("RGBA", (0, 0, 0, 0)), "WEBP", lossless=True), WHITE),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_has_the_colour_that_a_viewer_shows(kind):
    data, colour = FILES[kind]
    picture = decode(data)
    assert (picture.mode, picture.size) == ("RGB", (16, 16))
    assert np.abs(np.asarray(picture, int) - colour).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = np.asarray(decode(saved(noise(24, 16), format)))
    assert np.array_equal(decode(saved(noise(24, 16), format, exif=exif)), np.rot90(stored, -1))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 8192), (10_000, 10_000), (100_000, 100_000), (1, 40_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    data = saved(flat("L", 0))
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(ImageError, match="over the limit"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(flat("RGB", RED), "TIFF")], ids=len)
def test_other_formats_reach_no_decoder(data):
    with pytest.raises(ImageError, match="not a JPEG, PNG, WebP or GIF"):
        decode(data)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_a_picture_or_a_refusal():
    rng, refusals = random.Random(0), 0
    for data, _ in list(FILES.values()) * 30:
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert decode(bytes(damaged[: rng.choice([len(data), len(data) // 2])])).mode == "RGB"
        except ImageError:
            refusals += 1
    assert 200 < refusals < 450


def test_base64_is_read_as_programs_write_it():
    data = bytes(range(256))
    plain = base64.b64encode(data)
    spellings = [plain.rstrip(b"="), plain.replace(b"+", b"%2B"), base64.urlsafe_b64encode(data)]
    for text in [plain, *spellings, base64.encodebytes(data).replace(b"\n", b"\r\n")]:
        assert read_data_url(b"data:image/png;BASE64," + text) == data
