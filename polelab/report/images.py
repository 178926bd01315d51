"""Decode a user's image, and encode it again upright, without metadata, in a format that every browser shows."""

import io
from typing import NamedTuple
from xml.etree import ElementTree

from PIL import Image, ImageOps, UnidentifiedImageError

from polelab.bootstrap.cures import need
from polelab.errors import LabError
from polelab.redaction import redact_paths

MAX_PHOTO_WIDTH_PX = 2_400  # over 300 dpi on an A4 page
JPEG_QUALITY = 88
_LOSSLESS_FORMATS = ("PNG", "GIF", "BMP")
_ANIMATED_FORMATS = ("PNG", "GIF", "WEBP")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")  # at offset 8 of the file
_MATPLOTLIB_METADATA = frozenset({"Software", "dpi"})


class EncodedImage(NamedTuple):
    media_type: str
    content: bytes


def sanitize_svg(content: bytes) -> EncodedImage:
    """Return the SVG file `content` with its paths redacted. Raise LabError if it is not valid XML."""
    try:
        ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        raise LabError(f"it is not a valid SVG file ({error}). Save it again", code="invalid_image") from None
    text = redact_paths(content.decode("utf-8", "surrogateescape"))
    return EncodedImage("image/svg+xml", text.encode("utf-8", "surrogateescape"))


def reencode_image(content: bytes) -> EncodedImage:
    """Return the raster image `content` without its metadata. The format comes from the content, not a suffix.

    Raises:
        LabError: `content` cannot be decoded, or is HEIC while pillow-heif is missing.
    """
    formats = [*_LOSSLESS_FORMATS, "JPEG", "WEBP", "AVIF"]
    if content[8:12] in _HEIF_BRANDS:
        need("pillow_heif", "A HEIC photo").register_heif_opener()
        formats.append("HEIF")
    try:
        with Image.open(io.BytesIO(content), formats=formats) as image:
            image.load()
            if image.format == "PNG" and image.info.keys() == _MATPLOTLIB_METADATA:
                return EncodedImage("image/png", content)  # a plot, which has no personal data
            if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
                return _encode_animation(image)
            return _encode_still_image(image)
    except UnidentifiedImageError:
        reason = "it is not an image of a known format" if content else "the file is empty"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        reason = f"the image cannot be decoded ({str(error).strip()})"
    raise LabError(f"{reason}. Save it again, as PNG or JPEG", code="invalid_image")


def _encode_animation(image: Image.Image) -> EncodedImage:
    buffer = io.BytesIO()
    image.save(buffer, image.format, save_all=True, comment=b"", exif=b"", xmp=b"", icc_profile=b"")
    return EncodedImage(f"image/{str(image.format).lower()}", buffer.getvalue())


def _encode_still_image(image: Image.Image) -> EncodedImage:
    is_lossless = image.format in _LOSSLESS_FORMATS or image.has_transparency_data
    upright = ImageOps.exif_transpose(image)
    if upright.mode == "I;16":
        upright = upright.point(lambda value: value / 256)  # convert() would clip the values to 255
    upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    upright.info.clear()
    buffer = io.BytesIO()
    if is_lossless:
        upright.save(buffer, "PNG")
        return EncodedImage("image/png", buffer.getvalue())
    upright.thumbnail((MAX_PHOTO_WIDTH_PX, upright.height))
    upright.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return EncodedImage("image/jpeg", buffer.getvalue())
