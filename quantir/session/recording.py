"""Saves what an application feeds its sessions, as calibration data."""

import hashlib
import uuid
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from quantir.data.array_files import FilePath, write_arrays
from quantir.data.feeds import checked_inputs, handed_back
from quantir.model import Model
from quantir.runtime.errors import InputError

MOST_RUNS = 1000
"""Of a session. Calibration needs far fewer, and a server must not fill the disk."""


class Recorder:
    """Each model has a sub-folder, and each run an .npz file there that no other can replace."""

    def __init__(self, top: FilePath, model: Model, path: str | None) -> None:
        # Files of different models often have one name, and a model given as bytes has none.
        digest = hashlib.blake2b(str(model.graph).encode(), digest_size=4)
        for value in (x for op in model.graph.walk() for x in op.inputs):
            digest.update(b"" if value.constant is None else value.constant.tobytes())
        stem = Path(path or "model").stem.lstrip(".")[:100]
        self._folder, self._graph = Path(top, f"{stem}-{digest.hexdigest()}"), model._whole_graph
        self._session, self._runs = uuid.uuid4().hex[:12], count()

    def save(self, feed: Mapping[str, Any]) -> None:
        if (run := next(self._runs)) < MOST_RUNS:
            names = [value.name for value in self._graph.inputs]
            arrays = checked_inputs(self._graph, {x: feed[x] for x in names if x in feed})
            make_folder(self._folder)
            own = uuid.uuid4().hex[:8]  # forked workers share the session and its count
            file = self._folder / f"{self._session}-{run:03}-{own}.npz"
            write_arrays(file, dict(zip(names, handed_back(arrays), strict=True)))


def make_folder(folder: FilePath) -> Path:
    try:
        (path := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot record in '{folder}': {error.strerror}") from error
    return path
