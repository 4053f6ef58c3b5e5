"""Finds and imports modules of converters that live outside quantir."""

import hashlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

ENTRY_POINT_GROUP = "quantir.converters"


def installed_plugins() -> list[str]:
    """The modules that installed packages announce."""
    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return sorted({entry.module for entry in entries})


def import_plugin(plugin: str) -> None:
    """Import a .py file or a module, unless that has been done already."""
    if not plugin.endswith(".py") and os.sep not in plugin:
        importlib.import_module(plugin)
        return
    path = Path(plugin).resolve()
    if _is_importable(path):
        importlib.import_module(path.stem)
        return
    name = f"quantir_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"  # shadows no module
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _is_importable(path: Path) -> bool:
    """Whether `import` finds this very file. Under two names, it would register twice."""
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path
