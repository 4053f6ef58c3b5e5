"""Writes op_converters/index.txt, or the file that is named. It needs a process of its own."""

import inspect
import sys
from pathlib import Path

from quantir.op_converters import registry

INDEX = Path(registry.__file__).with_name("index.txt")


def index():
    modules = {}

    def note(op_type, *, versions, domain=""):
        running = next(each.frame for each in inspect.stack(0) if each.function == "<module>")
        module = running.f_globals["__name__"].removeprefix(f"{registry.__package__}.")
        modules.setdefault(module, set()).add(f"{domain}::{op_type}" if domain else op_type)
        return lambda function: function

    registry.converter = note
    registry.all_converters()
    return "".join(f"{name} {' '.join(sorted(modules[name]))}\n" for name in sorted(modules))


if __name__ == "__main__":
    Path(*sys.argv[1:] or [INDEX]).write_text(index(), "utf-8")
