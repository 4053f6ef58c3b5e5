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
from tests.support.integer_networks import IntegerNetwork
from tests.support.models import assert_close
from tests.support.standard import normal, parse

ALL = [each for each in vars(p).values() if isinstance(each, ir.Primitive)]
COMPOSITE = [each for each in ALL if each not in p.CORE | p.HOST | {p.REGION}] + [p.ATAN, p.DFT]
# Their sums may go in another order.
SUMS = (p.ATTENTION, p.CACHED_ATTENTION, p.EINSUM, p.NORMALIZE, p.SOFTMAX)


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
            if op.primitive in found and len(found[op.primitive]) < 60:
                source = ir.Graph(graph.inputs, graph.ops, op.inputs)
                arrays = Interpreter(source)([inputs[value.name] for value in graph.inputs])
                found[op.primitive].append((op, arrays))
    return found


def to_the_core(graph):
    approximated = ir.Rule(p.ATAN() | p.DFT(), lambda b, m: b.decompose(m.root, exact=False))
    return ir.decompose(ir.rewrite(ir.decompose(graph, exact=False), approximated), exact=False)


def check(primitive, arrays, stored, attributes, symbolic=False):
    b = ir.Builder()
    operands = [
        b.constant(x) if is_stored and place else b.input(f"x{place}", x.dtype, x.shape)
        for place, (x, is_stored) in enumerate(zip(arrays, stored, strict=True))
    ]
    if symbolic:
        operands[0].type = ir.TensorType(arrays[0].dtype, (None,) * arrays[0].ndim)
    results = b.emit_many(primitive, *operands, **attributes)
    graph = b.finish({f"y{place}": y for place, y in enumerate(results)})
    decomposed = to_the_core(graph)
    assert {op.primitive for op in decomposed.walk()} <= p.CORE
    left = {op.primitive for op in ir.decompose(graph).walk()}
    error = max([each.error for each in left], default=0) + 1e-5 * (primitive in SUMS)
    fed = [x for x, value in zip(arrays, operands, strict=True) if value.constant is None]
    for ours, theirs in zip(Interpreter(decomposed)(fed), Interpreter(graph)(fed), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if error and is_float(theirs.dtype):
            share = error if ours.itemsize > 2 else 2**-7
            largest = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
            of_largest = primitive.approximate and primitive not in p.ELEMENTWISE
            assert_close([ours], [theirs], rtol=share, atol=share * largest if of_largest else 1e-6)
        else:
            numbers = theirs == theirs if is_float(theirs.dtype) else np.ones(theirs.shape, bool)
            assert ours[numbers].tobytes() == theirs[numbers].tobytes()
            assert np.all(ours[~numbers] != ours[~numbers])
    return True


def test_the_core_is_small_and_all_else_decomposes():
    assert len(p.CORE) <= 55
    assert {each for each in ALL if not (each.decompose or each.approximate)} <= p.CORE | p.HOST
    assert all("channels_last" in each.attributes for each in p.CORE if each.decompose)
    assert all(each.error for each in COMPOSITE if each.approximate)


@pytest.mark.parametrize("primitive", COMPOSITE, ids=str)
def test_on_the_operands_of_real_graphs(primitive):
    assert calls()[primitive]
    for op, arrays in calls()[primitive]:
        stored = [value.constant is not None for value in op.inputs]
        check(primitive, arrays, stored, op.attributes)
        if primitive not in (p.DILATE, p.INTEGER_RESIZE, p.INTEGER_NORMALIZE):  # of fixed sizes
            check(primitive, arrays, stored, op.attributes, symbolic=True)
        if primitive is not p.RESCALE:  # whose multipliers must be stored
            check(primitive, arrays, [True] * len(arrays), op.attributes)


@pytest.mark.parametrize(
    "primitive",
    [
        each
        for each in COMPOSITE
        if each.decompose and each in p.ELEMENTWISE and len(each.operands) < 3
    ],
    ids=str,
)
def test_on_the_ends_of_each_type(primitive):
    reals = np.array([0, -0.0, 0.5, -0.5, -1.5, 90, -90, 1e-45, 6e4, np.inf, -np.inf, np.nan])
    samples = [reals.astype(each) for each in (np.float16, np.float32, np.float64)]
    samples += [np.array([0, 1, -1, 127, -128]).astype(each) for each in (np.int8, np.uint8, bool)]
    samples += [np.array([0, 3, 31, 32, -7, -(2**31)], np.int32)]
    done = 0
    for x in samples:
        arrays = [x[:, None], x][: len(primitive.operands)]
        try:
            primitive.result_types(*map(ir.Value.of, arrays))
        except quantir.ModelError:
            continue
        if primitive is p.FMOD and not is_float(x.dtype):
            arrays[1] = x[1:]
        done += check(primitive, arrays, [False] * len(arrays), {})
    assert done >= (1 if primitive is p.MUL_HIGH else 3)  # which has only int32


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


@pytest.mark.parametrize(
    "primitive", [each for each in COMPOSITE if each.approximate and each in p.ELEMENTWISE], ids=str
)
def test_an_approximation_keeps_to_its_error(primitive):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 20_000), np.linspace(0, 89.4, 20_000)])
    sizes = np.concatenate([sizes, 1 + sizes, 1 - sizes, [np.inf, np.nan]])
    x, b = np.concatenate([sizes, -sizes]).astype(np.float32), ir.Builder()
    graph = b.finish({"y": b.emit(primitive, b.input("x", x.dtype, x.shape))})
    assert ir.decompose(graph).ops == graph.ops
    (y,) = Interpreter(to_the_core(graph))([x])
    with np.errstate(all="ignore"):
        expected = primitive.compute(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(y, expected, primitive.error)


@pytest.mark.parametrize(
    "equation",
    ["ii", "iij->ji", "ij,jk,kl", "bij,bjk->bik", "...ij,...jk", "i,j", "ij,ij->", "i,ij", "ij,j",
     "bsd,dhk->bshk", "bhqd,bhkd->bhqk", "i...,i...->...", "ab,cd->db", "aU,aU->a", "Ua,ab,Ub"],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_einsum(equation, dtype, rng):
    """The label U has size 1 in the first operand only."""
    terms = equation.partition("->")[0].replace("...", "yz").split(",")
    shapes = [[1 if c == "U" and not n else 2 + ord(c) % 3 for c in t] for n, t in enumerate(terms)]
    arrays = [rng.integers(-9, 9, shape).astype(dtype) for shape in shapes]
    for symbolic in (False, True):
        check(p.EINSUM, arrays, [False] * len(arrays), {"equation": equation}, symbolic)


@pytest.mark.parametrize("seed", range(12))
def test_suppression_and_unique_among_ties_and_nans(seed):
    rng = np.random.default_rng(seed)
    boxes = rng.integers(0, 5, (2, 3 * seed, 4)).astype(np.float32)
    scores = rng.choice(np.float32([0.25, 0.5, 1, -np.inf]), (2, 3, 3 * seed))
    arrays = [boxes, scores, *map(np.asarray, (seed, np.float32(0.3), np.float32(0.25)))]
    count = 4 + seed % 2
    check(p.NON_MAX_SUPPRESSION, arrays[:count], [False] * count, {"centered": seed % 3 == 0})
    for x, axis in (
        (scores, 2),
        (scores >= 1, 1),
        (np.where(scores < 0, np.nan, scores).ravel(), 0),
    ):
        check(p.UNIQUE, [x], [False], {"axis": axis, "sorted": bool(seed % 2)})


def test_what_cannot_reach_the_core_is_named():
    b = ir.Builder(ir.Origin("Tile", name="copies"))
    graph = b.finish(
        {"y": b.emit(p.TILE, b.input("x", np.int8, None), b.input("n", np.int64, None))}
    )
    assert ir.decompose(graph).ops == graph.ops
    with pytest.raises(quantir.UnsupportedError, match=r"copies.*shapes="):
        ir.decompose(graph, exact=False)


def test_a_region_stays_unless_approximations_are_allowed():
    split = ir.partition(quantir.from_onnx(fuzz_corpus.networks()[-2][0]), p.CONV_INTEGER)
    assert ir.match(ir.decompose(split), p.REGION())
    assert {op.primitive for op in ir.decompose(split, exact=False).ops} <= p.CORE


@pytest.mark.parametrize("seed", range(12))
def test_loading_a_decomposed_graph_does_not_fuse_it_again(seed):
    network = IntegerNetwork(seed)
    graph = quantir.from_onnx(network.model)
    core = ir.decompose(graph)
    again = quantir.from_onnx(core)
    assert not ir.match(again, ir.operation(set(ALL) - {op.primitive for op in core.walk()}))


@pytest.mark.parametrize(
    "body",
    [
        """y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
            (x, roi, "", sizes)""",
        'y = Resize <mode = "linear"> (x, "", scales)',
        'b = Less(x, x) n = Not(b) y = GridSample <mode = "nearest"> (n, grid)',
    ],
)
def test_images_of_open_size(body):
    model = parse(f"""g (float[?, ?, h, w] x, float[1, 2, 2, 2] grid) => (y)
        <float[8] roi = {{0, 0, 0.2, 0.1, 1, 1, 0.7, 0.9}}, float[4] scales = {{1, 1, 2, 2}}> {{
        sizes = Shape(x) {body} }}""")
    inputs = {"x": normal(1, 2, 5, 5), "grid": normal(1, 2, 2, 2)}
    inputs["x"][0, 1, 2, 2] = 1 if "roi" in body else np.inf
    graph = quantir.from_onnx(model)
    forms = graph, ir.decompose(graph, exact=False)
    assert_close(*([quantir.load(each).run(inputs)["y"]] for each in forms))
