"""A zip of one JSON document and NumPy arrays, with no pickle, and checks on what comes out."""

import io
import itertools
import json
import os
import zipfile
from collections.abc import Container
from typing import IO, Any

import numpy as np

from fastlr.errors import InputError
from fastlr.settings import limits

METADATA = "fastlr.json"

_BEST_DEFLATE_RATIO, _TIGHT_LEVEL = 1040, 6
_SHUFFLED, _FEWEST_SHUFFLED = ".shuffled-", 64

Arrays = dict[str, np.ndarray]


def _json_value(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"cannot save a label or option of type {type(value).__name__}")


def _shuffled(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the first bytes of all numbers, then their second bytes, and so on, as HDF5's shuffle
    filter has them. Rounded weights and small integers then compress far better."""
    if array.dtype.kind not in "uif" or array.itemsize == 1 or array.size < _FEWEST_SHUFFLED:
        return name, array
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    planes = np.moveaxis(little[..., None].view(np.uint8), -1, 0)
    return f"{name}{_SHUFFLED}{array.dtype.kind}", np.ascontiguousarray(planes)


def _unshuffled(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    name, mark, kind = name.partition(_SHUFFLED)
    if not mark:
        return name, array
    check(array.dtype == np.uint8 and array.ndim > 1 and kind in ("u", "i", "f"), name)
    little = np.ascontiguousarray(np.moveaxis(array, 0, -1)).view(f"<{kind}{len(array)}")[..., 0]
    return name, little.astype(little.dtype.newbyteorder("="), "C")


def write(
    file: IO[bytes],
    metadata: dict[str, Any],
    arrays: Arrays,
    *,
    compress: bool,
    but: Container[str] = (),
    tightly: bool = False,
) -> None:
    """Write the archive. `but` names the arrays that are not worth compressing, unless it is done
    `tightly`."""
    if tightly:
        arrays, but = dict(itertools.starmap(_shuffled, arrays.items())), ()
    text = json.dumps(metadata, sort_keys=True, default=_json_value)
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(
        file, "w", method, compresslevel=_TIGHT_LEVEL if tightly else 1
    ) as archive:
        with archive.open(METADATA, "w") as member:
            member.write(text.encode())
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy") if name in but else f"{name}.npy"
            with archive.open(entry, "w", force_zip64=array.nbytes > 1 << 30) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read an array safely. NumPy's loader would allocate whatever the header claims."""
    content = archive.read(name)
    header = io.BytesIO(content)
    np.lib.format.read_magic(header)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(header)
    array = np.frombuffer(content, dtype, offset=header.tell())
    return array.reshape(shape, order="F" if fortran else "C").astype(dtype.newbyteorder("="), "C")


class Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file)
        size = sum(member.file_size for member in self._archive.infolist())
        most = min(_BEST_DEFLATE_RATIO * file.seek(0, os.SEEK_END), 2 * limits.LARGEST_MODEL)
        check(size <= most, "sizes")
        self.metadata = json.loads(self._archive.read(METADATA))

    def arrays(self) -> Arrays:
        names = [name for name in self._archive.namelist() if name != METADATA]
        return dict(
            _unshuffled(x.removesuffix(".npy"), _read_array(self._archive, x)) for x in names
        )


def narrowest(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.min_scalar_type(integers.max(initial=0)))


def check(holds: object, what: str) -> None:
    if not holds:
        raise InputError(f"bad {what}")


def counts(arrays: Arrays, name: str) -> np.ndarray:
    """Return an array that `narrowest` made."""
    array = arrays[name]
    check(array.ndim == 1 and array.dtype.kind == "u" and array.itemsize <= 4, name)
    return array


def floats(arrays: Arrays, name: str) -> np.ndarray:
    array = arrays[name]
    check(array.dtype in (np.float32, np.float64), name)
    return array
