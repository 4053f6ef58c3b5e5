"""A mixture of experts whose weights stay packed until a token chooses them."""

import math
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from quantir.op_converters.formulas import formula
from quantir.op_converters.quantized.packing import unpack
from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.shared.checks import check_shape
from quantir.op_converters.shared.low_bit_product import (
    INT8_ACTIVATIONS,
    LONGEST_ROUNDED_BLOCK,
    low_bit_product,
)
from quantir.op_converters.shared.mixtures import (
    Activation,
    Projection,
    as_rows,
    mixture,
    refuse_inputs,
    routing_shares,
)
from quantir.op_converters.shared.unpacking import unpack_codes
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import (
    BFLOAT16,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT_TYPES,
    INT64,
    DType,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank

_FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)
# By quant_type, the block size and the type of the scales.
_FLOAT4_FORMATS = {"fp4": (32, FLOAT8_E8M0), "nvfp4": (16, np.dtype(ml_dtypes.float8_e4m3fn))}
_TILE = 64  # the codes of one row that the prepacked layout keeps together
_LEAST_SHARE = 1e-8  # ONNX Runtime passes over an expert whose share is no more


class _Format(NamedTuple):
    quant_type: str
    bits: int
    block: int
    """0 for one scale per row."""
    prepacked: bool
    accuracy_level: int
    activations: DType

    def layer(
        self, b: Builder, data: Value, scales: Value | None, bias: Value | None,
        zero_points: Value | None, global_scale: Value | None,
    ) -> Projection:  # fmt: skip
        if scales is None:
            raise ModelError("the experts' scales are missing")
        check_choice("the weights' type", data.dtype.name, ["uint8"])
        check_rank(data, 3, "the experts' weights")
        width = scales.size(1)
        depth = data.size(1) * data.size(2) * 8 // self.bits // max(width, 1)
        rows = as_rows(b, data, width, depth, self.bits)
        if scales.rank == 2:
            check_shape(zero_points, (None, -(-width * self.bits // 8)), "the zero points")
        else:
            count = -(-depth // (self.block or depth))
            check_shape(scales, (None, width, count), "the scales")
            check_shape(zero_points, (None, width, -(-count * self.bits // 8)), "the zero points")
        if self.prepacked:
            refuse_inputs(zero_points=zero_points)
        elif self.bits < 8 and data.size(1) != width:  # ONNX Runtime has two readings of these
            raise UnsupportedError(f"weights {data.type} must have their {width} rows on axis 1")
        if self.quant_type != "int":
            check_dtype(scales, [_FLOAT4_FORMATS[self.quant_type][1]], "the scales")
            check_rank(scales, 3, "the scales")
            check_shape(global_scale, (None,), "the global scale")
            if global_scale is None and self.quant_type == "nvfp4":
                raise ModelError("quant_type='nvfp4' needs fc1_global_scale and fc2_global_scale")
            return Projection(depth, width, self._float_product, [rows, scales, global_scale], bias)
        refuse_inputs(global_scale=global_scale)
        check_dtype(scales, FLOAT_TYPES, "the scales")
        if self.prepacked and (width % (16 // self.bits) or depth % _TILE):
            raise ModelError(f"{width} by {depth} weights do not fill the prepacked layout's tiles")
        rows = _untiled(b, rows, self.bits) if self.prepacked else rows
        product = partial(self._integer_product, self._rounds_input(data, scales, zero_points))
        return Projection(depth, width, product, [rows, scales, zero_points], bias)

    def _rounds_input(self, data: Value, scales: Value, zero_points: Value | None) -> bool:
        """ONNX Runtime does where it can hand the weights to MatMulNBits's 8-bit kernels."""
        asked = self.bits == 8 or (self.bits == 4 and self.accuracy_level == INT8_ACTIVATIONS)
        stored = all(x.constant is not None for x in (data, scales, zero_points) if x)
        whole = scales.dims[1:] == (data.size(1), data.size(2) * 8 / self.bits / (self.block or 1))
        fits = whole and 0 < self.block <= LONGEST_ROUNDED_BLOCK
        return asked and stored and fits and not self.prepacked

    def _codes(self, b: Builder, data: Value, count: int) -> Value:
        if self.bits == 3:
            return unpack(b, data, b.constant(count, INT64), bits=3)
        return unpack_codes(b, data, self.bits, count)

    def _integer_product(
        self, rounds: bool, b: Builder, rows: Value, data: Value, scales: Value,
        zero_points: Value | None,
    ) -> Value:  # fmt: skip
        width, depth = data.size(0), rows.size(1)
        codes = self._codes(b, data, depth)
        block, count = (self.block, scales.size(1)) if scales.rank == 2 else (0, 1)
        if self.prepacked:
            rows, codes = _in_one_order(b, rows, codes, self.bits, block)
        scale = b.cast(b.reshape(scales, [width, count]), FLOAT32)
        zero_point = b.constant(2 ** (self.bits - 1), codes.dtype)
        if zero_points is not None:
            zero_point = b.reshape(self._codes(b, zero_points, scales.size(-1)), [width, count])
        return low_bit_product(b, rows, codes, scale, zero_point, block or depth, rounds)

    def _float_product(
        self, b: Builder, rows: Value, data: Value, scales: Value, global_scale: Value | None
    ) -> Value:
        """As in ONNX Runtime, the scales and the weights are rounded to 16 bits."""
        codes = b.emit(p.UNPACK, data, dtype=_FLOAT4, count=rows.size(1))
        scale = b.cast(scales, FLOAT32)
        scale = scale if global_scale is None else b.mul(scale, global_scale)
        scale = b.cast(scale, FLOAT16 if self.activations == FLOAT16 else BFLOAT16)
        return low_bit_product(b, rows, codes, scale, b.constant(0, _FLOAT4), self.block)


def _untiled(b: Builder, stack: Value, bits: int) -> Value:
    """Whole rows, from the layout that suits the tensor cores of NVIDIA's Ampere."""
    (count, width, length), ways, tile = map(stack.size, range(3)), 16 // bits, _TILE * bits // 8
    tiles = b.reshape(stack, [count, width // ways, length // tile, ways, tile])
    return b.reshape(b.transpose(tiles, (0, 1, 3, 2, 4)), [count, width, length])


def _in_one_order(
    b: Builder, rows: Value, codes: Value, bits: int, block: int
) -> tuple[Value, Value]:
    """That layout also shuffles each run of 8 * ways codes.

    Each of its four words takes every fourth pair: first halves, then second ones. Where no run
    spans two blocks, shuffling the input instead lets the codes stay packed.
    """
    ways = 16 // bits
    places = np.arange(codes.size(1)).reshape(-1, 4, 2, ways).transpose(0, 3, 1, 2).ravel()
    if block % (8 * ways):
        return rows, b.gather(codes, b.constant(places), 1)
    return b.gather(rows, b.constant(places.argsort()), 1), codes


@converter("QMoE", versions=(1,), domain=MICROSOFT)
@formula
def qmoe(
    b: Builder, x: Value, router_probs: Value, fc1: Value, fc1_scales: Value | None,
    fc1_bias: Value | None, fc2: Value, fc2_scales: Value | None, fc2_bias: Value | None = None,
    fc3: Value | None = None, fc3_scales: Value | None = None, fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None, fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None, router_weights: Value | None = None,
    fc1_global_scale: Value | None = None, fc2_global_scale: Value | None = None, /, *,
    accuracy_level: int = 0, activation_alpha: float = 1.0, activation_beta: float = 0.0,
    activation_type: str = "relu", block_size: int = 0, expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None, fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None, k: int = 1, normalize_routing_weights: int = 0,
    quant_type: str = "int", swiglu_fusion: int = 0, swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0, use_sparse_mixer: int = 0, weights_prepacked: int = -1,
) -> Value:  # fmt: skip
    check_choice("use_sparse_mixer", use_sparse_mixer, [0])
    check_choice("quant_type", quant_type, ["int", *_FLOAT4_FORMATS])
    bits, integers = expert_weight_bits, quant_type == "int"
    check_choice("expert_weight_bits", bits, [2, 3, 4, 8] if integers else [4])
    overrides = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    for number, own in enumerate(overrides, 1):
        check_choice(f"fc{number}_expert_weight_bits", own or bits, [bits])
    layouts = {2: [-1, 0, 1], 3: [0], 4: [-1, 0, 1], 8: [-1, 0]}[bits] if integers else [1]
    check_choice("weights_prepacked", weights_prepacked, layouts)
    if not integers:
        own = _FLOAT4_FORMATS[quant_type][0]
        check_choice("block_size", block_size := block_size or own, [own])
    if block_size < 0:
        raise ModelError(f"block_size={block_size} cannot be negative")
    prepacked = weights_prepacked == 1
    form = _Format(quant_type, bits, block_size, prepacked, accuracy_level, x.dtype)
    first = form.layer(b, fc1, fc1_scales, fc1_bias, fc1_zero_points, fc1_global_scale)
    second = form.layer(b, fc2, fc2_scales, fc2_bias, fc2_zero_points, fc2_global_scale)
    if fc3 is None:
        refuse_inputs(fc3_scales=fc3_scales, fc3_bias=fc3_bias, fc3_zero_points=fc3_zero_points)
    elif not integers:  # there is no input for its global scale
        refuse_inputs(fc3_experts_weights=fc3)
    third = form.layer(b, fc3, fc3_scales, fc3_bias, fc3_zero_points, None) if fc3 else None
    swiglu = swiglu_limit, swiglu_fusion, swiglu_limit_after_activation
    activation = Activation(activation_type, activation_alpha, activation_beta, *swiglu)

    # ONNX Runtime has one kernel for the formats that it shares with GPUs, which normalizes only
    # a softmax, and one for the others, which always normalizes a softmax.
    normalize = normalize_routing_weights == 1
    if prepacked or bits == 3:
        normalize &= not router_weights
        shares = routing_shares(b, router_probs, router_weights, k, normalize, first_wins=True)
    else:
        shares = routing_shares(b, router_probs, router_weights, k, normalize or not router_weights)
        shares = b.where(b.less(_LEAST_SHARE, shares), shares, 0)
    return mixture(b, x, shares, activation, first, second, third)
