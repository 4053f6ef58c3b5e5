"""The operators that ONNX defines by a function body, checked against their text instead.

Many bodies are wrong for some type, size or attribute, and those operators have converters. Each
entry here draws operands and attributes, and works the text's formula out in float64.
"""

import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import quantir
from quantir.importer.operators import has_function_body
from quantir.op_converters.registry import all_converters
from quantir.runtime.ir import dtypes
from tests.support.models import Case, assert_close
from tests.support.standard import parse

SCHEMAS = onnx.defs.get_all_schemas_with_history()
DRAWS = 12
FORMULAS = {}


def formula(*operators):
    def register(function):
        FORMULAS.update(dict.fromkeys(operators, function))
        return function

    return register


@dataclass
class Draw:
    rng: np.random.Generator
    dtype: np.dtype
    operator: str
    version: int

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(None, value)

    def sizes(self, count):
        return [self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 5) for _ in range(count)]

    def values(self, *shape, spread=1):
        if dtypes.is_integer(self.dtype):
            low = 0 if self.dtype.kind == "u" else -9
            return self.rng.integers(low, 10, shape).astype(self.dtype)
        return np.asarray(spread * self.rng.standard_normal(shape)).astype(self.dtype)

    def extremes(self):
        """Values of every magnitude, in a shape that may be empty."""
        info = ml_dtypes.finfo(self.dtype)
        magnitudes = [0, info.tiny, 1e-3, 0.3, 1, 2.5, 12, 17, 100, 6e4, float(info.max) / 4]
        pool = np.array([*magnitudes, *np.negative(magnitudes), np.nan], float).astype(self.dtype)
        return np.tile(pool, (self.pick(0, 1, 1, 2), 1))


def real(x):
    return 0 if x is None else x.astype(float)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def side_by_side(x):
    """[batch, heads, length, size] as [batch, length, heads * size]."""
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


@formula("Celu")
def celu(d):
    x, alpha = d.extremes(), d.pick(1.0, 0.25, -2.0, 2.0**17)
    y = np.maximum(0, real(x)) + np.minimum(0, alpha * np.expm1(real(x) / alpha))
    return [x], {"alpha": alpha}, [y]


@formula("Mish")
def mish(d):
    x = d.extremes()
    return [x], {}, [real(x) * np.tanh(np.logaddexp(0, real(x)))]


@formula("Swish", "SwiGLU")
def swish(d):
    x, alpha = d.extremes(), d.pick(1.0, 0.0, -1.5, 2.0**17)
    y = real(x) * sigmoid(alpha * real(x))
    if d.operator == "Swish":
        return [x], {"alpha": alpha}, [y]
    linear = d.values(*x.shape, spread=0.5)
    return [x, linear], {"alpha": alpha}, [y * real(linear)]


@formula("GeGLU")
def geglu(d):
    x, approximate = d.extremes(), d.pick("none", "tanh")
    a, linear = real(x), d.values(*x.shape, spread=0.5)
    if approximate == "tanh":
        curve = np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))
    else:
        curve = np.vectorize(math.erf, [float])(a / math.sqrt(2))
    return [x, linear], {"approximate": approximate}, [0.5 * a * (1 + curve) * real(linear)]


@formula("Shrink")
def shrink(d):
    x = d.values(*d.sizes(1), 9) if dtypes.is_integer(d.dtype) else d.extremes()
    lambd = d.pick(0.0, 1.5, 2.0, 2.0**17, 1.5 if d.dtype.kind == "u" else -1.5)
    bias, a = d.pick(0.0, 1.0, 1.5, -2.0), real(x)
    y = np.where(a < -lambd, a + bias, np.where(a > lambd, a - bias, 0))
    return [x], {"bias": bias, "lambd": lambd}, [y]


@formula("LogCumSumExp")
def log_cum_sum_exp(d):
    x = d.values(*d.sizes(d.pick(1, 2, 3)), spread=d.pick(1, 1000))
    x.flat[::4] = d.pick(-np.inf, -np.inf, np.inf, np.nan, 0)
    axis = int(d.rng.integers(-x.ndim, x.ndim))
    return [x], {"axis": axis}, [np.logaddexp.accumulate(real(x), axis)]


@formula("BlackmanWindow", "HammingWindow", "HannWindow")
def window(d):
    size, periodic = d.pick(0, 2, 3, 8, 401), d.pick(0, 1)
    attributes = {"periodic": periodic, "output_datatype": dtypes.to_onnx(d.dtype)}
    first, second, third = {
        "BlackmanWindow": (0.42, 0.5, 0.08),
        "HammingWindow": (25 / 46, 21 / 46, 0),
        "HannWindow": (0.5, 0.5, 0),
    }[d.operator]
    if d.version == 29:
        first, second = d.pick(0.75, 0.0), d.pick(0.25, -0.5)
        attributes |= {"alpha": first, "beta": second}
    angle = 2 * np.pi * np.arange(size) / (size - 1 + periodic)
    y = first - second * np.cos(angle) + third * np.cos(2 * angle)
    return [d.pick(np.int32, np.int64)(size)], attributes, [y.round(14)]


@formula("AffineGrid")
def affine_grid(d):
    (batch, *spatial), aligned = d.sizes(d.pick(3, 4)), d.pick(0, 1)
    theta = d.values(batch, len(spatial), len(spatial) + 1)
    lines = [
        np.linspace(-1, 1, n) if aligned and n > 1 else (2 * np.arange(n) + 1) / n - 1
        for n in spatial
    ]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(spatial)], -1)
    y = np.einsum("nij,...j->n...i", real(theta), points)
    return [theta, np.array([batch, 3, *spatial])], {"align_corners": aligned}, [y]


@formula("CenterCropPad")
def center_crop_pad(d):
    y = x = d.values(*d.sizes(3))
    axes = d.pick(None, [-1], [2, 0])
    target = d.sizes(len(axes or "all"))
    for axis, size in zip(axes or range(3), target, strict=True):
        rows = np.moveaxis(y, axis, 0)
        start, missing = max(len(rows) - size, 0) // 2, max(size - len(rows), 0)
        margins = [(missing // 2, missing - missing // 2), (0, 0), (0, 0)]
        y = np.moveaxis(np.pad(rows[start : start + size], margins), 0, axis)
    return [x, np.array(target, d.pick(np.int32, np.int64))], {"axes": axes}, [real(y)]


@formula("Gemm")
def gemm(d):
    *leading, inner, columns = d.sizes(d.pick(2, 3, 4))
    a, b = d.values(*leading, inner, spread=150), d.values(inner, columns, spread=150)
    c = d.maybe(d.values(*d.pick((), (columns,), (*leading, 1))))
    alpha = d.pick(0.0, 2**-4, 1.5 if d.dtype.kind == "u" else -(2**-4), 2.0)
    if d.dtype.kind not in "iu":
        alpha /= 4096  # which brings products beyond float16 back to about 1
    attributes = {"alpha": alpha, "beta": d.pick(0.0, 1.0, 0.75), "transA": d.pick(0, 1)}
    y = alpha * (real(a) @ real(b)) + attributes["beta"] * real(c)
    swapped = a.swapaxes(-1, -2) if attributes["transA"] and a.ndim > 1 else a
    return [swapped, b.T, c], {**attributes, "transB": 1}, [y]


@formula("GroupedMatMul")
def grouped_matmul(d):
    (rows, inner, columns, picks), flipped = d.sizes(4), d.pick(0, 1)
    x, w, bias = d.values(rows, inner), d.values(4, inner, columns), d.maybe(d.values(4, columns))
    groups = d.rng.integers(0, 4, (rows, picks), d.pick(np.int32, np.int64))
    y = np.einsum("mk,mskn->msn", real(x), real(w)[groups])
    operands = [x, w.swapaxes(1, 2) if flipped else w, groups, bias]
    return operands, {"transB": flipped}, [y if bias is None else y + real(bias)[groups]]


@formula("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d):
    (batch, *rest), classes = d.sizes(d.pick(1, 2, 3)), d.pick(1, 4)
    reduction, ignored = d.pick("none", "sum", "mean"), d.pick(None, 0, -100)
    if reduction == "mean" and d.pick(0, 1):
        batch, rest = 70_000, []  # more than float16 can count
    x, weight = d.values(batch, classes, *rest), d.maybe(np.abs(d.values(classes)))
    target = d.rng.integers(0, classes, (batch, *rest), d.pick(np.int32, np.int64))
    logs = real(x) if d.operator.startswith("Negative") else np.log(softmax(real(x), 1))
    weights = real(np.ones(classes) if weight is None else weight)[target]
    picked = np.take_along_axis(logs, target[:, None], 1)[:, 0]
    if ignored is not None:
        target.flat[::3] = ignored
        weights[target == ignored] = 0
    each = -picked * weights
    y = {"none": each, "sum": each.sum(), "mean": each.sum() / weights.sum()}[reduction]
    attributes = {"reduction": reduction, "ignore_index": ignored}
    return [x, target, weight], attributes, [y] if d.operator.startswith("Negative") else [y, logs]


@formula("CausalConvWithState")
def causal_conv(d):
    (batch, channels, length), kernel = d.sizes(3), d.pick(1, 2, 4)
    dilation = d.pick(1, 3) if d.version >= 29 else 1
    state = batch, channels, (kernel - 1) * dilation
    x, w = d.values(batch, channels, length), d.values(channels, 1, kernel)
    bias, past = d.maybe(d.values(channels)), d.maybe(d.values(*state))
    joined = np.concatenate([np.zeros(state) + real(past), real(x)], 2)
    z = sum(real(w)[..., j] * joined[..., j * dilation :][..., :length] for j in range(kernel))
    z = z + np.reshape(real(bias), (-1, 1))
    attributes = {"activation": d.pick("none", "silu", "swish")}
    attributes["dilation"] = dilation if d.version >= 29 else None
    y = z if attributes["activation"] == "none" else z * sigmoid(z)
    return [x, w, bias, past], attributes, [y, joined[..., length:]]


@formula("RotaryEmbedding")
def rotary_embedding(d):
    (batch, length), heads, size = d.sizes(2), d.pick(1, 3), d.pick(2, 6)
    rotated, interleaved = d.pick(0, 2), d.pick(0, 1)
    x, pairs = d.values(batch, heads, length, size), (rotated or size) // 2
    ids = d.maybe(d.rng.integers(0, 7, (batch, length)))
    caches = [d.values(*((batch, length) if ids is None else (7,)), pairs) for _ in "cs"]
    cos, sin = (real(cache if ids is None else cache[ids])[:, None] for cache in caches)
    first = np.arange(pairs) * (1 + interleaved)
    second, y = first + (1 if interleaved else pairs), real(x)
    turned = (y[..., first] + 1j * y[..., second]) * (cos + 1j * sin)
    y[..., first], y[..., second] = turned.real, turned.imag
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated}
    if d.pick(0, 1):
        x, y, attributes["num_heads"] = side_by_side(x), side_by_side(y), heads
    return [x, *caches, ids], attributes, [y]


@formula("FlexAttention")
def flex_attention(d):
    (batch, length, keys, width), size, scale = d.sizes(4), d.pick(1, 3), d.pick(None, 0.0, -0.5)
    q, k = d.values(batch, 4, length, size), d.values(batch, 2, keys, size)
    v, attributes = d.values(batch, 2, keys, width), {"scale": scale}
    scores = real(q) @ real(k).repeat(2, 1).swapaxes(2, 3)
    scores *= size**-0.5 if scale is None else scale
    if d.pick(0, 1):
        kind = "double" if d.dtype == np.float64 else "float"
        body = f"g ({kind}[B, H, L, S] a) => ({kind}[B, H, L, S] b) {{ b = Neg(a) }}"
        attributes |= {"score_mod": parse(body).graph, "prob_mod": parse(body).graph}
        scores, sign = -scores, -1
    else:
        sign = 1
    return [q, k, v], attributes, [sign * softmax(scores) @ real(v).repeat(2, 1)]


def attention_bias(d, shape, earlier):
    """The mask, the valid lengths and the attributes, then all that they add to the scores."""
    batch, _, length, keys = shape
    lengths, offset, bias = None, earlier or 0, np.zeros(shape)
    if d.version >= 24 and earlier is None and d.pick(0, 1):
        lengths = d.rng.integers(0, keys + 1, batch)
        offset = lengths.reshape(batch, 1, 1, 1) - length
        bias += np.where(np.arange(keys) < offset + length, 0, -np.inf)
    ahead = np.arange(keys) - (np.arange(length)[:, None] + offset)
    attributes = {"is_causal": d.pick(0, 1)}
    hidden = (ahead > 0) & bool(attributes["is_causal"])
    for side, distance in (("left", -ahead), ("right", ahead)) if d.version >= 25 else ():
        bound = attributes[f"{side}_window_size"] = d.pick(-1, 0, 1, 2**63 - 1)
        hidden = hidden | (distance > bound) & (bound >= 0)
    bias += np.where(hidden, -np.inf, 0)
    width = d.pick(keys, keys // 2) if d.version >= 24 else keys
    mask = d.values(*d.pick((length,), (batch, 1, length)), width)
    mask = d.pick(None, mask, real(mask) > 0, (3 * real(mask)).astype(np.int8))
    if mask is not None:
        bias[..., :width] += np.where(mask, 0, -np.inf) if mask.dtype == bool else real(mask)
        bias[..., width:] = -np.inf
    return mask, lengths, attributes, bias


@formula("Attention")
def attention(d):
    (batch, length, new), shared, size = d.sizes(3), d.pick(1, 2), d.pick(1, 3)
    earlier = d.pick(None, None, 0, 2)
    keys, scale, softcap = (
        new + (earlier or 0),
        d.pick(None, 0.25, 0.0, -0.5),
        d.pick(0.0, 0.0, 2.0),
    )
    q, k = d.values(batch, 2, length, size), d.values(batch, shared, keys, size)
    v = d.values(batch, shared, keys, 2)
    mask, lengths, attributes, bias = attention_bias(d, (batch, 2, length, keys), earlier)
    scores = real(q) @ real(k).repeat(2 // shared, 1).swapaxes(2, 3)
    scores *= size**-0.5 if scale is None else scale
    capped = softcap * np.tanh(scores / softcap) if softcap else scores
    weights = np.where((bias > -np.inf).any(-1, keepdims=True), softmax(capped + bias), 0)
    y = weights @ real(v).repeat(2 // shared, 1)
    operands = [q, k[:, :, keys - new :], v[:, :, keys - new :]]
    if d.pick(0, 1):
        operands, y = list(map(side_by_side, operands)), side_by_side(y)
        attributes |= {"q_num_heads": 2, "kv_num_heads": shared}
    past = [None, None] if earlier is None else [k[:, :, :earlier], v[:, :, :earlier]]
    mode = d.pick(None, None, None, 0, 1, 2, 3)
    attributes |= {"scale": scale, "softcap": softcap, "qk_matmul_output_mode": mode}
    shown = [] if mode is None else [(scores, capped, capped + bias, weights)[mode]]
    results = [y, real(k), real(v), *shown] if lengths is None else [y]
    return [*operands, mask, *past, *[lengths] * (d.version >= 24)], attributes, results


@formula("LinearAttention")
def linear_attention(d):
    (batch, length), size, width = d.sizes(2), d.pick(1, 3), d.pick(1, 2)
    rule, scale = d.pick("linear", "gated", "delta", "gated_delta"), d.pick(0.0, -0.5)
    queries, keys, values = d.pick((1, 1, 1), (4, 2, 2), *[(2, 2, 4)] * (d.version >= 29))
    q, k = d.values(batch, queries, length, size), d.values(batch, keys, length, size, spread=0.5)
    v, past = d.values(batch, values, length, width), d.maybe(d.values(batch, values, size, width))
    decay = -np.abs(d.values(batch, values, length, d.pick(1, size))) if "gated" in rule else None
    beta = d.values(batch, d.pick(1, values), length, 1, spread=0.3) if "delta" in rule else None
    state = np.zeros((batch, values, size, width)) + real(past)
    heads = max(queries, values)
    y, states = np.zeros((batch, heads, length, width)), np.zeros((batch, length, *state.shape[1:]))
    for t in range(length):
        key, update = real(k)[:, :, t, :, None].repeat(values // keys, 1), real(v)[:, :, t]
        if decay is not None:
            state = state * np.exp(real(decay)[:, :, t, :, None])
        if beta is not None:
            update = real(beta)[:, :, t] * (update - (state * key).sum(2))
        states[:, t] = state = state + key * update[:, :, None]
        query = real(q)[:, :, t, :, None].repeat(heads // queries, 1)
        y[:, :, t] = (scale or size**-0.5) * (query * state.repeat(heads // values, 1)).sum(2)
    q, k, v, decay, beta = (x if x is None else side_by_side(x) for x in (q, k, v, decay, beta))
    attributes = {"q_num_heads": queries, "kv_num_heads": keys, "update_rule": rule, "scale": scale}
    attributes["v_num_heads"] = values if values != keys else None
    results = [side_by_side(y), state, *[states] * (d.version >= 29)]
    return [q, k, v, past, decay, beta], attributes, results


def test_every_operator_that_is_expanded_from_its_body_has_a_formula():
    expanded = {
        schema.name
        for schema in SCHEMAS
        if has_function_body(schema)
        and schema.since_version not in all_converters().get((schema.domain, schema.name), {})
    }
    assert expanded <= FORMULAS.keys()


def uses():
    """Each version that has a body, with each type of its result."""
    for schema in sorted(SCHEMAS, key=lambda s: (s.name, s.since_version)):
        if schema.name in FORMULAS and has_function_body(schema):
            name = f"{schema.domain}.{schema.name}".lstrip(".")
            for text in sorted(schema.outputs[0].types):
                code = onnx.TensorProto.DataType.Value(text[len("tensor(") : -1].upper())
                dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
                if dtype.kind not in "Ocb":
                    marks = pytest.mark.covers(name, oracle="numpy")
                    label = f"{schema.name}-{schema.since_version}-{dtype}"
                    yield pytest.param(name, schema.since_version, dtype, marks=marks, id=label)


def drawn_cases(name, version, dtype, count=DRAWS):
    op_type = name.rpartition(".")[2]
    for seed in range(count):
        draw = Draw(np.random.default_rng([seed, version, dtype.num]), dtype, op_type, version)
        with np.errstate(all="ignore"):
            operands, attributes, results = FORMULAS[op_type](draw)
            expected = [np.asarray(y).astype(dtype) for y in results]
        fed = draw.pick((0,), range(len(operands)))
        options = {"opset": version if name == op_type else 26, "outputs": len(expected)}
        yield Case(name, *operands, fed=fed, symbolic=seed % 2, **options, **attributes), expected


def tolerance(dtype):
    """One step of a 16-bit type, and the error of float32 or float64 sums of terms near 1."""
    if dtype == np.float64:
        return {"rtol": 1e-12, "atol": 1e-13}
    step = float(ml_dtypes.finfo(dtype).eps) if dtypes.is_float(dtype) else 0
    return {"rtol": max(step, 1e-5), "atol": 2e-6}


@pytest.mark.parametrize(("name", "version", "dtype"), list(uses()))
def test_the_result_is_that_of_the_text(name, version, dtype):
    drawn = drawn_cases(name, version, dtype)
    for (case, expected), kernels in zip(drawn, itertools.cycle(["auto", "auto", "numpy"])):
        assert_close(case.quantir(kernels=kernels), expected, **tolerance(dtype))


def suits_onnxruntime(case, expected):
    """Empty tensors can crash it, and it is known to differ on the others."""
    (node,), arrays = case.model.graph.node, list(case.arrays.values())
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return not (
        any(x.size == 0 for x in (*arrays, *expected))
        or (node.op_type == "AffineGrid" and attributes["align_corners"] and 1 in arrays[1][2:])
        or (node.op_type == "Celu" and attributes["alpha"] > 100)  # its exp(x / alpha) - 1 cancels
        or any(x.dtype == np.int8 for x in arrays)  # for such a mask it runs Attention's body
    )


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("AffineGrid", 20), ("Attention", 23), ("Attention", 24), ("BlackmanWindow", 17),
        ("Celu", 12), ("CenterCropPad", 18), ("HammingWindow", 17), ("HannWindow", 17),
        ("Mish", 22), ("NegativeLogLikelihoodLoss", 13), ("RotaryEmbedding", 23), ("Shrink", 9),
        ("SoftmaxCrossEntropyLoss", 13), ("Swish", 24),
    ],
)  # fmt: skip
def test_onnxruntime_reads_the_text_the_same_way(name, version):
    """On the uses that it does not refuse."""
    agreed = 0
    for case, expected in drawn_cases(name, version, np.dtype(np.float32), 4 * DRAWS):
        if suits_onnxruntime(case, expected):
            try:
                theirs = case.onnxruntime()
            except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException):
                continue
            # It shows a hidden attention score as the lowest finite number.
            theirs, text = ([np.nan_to_num(y, nan=np.nan) for y in ys] for ys in (theirs, expected))
            assert_close(theirs, text, rtol=1e-3, atol=1e-5)
            agreed += 1
    assert agreed


@pytest.mark.parametrize("name", ["Attention", "GroupedMatMul", "AffineGrid", "HannWindow"])
def test_an_export_computes_the_same(name):
    version = onnx.defs.get_schema(name).since_version
    for case, expected in drawn_cases(name, version, np.dtype(np.float32)):
        results = quantir.load(quantir.export(case.model)).run(case.inputs)
        assert_close(results.values(), expected, **tolerance(np.dtype(np.float32)))
