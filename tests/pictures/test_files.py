"""Pictures as people have them, and the size at which a model sees them."""

import io
import json
import struct
import zlib

import judge
import numpy as np
import pytest
from PIL import Image
from seeing import FAMILIES, PROCESSORS, image, picture

from mlx_expert_pager.errors import UsageError
from mlx_expert_pager.model.vision.tower import FAMILIES as CLASSES
from mlx_expert_pager.pictures import Picture

UPRIGHT = image(1, (64, 48))


def saved(source, format, **more):
    Picture.open(Image.new("L", (1, 1)))  # Teaches Pillow HEIC.
    source.save(file := io.BytesIO(), format, **more)
    return file.getvalue()


def off(data, wanted):
    """In levels of 255, on average."""
    opened = Picture.open(data)
    assert (opened.width, opened.height) == wanted.size and not opened.damage()
    return np.abs(np.asarray(opened.decode(), float) - np.asarray(wanted.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "HEIF", "TIFF"])
def test_each_format_is_turned_upright(format):
    (exif := Image.Exif())[0x0112] = 6
    sideways = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
    assert off(saved(UPRIGHT, format, quality=98) if format != "TIFF" else UPRIGHT, UPRIGHT) < 8
    more = {} if format == "TIFF" else {"quality": 98}
    assert off(saved(sideways, format, exif=exif.tobytes(), **more), UPRIGHT) < 8


def test_grey_cmyk_and_sixteen_bits():
    grey = UPRIGHT.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert off(saved(grey, "PNG"), grey) == off(saved(deep, "PNG"), grey) == 0
    assert off(saved(UPRIGHT.convert("CMYK"), "JPEG", quality=98), UPRIGHT) < 8


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("RGBA", "HEIF")],
)
def test_what_is_transparent_is_white(mode, format):
    clear, wanted = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    for each in (clear, wanted):
        each.paste("black", (0, 0, 32, 64))
    assert off(saved(clear.convert(mode), format), wanted) < 2


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "HEIF"])
def test_a_file_that_is_cut_short_is_damaged(format):
    data = saved(image(2), format)
    try:
        problem = Picture.open(data[: len(data) * 2 // 3]).damage()
    except UsageError as error:
        problem = str(error)
    assert "damaged" in problem


@pytest.mark.parametrize("side", [9000, 60000])
def test_an_enormous_one_is_refused_by_its_header(side):
    data = bytearray(saved(UPRIGHT, "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UsageError, match="65 million pixels"):
        Picture.open(data)


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_are_those_of_the_publishers_processor(family, sighted, tmp_path):
    sizes = [(1, 1), (48, 16), (255, 257), (1920, 1080), (1000, 9), (17, 3000), (1040, 784)]
    files = [picture(tmp_path, 1, size) for size in sizes]
    config = json.loads((sighted(family) / "config.json").read_text())
    ours = CLASSES[family](config, PROCESSORS[family])
    wanted = judge.ask("picture_tokens", folder=sighted(family), files=files)
    assert [ours.grid(*size).tokens for size in sizes] == wanted
    for size in [(8000, 6000), (3024, 1964), (60000, 1), (1, 60000), (60000, 100), (700, 1)]:
        grid = ours.grid(*size)
        assert 0 < grid.tokens <= ours.most_tokens <= 2048
        assert family == "gemma4" or max(grid) <= 200 * min(grid)
