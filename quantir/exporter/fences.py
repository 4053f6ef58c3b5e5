"""Keeps ONNX Runtime and OpenVINO from the rewrites that they get wrong.

A fence is a node that changes no value, but hides what makes an operand from the node that reads
it. quantir's importer drops a Concat or a Clip, and its passes drop a Max before a QuantizeLinear.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from onnx import helper

from quantir.exporter.nodes import Body, OnnxNode
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT16, INT8, INT64, UINT8, is_float, to_onnx
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import TensorType, element_count, static_shape

_KEEP_CODES = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_MOVES = (*_KEEP_CODES, "Cast", "Dropout", "Flatten", "Identity")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SELECTIONS = (*_MOVES, "DepthToSpace", "Expand", "Gather", "Split", "Tile")
_QUANTIZE_RIGHTLY = (
    *(*_PRODUCTS, "Add", "AveragePool", "GlobalAveragePool", "LayerNormalization", "LeakyRelu"),
    *("Mul", "Resize", "Sigmoid", "Softmax"),
)
"""Runtimes fuse a QuantizeLinear into the node before it. With these that pays, and is tested."""
_ELEMENTWISE = ("Add", "HardSwish", "LayerNormalization", "LeakyRelu", "Mul", "Sigmoid")
"""And with these also if each channel has a scale of its own."""


class _Fence(Enum):
    CONCAT = auto()
    """Of one input. It stops ONNX Runtime's fusions."""
    CLIP = auto()
    """Without bounds. It stops OpenVINO's patterns too, but scales and codes move past it."""
    MAX = auto()
    """With minus infinity, which they do not pass."""
    RELU = auto()
    """Before codes that saturate at zero anyway. A Max with zero, if they need a Max too."""
    CAST = auto()
    """To the same type."""
    RESHAPE = auto()
    """Flat and back. ONNX Runtime moves a Transpose past all the others."""


class Fences:
    def __init__(self, body: Body) -> None:
        nodes = list(body.walk())
        self._makers = {value: node for node in nodes for value in node.outputs}
        quantizers = [node for node in nodes if node.op_type == "QuantizeLinear"]
        self._quantized = {node.inputs[0] for node in quantizers}
        self._has_bytes = any(node.outputs[0].dtype in EIGHT_BIT for node in quantizers)
        self._convolves = self._has_bytes and any(x.op_type in _PRODUCTS[:2] for x in nodes)
        self._transposed: set[Value] = set()
        for node in nodes:
            passes_on = node.op_type not in (*_PRODUCTS, "Reshape", "Shape")
            if node.op_type == "Transpose" or (passes_on and self._transposed & {*node.inputs}):
                self._transposed.update(node.outputs)

    def into(self, body: Body) -> Body:
        return replace(body, nodes=tuple(new for node in body.nodes for new in self._fenced(node)))

    def _fenced(self, node: OnnxNode) -> Iterator[OnnxNode]:
        inputs = list(node.inputs)
        for index, fence in self._needed(node).items():
            if (x := inputs[index]) and (nodes := _write(fence, x, node)):
                inputs[index] = nodes[-1].outputs[0]
                yield from nodes
        bodies = {k: self.into(v) for k, v in node.attributes.items() if isinstance(v, Body)}
        yield replace(node, inputs=tuple(inputs), attributes={**node.attributes, **bodies})

    def _needed(self, node: OnnxNode) -> dict[int, _Fence]:
        """By the place of each operand that needs one."""
        op_type, (x, y, *_) = node.op_type, (*node.inputs, None, None)
        if op_type == "QuantizeLinear":
            return {0: fence} if (fence := self._for_quantizer(node, _first(node))) else {}
        if op_type == "AveragePool" and self._quantized and (found := self._for_pool(node, x)):
            return found
        fills = op_type == "Pad" and any(v and v.scalar() != 0 for v in node.inputs[2:3])
        if (fills or (op_type == "Clip" and any(node.inputs[1:]))) and self._codes(x):
            return {0: _Fence.MAX}  # OpenVINO would give these numbers wrong codes
        sums = op_type == "ReduceSum" and not node.source
        if sums and (codes := self._codes(x)) and codes.dtype == INT8:
            return {0: _Fence.MAX}  # OpenVINO may sum them wrongly
        if op_type == "Resize" and self._convolves and x in self._transposed:
            return {0: _Fence.RESHAPE}  # ONNX Runtime may turn it to axes that it cannot resize
        found = self._for_product(node, x, y) if op_type in _PRODUCTS else {}
        for place, operand in enumerate(node.inputs):
            if operand and (fence := self._for_operand(node, operand)):
                found.setdefault(place, fence)
        return found

    def _for_quantizer(self, node: OnnxNode, x: Value) -> _Fence | None:
        if _rectifies(node) and (_has_channels(node) or not self._made(x, "Relu")):
            return _Fence.RELU  # OpenVINO drops codes of 16 bits, and with them their saturation
        source = self._maker(x, (*_SELECTIONS, "Clip", "Relu"))
        if source is None or source.op_type == "Max":
            return None
        reals = [self._made(each, "DequantizeLinear", _MOVES) for each in source.inputs]
        copied = self._made(x, "DequantizeLinear", _SELECTIONS)
        if any(map(_has_channels, [node, copied, *reals])):  # QLinear operators refuse such scales
            return _Fence.MAX
        if _scales_channels(self._maker(x, ())):  # OpenVINO makes that a part of the quantizer
            is_direct = source is self._maker(x, ("Clip", "Relu"))
            return None if is_direct and source.op_type in _ELEMENTWISE else _Fence.MAX
        if copied or source.op_type in _QUANTIZE_RIGHTLY:
            return None
        # OpenVINO quantizes each part of a Concat by itself, as unsigned, unless it has codes.
        joins_codes = self._made(x, "Concat") and all(reals) and node.outputs[0].dtype == UINT8
        return None if joins_codes else _Fence.MAX

    def _for_operand(self, node: OnnxNode, x: Value) -> _Fence | None:
        op_type, real = node.op_type, self._made(x, "DequantizeLinear")
        is_coded = node.outputs[0] in self._quantized
        if real and op_type in _PRODUCTS and self._has_bytes and _first(real).dtype.itemsize == 2:
            return _Fence.MAX  # OpenVINO would give these codes 8 bits, as the others have
        if _has_channels(real) and not is_coded and op_type not in ("Add", "Max", "Mul"):
            return _Fence.CONCAT  # ONNX Runtime's fusions take one scale
        if _scales_channels(mul := self._maker(x, ())) and mul and self._codes(_first(mul)):
            vectors = any(v and v.constant is not None and v.constant.size > 1 for v in node.inputs)
            if vectors or op_type not in _ELEMENTWISE:
                return _Fence.MAX  # OpenVINO would move the scales past it, along any axis
        if op_type in _KEEP_CODES and not is_coded and _cannot_be_copied(real):
            return _Fence.CONCAT
        if op_type == "Add" and self._is_no_gemm(x):
            return _Fence.CONCAT
        if op_type == "Mul" and all(map(self._are_cast_codes, node.inputs)):
            return _Fence.CLIP  # OpenVINO would take one for the other's scale
        if self._convolves and (shape := self._made(x, "Shape")) and _has_open_sizes(_first(shape)):
            return _Fence.CLIP  # OpenVINO would read them off a Conv's sums, and lose its bias
        if self._made(x, "ConcatFromSequence") or self._made(x, "SequenceAt"):
            return _Fence.CAST  # OpenVINO must know a type to quantize, and these leave it open
        return None

    def _for_product(self, node: OnnxNode, x: Value | None, y: Value | None) -> dict[int, _Fence]:
        weights, real = self._codes(y), self._made(x, "DequantizeLinear")
        if x is y and self._quantized and _first(node).dtype == FLOAT16:
            return {1: _Fence.CONCAT}  # ONNX Runtime fails as it folds a scale into the product
        if weights is None:  # ONNX Runtime would quantize a weight that was left in floats
            return {0: _Fence.CONCAT} if self._codes(x) else {}
        if weights.constant is None:  # OpenVINO's sums would saturate
            return {1: _Fence.CLIP} if weights.dtype == INT8 else {}
        # Both would round the input to 8 bits, and OpenVINO misplaces a pointwise Conv's axes.
        if node.op_type.startswith("Conv") and math.prod(weights.constant.shape[2:]) > 1:
            return {}
        rounding = self._made(x, "Round", (*_MOVES, "Mul"))
        if rounding and rounding.origin == node.origin:  # a MatMulNBits has asked for that
            return {}
        if real is None or (node.op_type == "Conv" and _is_dynamic(real)):
            return {1: _Fence.CONCAT}  # OpenVINO crashes if a Clip reads a node that it refuses
        return {} if _first(real).dtype in EIGHT_BIT else {1: _Fence.CLIP}

    def _for_pool(self, node: OnnxNode, x: Value | None) -> dict[int, _Fence]:
        copied = node.source.attribute if node.source else ()
        given = {**{a.name: helper.get_attribute_value(a) for a in copied}, **node.attributes}
        counts, real = given.get("count_include_pad"), self._made(x, "DequantizeLinear")
        padded = any(given.get("pads", ())) or "SAME" in str(given.get("auto_pad"))
        has_offset = not real or any(z and z.scalar() != 0 for z in real.inputs[2:])
        if has_offset and ((counts and padded) or self._made(x, "Pad", _MOVES)):
            return {0: _Fence.MAX}  # OpenVINO would pad with the code 0, not with the zero point
        unusual = max(given.get("dilations", [1])) > 1 or (counts and given.get("ceil_mode"))
        return {0: _Fence.CONCAT} if unusual else {}  # QLinearAveragePool has other windows

    def _is_no_gemm(self, x: Value | None) -> bool:
        """Whether it is a product that ONNX Runtime must not make a Gemm between two reshapes.

        It could not quantize the first of those, and would round dynamic codes once more.
        """
        product = self._made(x, "MatMul")
        real = self._made(product.inputs[0], "DequantizeLinear") if product else None
        if real is None or len(_first(real).shape or ()) == 2:
            return False
        return _is_dynamic(real) or _cannot_be_copied(real)

    def _are_cast_codes(self, x: Value | None) -> bool:
        cast = self._made(x, "Cast", ("Sub",))
        return cast is not None and _first(cast).dtype in EIGHT_BIT

    def _made(
        self, x: Value | None, op_type: str, through: tuple[str, ...] = ()
    ) -> OnnxNode | None:
        """The node of that operator which makes `x`, directly or through some others."""
        node = self._maker(x, through)
        return node if node and node.op_type == op_type else None

    def _maker(self, x: Value | None, through: tuple[str, ...]) -> OnnxNode | None:
        node = self._makers.get(x) if x else None
        while node and (node.op_type in through or (through and _scales_channels(node))):
            node = self._makers.get(_first(node))
        return node

    def _codes(self, x: Value | None) -> Value | None:
        node = self._made(x, "DequantizeLinear", _MOVES)
        return _first(node) if node else None


def _write(fence: _Fence, x: Value, reader: OnnxNode) -> list[OnnxNode]:
    def node(op_type: str, result: TensorType, *others: Value, **attributes: int) -> OnnxNode:
        outputs = (Value(result),)
        return OnnxNode(op_type, (x, *others), outputs, attributes, reader.opset, reader.origin)

    if fence is _Fence.CLIP or (fence is _Fence.CONCAT and not x.shape):  # a scalar has no axis
        return [node("Clip", x.type)]
    if fence is _Fence.CONCAT:
        return [node("Concat", x.type, axis=0)]
    if not is_float(x.dtype):  # the rewrites that the others stop do not reach integers
        return []
    if fence is _Fence.RELU and not _has_channels(reader):
        return [node("Relu", x.type)]
    if fence in (_Fence.MAX, _Fence.RELU):
        bound = np.array(-math.inf if fence is _Fence.MAX else 0, x.dtype)
        return [node("Max", x.type, Value.of(bound))]
    if fence is _Fence.CAST:
        return [node("Cast", x.type, to=to_onnx(x.dtype))]
    shape = node("Shape", TensorType(INT64, (None,)))
    flat = node("Flatten", TensorType(x.dtype, (1, None)), axis=0)
    return [shape, flat, replace(node("Reshape", x.type), inputs=(*flat.outputs, *shape.outputs))]


def _has_channels(node: OnnxNode | None) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear of an activation has several scales."""
    if node is None or _first(node).constant is not None:
        return False
    return any(scale and element_count(scale.shape) != 1 for scale in node.inputs[1:2])


def _scales_channels(node: OnnxNode | None) -> bool:
    """Whether it is a Mul that runtimes take for a part of a scale."""
    factor = node.inputs[1] if node and node.op_type == "Mul" else None
    return factor is not None and factor.constant is not None and factor.constant.size > 1


def _has_open_sizes(image: Value) -> bool:
    return image.shape is None or static_shape(image.shape[2:]) is None


def _first(node: OnnxNode) -> Value:
    return next(filter(None, node.inputs))


def _rectifies(quantize: OnnxNode) -> bool:
    """Whether its codes have 16 bits, and the lowest stands for zero."""
    codes, zeros = quantize.outputs[0].dtype, filter(None, quantize.inputs[2:])
    return codes.itemsize == 2 and any(np.all(z.constant == np.iinfo(codes).min) for z in zeros)


def _is_dynamic(real: OnnxNode) -> bool:
    return any(each and each.constant is None for each in real.inputs[1:])


def _cannot_be_copied(real: OnnxNode | None) -> bool:
    """From opset 21, ONNX Runtime fails to load if it carries signed codes past a reshape."""
    return real is not None and real.opset >= 21 and _first(real).dtype == INT8
