"""Calibration data in its several forms, as one stream of checked batches."""

import os
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from quantir.data.array_files import FilePath, read_arrays
from quantir.data.feeds import checked_inputs
from quantir.quantizer.calibration.images import is_image, read_image
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph

_LISTED = 5
MOST_SCORED = 16
_GOLDEN_RATIO = (5**0.5 + 1) / 2


@dataclass(frozen=True)
class DataFolder:
    """A folder of .npz, .npy or image files, or of test_data_set_N folders, each one batch.

    An image is scaled to cover `size` (height and width; by default the model's) and cropped to
    it in the middle. Its values, from 0 to 1, then become `(value - mean) / deviation`. Both
    must be given, unless the model takes the raw pixels as uint8.
    """

    path: FilePath
    _: KW_ONLY
    size: int | tuple[int, int] | None = None
    mean: float | Sequence[float] | None = None
    deviation: float | Sequence[float] | None = None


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
    folder: str = ""
    """The sub-folder of the data that it lies in, which may be its class."""
    follows: str = ""
    """In a stream, the label of the batch whose results are its states."""


class Batches:
    """Iterates over `data`, holding one batch at a time. An iterator or a reader serves once."""

    def __init__(self, data: Data, graph: Graph, purpose: str = "calibration") -> None:
        self._graph, self._purpose = graph, purpose
        self._data = DataFolder(data) if isinstance(data, str | os.PathLike) else data
        self._files: dict[Path, str] = {}
        """Each with its sub-folder."""
        if isinstance(folder := self._data, DataFolder):
            for file in _files(top := Path(folder.path), purpose):
                self._files[file] = "".join(file.relative_to(top).parts[:-1][:1])
            for_images = (folder.size, folder.mean, folder.deviation)
            if any(x is not None for x in for_images) and not any(map(is_image, self._files)):
                raise InputError(f"'{top}' has no images for a size, a mean or a deviation")
        batches = self._files or _iterable(data)
        self.total = len(batches) if isinstance(batches, Sequence | dict) else None
        self.serves_once = self.total is None
        self.folders = sorted({*self._files.values()})

    def __iter__(self) -> Iterator[Batch]:
        label = None
        for label, inputs, folder in self._labelled():
            try:
                arrays = checked_inputs(self._graph, inputs)
            except InputError as error:
                raise InputError(f"{label}: {error}") from error
            # Copied, because a batch may wait for its turn while a reader refills its buffer.
            pairs = zip(self._graph.inputs, arrays, strict=True)
            yield Batch(label, {value.name: np.array(array) for value, array in pairs}, folder)
        if label is None:
            raise InputError(f"there is no {self._purpose} data: the batches are empty, or used up")

    def _labelled(self) -> Iterator[tuple[str, Mapping[str, ArrayLike], str]]:
        if isinstance(data := self._data, DataFolder):
            return ((f"'{x}'", _read(x, data, self._graph), top) for x, top in self._files.items())
        return ((f"batch {index}", batch, "") for index, batch in enumerate(_iterable(data)))


def first_shapes(data: Data, graph: Graph) -> tuple[dict[str, tuple[int, ...]], Data]:
    """Those of the first batch, and the data with that batch still in it."""
    batches = Batches(data, graph)
    rest = (inputs for _, inputs, _ in batches._labelled())
    first = list(islice(rest, 1))
    shapes = {
        k: np.shape(x) for each in first if isinstance(each, Mapping) for k, x in each.items()
    }
    return shapes, chain(first, rest) if batches.serves_once else data


class Spooled:
    """Batches that come only once, kept in a temporary file to be read many times."""

    def __init__(self, batches: Iterable[Batch], file: IO[bytes]) -> None:
        self._file, self._starts = file, []
        for batch in batches:
            self._starts.append(file.tell())
            pickle.dump(batch, file)
        self.total = len(self._starts)

    def __iter__(self) -> Iterator[Batch]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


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


class Listing(NamedTuple):
    batches: list[Path]
    skipped: list[Path]


def find_batches(top: Path, purpose: str = "calibration") -> Listing:
    """Subfolders count, as image sets have one for each class. Hidden files do not."""
    if not os.path.exists(top):
        raise InputError(f"there is no {purpose} data: '{top}' does not exist")
    if not os.path.isdir(top):
        return Listing([top], [])
    batches, skipped, seen, folders = [], [], set(), [top]
    while folders:
        folder = folders.pop()
        if (real := os.path.realpath(folder)) in seen:  # links can lead in a circle
            continue
        seen.add(real)
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise InputError(f"cannot read '{folder}': {error.strerror}") from error
        if folder / "input_0.pb" in paths:  # a test_data_set_N folder
            batches.append(folder)
            paths = [path for path in paths if path.suffix != ".pb"]
        for path in paths:
            if path.name.startswith("."):
                skipped.append(path)
            elif os.path.isdir(path):
                folders.append(path)
            else:
                (batches if _is_array_file(path) or is_image(path) else skipped).append(path)
    return Listing(sorted(batches), sorted(skipped))


def _is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def _files(folder: Path, purpose: str) -> list[Path]:
    files, skipped = find_batches(folder, purpose)
    if not files:
        raise InputError(f"there is no {purpose} data: '{folder}' has no .npz, .npy or image files")
    if skipped:
        names = ", ".join(repr(str(path.relative_to(folder))) for path in skipped[:_LISTED])
        more = f" and {len(skipped) - _LISTED} more" if skipped[_LISTED:] else ""
        warnings.warn(
            f"skipped in '{folder}', as hidden or not .npz, .npy or an image: {names}{more}",
            stacklevel=4,
        )
    return files


def _read(file: Path, folder: DataFolder, graph: Graph) -> Mapping[str, Array]:
    if _is_array_file(file) or not is_image(file):
        return read_arrays(file, {value.name: value.dtype for value in graph.inputs})
    if len(graph.inputs) != 1:
        raise InputError(f"'{file}' is an image, but the model has {len(graph.inputs)} inputs")
    (value,) = graph.inputs
    return {value.name: read_image(file, value, folder.size, folder.mean, folder.deviation)}


class Split:
    """Reads the data once, and keeps a `share` of it, up to 16 batches, for measuring."""

    def __init__(self, data: Batches | None, share: float, *, holds_back: bool) -> None:
        """With `holds_back`, iteration leaves those out."""
        self.total = data.total if data else None
        self._share, self._holds_back = min(share, MOST_SCORED / (self.total or 1)), holds_back
        rest = iter(data or ())
        self.first = list(islice(rest, 2))
        self._batches = chain(self.first, rest)
        self.kept: list[Batch] = []
        self.passed = 0
        """How many batches iteration has given."""

    def __iter__(self) -> Iterator[Batch]:
        for index, batch in enumerate(self._batches):
            # From the second on, evenly, and in step with no period that the data may have.
            chosen = (index - 1) * _GOLDEN_RATIO % 1 < self._share
            if index and chosen and len(self.kept) < MOST_SCORED and not _is_blank(batch):
                self.kept.append(batch)
                if self._holds_back:
                    continue
            self.passed += 1
            yield batch


def _is_blank(batch: Batch) -> bool:
    """Empty, or a warm-up run on zeros: nothing can be measured on it."""
    return not any(x.dtype.hasobject or x.any() for x in batch.inputs.values())


def pieces_of(batch: Batch, graph: Graph) -> list[Mapping[str, Array]]:
    """A batch cut along its inputs' first axis, if that is open. The model may refuse them."""
    counts = {x.shape[:1] for x in batch.inputs.values()}
    if len(counts) != 1 or counts <= {()} or any(isinstance(x.dim(0), int) for x in graph.inputs):
        return []
    count = min(counts.pop()[0], 2 * MOST_SCORED) or 1
    parts = zip(*(np.array_split(x, count) for x in batch.inputs.values()), strict=True)
    return [dict(zip(batch.inputs, each, strict=True)) for each in parts]
