"""Pictures as people have them: checked, turned upright and scaled, without MLX."""

import base64
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shard_tools.errors import explain

from .errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

Given: TypeAlias = "Picture | str | os.PathLike[str] | bytes | Image"
MAX_BYTES = 50 * 10**6
MAX_PIXELS = 65 * 10**6  # A phone's camera has 48 or 50 million.
DECODING_BYTES = 16  # For each pixel: up to four copies, at Pillow's four bytes.
MAX_PICTURES = 64  # In one conversation.
FIRST_PICTURE_ID = 2**30  # The ids of pictures' tokens lie from here to twice as far.
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".heic", ".heif", ".gif", ".tif", ".tiff", ".bmp")
NEEDS_EXTRA = (
    'Pictures need the vision extra. In mep\'s folder, run `pip install ".[vision]"`, or '
    '`uv tool install --force ".[vision]"` if you installed it with uv.'
)
MARK = re.compile("\ufffc([0-9a-f]{64})\ufffc")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "HEIF")
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # The EXIF tag, and its values that swap sides.
_sound: set[str] = set()  # Digests of the pictures that have been decoded.


@dataclass(frozen=True)
class Picture:
    """A picture's file, of which only the header has been read. Its size is the upright one."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    width: int
    height: int
    name: str = field(compare=False)  # For messages.

    @classmethod
    def open(cls, given: Given) -> "Picture":
        """From a path, a file's bytes or a Pillow image. Raises UsageError for anything else."""
        if isinstance(given, Picture):
            return given
        name, data = "The picture", _bytes_of(given)
        if isinstance(given, (str, os.PathLike)):
            name = Path(given).name
        if len(data) > MAX_BYTES:
            raise UsageError(f"{name} is over {MAX_BYTES // 10**6} MB. Save a smaller copy.")
        with _opened(data, name) as image:
            width, height = image.size
            # Not `getexif`, for which Pillow decodes a whole PNG. It turns a TIFF by itself.
            exif = _pillow().Exif()
            exif.load(image.info.get("exif", b""))
            if exif.get(_ORIENTATION) in _ON_ITS_SIDE:
                width, height = height, width
        return cls(data, hashlib.sha256(data).hexdigest(), width, height, name)

    @classmethod
    def from_base64(cls, text: str) -> "Picture":
        """From a data URL or plain base64. It never fetches an address or reads a path."""
        if text.startswith("data:"):
            text = text.partition(",")[2]
        try:
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise UsageError(
                "A picture must be sent as base64 or a data URL. mep fetches no address, and "
                "reads no file that a request names."
            ) from None
        return cls.open(data)

    def to_base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def mark(self) -> str:
        """Stands for it in a message's text."""
        return f"\ufffc{self.digest}\ufffc"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def checking_bytes(self) -> int:
        """What `damage` takes for a moment."""
        return 0 if self.digest in _sound else DECODING_BYTES * self.pixels

    def damage(self) -> str | None:
        """What is wrong past its header, if anything. Only the first call decodes a sound one."""
        try:
            if self.digest not in _sound:
                self.decode()
                _sound.add(self.digest)
        except UsageError as error:
            return str(error)
        return None

    def scaled(self, width: int, height: int) -> "Image":
        return self.decode().resize((width, height), _pillow().Resampling.BICUBIC)

    def decode(self) -> "Image":
        """Upright and in RGB, with white behind what is transparent."""
        from PIL import ImageOps

        with _opened(self.data, self.name) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
                image = image.convert("I").point(lambda value: value / 257)
            if not image.has_transparency_data:
                return image.convert("RGB")
            image = image.convert("RGBA")
            white = _pillow().new("RGB", image.size, "white")
            white.paste(image, mask=image)
            return white


class Grid(NamedTuple):
    """How a picture is divided into tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Placed:
    """A picture among a prompt's tokens."""

    picture: Picture
    grid: Grid
    start: int
    whole: bool  # Its tokens attend to each other both ways, so one step must read them all.

    @property
    def end(self) -> int:
        return self.start + self.grid.tokens

    def is_cut_at(self, length: int) -> bool:
        """Whether a step that ends there would part tokens that must stay together."""
        return self.whole and self.start < length < self.end


def without_marks(text: str, instead: str = "[picture]") -> str:
    """A message's text as it may be shown."""
    return MARK.sub(instead, text)


def _bytes_of(given: Any) -> bytes:
    if isinstance(given, (bytes, bytearray, memoryview)):
        return bytes(given)
    if isinstance(given, (str, os.PathLike)):
        if re.match(r"https?://", str(given)):
            raise UsageError("mep fetches no address. Download the picture, and name its file.")
        try:
            with Path(given).expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"The picture can't be read: {explain(error)}") from error
    if not isinstance(given, _pillow().Image):
        raise UsageError(
            f"A picture must be a path, bytes or a Pillow image, not {type(given).__name__}."
        )
    _check_size(given, "The picture")
    png = io.BytesIO()
    storable = given.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
    image = given if storable else given.convert("RGB")
    image.save(png, "PNG", compress_level=1, exif=given.getexif())
    return png.getvalue()


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Image"]:
    pillow = _pillow()
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image, name)
        yield image
    except UsageError:
        raise
    except pillow.DecompressionBombError:
        raise _too_large(name) from None
    except pillow.UnidentifiedImageError:
        raise UsageError(
            f"{name} is damaged, or not in a format that mep reads. Save it as PNG, JPEG, WebP "
            "or HEIC."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UsageError(f"{name} is damaged ({error}). Save or download it again.") from error


def _check_size(image: "Image", name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} has over {MAX_PIXELS // 10**6} million pixels. Scale it down.")


@cache
def _pillow() -> Any:
    try:
        from PIL import Image
        from pillow_heif import register_heif_opener
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    register_heif_opener()
    return Image
