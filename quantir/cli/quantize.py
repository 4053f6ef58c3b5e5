"""Quantize a float model: statically on sample data, dynamically, or only its weights."""

import argparse
from dataclasses import fields
from pathlib import Path

from quantir.cli.options import add_model_arguments, limits_of
from quantir.data.files import together
from quantir.quantizer.calibration.data import DataFolder, find_batches
from quantir.quantizer.calibration.images import is_image
from quantir.quantizer.calibration.statistics import METHODS
from quantir.quantizer.options import CHOICES, Options
from quantir.quantizer.planning.alignment import DEFAULT_POLICIES, POLICIES
from quantir.quantizer.quantization import prepare
from quantir.runtime.errors import InputError
from quantir.runtime.ir.printer import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT.onnx", required=True, help="where to write")

    add = parser.add_argument_group("scheme").add_argument
    add("--scheme", choices=CHOICES["scheme"], default="static", help="what is quantized (static)")
    add(
        "--format",
        choices=CHOICES["format"],
        help="standard or fused operators (qdq, but for 4 bits)",
    )
    add("--integer-only", action="store_true", help="leave nothing in floats, as TFLite needs")
    add(
        "--state",
        metavar="OUTPUT=INPUT",
        action="append",
        default=[],
        help="an output that feeds an input in a stream, whose steps are the batches in order",
    )

    add = parser.add_argument_group("calibration").add_argument
    add("--data", metavar="FOLDER", help=".npz, .npy or image files, each one batch")
    add("--method", choices=METHODS, help="how ranges are chosen (by their effect on the outputs)")
    add("--percentile", metavar="P", type=float, help="the share kept (99.999)")
    add("--ranges", metavar="FILE", help="use saved ranges instead of calibrating")
    add("--save-ranges", metavar="FILE", help="save the ranges as JSON")

    add = parser.add_argument_group("scoring").add_argument
    add("--evaluate", metavar="FOLDER", help="data to score on (a held-back share of --data)")
    add("--target-db", metavar="DB", type=float, help="what each output must reach (10)")
    add("--max-drop", metavar="POINTS", type=float, help="of top-1 accuracy on folders of classes")
    add("--rank", action=argparse.BooleanOptionalAction, help="rank layers by error (if quick)")

    add = parser.add_argument_group("images").add_argument
    add("--image-size", metavar="H[,W]", type=_integers, help="scale and crop (the model's size)")
    add("--image-mean", metavar="R,G,B", type=_floats, help="subtracted from 0..1 (required)")
    add("--image-deviation", metavar="R,G,B", type=_floats, help="then divided by (required)")

    add = parser.add_argument_group("quantization").add_argument
    add(
        "--per-channel-activations",
        action=argparse.BooleanOptionalAction,
        help="give each channel its own scale (where that helps)",
    )
    add("--activations", choices=CHOICES["activations"], default="uint8", help="their type (uint8)")
    add(
        "--sixteen-bit",
        metavar="NODE",
        action="append",
        default=[],
        help="give 16 bits to the inputs and the result of these nodes",
    )
    add("--weight-bits", type=int, choices=CHOICES["weight_bits"], default=8, help="in blocks (8)")
    add("--block-size", type=int, choices=CHOICES["block_size"], default=32, help="of those (32)")
    add("--symmetric", action="store_true", help="put zero in the middle of the codes")
    add(
        "--align",
        metavar="[OPERATOR=]POLICY",
        action="append",
        default=[],
        help=f"share scales around {', '.join(DEFAULT_POLICIES)}: {', '.join(POLICIES)}",
    )
    add("--equalize", action="store_true", help="even out all channels that weights can")
    add(
        "--no-bias-correction",
        dest="bias_correction",
        action="store_false",
        help="do not cancel the mean error of rounding the weights",
    )
    add(
        "--error-compensation",
        action=argparse.BooleanOptionalAction,
        help="let each weight make up for others' rounding (with --scheme weights and --data)",
    )
    add("--reduce-range", action="store_true", help="7-bit weights")
    add("--full-range", action="store_true", help="all 8 bits, though some runtimes then saturate")
    add(
        "--exclude",
        metavar="NODE",
        action="append",
        default=[],
        help="leave in floats the nodes with this name, operator or wildcard pattern",
    )


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    states = dict(text.partition("=")[::2] for text in arguments.state)
    given = {**vars(arguments), "align": _policies(arguments.align), "states": states}
    options = Options(**{each.name: given.get(each.name, each.default) for each in fields(Options)})
    data, evaluation = _folders(arguments)
    limits = limits_of(arguments)
    result = prepare(arguments.model, data, evaluation, options, limits, summarized=True)
    with together():
        if arguments.save_ranges and result.summary:
            result.summary.ranges.save(arguments.save_ranges)
        weights = result.serializer.save(Path(arguments.output))
    beside = f" and {weights}, which must stay beside it" if weights else ""
    print(printable(f"Wrote {arguments.output}{beside}"), result.summary, sep="\n")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    """Before the work, so that a mistake costs no wait."""
    static = arguments.scheme == "static"
    if static and arguments.data is None and arguments.ranges is None:
        raise InputError("there is no calibration data: give --data FOLDER, or --ranges FILE")
    if arguments.save_ranges and not static:
        raise InputError("only the static scheme has ranges to save")


def _folders(arguments: argparse.Namespace) -> list[DataFolder | None]:
    """The calibration and the evaluation data. The flags for images go to those that have some."""
    paths = arguments.data, arguments.evaluate
    given = {name: getattr(arguments, f"image_{name}") for name in ("size", "mean", "deviation")}
    images = [x for x in paths if x and any(map(is_image, find_batches(Path(x)).batches))]
    if not images and any(value is not None for value in given.values()):
        raise InputError("the flags for images need images in --data or --evaluate")
    return [None if x is None else DataFolder(x, **given if x in images else {}) for x in paths]


def _policies(texts: list[str]) -> dict[str, str]:
    policies: dict[str, str] = {}
    for text in texts:
        op_type, _, policy = text.rpartition("=")
        policies |= dict.fromkeys([op_type] if op_type else DEFAULT_POLICIES, policy)
    return policies


def _integers(text: str) -> int | tuple[int, ...]:
    sizes = tuple(map(int, text.replace("x", ",").split(",")))
    return sizes[0] if len(sizes) == 1 else sizes


def _floats(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
