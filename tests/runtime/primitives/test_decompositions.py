"""A decomposition ends in core primitives, and gives what its primitive gives."""

from functools import cache

import numpy as np
import pytest

import quantir
from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import is_float
from tests.support import fuzz_corpus
from tests.support.models import assert_close

COMPOSITE = [each for each in vars(p).values() if isinstance(each, ir.Primitive) and each.decompose]
SUMS = (p.ATTENTION, p.CACHED_ATTENTION, p.NORMALIZE, p.SOFTMAX)  # which may go in another order


@cache
def calls():
    """For each composite primitive, the operations of real graphs with the arrays that they get."""
    found = {primitive: [] for primitive in COMPOSITE}
    for model, inputs in fuzz_corpus.every_primitive():
        try:
            graph = quantir.from_onnx(model)
        except quantir.UnsupportedError:
            continue
        for op in graph.ops:
            if (
                op.primitive in found
                and len(found[op.primitive]) < 40
                and not op.attributes.get("log")
            ):
                source = ir.Graph(graph.inputs, graph.ops, op.inputs)
                arrays = Interpreter(source)([inputs[value.name] for value in graph.inputs])
                found[op.primitive].append((op, arrays))
    return found


def check(primitive, arrays, stored, attributes):
    b = ir.Builder()
    operands = [
        b.constant(x) if is_stored and place else b.input(f"x{place}", x.dtype, x.shape)
        for place, (x, is_stored) in enumerate(zip(arrays, stored, strict=True))
    ]
    results = b.emit_many(primitive, *operands, **attributes)
    graph = b.finish({f"y{place}": y for place, y in enumerate(results)})
    decomposed = ir.decompose(graph)
    if {op.primitive for op in decomposed.ops} == {primitive} and not all(stored[1:]):
        return False  # it needs its axes to be constant
    assert {op.primitive for op in decomposed.ops} <= p.CORE
    fed = [x for x, value in zip(arrays, operands, strict=True) if value.constant is None]
    for ours, theirs in zip(Interpreter(decomposed)(fed), Interpreter(graph)(fed), strict=True):
        if primitive in SUMS:
            assert_close([ours], [theirs], rtol=1e-5 if ours.itemsize > 2 else 2**-7)
        else:
            numbers = theirs == theirs if is_float(theirs.dtype) else np.ones(theirs.shape, bool)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours[numbers].tobytes() == theirs[numbers].tobytes()
            assert np.all(ours[~numbers] != ours[~numbers])
    return True


@pytest.mark.parametrize("primitive", COMPOSITE, ids=str)
def test_on_the_operands_of_real_graphs(primitive):
    assert primitive not in p.CORE
    done = [
        check(primitive, arrays, [v.constant is not None for v in op.inputs], op.attributes)
        for op, arrays in calls()[primitive]
    ]
    assert any(done)


@pytest.mark.parametrize(
    "primitive",
    [each for each in COMPOSITE if each in p.ELEMENTWISE and len(each.operands) < 3],
    ids=str,
)
def test_on_the_ends_of_each_type(primitive):
    reals = np.array([0, -0.0, 0.5, -0.5, -1.5, 90, -90, 1e-45, 6e4, np.inf, -np.inf, np.nan])
    samples = [reals.astype(each) for each in (np.float16, np.float32, np.float64)]
    samples += [np.array([0, 1, -1, 127, -128]).astype(each) for each in (np.int8, np.uint8, bool)]
    done = 0
    for x in samples:
        arrays = [x[:, None], x][: len(primitive.operands)]
        try:
            primitive.result_types(*map(ir.Value.of, arrays))
        except quantir.ModelError:
            continue
        done += check(primitive, arrays, [False] * len(arrays), {})
    assert done >= 3


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_rescale_on_the_ends_of_its_ranges(rounding, dtype, rng):
    sums = np.array([0, 1, -1, 2**31 - 1, -(2**31), *rng.integers(-999, 999, 40)], np.int32)
    shifts = np.arange(2, 63, dtype=np.int32)
    for multiplier in (0, 2**30, 2**31 - 1):
        arrays = [sums[:, None].repeat(61, 1), np.int32(0), np.int32(multiplier), shifts, dtype(3)]
        attributes = {"rounding": rounding, "left_shift": 0, "scales": None}
        assert check(p.RESCALE, list(map(np.asarray, arrays)), [True] * 5, attributes)


def test_what_a_back_end_has_is_kept():
    model, _ = fuzz_corpus.networks()[-2]
    left = {op.primitive for op in ir.decompose(quantir.from_onnx(model), {p.REQUANTIZE}).ops}
    assert left - p.CORE == {p.REQUANTIZE}
