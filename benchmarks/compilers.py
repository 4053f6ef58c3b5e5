"""Compiles models in TVM and IREE, and measures the time and the distance from quantir.

    python benchmarks/compilers.py MODELS/mobilenetv2_qoperator ... --roads relax importer tosa

A folder holds model.onnx and .npz inputs. "relax" is `to_relax`, compiled once with open sizes.
"importer" is TVM's own importer on the QDQ form of `export`, and "tosa" is `export_tosa` in IREE,
which is held to `lower`. Those two get the sizes of the first inputs. Times are seconds of one
processor, and a compilation includes the import.
"""

import argparse
import os
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np
import tvm
from tvm.relax.frontend.onnx import from_onnx

import quantir


def in_tvm(module):
    main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def run(arrays):
        results = main(*map(tvm.runtime.tensor, arrays))
        return (results if isinstance(results, tvm.runtime.Tensor) else results[0]).numpy()

    return run


def relax(path, shapes):
    return in_tvm(quantir.to_relax(path))


def importer(path, shapes):
    sizes = {name: list(shape) for name, shape in shapes.items()}
    return in_tvm(from_onnx(quantir.export(path), sizes))


def tosa(path, shapes):
    compiled = iree.compiler.compile_str(
        quantir.export_tosa(path, shapes=shapes),
        input_type="tosa",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    main = iree.runtime.load_vm_flatbuffer(compiled, driver="local-sync").main

    def run(arrays):
        results = main(*(x.astype(np.int32) if x.dtype == np.int64 else x for x in arrays))
        return np.array((results[0] if isinstance(results, tuple) else results).to_host())

    return run


ROADS = {"relax": relax, "importer": importer, "tosa": tosa}


def timed(function, *arguments):
    """With the time of child processes, of which IREE's compiler is one."""
    before = sum(os.times()[:4])
    return function(*arguments), sum(os.times()[:4]) - before


def agreement(actual, expected):
    if np.array_equal(actual, expected):
        return "identical"
    distance = np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected)
    last_rows = (y.reshape(-1, y.shape[-1])[-1] for y in (actual, expected))
    top = "the same" if len({row.argmax() for row in last_rows}) == 1 else "ANOTHER"
    return f"distance {distance:.1e}, {top} top entry"


def measure(folder, road):
    path = folder / "model.onnx"
    model = quantir.load(path)
    files = {file.stem: np.load(file) for file in sorted(folder.glob("*.npz"))}
    workloads = {name: {x.name: file[x.name] for x in model.inputs} for name, file in files.items()}
    shapes = {name: x.shape for name, x in next(iter(workloads.values())).items()}
    run, compiling = timed(ROADS[road], path, shapes)
    if road == "tosa":
        model = quantir.load(quantir.lower(path, rounding="single", shapes=shapes))
    for name, inputs in list(workloads.items())[: None if road == "relax" else 1]:
        actual, running = timed(run, inputs.values())
        found = agreement(actual, next(iter(model.run(inputs).values())))
        yield f"{name}: compiles in {compiling:.1f}, runs in {running:.2f}, {found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--roads", nargs="+", choices=ROADS, default=["relax"])
    arguments = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = "1"
    for folder in arguments.folders:
        for road in arguments.roads:
            try:
                for line in measure(folder, road):
                    print(folder.name, road, line, flush=True)
            except quantir.UnsupportedError as error:
                print(folder.name, road, error, flush=True)


if __name__ == "__main__":
    main()
