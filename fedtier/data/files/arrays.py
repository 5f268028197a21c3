"""NumPy's .npz files. Nothing in them is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fedtier.common.errors import InputError
from fedtier.data.files import limits
from fedtier.data.files.tables.cells import Cells, coded
from fedtier.data.files.tables.columns import Place, understood
from fedtier.data.files.tables.header import column_names
from fedtier.data.table import Column, Reading, Table, key

Array = npt.NDArray[Any]


def _load(path: Path) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.UNPACKED:
                raise InputError(f"{path}: unpacks to more than the limit of {limits.UNPACKED:,} bytes. Split it.")
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read ({error}). Save arrays of numbers or strings with numpy.savez."
        ) from None
    return {name: array for name, array in arrays.items() if array.ndim}  # a single value describes no row


def as_column(name: str, array: Array, reading: Reading, place: Place, spell: bool) -> Column:
    """`spell`: strings and integers keep their spelling even if the column is not among those `spelt`."""
    if spell and array.dtype.kind in "iuSU":
        reading = replace(reading, spelt=frozenset({key(name)}))
    kind = array.dtype.kind
    numbers = np.full(len(array), np.nan)
    words: tuple[Any, list[str]] = np.full(len(array), -1, np.int32), []
    if kind in "iuf":
        numbers = np.where(np.isfinite(array), array.astype(np.float64), np.nan)
    elif kind == "M":
        numbers = (array.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    elif kind == "m":
        numbers = array / np.timedelta64(1, "s")
    elif kind == "S":
        array = np.strings.decode(array, "utf-8", "replace")
    if kind in "bSU":
        words = coded(array.astype(str))
    elif key(name) in reading.spelt and kind in "iuf":
        distinct, codes = np.unique(array, return_inverse=True)
        words = codes.astype(np.int32), distinct.astype(str).tolist()
    if kind == "f":
        reading = replace(reading, decimal=".")
    return understood(name, Cells(numbers, *words), reading, place, "date" if kind == "M" else "")


def _flat(arrays: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    for name, array in arrays.items():
        if array.ndim == 1:
            yield name, array
        elif array.ndim == 2:
            yield from ((f"{name}{i}", array[:, i]) for i in range(array.shape[1]))


def _problems(path: Path, arrays: dict[str, Array]) -> Iterator[str]:
    if not arrays:
        yield f"{path}: the file is empty. It needs arrays with one entry for each row."
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        yield f"{path}: the arrays differ in their number of rows: {lengths}. Give each one entry for every row."
    if len(deep := [name for name, array in arrays.items() if array.ndim > 2]) > 1:
        yield f"{path}: {', '.join(map(repr, deep))} all have three or more dimensions. Keep one, or stack them."
    if (width := sum(math.prod(a.shape[1:]) for a in arrays.values() if a.ndim <= 2)) > limits.COLUMNS:
        yield f"{path}: {width:,} columns are more than the limit of {limits.COLUMNS:,}. Keep fewer."
    for name, array in arrays.items():
        if array.dtype.kind not in ("biuf" if array.ndim > 2 else "biufMmSU"):
            yield f"{path}: {name!r} has the type {array.dtype}. Save it as plain numbers."


def read(path: Path, reading: Reading, spell: bool = False) -> Table:
    arrays = _load(path)
    if problems := list(_problems(path, arrays)):
        raise InputError(*problems)

    def place(row: int) -> str:
        return f"{path}, index {row}"

    tensor = next((array for array in arrays.values() if array.ndim > 2), None)
    if tensor is not None and tensor.dtype != np.uint8:
        with np.errstate(over="ignore"):
            tensor = tensor.astype(np.float32, copy=False)
        if not (finite := np.isfinite(tensor).all(axis=tuple(range(1, tensor.ndim)))).all():
            raise InputError(f"{place(int(finite.argmin()))}: a value is NaN or infinite. Fill it, or remove the row.")
    flat = list(_flat(arrays))
    names = column_names([name for name, _ in flat], str(path))
    columns = {
        key(name): as_column(name, array, reading, place, spell)
        for name, (_, array) in zip(names, flat, strict=True)
        if key(name) not in reading.skipped
    }
    return Table(path, len(next(iter(arrays.values()))), columns, place, tensor, reading.skipped & set(map(key, names)))


def write(path: Path, arrays: dict[str, Array]) -> None:
    """As `numpy.savez_compressed` does, which cannot name an array "file"."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
