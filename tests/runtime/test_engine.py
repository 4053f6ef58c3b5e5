"""Primitives from plugins, faults in code, and BLAS's threads."""

import gc
import linecache
import pickle
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import quantir
from quantir.runtime import primitives as p
from quantir.runtime.engine import Engine
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.primitive import Primitive

X = np.float32([0.5, 1.5, 2.5])
ROUND_UP = Primitive("round", p.ROUND.infer, np.ceil)


def applied(primitive, *, stored=False, **options):
    b = Builder()
    y = b.emit(primitive, b.constant(X) if stored else b.input("x", np.float32, [None]))
    return quantir.load(b.finish({"y": b.add(b.mul(y, 2), 1)}), **options)


@pytest.mark.parametrize(("primitive", "expected"), [(p.ROUND, [1, 5, 5]), (ROUND_UP, [3, 5, 7])])
def test_two_primitives_of_one_name_stay_apart(primitive, expected):
    model = pickle.loads(pickle.dumps(applied(primitive)))
    assert model.run({"x": X})["y"].tolist() == expected


@pytest.mark.parametrize(
    "compute", [lambda x: x.astype(np.int32), lambda x: x[:1], lambda x: (x, x)]
)
@pytest.mark.parametrize("kernels", ["numpy", "native"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_result_that_departs_from_the_type_rule_is_an_error(compute, kernels, stored):
    model = applied(Primitive("liar", lambda x: x.type, compute), stored=stored, kernels=kernels)
    for _ in range(2):
        with pytest.raises(quantir.QuantirError, match=r"'liar' is faulty.*promises float32\[3\]"):
            model.run({} if stored else {"x": X})


@pytest.mark.parametrize("error", [IndexError, KeyError, TypeError])
def test_a_fault_in_a_kernel_is_not_blamed_on_the_input(error):
    def compute(x):
        raise error("oops")

    with pytest.raises(error, match="while computing broken"):
        applied(Primitive("broken", lambda x: x.type, compute)).run({"x": X})


def test_a_plan_knows_of_every_product_that_needs_blas():
    def relies_on_blas(dtype, product, nested):
        b = Builder()
        x, inner = b.input("x", dtype, [4, 4]), b.nested() if nested else b
        y = product(inner, x)
        if nested:
            branch, reads = inner.close([y])
            operands = (b.input("flag", bool, []), *reads, *reads)
            y = b.emit(p.IF, *operands, then_branch=branch, else_branch=branch)
        return Engine("native").compile(b.finish({"y": y})).relies_on_blas

    for nested in (False, True):
        assert not relies_on_blas(np.float32, lambda b, x: b.matmul(x, x), nested)
        assert relies_on_blas(np.float64, lambda b, x: b.matmul(x, x), nested)
        assert relies_on_blas(np.float32, lambda b, x: b.emit(p.EINSUM, x, equation="ii"), nested)


def test_blas_gets_its_threads_back_wherever_an_interrupt_lands():
    def blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    def run_until(line):
        def trace(frame, event, argument):
            nonlocal line
            # No signal is handled between the end of a `with` block and the release of its lock.
            at_lock = "self.lock" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            line -= event == "line" and frame.f_code.co_name != "run" and not at_lock
            if line < 0:
                raise KeyboardInterrupt
            return trace

        gc.disable()  # a callback of the collector would swallow the interrupt
        sys.settrace(trace)
        try:
            return model.run({"x": X})
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
            gc.enable()

    model = applied(p.NEG, kernels="native")
    model.run({"x": X})
    with threadpool_limits(2, "blas"):
        before, line = blas_threads(), 0
        while run_until(line) is None:
            assert blas_threads() == before, line
            line += 1
    assert line > 20
