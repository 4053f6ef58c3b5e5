"""Chips are signed off against golden vectors, so a layer keeps its bits from release to release.

golden_vectors.npz is from commit 4370180, and is never written again. It has the demo's model and
networks of `IntegerNetwork`, each with an input and the computed tensors and fixed-point constants
of its `dump(integers_only=True)`, joined into one vector in the order of the names.
"""

from pathlib import Path

import numpy as np
import pytest

import quantir

GOLDEN = dict(np.load(Path(__file__).with_name("golden_vectors.npz")))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("name", [key[:-6] for key in GOLDEN if key.endswith("/model")])
def test_they_still_match(name, rounding, layout):
    graph = quantir.lower(GOLDEN[f"{name}/model"].tobytes(), rounding=rounding, layout=layout)
    inputs = {graph.inputs[0].name: GOLDEN[f"{name}/input"]}
    dump, start = quantir.load(graph).dump(inputs, integers_only=True), 0
    golden = GOLDEN[f"{name}/{layout}"][int(rounding == "single")]
    for tensor in GOLDEN[f"{name}/{layout}/names"].tobytes().decode().split():
        end = start + dump[tensor].size
        np.testing.assert_array_equal(dump[tensor].ravel(), golden[start:end], tensor)
        start = end
    assert start == golden.size


def test_those_of_a_normalization_in_floats_still_pass():
    """The file is from that commit too. Its gain was rescaled, and so has a multiplier."""
    dump = dict(np.load(Path(__file__).with_name("golden_normalization.npz")))
    model, inputs = dump.pop("model").tobytes(), {"x": dump["x"]}
    assert (quantir.load(quantir.lower(model)).run(inputs)["y"] != dump["y"]).any()
    result = quantir.compare(model, inputs, against=dump, rounding="double", strict=True)
    assert result.ok
    assert "the codes of float arithmetic" in " ".join(result.notes)
    dump["y"][0, 0] ^= 1
    fault = quantir.compare(model, inputs, against=dump, rounding="double").first_mismatch
    assert fault.outputs == ("y",)
    dump["y"][0, 0] ^= 1
    dump["w:multiplier"] = np.int32(7)
    assert not quantir.compare(model, inputs, against=dump, rounding="double").ok
