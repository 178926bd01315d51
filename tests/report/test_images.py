"""Tests of decoding a user's images and removing their metadata."""

import base64
import io

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from polelab.report.assets import embed_image


def read_embedded_bytes(path):
    (source,) = embed_image(path, "").sources
    return base64.b64decode(source.partition(",")[2])


@pytest.mark.parametrize(
    "name, image_format",
    [("a.jpg", "JPEG"), ("a.png", "PNG"), ("a.webp", "WEBP"), ("a.HEIC", "HEIF"), ("renamed.jpg", "HEIF")],
)
def test_photo_is_upright_and_has_no_metadata(tmp_path, name, image_format):
    pillow_heif.register_heif_opener()
    photo = Image.new("RGB", (128, 64), "white")
    photo.paste("black", (0, 0, 64, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the left edge is the top
    exif[ExifTags.Base.Artist] = "Li Ming"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (31.0, 1.0, 30.0)}
    photo.save(tmp_path / name, image_format, exif=exif.tobytes(), comment="Li Ming")
    content = read_embedded_bytes(tmp_path / name)
    image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]).convert("L")
    assert image.size == (64, 128)
    assert image.getpixel((32, 20)) < 20
    assert image.getpixel((32, 108)) > 235
    assert not image.getexif()
    assert b"Li Ming" not in content


def test_png_keeps_its_pixels_and_loses_its_text(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(9, 9, 4), dtype=np.uint8)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Author", "Li Ming")
    Image.fromarray(pixels).save(tmp_path / "a.png", pnginfo=metadata)
    content = read_embedded_bytes(tmp_path / "a.png")
    assert np.array_equal(Image.open(io.BytesIO(content)), pixels)
    assert b"Li Ming" not in content


def test_16_bit_scan_keeps_its_gray_level(tmp_path):
    Image.fromarray(np.full((4, 4), 128 * 256, np.uint16)).save(tmp_path / "a.png")
    assert Image.open(io.BytesIO(read_embedded_bytes(tmp_path / "a.png"))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_animation_keeps_its_frames_and_their_durations(tmp_path, name):
    first_frame, *frames = (Image.new("RGB", (9, 9), color) for color in ("red", "green", "blue"))
    first_frame.save(tmp_path / name, save_all=True, append_images=frames, duration=70, comment="Li Ming")
    content = read_embedded_bytes(tmp_path / name)
    animation = Image.open(io.BytesIO(content))
    animation.load()
    assert animation.n_frames == 3
    assert animation.info["duration"] == 70
    assert b"Li Ming" not in content


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.heic", "a.svg"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_damaged_image_has_reason_and_no_source(tmp_path, name, kept_fraction):
    pillow_heif.register_heif_opener()
    path = tmp_path / name
    if name == "a.svg":
        path.write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    else:
        Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    image = embed_image(path, "")
    assert image.sources == []
    assert "Save it again" in image.error
    assert image.error in image.caption
