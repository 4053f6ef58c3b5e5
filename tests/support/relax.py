"""Compiles and runs Relax modules in the real TVM."""

import numpy as np
import pytest

import quantir

tvm = pytest.importorskip("tvm")  # which has no wheel for some platforms
SWEEP = pytest.mark.compilers


def compiled(module, fused=False):
    """By `tvm.compile`'s defaults, or else with fusion, folding and this processor's FMA."""
    target, pipeline = tvm.target.Target("llvm"), "default"
    if fused:
        processor = tvm.target.codegen.llvm_get_system_cpu()
        target = tvm.target.Target({"kind": "llvm", "mcpu": processor})
        pipeline = tvm.relax.get_default_pipeline(target)
    program = tvm.compile(module, target, relax_pipeline=pipeline)
    main = tvm.relax.VirtualMachine(program, tvm.cpu())["main"]

    def run(*arrays):
        results = main(*(tvm.runtime.tensor(np.array(x, order="C")) for x in arrays))
        several = [results] if isinstance(results, tvm.runtime.Tensor) else results
        return [y.numpy() for y in several]

    return run


def assert_like_quantir(source, *feeds, fused=False, rtol=0.0, atol=0.0):
    """Compiled once, for each of `feeds`. Integers must be identical. Gives the function."""
    model, run = quantir.load(source, kernels="numpy"), compiled(quantir.to_relax(source), fused)
    for inputs in feeds:
        actual = run(*(inputs[each.name] for each in model.inputs))
        for theirs, (name, ours) in zip(actual, model.run(inputs).items(), strict=True):
            assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape), name
            if "float" in ours.dtype.name:
                np.testing.assert_allclose(
                    theirs.astype(float), ours.astype(float), rtol, atol, err_msg=name
                )
            else:
                np.testing.assert_array_equal(theirs, ours, name)
    return run


def seeds(quick, total):
    """The first few for every run, and the others for `make test-compilers`."""
    return [pytest.param(seed, marks=[SWEEP] * (seed >= quick)) for seed in range(total)]
