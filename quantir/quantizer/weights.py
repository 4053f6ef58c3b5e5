"""A layer's weight and bias as integers, with per-channel activation scales folded in."""

from typing import NamedTuple

import numpy as np

from quantir.quantizer.layers import Layer
from quantir.quantizer.parameters import SMALLEST_SCALE, Parameters
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, Array

_LARGEST_BIAS = 2.0**30


class IntegerLayer(NamedTuple):
    weight: Array
    scale: Array
    """The weight's, for each output channel. The bias's is this times the input's widest scale."""
    bias: Array


def quantize_layer(
    layer: Layer, source: Parameters, mean: Array | None, largest_code: int
) -> IntegerLayer:
    """The layer for an input that is read with its widest scale in every channel.

    With the `mean` of each input channel, the bias cancels the mean error of rounding the weight.
    """
    relative = np.broadcast_to(source.relative, layer.reads.size)
    weight = layer.weight * layer.along_inputs(relative)
    rows = weight.reshape(len(weight), -1)
    # Where the weights are tiny beside the bias, a finer scale would overflow the bias's int32.
    for_bias = np.abs(layer.bias) / (float(source.widest) * _LARGEST_BIAS / 2)
    scale = np.maximum(np.abs(rows).max(1) / largest_code, np.maximum(for_bias, SMALLEST_SCALE))
    codes = np.rint(weight / layer.along_outputs(scale))
    bias = layer.bias
    if mean is not None:
        error = (codes * layer.along_outputs(scale) - weight) * layer.along_inputs(mean / relative)
        bias = bias - error.reshape(rows.shape).sum(1)
    bias = np.rint(bias / (scale * float(source.widest))).clip(-_LARGEST_BIAS, _LARGEST_BIAS)
    return IntegerLayer(codes.astype(INT8), scale, bias.astype(INT32))


def quantize_table(table: Array) -> tuple[Array, Parameters]:
    """An embedding table with a scale for each column, which any choice of rows keeps."""
    largest = np.abs(table).max(0).astype(FLOAT64)
    scale = np.maximum(largest / 127, SMALLEST_SCALE).astype(FLOAT32)
    return np.rint(table / scale).astype(INT8), Parameters(scale, np.zeros((), INT8), -1)
