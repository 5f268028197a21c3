"""A folder of images, or a single one. The folders above an image name its class, device and site."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageOps

from fedtier.common.errors import InputError
from fedtier.data.files import limits, search
from fedtier.data.files.arrays import as_column
from fedtier.data.files.tables.header import column_names
from fedtier.data.table import Reading, Table, key

SIDE = 64  # pixels, at most, unless a size is asked for
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS, for which Pillow would start a program
SHOWN = 10  # unreadable images that a message names

Shape = tuple[int, int, int]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path}: larger than the limit of {limits.PIXELS:,} pixels. Scale it down.")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > limits.PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error}). Replace or remove it.") from None


def _shape(path: Path) -> Shape:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if turned else image.size
        return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width


def _pixels(path: Path, shape: Shape) -> npt.NDArray[np.uint8]:
    channels, height, width = shape
    with _opened(path) as stored:
        stored.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes several times faster at part size
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, which belong in an .npz file")
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip and not scale
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _each(files: Sequence[Path], work: Callable[[int], None]) -> None:
    """Names the images that fail together, and not one for each attempt."""

    def problem(row: int) -> str:
        try:
            work(row)
        except InputError as error:
            return str(error)
        return ""

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:  # Pillow warns of odd metadata
        problems = list(filter(None, pool.map(problem, range(len(files)))))
    if len(problems) > SHOWN:
        problems[SHOWN:] = [f"{len(problems) - SHOWN} more images cannot be read."]
    if problems:
        raise InputError(*problems)


def _suggested(files: Sequence[Path]) -> Shape:
    shapes = [(0, 0, 0)] * len(files)
    _each(files, lambda row: shapes.__setitem__(row, _shape(files[row])))
    size = Counter(shape[1:] for shape in shapes).most_common(1)[0][0]
    height, width = (max(1, round(side * min(1, SIDE / max(size)))) for side in size)
    return max(shape[0] for shape in shapes), height, width


def _tensor(path: Path, files: Sequence[Path], asked: Shape | None) -> npt.NDArray[np.uint8]:
    shape = asked or _suggested(files)
    if shape[0] not in (1, 3):
        raise InputError(f"{path}: images have 1 or 3 channels, but the model takes {shape[0]}. Use an .npz file.")
    if len(files) * math.prod(shape) > limits.UNPACKED:
        raise InputError(f"{path}: the images come to more than the limit of {limits.UNPACKED:,} bytes. Use fewer.")
    tensor = np.empty((len(files), *shape), np.uint8)
    _each(files, lambda row: tensor.__setitem__(row, _pixels(files[row], shape)))
    if not asked and shape[0] == 3 and all((image == image[0]).all() for image in tensor):  # grey, saved as colour
        return tensor[:, :1].copy()
    return tensor


def listed(path: Path, reading: Reading, spell: bool = False) -> tuple[list[Path], Table]:
    """The images, and what their paths say."""
    root = path if path.is_dir() else path.parent
    files = list(filter(search.is_image, search.walk(path))) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: this folder has no images. Name a file, or a folder of images.")
    relative = [file.relative_to(root) for file in files]
    depth = Counter(len(file.parts) - 1 for file in relative).most_common(1)[0][0]
    if odd := next((file for file in relative if len(file.parts) - 1 != depth or depth > 3), None):
        raise InputError(
            f"{root / odd}: this image is {len(odd.parts) - 1} folders deep. Put all images at one depth, "
            "as class/image, device/class/image or site/device/class/image."
        )

    def place(row: int) -> str:
        return str(files[row])

    names = column_names(["file", *[reading.label or "label", "device", "site"][:depth]], str(path))
    cells = [[file.as_posix() for file in relative], *([f.parts[-2 - up] for f in relative] for up in range(depth))]
    columns = {
        key(name): as_column(name, np.array(texts), reading, place, spell)
        for name, texts in zip(names, cells, strict=True)
        if key(name) not in reading.skipped
    }
    return files, Table(path, len(files), columns, place, skipped=reading.skipped & set(map(key, names)))


def read(path: Path, reading: Reading) -> Table:
    files, table = listed(path, reading)
    return replace(table, tensor=_tensor(path, files, reading.image))
