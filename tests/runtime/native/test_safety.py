"""Kernels check their operands, and the pool behaves in a process that does other things too."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import quantir
from quantir.runtime import engine
from quantir.runtime import primitives as p
from quantir.runtime.cores import usable_cores
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import UINT2, UINT4, UINT8
from quantir.runtime.native.library import INSTRUCTION_SETS, empty, open_library
from quantir.runtime.native.rules.choice import native_rules
from quantir.runtime.primitives.fixed_point.softmax import exponentials
from tests.support.kernel_builds import all_builds, arm_needs_tools, served
from tests.support.low_bits import low_bit_weights, picked_levels, widened
from tests.support.twins import Twins, codes, reals, scales


@pytest.mark.posix
def test_arm_is_among_the_tested_builds():
    if arm_needs_tools() and not os.environ.get("CI"):
        pytest.skip("NEON is tested only with gcc-aarch64-linux-gnu and qemu-user installed")
    assert any(name.startswith("neon ") for name in all_builds())
    assert "neon" in INSTRUCTION_SETS or "neon_dot x2" in all_builds()


def wide_layers_and_programs(b, image, x):
    rng, window, zero = (
        b.rng,
        p.Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
        b.constant(0, np.int8),
    )
    scale, deep = b.constant(scales(rng)), b.fed(codes(rng, (1, 32, 5, 6), np.int8))
    w = b.constant(codes(rng, (32, 32, 3, 3), np.int8))
    sums = b.emit(p.CONV_INTEGER, deep, zero, w, zero, window=window, group=1)
    y = b.emit(p.REQUANTIZE, sums, scale, scale, scale, zero)
    wide, how = b.fed(codes(rng, (1, 18, 5, 6), np.int16)), p.Resampling(mode="linear")
    softmax = {"axis": 1, "dtype": np.dtype(np.int8), "x_scale": 0.1, "x_zero_point": 0}
    outputs = [
        b.emit(p.TABLE, y, b.constant(codes(rng, 256, np.int8))),
        b.emit(p.TABLE, wide, b.constant(np.arange(513), np.int16)),
        b.mul(b.emit(p.TANH, b.matmul(x, b.constant(reals(rng, (64, 64))))), x),
        b.emit(p.INTEGER_SOFTMAX, deep, b.constant(exponentials(0.1)), **softmax),
        b.reduce(sums, p.Reduction.SUM, [1]),
        b.reduce(x, p.Reduction.MAX, [2]),
        b.reduce(b.cast(image, np.int32), p.Reduction.SUM, [1]),
        b.emit(p.RESIZE, x, b.constant([9, 70]), axes=(2, 3), how=how),
        b.emit(p.RESIZE, image, b.constant([9]), axes=(2,), how=p.Resampling()),
    ]
    for group in (1, 18):
        operands = b.constant(0, np.int16), b.constant(codes(rng, (18, 18 // group, 3, 3), np.int8))
        bias = b.constant(np.arange(18))
        sums = b.emit(p.CONV_INTEGER, wide, *operands, zero, bias, window=window, group=group)
        numbers = b.constant(0), b.constant(2**14, np.int16), b.constant(30, np.int32), zero
        outputs.append(
            b.emit(p.RESCALE, sums, *numbers, rounding="single", left_shift=0, scales=None)
        )
    return outputs


def valid_calls(rng, library):
    """Calls of every kernel and every kind of product, as a plan makes them."""
    b, window = Twins(rng), p.Window((3, 3), (2, 1), (1, 1), (1, 1, 1, 1))
    scale, zero = b.constant(scales(rng)), b.constant(7, np.uint8)
    image, x = b.fed(codes(rng, (2, 18, 5, 6), np.uint8)), b.fed(reals(rng, (2, 2, 7, 64)))
    outputs = [b.emit(p.MAX_POOL, image, window=window), *b.emit_many(p.DYNAMIC_QUANTIZE, x)]
    for group in (2, 18):
        w = b.constant(codes(rng, (18, 18 // group, 3, 3), np.uint8))
        sums = b.emit(p.CONV_INTEGER, image, zero, w, zero, window=window, group=group)
        outputs.append(b.emit(p.REQUANTIZE, sums, scale, scale, scale, zero))
    mild = np.where(rng.random((40, 2, 3, 3)) < 0.05, 127, 0).astype(np.int8)
    signed = (
        b.constant(mild.repeat(9, 1) // np.int8([[[127]]] * 16 + [[[1]]] * 2)),
        b.constant(0, np.int8),
    )
    outputs.append(b.emit(p.CONV_INTEGER, image, zero, *signed, window=window, group=1))
    nibbles = b.emit(p.UNPACK, b.constant(codes(rng, (64, 32), np.uint8)), dtype=UINT4, count=64)
    w = b.dequantize(
        nibbles, b.constant(scales(rng, (64, 2))), b.constant(8, UINT4), ((0, 1), (1, 32))
    )
    table = b.constant(reals(rng, (7, 32)))
    narrow, groups = b.constant(reals(rng, (64, 20)), np.float16), b.constant(np.arange(64) % 2)
    parameters = b.constant(scales(rng, (64, 2))), b.constant(reals(rng, (64, 2)))
    shuffled = b.emit(p.SCALE_GROUPS, nibbles, *parameters, groups)
    for rows in (x, b.fed(reals(rng, (1, 64)))):
        outputs += [
            b.matmul(rows, widened(b, narrow)),
            b.matmul(rows, b.transpose(shuffled, (1, 0))),
        ]
        outputs.append(b.matmul(rows, b.transpose(picked_levels(b, 20, 64, 32), (1, 0))))
        for dtype in (UINT2, UINT4, UINT8):
            weights = b.transpose(low_bit_weights(b, dtype, (20, 64), 1, 32, True), (1, 0))
            outputs.append(b.matmul(rows, weights))
            outputs.append(b.matmul(b.emit(p.ROUND_BLOCKS, rows, block=32), weights))
    outputs += [
        b.matmul(b.emit(p.ROUND_BLOCKS, x, block=32), b.transpose(w, (1, 0))),
        b.matmul(x, b.transpose(w, (1, 0))),
        b.matmul(x, b.dequantize(nibbles, scale, b.constant(8, UINT4))),
        b.add(b.matmul(x, b.constant(reals(rng, (64, 64)))), x),
        b.mul(b.emit(p.NORMALIZE, x, axes=(3,), epsilon=1e-5, center=True), x),
        b.emit(p.ATTENTION, x, x, x, b.constant(reals(rng, (7, 7))), scale=1.0),
        b.emit(p.SOFTMAX, x, axis=-1, log=False),
        b.emit(
            p.RESCALE,
            sums,
            *(b.constant(n, np.int32) for n in (0, 2**30, 38)),
            b.constant(3, np.int8),
            rounding="double",
            left_shift=0,
            scales=None,
        ),
        b.emit(p.ROTARY, b.add(x, x), table, table, interleaved=False),
        b.quantize(b.emit(p.EXP, b.dequantize(image, scale, zero)), scale, zero),
    ]
    cache, lengths = b.fed(reals(rng, (2, 2, 9, 64))), b.constant([3, 9])
    token = b.slice(x, 2, 0, 1)
    outputs.append(b.emit(p.ATTENTION, cache, x, x, b.constant(reals(rng, (9, 7))), scale=1.0))
    outputs += b.emit_many(
        p.CACHED_ATTENTION, token, token, token, cache, cache, lengths, b.add(lengths, 1),
        b.constant(10), b.constant(0, np.float32), scale=1.0, softcap=0.0, causal=True, window=0,
    )  # fmt: skip
    boxes, scores = b.fed(reals(rng, (2, 20, 4))), b.fed(reals(rng, (2, 3, 20)))
    settings = b.constant(9), b.constant(0.5, np.float32)
    outputs.append(b.emit(p.NON_MAX_SUPPRESSION, boxes, scores, *settings, centered=False))
    outputs.append(b.cast(b.cast(x, np.dtype(np.float16)), np.dtype(np.float32)))
    outputs += wide_layers_and_programs(b, image, x)
    numbers = np.arange(24).reshape(2, 3, 4)
    calls = [
        ("copy", (numbers.T, np.empty((4, 3, 2), int))),
        ("gather", (numbers, np.array([[1, -3], [0, 2]]), np.empty((2, 4), int))),
        (
            "integers",
            (np.uint8([ord("?")]), np.empty((2, 3, 4), int), numbers > 3, numbers[0], numbers),
        ),
    ]

    def recording(name):
        return lambda *operands: calls.append((name, operands)) or library(name)(*operands)

    graph = b.finish({f"y{index}": value for index, value in enumerate(outputs)})
    Interpreter(graph, native_rules(recording))(list(map(np.ascontiguousarray, b.arrays)))
    return calls


def damaged(rng, array):
    if array is None:
        return np.ones(rng.integers(1, 4, rng.integers(3)), np.float32)
    if array.dtype.kind == "i" and array.itemsize >= 4 and rng.random() < 0.9:  # settings, programs
        array = array.copy()
        array.flat[rng.integers(array.size)] = rng.choice([-1, 0, 1, 2, 3, 4, 5, 8, 64, 2**31 - 1])
        return array
    shape = list(array.shape) or [1]
    shape[rng.integers(len(shape))] += rng.choice([-1, 1, 16])
    others = [
        None,
        array[None],
        array.T,
        np.ones(shape, array.dtype),
        np.ones(array.shape, np.int16),
    ]
    return others[rng.integers(len(others))]


@pytest.mark.posix
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_damaged_operands_never_lead_out_of_bounds(instruction_set, rng):
    calls, refused = valid_calls(rng, open_library(instruction_set, 1)), 0
    assert len({name for name, _ in calls}) == 20
    library = served("sanitized", instruction_set, 2)
    for name, operands in calls * 100:
        operands = [None if buffer is None else np.asarray(buffer) for buffer in operands]
        for index in {0 if rng.random() < 0.4 else rng.integers(len(operands)) for _ in range(2)}:
            operands[index] = damaged(rng, operands[index])
        try:
            library(name)(*operands)  # a sanitizer's report ends the server, and fails this test
        except ValueError:
            refused += 1
    assert refused > len(calls) * 33


def test_memory_is_reused_only_after_its_last_view_is_gone():
    first = empty((1 << 20,), np.dtype(np.uint8))
    address, view = first.ctypes.data, first[5:]
    del first
    second = empty((1 << 20,), np.dtype(np.uint8))
    assert second.ctypes.data != address
    del view
    assert empty((1 << 20,), np.dtype(np.uint8)).ctypes.data == address


def test_native_kernels_that_are_missing_are_an_error(monkeypatch, rng):
    monkeypatch.setattr(engine, "INSTRUCTION_SETS", [])
    b = Twins(rng)
    graph = b.finish({"y": b.add(b.fed(reals(rng, 3)), 1)})
    assert quantir.load(graph).kernels == "numpy"
    with pytest.raises(quantir.QuantirError, match="native kernels were not built"):
        quantir.load(graph, kernels="native")


PRELUDE = """
import os, time, numpy as np, quantir
from quantir.runtime.ir.builder import Builder
b = Builder()
x = np.arange(256 * 256, dtype=np.float32).reshape(256, 256) % 7
graph = b.finish({"y": b.matmul(b.input("x", np.float32, x.shape), b.constant(x))})
def run(**options):
    return quantir.load(graph, kernels="native", **options).run({"x": x})["y"]
def threads():
    return set(os.listdir("/proc/self/task"))
"""


def run_in_new_process(code):
    done = subprocess.run([sys.executable, "-c", PRELUDE + textwrap.dedent(code)], timeout=120)
    return done.returncode


linux_with_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or usable_cores() < 2, reason="reads /proc, and needs a pool"
)


@linux_with_two_cores
def test_the_pool_honours_threads_and_affinity_and_sleeps_when_idle():
    code = """
    before, cores = threads(), os.sched_getaffinity(0)
    run(threads=1)
    os.sched_setaffinity(0, [min(cores)])
    run(threads=2)
    assert threads() == before
    os.sched_setaffinity(0, cores)
    run(threads=2)
    (worker,) = threads() - before
    while open(f"/proc/self/task/{worker}/stat").read().split()[2] != "S":
        time.sleep(0.01)
    """
    assert run_in_new_process(code) == 0


@linux_with_two_cores
def test_the_pool_survives_fork():
    code = """
    expected = run(threads=2)
    if (child := os.fork()) == 0:
        same = np.array_equal(run(threads=2), expected)
        os._exit(0 if same and len(threads()) >= 2 else 1)
    assert os.waitpid(child, 0)[1] == 0 and np.array_equal(run(threads=2), expected)
    """
    assert run_in_new_process(code) == 0
