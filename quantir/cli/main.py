"""Parses the command line and turns errors into exit statuses.

`--help` and `--version` answer at once, because nothing that needs onnx is imported before a
command is chosen. That rules out all of `quantir.runtime`.
"""

import argparse
import ast
import importlib.util
import sys
import traceback
import warnings
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path

import quantir
from quantir.cli.streams import Outlet

COMMANDS = ("run", "show", "coverage", "new-converter", "compare", "export", "quantize")
"""Each is a module here, whose docstring is its help, with `add_arguments` and `execute`."""

FAILED = 2  # 0 is success, and 1 is a finding: blockers or a mismatch
INTERRUPTED = 130


def build_parser(chosen: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Every command is listed, and those that are `chosen` get their arguments."""
    parser = argparse.ArgumentParser(
        prog="quantir", description="Load, run, check and convert quantized ONNX models, exactly."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        source = Path(__file__).with_name(f"{name.replace('-', '_')}.py")
        summary = ast.get_docstring(ast.parse(source.read_bytes()))
        command = commands.add_parser(name, help=summary, description=summary)
        if name in chosen:
            module = importlib.import_module(f"quantir.cli.{source.stem}")
            module.add_arguments(command)
            command.set_defaults(execute=module.execute)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"quantir {quantir.__version__} (kernels: {_kernels()})")
        parser.exit()


def _kernels() -> str:
    """What `Engine().kernels` says, asked of the extension without importing its package."""
    runtime = importlib.util.find_spec("quantir.runtime")
    assert runtime
    assert runtime.origin
    folder = Path(runtime.origin).with_name("native")
    spec = PathFinder.find_spec("quantir.runtime.native._kernels", [str(folder)])
    if not (spec and spec.loader):  # installed without a compiler
        return "numpy"
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return f"native ({extension.instruction_sets()[0]})"


def main(argv: Sequence[str] | None = None) -> int:
    stdout, stderr = Outlet(sys.stdout), Outlet(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            status = _execute(sys.argv[1:] if argv is None else argv)
        finally:  # also when argparse exits, after printing help
            stdout.flush()
            if stdout.failure:
                _complain("error", f"cannot write to standard output: {stdout.failure.strerror}")
                raise SystemExit(FAILED)
    return status


def _execute(argv: Sequence[str]) -> int:
    try:
        arguments = build_parser(argv).parse_args(argv)
        from quantir.cli.overwriting import refuse_overwriting  # noqa: PLC0415

        refuse_overwriting(arguments)
        status: int = arguments.execute(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python would exit with 1, which reads as a finding
        if isinstance(error, quantir.QuantirError):
            _complain("error", error)
        else:
            traceback.print_exc()
        return FAILED
    return status


def _complain(kind: str, message: object) -> None:
    from quantir.runtime.ir.printer import printable  # noqa: PLC0415

    text = "\n".join(map(printable, str(message).split("\n")))
    print(f"quantir: {kind}: {text}", file=sys.stderr)
