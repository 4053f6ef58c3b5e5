"""The ways in which `run` and `compare` are given a model's inputs and told how to run it."""

import argparse
from collections.abc import Mapping
from typing import Any

from quantir.cli.options import add_dim_argument, add_fusion_argument
from quantir.data.array_files import read_array, read_arrays
from quantir.data.random_inputs import random_inputs
from quantir.importer.input_shapes import fixed_shapes
from quantir.runtime.engine import KERNEL_CHOICES
from quantir.runtime.errors import InputError
from quantir.runtime.ir.containers import Kind, kind_of, layers
from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.types import format_shape, shapes_conflict


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    inputs = parser.add_argument(
        "inputs",
        metavar="[INPUTS]",
        help="an .npz, .npy, .pb or .json file, or a test_data_set_N folder",
    )
    inputs.required = False  # with nargs="?", Python 3.11 rejects INPUTS that come after a flag
    parser.add_argument(
        "--input",
        metavar="NAME=FILE",
        action="append",
        default=[],
        help="take one input from a file",
    )
    parser.add_argument("--random", action="store_true", help="make up the inputs not given")
    add_dim_argument(parser)
    parser.add_argument("--seed", metavar="N", type=int, help="the seed for --random (default: 0)")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels", choices=KERNEL_CHOICES, default="auto", help="default: native if built"
    )
    parser.add_argument(
        "--threads",
        metavar="N",
        type=int,
        help="default: one for each core that the process may use",
    )
    add_fusion_argument(parser)
    parser.add_argument(
        "--round-halves",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="round float16 and bfloat16 after every operation, as the standard does (default)",
    )


def gather_inputs(
    arguments: argparse.Namespace,
    graph: Graph,
    fallback: Mapping[str, Array] | None = None,
    overridable: Mapping[str, DType] | None = None,
    is_fixed: bool = False,
) -> dict[str, Any]:
    """INPUTS, overridden by each --input, and completed by --random or else from `fallback`.

    They must have the sizes of --dim. A graph that `is_fixed` to those sees to that itself.
    """
    if not arguments.random and arguments.seed is not None:
        raise InputError("--seed only applies to --random")
    if (arguments.seed or 0) < 0:
        raise InputError(f"the seed must not be negative, but is {arguments.seed}")
    dtypes = {value.name: value.dtype for value in graph.inputs}
    stored = dict(overridable or {})
    arrays = {} if arguments.inputs is None else read_arrays(arguments.inputs, dtypes, also=stored)
    accepted = dtypes | stored
    singles: dict[str, Any] = {}
    for text in arguments.input:
        # Both a name and a path may hold an equals sign.
        names = [name for name in accepted if text.startswith(f"{name}=")]
        if not names:
            listed = ", ".join(map(repr, dtypes))
            raise InputError(f"--input takes NAME=FILE with one of {listed}, not '{text}'")
        if (name := max(names, key=len)) in singles:
            raise InputError(f"--input gives '{name}' twice")
        singles[name] = read_array(text[len(name) + 1 :], name, accepted[name])
    arrays |= singles
    if arguments.random:
        arrays = random_inputs(graph, dict(arguments.dim), arguments.seed or 0, arrays)
    arrays = {name: x for name, x in (fallback or {}).items() if name in dtypes} | arrays
    if arguments.dim and not is_fixed:
        _check_sizes(graph, dict(arguments.dim), arrays)
    required = any(kind_of(dtype) is not Kind.OPTIONAL for dtype in dtypes.values())
    if required and not arrays and arguments.inputs is None:
        listed = ", ".join(f"'{value.name}' ({value.type})" for value in graph.inputs)
        raise InputError(f"give an inputs file, --input or --random; the model takes {listed}")
    return arrays


def _check_sizes(graph: Graph, sizes: Mapping[str, int], arrays: Mapping[str, Any]) -> None:
    declared = {value.name: layers(value.type)[1].shape for value in graph.inputs}
    for name, shape in fixed_shapes(declared, sizes).items():
        if shapes_conflict(shape, found := getattr(arrays.get(name), "shape", None)):
            raise InputError(
                f"input '{name}' has shape {format_shape(found)}; expected {format_shape(shape)}"
            )
