"""Makes the sessions that other libraries create run on quantir.

onnxruntime's classes are changed in place and not replaced, because libraries hold them under
names of their own, derive from them and test for them. A new session's `__init__` moves it into a
class in which ours comes ahead of onnxruntime's, so it stays on quantir when the patch has ended.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any, Self

from quantir.data.array_files import FilePath
from quantir.oracles.exact_runtime import import_onnxruntime
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.limits import Limits
from quantir.runtime.primitives.randomness import set_seed
from quantir.session.binding import IOBinding
from quantir.session.inference import InferenceSession
from quantir.session.options import PROVIDER
from quantir.session.recording import make_folder

_lock = threading.Lock()
_patches: list["Patch"] = []  # those in force; the last one's options count
_restore = ExitStack()


class Patch:
    """In force from its making until `undo`, or until the end of its `with` block."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        with _lock:
            if not _patches:
                _install()
            _patches.append(self)

    def undo(self) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
            if not _patches:
                _restore.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_onnxruntime(
    *,
    kernels: str = "auto",
    fuse_qdq: bool = True,
    limits: Limits | None = None,
    round_halves: bool = True,
    record: FilePath | None = None,
) -> Patch:
    """From here on, each new `onnxruntime.InferenceSession` in this process runs on quantir.

    The options are those of `quantir.load`. A session made with `unpatched=True` is left alone.
    With `record`, the inputs of the runs are saved in that folder, as data for `quantize`.
    """
    folder = None if record is None else make_folder(record)
    return Patch(
        kernels=kernels, fuse_qdq=fuse_qdq, limits=limits, round_halves=round_halves, record=folder
    )


def _install() -> None:
    ort = import_onnxruntime()
    classes = ort.capi.onnxruntime_inference_collection
    real_session, real_binding = classes.InferenceSession.__init__, classes.IOBinding.__init__

    @wraps(real_session)
    def make_session(self: Any, *arguments: Any, **keywords: Any) -> None:
        latest = _patches[-1:]  # another thread may just have ended it
        if keywords.get("unpatched") or not latest:
            real_session(self, *arguments, **keywords)
        else:
            self.__class__ = _adopted(self.__class__)
            InferenceSession.__init__(self, *arguments, **keywords | latest[0]._options)

    @wraps(real_binding)
    def make_binding(self: Any, session: Any) -> None:
        if isinstance(session, InferenceSession):
            self.__class__ = _adopted(self.__class__)
            IOBinding.__init__(self, session)
        else:
            real_binding(self, session)

    @wraps(real_set_seed := ort.set_seed)
    def seed_both(seed: int) -> None:
        real_set_seed(seed)
        set_seed(int(seed))

    _restore.callback(set_seed, None)
    _replace(ort, "set_seed", seed_both)
    _replace(classes.InferenceSession, "__init__", make_session)
    _replace(classes.IOBinding, "__init__", make_binding)
    for name in vars(InferenceSession).keys() & dir(classes.InferenceSession):
        if not name.startswith("_"):
            _replace(
                classes.InferenceSession, name, _either(getattr(classes.InferenceSession, name))
            )
    _replace(ort, "get_available_providers", lambda: [PROVIDER])
    _replace(ort.SessionOptions, "register_custom_ops_library", _refuse_library)


def _replace(owner: object, name: str, replacement: object) -> None:
    if name in vars(owner):
        _restore.callback(setattr, owner, name, vars(owner)[name])
    else:
        _restore.callback(delattr, owner, name)
    setattr(owner, name, replacement)


def _either(real: Callable[..., Any]) -> Callable[..., Any]:
    """For a subclass that calls `InferenceSession.run(self, ...)` where it could use `super`."""

    @wraps(real)
    def method(self: object, *arguments: Any, **keywords: Any) -> Any:
        ours = isinstance(self, InferenceSession)
        chosen = getattr(InferenceSession, real.__name__) if ours else real
        return chosen(self, *arguments, **keywords)

    return method


def _refuse_library(options: object, path: object) -> None:
    raise UnsupportedError(
        f"register_custom_ops_library({path!r}) is not supported:"
        " give quantir converters for its operators with quantir.load_plugin"
    )


@cache
def _adopted(cls: type) -> type:
    """`cls`, with our class just ahead of onnxruntime's in its method resolution order."""
    if issubclass(cls, InferenceSession | IOBinding):
        return cls
    classes = import_onnxruntime().capi.onnxruntime_inference_collection
    members: dict[str, Any] = {}
    if cls.__reduce__ is object.__reduce__:  # which would look for the new class by its name
        members["__reduce__"] = lambda self: (_blank, (cls,), self.__getstate__())
    if cls is classes.IOBinding:
        bases: tuple[type, ...] = (IOBinding, cls)
    elif cls is classes.InferenceSession:
        bases = (InferenceSession, cls)
        members["io_binding"] = lambda self: _adopted(classes.IOBinding)(self)
    else:
        is_binding = issubclass(cls, classes.IOBinding)
        bases = (cls, _adopted(classes.IOBinding if is_binding else classes.InferenceSession))
    return type(cls.__name__, bases, members)


def _blank(cls: type) -> object:
    """A subclass that sets its own state calls `__init__`, where the patch decides again."""
    return object.__new__(cls if hasattr(cls, "__setstate__") else _adopted(cls))
