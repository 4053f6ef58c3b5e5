"""Reads arrays from .npz, .npy, ONNX .pb and JSON files or a test data folder, and writes them.

numpy's format has no name for bfloat16, float8 or int4. Such an array is stored as records with a
single field, which is named after the type and holds the raw bits.
"""

import json
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from quantir.feeds import as_type
from quantir.files import atomic_write
from quantir.importer.tensors import TensorReader
from quantir.runtime.errors import DATA_ERRORS, InputError, LimitError, QuantirError
from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.limits import active_limits

FilePath: TypeAlias = str | os.PathLike[str]

_NARROW_TYPES = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in ml_dtypes.__all__
    if name.startswith(("bfloat", "float", "int", "uint"))
}
_DAMAGE = (
    *DATA_ERRORS,
    DecodeError,
    EOFError,
    RuntimeError,  # an encrypted archive, or JSON nested too deeply
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(
    path: FilePath, expected: Mapping[str, DType] | None = None, *, role: str = "input"
) -> dict[str, Array]:
    """The arrays of a file, or of the `{role}_N.pb` files of a folder, by name.

    `expected` has the model's names in order, for the formats that store no names, and its types,
    for JSON. Without it, a nameless array is called "".
    """
    path, expected = Path(path), expected or {}
    if os.path.isdir(path):
        return _read_folder(path, expected, role)
    content = _read(path)
    if not isinstance(content, dict):
        name, data = content
        if name not in expected and len(expected) > 1:
            raise InputError(
                f"'{path}' holds one array, and does not say which of {', '.join(expected)} it is"
            )
        content = {name if name in expected else next(iter(expected), name): data}
    return {name: _typed(path, name, data, expected.get(name)) for name, data in content.items()}


def read_array(path: FilePath, name: str, dtype: DType | None = None) -> Array:
    """A file's only array, or else the one called `name`."""
    content = _read(Path(path))
    if not isinstance(content, dict):
        return _typed(path, name, content[1], dtype)
    if name not in content and len(content) != 1:
        raise InputError(f"'{path}' has no array '{name}', only {', '.join(content) or 'nothing'}")
    return _typed(path, name, content.get(name, next(iter(content.values()))), dtype)


def write_arrays(path: FilePath, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file, or an .npy file if `path` says so and there is just one array."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".pb", ".onnx") or (suffix == ".npy" and len(arrays) != 1):
        raise InputError(f"cannot write {len(arrays)} arrays to '{path}': name an .npz file")
    with atomic_write(path) as file:
        if suffix == ".npy":
            _write_npy(file, *arrays.values())
            return
        # np.savez takes names as keywords, and so cannot store a tensor called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                if "\0" in name or len(name.encode()) > 60_000:
                    raise InputError(f"an .npz file cannot hold the name {name[:100]!r}")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, array)


def _write_npy(file: IO[bytes], array: Array) -> None:
    if array.dtype.name in _NARROW_TYPES:
        array = array.view([(array.dtype.name, f"<u{array.itemsize}")])
    np.lib.format.write_array(file, array, allow_pickle=False)


def _read(path: Path) -> dict[str, Any] | tuple[str, Any]:
    """Data by name, or one piece of data with whatever name it has."""
    try:
        with path.open("rb") as file:
            start = file.peek(8)[:8]
            if not start:
                raise InputError("it is empty")
            if start.startswith(b"\x93NUMPY"):
                return "", _read_npy(file)
            if start.startswith(b"PK"):
                return _read_npz(file)
            if start.startswith(b"\x80"):
                raise InputError("it is a pickle, and pickles are never loaded")
            if path.suffix.lower() == ".pb":
                return _read_tensor(file.read())
            if path.suffix.lower() == ".json" or start.lstrip().startswith((b"{", b"[")):
                content = parse_json(file.read())
                return content if isinstance(content, dict) else ("", content)
            raise InputError("it is not an .npz, .npy, .pb or .json file")
    except (QuantirError, OSError, *_DAMAGE) as error:
        kind = LimitError if isinstance(error, LimitError) else InputError
        raise kind(f"cannot read '{path}': {getattr(error, 'strerror', None) or error}") from error


def _read_npy(file: IO[bytes]) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):  # numpy's own message advises loading it
            raise InputError("it holds pickled objects, and pickles are never loaded") from error
        raise
    narrow = _NARROW_TYPES.get(",".join(array.dtype.names or ()))
    return array.view(narrow) if narrow and narrow.itemsize == array.itemsize else array


def _read_npz(file: IO[bytes]) -> dict[str, Any]:
    arrays = []
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".pkl"):  # what torch.save writes
                raise InputError("it holds a pickle, and pickles are never loaded")
            active_limits().check("tensor_bytes", entry.file_size, f"'{entry.filename}'")
            with archive.open(entry) as member:
                arrays.append((entry.filename.removesuffix(".npy"), _read_npy(member)))
    return _without_repeats(arrays)


def _read_tensor(data: bytes) -> tuple[str, Array]:
    tensor = onnx.TensorProto.FromString(data)
    TensorReader(None).stored_bytes(tensor)  # checks the type, the shape and the length
    return str(tensor.name), onnx.numpy_helper.to_array(tensor)


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)  # detects the encoding
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"it is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, data in pairs:
        if name in content:
            raise InputError(f"it has '{name}' twice")
        content[name] = data
    return content


def _read_folder(folder: Path, expected: Mapping[str, DType], role: str) -> dict[str, Array]:
    matches = (re.fullmatch(rf"{role}_(\d+)\.pb", path.name) for path in folder.glob("*.pb"))
    files = sorted((int(match[1]), folder / match[0]) for match in matches if match)
    if not files:
        raise InputError(f"the folder '{folder}' has no {role}_0.pb: name a test_data_set_N folder")
    names = list(expected)
    arrays = []
    for number, path in files:
        for name, array in read_arrays(path).items():
            # Published test data often has no names, or those from before the model was exported.
            by_position = names[number] if number < len(names) else name or path.stem
            arrays.append((name if name in expected else by_position, array))
    try:
        return _without_repeats(arrays)
    except InputError as error:
        raise InputError(f"cannot read '{folder}': {error}") from error


def _typed(path: FilePath, name: str, data: Any, dtype: DType | None) -> Array:
    """Numbers from JSON have no type of their own, so they take the expected one."""
    if isinstance(data, np.ndarray):
        return data
    return as_type(data, dtype, f"'{name}' in '{path}'")
