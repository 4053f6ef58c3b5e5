"""Whole models in the real TVM: quantized networks bit for bit, and ONNX's node tests."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import quantir
from tests.support.integer_networks import MORE_KINDS, IntegerNetwork
from tests.support.quantized import Sampler
from tests.support.random_graphs import RandomNetwork
from tests.support.relax import SWEEP, assert_like_quantir, compiled, seeds


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_a_random_network_gives_the_same_codes_for_each_batch_size(seed):
    network = RandomNetwork(Sampler(seed))
    larger = {name: np.concatenate([x, x[::-1], ~x]) for name, x in network.inputs.items()}
    assert_like_quantir(network.whole(), network.inputs, larger, fused=seed % 2)


@pytest.mark.parametrize("seed", seeds(0, 40))
def test_every_kind_of_layer_gives_the_same_codes(seed):
    network = IntegerNetwork(seed)
    assert_like_quantir(network.model, network.inputs, fused=seed % 2)


@pytest.mark.parametrize("seed", seeds(1, 20))
def test_a_lowered_network_gives_the_same_codes(seed):
    network = IntegerNetwork(seed)
    options = {"rounding": ("single", "double")[seed % 2], "layout": ("nchw", "nhwc")[seed % 4 > 0]}
    assert_like_quantir(quantir.lower(network.model, **options), network.inputs, fused=seed % 5 < 2)


@pytest.mark.parametrize("seed", seeds(0, 4))
def test_so_does_one_of_both_widths(seed):
    kinds = ["conv", "attend", *MORE_KINDS[seed : seed + 2], "function"]
    network = IntegerNetwork(seed, kinds, "random", bits=(16, 16, 8))
    assert_like_quantir(quantir.lower(network.model), network.inputs)


@cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def with_stored_sizes(case):
    """Small int64 inputs are shapes and axes, which a real model stores."""
    model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for value, x in zip(list(model.graph.input), case.data_sets[0][0], strict=True):
        x = onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        if getattr(x, "dtype", None) == np.int64 and x.size <= 16:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), value.name))
            model.graph.input.remove(value)
        else:
            inputs[value.name] = x
    return model, inputs


@SWEEP
@pytest.mark.parametrize("part", range(8))
def test_every_fourth_node_test_is_right_or_refused(part):
    cases, right = node_tests()[4 * part :: 32], 0
    for case in cases:
        model, inputs = with_stored_sizes(case)
        try:
            module = quantir.to_relax(model)
        except quantir.UnsupportedError:
            continue
        expected = quantir.load(model).run(inputs).values()
        for theirs, ours in zip(compiled(module)(*inputs.values()), expected, strict=True):
            assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape), case.name
            if "float" not in ours.dtype.name:
                np.testing.assert_array_equal(theirs, ours, case.name)
                continue
            rtol = 2**-6 if ours.dtype.name == "bfloat16" else case.rtol  # as ONNX's own runner
            theirs, ours = theirs.astype(float), ours.astype(float)
            largest = np.abs(ours[np.isfinite(ours)]).max(initial=0)  # sums may cancel
            np.testing.assert_allclose(theirs, ours, rtol, 1e-5 * largest, err_msg=case.name)
        right += 1
    assert right > 0.75 * len(cases)
