"""Parses the command line and turns errors into exit statuses."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from quantir import __version__
from quantir.runtime.engine import Engine
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.printer import printable

COMMANDS = ("run", "show", "coverage", "new-converter", "compare", "export", "quantize")
"""Each is a module here, whose docstring is its help, with `add_arguments` and `execute`."""

FAILED = 2  # 0 is success, and 1 is a finding: blockers or a mismatch
INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantir", description="Load, run, check and convert quantized ONNX models, exactly."
    )
    version = f"quantir {__version__} (kernels: {Engine().kernels})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"quantir.cli.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status: int = arguments.execute(arguments)
        sys.stdout.flush()
    except QuantirError as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"quantir: error: {message}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `quantir show model.onnx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
