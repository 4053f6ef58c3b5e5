"""Parses the command line and turns errors into exit statuses."""

import argparse
import importlib
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from quantir import __version__
from quantir.cli.overwriting import refuse_overwriting
from quantir.cli.streams import Outlet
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
    stdout, stderr = Outlet(sys.stdout), Outlet(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            status = _execute(argv)
        finally:  # also when argparse exits, after printing help
            stdout.flush()
            if stdout.failure:
                _complain("error", f"cannot write to standard output: {stdout.failure.strerror}")
                raise SystemExit(FAILED)
    return status


def _execute(argv: Sequence[str] | None) -> int:
    try:
        arguments = build_parser().parse_args(argv)
        refuse_overwriting(arguments)
        status: int = arguments.execute(arguments)
    except QuantirError as error:
        _complain("error", error)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python would exit with 1, which reads as a finding
        traceback.print_exc()
        return FAILED
    return status


def _complain(kind: str, message: object) -> None:
    text = "\n".join(map(printable, str(message).split("\n")))
    print(f"quantir: {kind}: {text}", file=sys.stderr)
