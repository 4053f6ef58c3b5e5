"""Runs .tflite files in the oracles, and reads which operators they have."""

import pytest
import tflite

ARENA = 64 << 20


def _graph(file):
    model = tflite.Model.GetRootAs(file)
    return model, model.Subgraphs(0)


def operators(file):
    model, graph = _graph(file)
    places = (graph.Operators(n).OpcodeIndex() for n in range(graph.OperatorsLength()))
    return [tflite.opcode2name(model.OperatorCodes(n).BuiltinCode()) for n in places]


def run_micro(file, inputs):
    """The outputs in order."""
    runtime = pytest.importorskip(
        "tflite_micro.python.tflite_micro.runtime", reason="TFLite Micro has wheels for Linux only"
    )
    micro = runtime.Interpreter.from_bytes(file, arena_size=ARENA)
    for place, array in enumerate(inputs.values()):
        micro.set_input(array, place)
    micro.invoke()
    return [micro.get_output(n) for n in range(_graph(file)[1].OutputsLength())]


def lite_runner(file):
    """With LiteRT's default delegate. It takes and gives tensors by name."""
    lite = pytest.importorskip("ai_edge_litert.interpreter", reason="LiteRT has no wheel here")
    return lite.Interpreter(model_content=file).get_signature_runner()
