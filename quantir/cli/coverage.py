"""Show which operators are supported, or what keeps models from running here or on a chip."""

import argparse
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from quantir.cli.coverage_table import show_operators, show_table
from quantir.cli.coverage_text import print_result
from quantir.cli.options import (
    add_dim_argument,
    add_fusion_argument,
    add_import_arguments,
    limits_of,
)
from quantir.coverage.baseline import FORMAT_VERSION, Baseline
from quantir.coverage.page import render_page
from quantir.coverage.report import Report
from quantir.coverage.survey import Survey, check
from quantir.coverage.target import BUILT_IN, Target
from quantir.data.files import atomic_write
from quantir.runtime.errors import InputError
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        metavar="MODEL",
        nargs="*",
        help="ONNX files or folders of them; or operators' names, such as QLinearConv",
    )
    add(
        "--target",
        metavar="FILE",
        help=f"{', '.join(BUILT_IN)}, or a chip's TOML file: show what stays on the host",
    )
    add("--rounding", choices=ROUNDINGS, help="with --target: judge the models in integers only")
    add_import_arguments(parser)
    add_fusion_argument(parser)
    add_dim_argument(parser)
    add("--json", action="store_true", help="print JSON, with no list cut short")
    add("--baseline", metavar="FILE", help="exit 1 only if something is worse than in this JSON")
    add("--html", metavar="FILE", help="write a page: what runs where, and what to build next")


def execute(arguments: argparse.Namespace) -> int:
    names = arguments.models
    if not names or (not arguments.target and all(map(_is_operator, names))):
        for flag in ("target", "rounding", "dim", "limit", "baseline", "html"):
            if getattr(arguments, flag):
                raise InputError(f"--{flag} needs a model, or a folder of them")
        if not arguments.fuse_qdq:
            raise InputError("--no-fuse-qdq needs a model, or a folder of them")
        return show_operators(names, arguments.json) if names else show_table(arguments.json)
    target = _target(arguments)
    baseline = Baseline(arguments.baseline, arguments.target) if arguments.baseline else None
    result = check(
        names if names[1:] else names[0],
        fuse_qdq=arguments.fuse_qdq,
        limits=limits_of(arguments),
        shapes=dict(arguments.dim),
        target=target,
    )
    content = {"version": FORMAT_VERSION, "ok": result.ok, **asdict(result)}
    if baseline:
        content["worse"] = baseline.worse(content, names[0])
    if arguments.html:
        _write_page(arguments, result, content.get("worse"))
    if arguments.json:
        print(json.dumps(content, indent=1))
    else:
        print_result(result, names[0], content.get("worse"))
    if baseline:
        return 1 if content["worse"] else 0
    if errors := content.get("errors"):
        more = f" and {len(errors) - 1} more" * (len(errors) > 1)
        raise InputError(f"could not check path '{next(iter(errors))}'{more}")
    return 0 if result.ok else 1


def _is_operator(name: str) -> bool:
    """A file of that name wins."""
    plain = re.fullmatch(r"[A-Za-z](?:[\w.-]|::)*", name) and not name.lower().endswith(".onnx")
    return bool(plain) and not os.path.lexists(name)


def _target(arguments: argparse.Namespace) -> Target | None:
    if arguments.target is None:
        if arguments.rounding:
            raise InputError("--rounding needs --target")
        return None
    target = Target.load(arguments.target, rounding=arguments.rounding)
    if not arguments.fuse_qdq and target.needs_fusion:
        raise InputError(f"--no-fuse-qdq does not apply to --target {arguments.target}")
    return target


def _write_page(
    arguments: argparse.Namespace, result: Report | Survey, worse: list[str] | None
) -> None:
    survey = result if isinstance(result, Survey) else Survey()
    if isinstance(result, Report):
        survey.add(arguments.models[0], result)
        survey.rank()
    page = render_page(survey, arguments.target and Path(arguments.target).name, worse)
    with atomic_write(arguments.html) as file:
        file.write(page.encode())
