"""A chip with 16-bit codes is held to its golden vectors, and its faults are named."""

import numpy as np
import pytest

import quantir
from tests.support.chips import quantir_dump
from tests.support.integer_networks import IntegerNetwork
from tests.support.layers import Layer, codes
from tests.support.wide_layers import ZERO, full_sums, wide

KINDS = ["conv", "add", "function", "layer_norm", "attend", "softmax", "dense"]


@pytest.mark.parametrize(("seed", "layout"), [(0, "nchw"), (1, "nhwc")])
def test_each_layer_of_a_chip_is_judged(seed, layout):
    network = IntegerNetwork(seed, KINDS, "random", bits=(16, 16, 8))
    model = network.so_far(network.outputs[-1:])
    dump = quantir_dump(quantir.lower(model, layout=layout), network.inputs)

    def compare(dump):
        return quantir.compare(model, network.inputs, against=dump, rounding="double", strict=True)

    integers = {name: x for name, x in dump.items() if x.dtype.kind in "iu"}
    unsigned = {
        n: x.view(np.uint16) ^ 32768
        for n, x in dump.items()
        if n.endswith("_q") and x.itemsize == 2
    }
    assert unsigned
    for part in (dump, integers, integers | unsigned):
        result = compare(part)
        assert result.ok, result
    for name in list(unsigned)[1::2]:
        wrong = dump[name].copy()
        wrong.flat[wrong.argmin()] += 1
        assert compare(integers | {name: wrong}).first_mismatch.name == name


def diagnosis(layer, fault):
    dump = quantir_dump(quantir.lower(layer.model), layer.inputs)
    dump |= fault(
        *(dump[f"real:{n}"].astype(np.int64) for n in ("accumulator", "multiplier", "shift"))
    )
    result = quantir.compare(layer.model, layer.inputs, against=dump, rounding="double")
    return result.first_mismatch.diagnosis


def dense():
    return Layer("MatMul", (wide(30, 9), 1e-4, ZERO), (codes(9, 20), 0.01, 0), y=(3e-4, ZERO))


@pytest.mark.parametrize(
    ("finish", "kind", "words"),
    [
        (lambda y: (y // 2).clip(-32768, 32767), "rounding", "down"),
        (lambda y: (y + 1) // 2, "wraparound", "should saturate"),
        (lambda y: ((y + 1) // 2).clip(-32768, 32767) + 32768, "offset", "off by 32768"),
    ],
)
def test_a_fault_in_the_rescale(finish, kind, words):
    found = diagnosis(dense(), lambda a, m, s: {"y": finish(a * m >> s - 1).astype(np.int16)})
    assert (found.kind, found.accumulator_agrees, words in found.text) == (kind, True, True), found


def test_an_accumulator_of_only_32_bits():
    def fault(sums, multiplier, shift):
        sums = sums.astype(np.int32).astype(np.int64)
        y = ((sums * multiplier + (1 << shift - 1)) >> shift).astype(np.int16)
        return {"real:accumulator": sums, "y": y}

    found = diagnosis(full_sums(), fault)
    assert found.accumulator_agrees is False
