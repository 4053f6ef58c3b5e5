"""Runs .tflite files in the oracles, and reads which operators they have."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import pytest
import tflite

ARENA = 64 << 20
MODES = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF")


def _graph(file):
    model = tflite.Model.GetRootAs(file)
    return model, model.Subgraphs(0)


def operators(file):
    model, graph = _graph(file)
    places = (graph.Operators(n).OpcodeIndex() for n in range(graph.OperatorsLength()))
    return [tflite.opcode2name(model.OperatorCodes(n).BuiltinCode()) for n in places]


def versions(file):
    model, _ = _graph(file)
    codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    return {tflite.opcode2name(code.BuiltinCode()): code.Version() for code in codes}


def weights(file):
    """The codes and the number of scales of each convolution and dense layer."""
    (model, graph), found = _graph(file), []
    for place, name in enumerate(operators(file)):
        if name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            tensor = graph.Tensors(graph.Operators(place).Inputs(1))
            codes = model.Buffers(tensor.Buffer()).DataAsNumpy().view(np.int8)
            found.append((codes, tensor.Quantization().ScaleLength()))
    return found


def input_types(file):
    _, graph = _graph(file)
    names = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
    return [np.dtype(names[graph.Tensors(place).Type()]) for place in graph.InputsAsNumpy()]


def as_taken(file, inputs):
    """With int32 for the int64 inputs that the file takes so."""
    pairs = zip(inputs.items(), input_types(file) if inputs else (), strict=True)
    return {name: x.astype(dtype) if x.dtype == np.int64 else x for (name, x), dtype in pairs}


def _micro():
    return pytest.importorskip(
        "tflite_micro.python.tflite_micro.runtime", reason="TFLite Micro has wheels for Linux only"
    )


def _lite():
    return pytest.importorskip("ai_edge_litert.interpreter", reason="LiteRT has no wheel here")


def run_micro(file, inputs):
    """The outputs in order."""
    micro = _micro().Interpreter.from_bytes(file, arena_size=ARENA)
    for place, array in enumerate(as_taken(file, inputs).values()):
        micro.set_input(array, place)
    micro.invoke()
    return [micro.get_output(n) for n in range(_graph(file)[1].OutputsLength())]


def lite_runner(file):
    """With LiteRT's default delegate. It takes and gives tensors by name."""
    return _lite().Interpreter(model_content=file).get_signature_runner()


def _run_lite(file, inputs, mode):
    resolver = getattr(_lite().OpResolverType, mode)
    lite = _lite().Interpreter(model_content=file, experimental_op_resolver_type=resolver)
    lite.allocate_tensors()
    for details, array in zip(lite.get_input_details(), inputs.values(), strict=True):
        lite.set_tensor(details["index"], array)
    lite.invoke()
    return [lite.get_tensor(details["index"]) for details in lite.get_output_details()]


def _run_all(file, inputs):
    return [run_micro(file, inputs), *(_run_lite(file, inputs, mode) for mode in MODES)]


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_everywhere(file, inputs):
    """The outputs of Micro, then of LiteRT's three modes. In another process, since they abort."""
    _micro(), _lite()
    try:
        return _worker().submit(_run_all, file, as_taken(file, inputs)).result()
    except Exception:
        _worker().shutdown()
        _worker.cache_clear()
        raise


def narrowed(tensors):
    return {name: x.astype(np.int32) if x.dtype == np.int64 else x for name, x in tensors.items()}
