"""Calibration data in its several forms, as one stream of checked batches."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from quantir.array_files import FilePath, read_arrays
from quantir.feeds import checked_inputs
from quantir.quantizer.images import IMAGE_SUFFIXES, read_image
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph

_SUFFIXES = (".npz", ".npy", *IMAGE_SUFFIXES)


@dataclass(frozen=True)
class DataFolder:
    """A folder of .npz, .npy or image files, each one batch. The options apply to images.

    An image is scaled to cover `size` (height and width; by default the model's) and cropped to
    it in the middle. Its values, from 0 to 1, then become `(value - mean) / deviation`.
    """

    path: FilePath
    _: KW_ONLY
    size: int | tuple[int, int] | None = None
    mean: float | Sequence[float] = 0.0
    deviation: float | Sequence[float] = 1.0


@runtime_checkable
class Reader(Protocol):
    """What onnxruntime calls a CalibrationDataReader."""

    def get_next(self) -> Mapping[str, ArrayLike] | None: ...


Data: TypeAlias = Iterable[Mapping[str, ArrayLike]] | Reader | DataFolder | FilePath


@dataclass(frozen=True)
class Batch:
    label: str
    """The file or the position, for messages."""
    inputs: dict[str, Array]


class Batches:
    """Iterates over `data` once, holding one batch at a time."""

    def __init__(self, data: Data, graph: Graph) -> None:
        self._graph = graph
        self.count: int | None = None
        if isinstance(data, str | os.PathLike):
            data = DataFolder(data)
        if isinstance(data, DataFolder):
            files = _files(Path(data.path))
            self.count = len(files)
            self._labelled = ((f"'{file}'", _read(file, data, graph)) for file in files)
            return
        batches = _iterable(data)
        self.count = len(batches) if isinstance(batches, Sequence) else None
        self._labelled = ((f"batch {index}", batch) for index, batch in enumerate(batches))

    def __iter__(self) -> Iterator[Batch]:
        label = None
        for label, inputs in self._labelled:
            try:
                arrays = checked_inputs(self._graph, inputs)
            except InputError as error:
                raise InputError(f"{label}: {error}") from error
            # Copied, because a batch may wait for its turn while a reader refills its buffer.
            pairs = zip(self._graph.inputs, arrays, strict=True)
            yield Batch(label, {value.name: np.array(array) for value, array in pairs})
        if label is None:
            raise InputError("there is no calibration data: the batches are empty, or used up")


def _iterable(data: object) -> Iterable[Any]:
    if isinstance(data, Reader):
        return _until_none(data)
    if isinstance(data, Mapping):
        return [data]
    if not isinstance(data, Iterable):
        raise InputError(
            "the data must be an iterable of dicts, a CalibrationDataReader or a folder,"
            f" not {type(data).__name__}"
        )
    return data


def _until_none(reader: Reader) -> Iterator[Mapping[str, ArrayLike]]:
    while (batch := reader.get_next()) is not None:
        yield batch


def _files(folder: Path) -> list[Path]:
    """Subfolders count, as image sets have one for each class. Hidden files do not."""
    if os.path.isfile(folder):
        return [folder]
    if not os.path.isdir(folder):
        raise InputError(f"there is no calibration data: '{folder}' does not exist")
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not os.path.isdir(file)
    )
    if not files:
        raise InputError(
            f"there is no calibration data: '{folder}' has no .npz, .npy or image files"
        )
    return files


def _read(file: Path, folder: DataFolder, graph: Graph) -> Mapping[str, Array]:
    if file.suffix.lower() not in IMAGE_SUFFIXES:
        return read_arrays(file, {value.name: value.dtype for value in graph.inputs})
    if len(graph.inputs) != 1:
        raise InputError(f"'{file}' is an image, but the model has {len(graph.inputs)} inputs")
    (value,) = graph.inputs
    return {value.name: read_image(file, value, folder.size, folder.mean, folder.deviation)}
