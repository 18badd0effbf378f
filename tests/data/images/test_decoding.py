from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from secure_dbfed.data.images.decoding import MOST_PIXELS, UnreadableImageError, decode
from secure_dbfed.errors import InputError

COLOURS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (60, 60, 60)]], np.uint8)
UPRIGHT = COLOURS.repeat(16, 0).repeat(24, 1)


def encoded(image, kind, **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(content, size=16):
    return decode(BytesIO(content), size, "scan.png")


def corners(pixels):
    return pixels[:, 3::9, 3::9].transpose(1, 2, 0).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *(("RGB", kind) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "PNG"),
    ],
)
def test_colours_survive_every_mode_and_format(mode, kind):
    image = Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE)
    pixels = decoded(encoded(image, kind, quality=95) if kind == "JPEG" else encoded(image, kind))
    assert (pixels.shape, pixels.dtype) == ((3, 16, 16), np.uint8)
    assert np.abs(corners(pixels) - COLOURS).max() <= 8


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (np.uint8(100), "PNG"),
        (np.uint8(100), "JPEG"),
        (np.uint16(100 * 257), "PNG"),
        (np.uint16(100 * 257), "TIFF"),
        (np.int32(100 * 257), "PPM"),
        (np.float32(100 / 255), "TIFF"),
    ],
)
def test_grey_keeps_its_shade_at_any_depth(value, kind):
    assert (decoded(encoded(Image.fromarray(np.full((9, 9), value)), kind)) == 100).all()


@pytest.mark.parametrize("value", [np.float32(900), np.float32("nan"), np.int32(-1000)])
def test_grey_without_a_known_scale_is_not_guessed_at(value):
    with pytest.raises(UnreadableImageError, match="outside 0 to"):
        decoded(encoded(Image.fromarray(np.full((9, 9), value)), "TIFF"))


def test_transparency_shows_white():
    for image, options, shade in (
        (Image.new("RGBA", (4, 4), (9, 99, 9, 0)), {}, 255),
        (Image.new("LA", (4, 4), (0, 128)), {}, 127),
        (Image.new("P", (4, 4), 0), {"transparency": 0}, 255),
    ):
        assert (decoded(encoded(image, "PNG", **options)) == shade).all()


# How a camera stores the upright scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_rotated_images_come_upright(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encoded(Image.fromarray(STORED[orientation]), kind, exif=exif)
    assert np.abs(corners(decoded(content)) - COLOURS).max() <= 16


def test_a_faulty_tag_beside_the_orientation_does_not_lose_the_image():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "Maker"
    # The maker's name, a text, is relabelled as the resolution's unit, a number.
    faulty = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x28\x00\x02")
    assert faulty != exif.tobytes()
    content = encoded(Image.fromarray(STORED[6]), "JPEG", exif=faulty)
    assert np.abs(corners(decoded(content)) - COLOURS).max() <= 16


def test_a_large_jpeg_and_its_lossless_copy_are_identical():
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    jpeg = encoded(Image.fromarray(noise), "JPEG")
    assert (decoded(jpeg) == decoded(encoded(Image.open(BytesIO(jpeg)), "PNG"))).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(side):
    with pytest.raises(InputError, match=f"scan.png has more than the limit of {MOST_PIXELS:,}"):
        decoded(f"P5 {side} {side} 255\n".encode())


def test_postscript_is_not_handed_to_another_program():
    with pytest.raises(UnreadableImageError, match="known format"):
        decoded(encoded(Image.fromarray(UPRIGHT), "EPS"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "GIF"])
@given(share=st.floats(0, 0.8))
def test_a_cut_file_is_never_half_an_image(kind, share):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    content = encoded(Image.fromarray(noise), kind)
    with pytest.raises(UnreadableImageError):
        decoded(content[: int(share * len(content))])
