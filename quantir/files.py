"""Writes files so that a failure leaves the old one whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quantir.runtime.errors import InputError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block finishes."""
    if "\0" in os.fspath(path):
        raise InputError(f"cannot write {os.fspath(path)!r}: it is not a valid path")
    target = Path(os.path.realpath(path))
    partial = target.parent / f".quantir-{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            raise InputError(f"cannot write '{path}': it is not a regular file")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
