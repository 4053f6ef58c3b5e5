"""How each primitive is said. A function takes its operands' tensors and its attributes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx
from tvm.relax import op as R

from quantir import ir
from quantir.ir import primitives as p
from quantir.relax.export import is_narrow
from quantir.relax.writer import Size, Tensor, Writer, carrier, choose, constant, known, product

_OUT_OF_RANGE = "an index is out of range"
_SEE_WRAPS = p.DIV, p.MOD, p.LESS, p.EQUAL, p.MIN, p.MAX


def _is_float(x: Tensor) -> bool:
    return "float" in str(x.ty.dtype)


def _like(data: Any, x: Tensor) -> Tensor:
    return constant(data, x.ty.dtype)


def guarded(w: Writer, *operands: Tensor) -> list[Tensor]:
    """TVM simplifies `0 * x`, `x - x` and `x == x` as if no NaN came and no integer wrapped."""
    primitive, tensors = w.op.primitive, w.aligned(*operands)
    for n, value in enumerate(w.op.inputs):
        zero = primitive in (p.MUL, p.DIV, p.MOD) and value.scalar() == 0
        twice = primitive in (p.SUB, p.EQUAL) and n and operands[0].same_as(operands[1])
        near_end = value.dtype.kind == "i" and abs(value.scalar() or 0) >= 2**31 - 1
        wraps = primitive in (p.ADD, p.SUB, p.MUL) and (near_end or value.dtype in ("u4", "u8"))
        wraps |= primitive in _SEE_WRAPS and value.dtype in ("i4", "i8") and value.constant is None
        if wraps or ((zero or twice or (primitive is p.POW and n)) and _is_float(tensors[n])):
            tensors[n] = w.opaque(tensors[n])
        elif primitive is p.EQUAL and value.dtype == bool:  # for which TVM writes invalid code
            tensors[n] = R.astype(tensors[n], "int8")
    return tensors


def divide(w: Writer, a: Tensor, b: Tensor) -> Tensor:
    stored, (a, b), zero = w.op["b"].constant, guarded(w, a, b), _like(0, a)
    if not _is_float(a) and (stored is None or not stored.all()):
        w.refuse(R.equal(b, zero), "integer division by zero")
    if w.op["b"].dtype.kind == "i" and (stored is None or -1 in stored):
        sign = w[R.where(R.equal(b, _like(-1, b)), b, _like(1, b))]
        a, b = w[a * sign], w[b * sign]  # the lowest number by -1 would trap
    if w.op.primitive is p.DIV:
        return R.divide(a, b)
    rest = R.mod(a, b)  # floor_mod would round the quotient of floats
    return R.where(R.where(b < zero, zero < rest, rest < zero), rest + b, rest)


def extreme(w: Writer, a: Tensor, b: Tensor) -> Tensor:
    """Relax's give their second operand if either is NaN."""
    stored, (a, b) = w.op["b"].constant, guarded(w, a, b)
    y = (R.maximum if w.op.primitive is p.MAX else R.minimum)(b, a)
    may_be_nan = _is_float(b) and (stored is None or np.isnan(stored).any())
    return R.where(R.isnan(b), b, y) if may_be_nan else y


def tanh(w: Writer, x: Tensor) -> Tensor:
    """Relax's subtracts an exponential from 1, which leaves few digits near 0."""
    return R.where(R.abs(x) < _like(0.5, x), R.sinh(x) / R.cosh(x), R.tanh(x))


def cast(w: Writer, x: Tensor, *, dtype: Any) -> Tensor:
    if "bfloat16" in (w.op["x"].dtype.name, dtype.name):
        x = w[R.astype(x, "float32")]
    if _is_float(x) and "int" in dtype.name and dtype.itemsize < 4:  # to wrap as numpy does
        x = R.astype(R.round(x) if is_narrow(dtype) else x, "int32")
    y = w[R.astype(x, carrier(dtype))]
    return w.opaque(y) if dtype.name == "bfloat16" else _field(y, 0, dtype)


def _field(x: Tensor, first: Any, dtype: Any) -> Tensor:
    """The element that begins at bit `first` of each byte, if the type has under 8 bits."""
    if (spare := 8 - ir.bit_width(dtype)) <= 0:
        return x
    return R.right_shift(R.left_shift(x, _like(spare - first, x)), _like(spare, x))


def bitcast(w: Writer, x: Tensor, *, dtype: Any) -> Tensor:
    return _field(w[R.memory.view(x, dtype=carrier(dtype))], 0, dtype)


def unpack(w: Writer, x: Tensor, *, dtype: Any, count: int) -> Tensor:
    firsts, (*rows, length) = np.arange(0, 8, ir.bit_width(dtype)), w.shape(x)
    packed = R.astype(w.opaque(x), carrier(dtype))  # or TVM would unpack weights as it compiles
    w.require(length * len(firsts) >= count, "there are too few bytes")
    fields = _field(w[R.expand_dims(packed, -1)], firsts, dtype)
    return _cut(w, R.reshape(fields, [*rows, length * len(firsts)]), len(rows), 0, count)


def reshape(w: Writer, x: Tensor, _: Tensor, *, copy_zeros: bool) -> Tensor:
    old, new = w.shape(x), w.contents("shape")
    for axis, size in enumerate(new[: len(old)] if copy_zeros else ()):
        if known(size) is None and w.proves(size >= 0):
            # No exporter means to copy here, and allowing for it would blur all later sizes.
            w.require(tirx.any(size > 0, old[axis].equal(0)), "a size of 0 would be copied")
        else:
            new[axis] = w.simplify(choose(size.equal(0), old[axis], size))
    given = w.simplify(product([choose(size.equal(-1), 1, size) for size in new]))
    if has_rest := -1 in map(known, new):
        w.require(given > 0, "the size -1 is ambiguous")
    rest = product(old) // (given if has_rest else tirx.max(given, 1))
    new = [w.settled(choose(size.equal(-1), rest, size)) for size in new]
    w.require(product(new).equal(product(old)), "the sizes do not hold the elements")
    return R.zeros(new, x.ty.dtype) if 0 in map(known, new) else R.reshape(x, new)  # 0 would copy


def broadcast(w: Writer, x: Tensor, _: Tensor) -> Tensor:
    target = w[R.zeros(list(map(w.settled, w.contents("shape"))), x.ty.dtype)]  # only for its type
    x, target = w.aligned(x, target)
    return R.broadcast_to(x, w.shape(R.where(constant(True, "bool"), x, target)))


def concat(w: Writer, *parts: Tensor, axis: int) -> Tensor:
    sizes, fitted = w.shape(parts[0]), []
    for part in parts:
        sizes[axis] = w.shape(part)[axis]
        fitted.append(w.fit(part, sizes))
    return R.concat(fitted, axis)


def _cut(w: Writer, x: Tensor, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
    """`count` elements from `start` on, which must all exist."""
    x, start, count = w[x], w.simplify(start), w.settled(count)
    if known(step) != 1 or None in (known(start), known(count)):
        return R.take(x, w.arange(count) * w.vector(step) + w.vector(start), axis, "clip")
    whole = known(w.shape(x)[axis]) == known(count)
    return x if whole else R.strided_slice(x, [axis], [start], [start + count], assume_inbound=True)


def slice_(w: Writer, x: Tensor, *_: Tensor) -> Tensor:
    bounds = map(w.contents, ("starts", "ends", "axes", "steps"))
    for start, end, axis, step in zip(*bounds, strict=True):
        w.require(tirx.Not(step.equal(0)), "the step is 0")
        size, back = w.shape(x)[int(axis)], choose(step < 0, 1, 0)
        start = w.least(tirx.max(choose(start < 0, start + size, start), 0), size - back)
        end = w.least(tirx.max(choose(end < 0, end + size, end), -back), size - back)
        span, stride = (choose(step < 0, -n, n) for n in (end - start, step))
        count = tirx.ceildiv(tirx.max(span, 0), tirx.max(stride, 1))
        x = w[_cut(w, x, int(axis) % x.ty.ndim, start, count, step)]
    return x


def _led_by(w: Writer, fill: Tensor, x: Tensor, axis: int) -> Tensor:
    sizes = w.shape(x := w[x])
    return R.concat([w[R.broadcast_to(fill, [*sizes[:axis], 1, *sizes[axis + 1 :]])], x], axis)


def pad(w: Writer, x: Tensor, _: Tensor, fill: Tensor, *, mode: p.PadMode) -> Tensor:
    """Relax's takes only fixed amounts, and a fill that is a float."""
    sizes, pads = w.shape(x), w.contents("pads")
    for axis, size in enumerate(sizes):
        before, after = pads[axis], pads[axis + len(sizes)]
        if known(before) == known(after) == 0:
            continue
        places = w[w.arange(size + before + after) - w.vector(before)]
        if mode is p.PadMode.CONSTANT:
            places = R.where(places < w.vector(size), places + _like(1, places), _like(0, places))
            x = R.take(_led_by(w, fill, x, axis), places, axis, "clip")
            continue
        first, kept = tirx.max(-before, 0), size + tirx.min(before, 0) + tirx.min(after, 0)
        w.require(kept > 0, "an empty axis cannot be padded in this mode")
        places, last = places - w.vector(first), w[w.vector(tirx.max(kept - 1, 1))]
        if mode is p.PadMode.REFLECT:
            places = last - R.abs(R.floor_mod(places, last + last) - last)
        outside = "wrap" if mode is p.PadMode.WRAP else "clip"
        x = R.take(_cut(w, x, axis, first, kept), places, axis, outside)
    return x


def range_(w: Writer, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, end, step = map(w.tracked, w.op.inputs)
    if first and end and step and known(step[0]):
        count = tirx.max(-((first[0] - end[0]) // step[0]), 0)
    elif not isinstance(count := w.op.output.dim(0), int):
        wide = "float64" if _is_float(start) else "int64"
        span = R.astype(R.astype(limit, wide) - R.astype(start, wide), "float64")
        ratio = w[R.ceil(span / w.opaque(R.astype(delta, "float64")))]
        w.refuse(R.logical_not(R.abs(ratio) < _like(2**62, ratio)), "the range has no end")
        (count,) = w.read(R.astype(R.maximum(ratio, _like(0, ratio)), "int64"))
    return R.astype(w.arange(count), start.ty.dtype) * delta + start


def _checked(w: Writer, indices: Tensor, *sizes: Size) -> Tensor:
    """As int64. Relax would read whatever an index points at."""
    indices, limits = R.astype(indices, "int64"), w.vector(*sizes)
    w.refuse(R.logical_or(indices >= limits, indices < -limits), _OUT_OF_RANGE)
    return indices


def gather(w: Writer, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """A decomposition that looks codes up in a table cannot miss it, so that is not checked."""
    size, stored, node = w.shape(x)[axis], w.op["indices"].constant, w.op.origin
    is_stored = w.op["x"].constant is not None
    if stored is not None:
        w.require(size > int(np.maximum(stored, ~stored).max(initial=-1)), _OUT_OF_RANGE)
        x = w.opaque(x) if is_stored else x  # or TVM would store a block's scale for each weight
    elif not (is_stored and x.ty.ndim == 1 and node and "Gather" not in node.op_type):
        _checked(w, indices, size)
    return R.take(x, indices, axis, "clip" if known(size) == 0 else "wrap")


def _tuples(w: Writer, x: Tensor, indices: Tensor, batch: int) -> Tensor:
    sizes, own = w.shape(x), w.shape(indices)
    indices, limits = w.fit(indices, sizes[:batch] + own[batch:]), sizes[batch:][: int(own[-1])]
    return w[R.floor_mod(_checked(w, indices, *limits), w.vector(*limits))]


def gather_nd(w: Writer, x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return R.gather_nd(x, _tuples(w, x, indices, batch_dims), batch_dims)


def scatter_nd(w: Writer, x: Tensor, indices: Tensor, updates: Tensor, *, combine: Any) -> Tensor:
    *rows, depth = w.shape(indices)
    sizes, mode = [*rows, *w.shape(x)[int(depth) :]], combine.value
    for own, size in zip(w.shape(updates), sizes, strict=True):
        w.require(own.equal(size), "sizes differ")
    updates = w[R.reshape(updates, sizes)]  # TVM's passes would forget a `fit`
    return R.scatter_nd(x, _tuples(w, x, indices, 0), updates, mode.replace("none", "update"))


def nonzero(w: Writer, x: Tensor) -> Tensor:
    """Relax's calls back into Python. A stable sort brings the places to the front."""
    sizes, flags = w.shape(x), w[R.astype(R.flatten(R.astype(x, "bool")), "int64")]
    places = _cut(w, R.argsort(flags, descending=True, dtype="int64"), 0, 0, w.count(flags))
    strides = w.vector(*(product(sizes[axis + 1 :]) for axis in range(len(sizes))))
    return R.permute_dims(R.floor_mod(R.expand_dims(places, 1) / strides, w.vector(*sizes)))


def top_k(w: Writer, x: Tensor, _: Tensor, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Relax's takes only a fixed `k`, and sorts neither NaN nor every type."""
    (k,), keys = w.contents("k"), w[R.astype(x, "float64" if _is_float(x) else "int64")]
    w.require(k <= w.shape(x)[axis], "k is out of range")
    if _is_float(x):
        finite = R.minimum(keys, _like(np.finfo(np.float64).max, keys))
        keys = R.where(R.isnan(keys), _like(np.inf, keys), finite)
    indices = w[_cut(w, R.argsort(keys, axis, largest, "int64"), axis % x.ty.ndim, 0, k)]
    return R.gather_elements(x, indices, axis % x.ty.ndim), indices


def _unless_empty(w: Writer, y: Tensor, count: Size, identity: Any) -> Tensor:
    """TVM leaves a reduction over no elements unwritten."""
    sizes = w.shape(y := w[y])
    if w.proves(tirx.any(count > 0, *(size.equal(0) for size in sizes))):
        return y
    return w[R.where(R.reshape(R.astype(w.vector(count), "bool"), []), y, _like(identity, y))]


def matmul(w: Writer, x: Tensor, weights: Tensor) -> Tensor:
    x, weights = w.aligned(x, weights, but_last=2)
    sizes = w.shape(weights)
    sizes[-min(len(sizes), 2)] = depth = w.shape(x)[-1]
    return _unless_empty(w, R.matmul(x, w.fit(weights, sizes), w.op.output.dtype.name), depth, 0)


def _slide(w: Writer, name: str, x: Tensor, kernel: Any, **options: Any) -> Tensor:
    """A convolution or a pool, with `ceil_mode` said as more padding."""
    window = w.op.attributes["window"]
    pads, function = list(window.pads), getattr(R.nn, f"{name}{window.rank}d")
    for axis, size in enumerate(w.shape(x)[2:]):
        lacking = window.span(axis) - size - pads[axis]
        if window.ceil_mode:
            last = (w.op.output.size(2 + axis) - 1) * window.strides[axis]
            pads[window.rank + axis] = max(last + int(lacking), 0)
        w.require(lacking <= pads[window.rank + axis], "the window does not fit")
    return w[function(x, kernel, window.strides, pads, window.dilations, **options)]


def conv(w: Writer, x: Tensor, filters: Tensor, *bias: Tensor, window: Any, group: int) -> Tensor:
    (batch, _, *sizes), (count, depth, *_) = w.shape(x), w.shape(filters)
    x = w.fit(x, [batch, depth * group, *sizes])
    filters = w.fit(filters, [count, depth, *window.kernel])
    y = _slide(w, "conv", x, filters, groups=group, out_dtype=w.op.output.dtype.name)
    y = _unless_empty(w, y, depth, 0)
    return y + R.reshape(w.fit(bias[0], [count]), [count, *[1] * window.rank]) if bias else y


def integer_product(w: Writer, *operands: Tensor, **window: Any) -> Tensor:
    """Relax's products have no zero points, so the codes lose theirs in a wider type."""
    x, x_zero, weights, w_zero, *bias = operands
    wide = "int16" if x.ty.dtype.dtype.bits == weights.ty.dtype.dtype.bits == 8 else "int32"
    wide = "int64" if bias and bias[0].ty.dtype.dtype.bits == 64 else wide
    if window and w_zero.ty.ndim:
        w_zero = R.expand_dims(w_zero, list(range(1, weights.ty.ndim)))
    x, weights = (
        w[R.subtract(*w.aligned(R.astype(codes, wide), R.astype(zero_point, wide)))]
        for codes, zero_point in ((x, x_zero), (weights, w_zero))
    )
    if window:
        return conv(w, x, weights, *bias, **window)
    return R.add(*w.aligned(matmul(w, x, weights), *bias)) if bias else matmul(w, x, weights)


def _maximum(x: Tensor, over: Callable[[Tensor], Tensor]) -> Tensor:
    """TVM's maxima of floats lose NaN and -inf, so a second maximum tells of those."""
    if not _is_float(x):
        return over(x)
    kinds = R.where(R.isnan(x), constant(2, "int8"), R.astype(x > _like(-np.inf, x), "int8"))
    return over(x) + R.take(_like([-np.inf, -0.0, np.nan], x), over(kinds), 0, "clip")


def max_pool(w: Writer, x: Tensor, *, window: p.Window) -> Tensor:
    return _maximum(x, lambda x: _slide(w, "max_pool", x, window.kernel))


def average_pool(w: Writer, x: Tensor, *, window: p.Window, count_pads: bool) -> Tensor:
    """Relax's counts the margins in another way. A convolution with ones gives the same sums."""
    (batch, channels, *sizes), ones = w.shape(x), _like(np.ones((1, 1, *window.kernel)), x)
    sums = _slide(w, "conv", R.reshape(x, [batch * channels, 1, *sizes]), ones)
    inside = _slide(w, "conv", R.ones([1, 1, *sizes], x.ty.dtype), ones)
    counts = R.sum(ones) if count_pads and any(window.pads) else inside
    return R.reshape(sums / counts, [batch, channels, *w.shape(sums)[2:]])


def reduce(w: Writer, x: Tensor, *listed: Tensor, kind: p.Reduction, keepdims: bool) -> Tensor:
    axes = list(map(int, w.contents("axes") if listed else range(x.ty.ndim)))
    count, dtype = product([w.shape(x)[axis] for axis in axes]), w.op.output.dtype
    if not axes:
        return x
    if kind.value in ("max", "min"):
        x = w[R.astype(x, "int8")] if dtype.kind == "b" else x  # TVM knows no least boolean
        turn = R.negative if _is_float(x) else R.bitwise_not
        x = x if kind is p.Reduction.MAX else w[turn(x)]
        lowest = -np.inf if _is_float(x) else np.iinfo(str(x.ty.dtype)).min
        lowest = 0 if dtype.kind == "b" and kind is p.Reduction.MAX else lowest
        y = _unless_empty(w, _maximum(x, lambda x: R.max(x, axes, keepdims)), count, lowest)
        return R.astype(y if kind is p.Reduction.MAX else turn(y), dtype.name)
    if kind is p.Reduction.PROD:
        return _unless_empty(w, R.prod(x, axes, keepdims), count, 1)
    # TVM adds in order, so a long float32 sum would drift.
    fits = w.proves(count <= 4096) if _is_float(x) else kind is p.Reduction.SUM
    y = _unless_empty(w, R.sum(x if fits else R.astype(x, "float64"), axes, keepdims), count, 0)
    if kind is p.Reduction.MEAN:
        count = count if _is_float(x) else tirx.max(count, 1)
        y = y / R.astype(R.reshape(w.vector(count), []), y.ty.dtype)
    return R.astype(y, dtype.name)


def cumulate(w: Writer, x: Tensor, _: Tensor, *, product: bool, **flags: bool) -> Tensor:
    """TVM writes a first result even where the axis is empty, so the identity leads."""
    axis = int(*w.contents("axis")) % x.ty.ndim
    led = _led_by(w, _like(product, x), R.flip(x, axis) if flags["reverse"] else x, axis)
    running = (R.cumprod if product else R.cumsum)(led, axis, x.ty.dtype)
    y = _cut(w, running, axis, int(not flags["exclusive"]), w.shape(x)[axis])
    return R.flip(y, axis) if flags["reverse"] else y


def softmax(w: Writer, x: Tensor, *, axis: int, log: bool) -> Tensor:
    return R.nn.softmax(x, axis)


def check(w: Writer, x: Tensor, condition: Tensor, *, message: str) -> Tensor:
    if flags := w.tracked(w.op["condition"]):
        w.require(tirx.all(*flags), message)
    else:
        w.refuse(R.logical_not(condition), message)
    return w.tracked(w.op["x"]) or x
