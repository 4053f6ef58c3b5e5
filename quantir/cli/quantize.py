"""Quantize a float model to 8 bits, calibrating it on sample data."""

import argparse

from quantir.cli.options import add_model_arguments, limits_of
from quantir.files import atomic_write
from quantir.quantizer.alignment import DEFAULT_POLICIES, POLICIES
from quantir.quantizer.data import DataFolder
from quantir.quantizer.quantization import ACTIVATION_TYPES, WRITERS, quantize
from quantir.quantizer.statistics import METHODS
from quantir.quantizer.summary import Summary
from quantir.runtime.errors import InputError
from quantir.runtime.ir.printer import printable

_PASSED_ON = (
    *("method", "percentile", "symmetric", "ranges", "per_channel_activations", "activations"),
    *("format", "equalize", "bias_correction", "reduce_range", "exclude"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT.onnx", required=True, help="where to write")

    add = parser.add_argument_group("calibration").add_argument
    add("--data", metavar="FOLDER", help=".npz, .npy or image files, each one batch")
    add("--method", choices=METHODS, default="minmax", help="how ranges are chosen (minmax)")
    add("--percentile", metavar="P", type=float, default=99.999, help="the share kept (99.999)")
    add("--ranges", metavar="FILE", help="use saved ranges instead of calibrating")
    add("--save-ranges", metavar="FILE", help="save the ranges as JSON")

    add = parser.add_argument_group("images").add_argument
    add("--image-size", metavar="H[,W]", type=_integers, help="scale and crop (the model's size)")
    add("--image-mean", metavar="R,G,B", type=_floats, default=0.0, help="subtracted from 0..1")
    add("--image-deviation", metavar="R,G,B", type=_floats, default=1.0, help="then divided by")

    add = parser.add_argument_group("quantization").add_argument
    add("--per-channel-activations", action="store_true", help="give each channel its own scale")
    add("--activations", choices=ACTIVATION_TYPES, default="uint8", help="their type (uint8)")
    add("--symmetric", action="store_true", help="put zero in the middle of the codes")
    add("--format", choices=WRITERS, default="qdq", help="QDQ, or QLinear operators (qdq)")
    add(
        "--align",
        metavar="[OPERATOR=]POLICY",
        action="append",
        default=[],
        help=f"share scales around {', '.join(DEFAULT_POLICIES)}: {', '.join(POLICIES)}",
    )
    add("--equalize", action="store_true", help="even out the channels between adjacent layers")
    add(
        "--no-bias-correction",
        dest="bias_correction",
        action="store_false",
        help="do not cancel the mean error of rounding the weights",
    )
    add("--reduce-range", action="store_true", help="7-bit weights, for runtimes that saturate")
    add(
        "--exclude",
        metavar="NODE",
        action="append",
        default=[],
        help="leave in floats the nodes with this name, operator or wildcard pattern",
    )


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    summaries: list[Summary] = []
    with atomic_write(arguments.output) as file:  # opened first, so that a bad path costs no wait
        model = quantize(
            arguments.model,
            _data(arguments),
            align=_policies(arguments.align),
            report=summaries.append,
            limits=limits_of(arguments),
            **{name: getattr(arguments, name) for name in _PASSED_ON},
        )
        file.write(model.SerializeToString())
        (summary,) = summaries
        if arguments.save_ranges:
            summary.ranges.save(arguments.save_ranges)
    for line in f"Wrote {arguments.output}\n{summary}".split("\n"):
        print(printable(line))
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if arguments.data is None and arguments.ranges is None:
        raise InputError("there is no calibration data: give --data FOLDER, or --ranges FILE")
    if arguments.equalize and arguments.save_ranges:
        raise InputError("equalizing changes the ranges, so they cannot be saved for the original")


def _data(arguments: argparse.Namespace) -> DataFolder | None:
    if arguments.data is None:
        return None
    size, mean, deviation = arguments.image_size, arguments.image_mean, arguments.image_deviation
    return DataFolder(arguments.data, size=size, mean=mean, deviation=deviation)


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
