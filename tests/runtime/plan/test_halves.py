"""float16 and bfloat16 are carried in float32 between operations, unless that is turned off."""

import numpy as np
import pytest

import quantir
from tests.support.models import Case
from tests.support.standard import parse

f16 = np.float16
ALMOST_LOST = parse("""sum (float16[2] x, float16[2] y) => (float16[2] z, float16 product) {
    s = Add(x, y)  z = Sub(s, x)  product = MatMul(x, y)
}""")
INPUTS = {"x": f16([2048, 60000]), "y": f16([1, 60000])}


@pytest.mark.parametrize("kernels", ["numpy", "native"])
def test_the_switch(kernels):
    assert quantir.load(ALMOST_LOST, kernels=kernels).run(INPUTS)["z"].tolist() == [1, 60000]
    rounded = quantir.load(ALMOST_LOST, kernels=kernels, round_halves=True).run(INPUTS)
    assert rounded["z"].tolist() == [0, np.inf]


def test_each_tensor_of_a_dump_follows_from_the_others():
    model = quantir.load(ALMOST_LOST)
    dump = model.dump(INPUTS)
    assert dump["z"].tolist() == [0, np.inf]
    assert quantir.compare(ALMOST_LOST, INPUTS, against=dump).ok


def test_a_cast_still_rounds_and_so_does_what_a_jump_reads():
    text = """both (float[1] x) => (float[1] y, float16[1] z, float16 product) {
        h = Cast<to = 10>(x)  y = Cast<to = 1>(h)
        tiny = Constant<value = float16 {3072}>()  s = Sub(h, tiny)  z = Floor(s)
        product = MatMul(h, s)
    }"""  # 3072 is the float16 2^-12
    results = quantir.load(parse(text)).run({"x": [1 + 2**-13]})
    assert (results["y"], results["z"]) == (1, 1)


def test_the_weights_stay_narrow(rng):
    x, w = (rng.normal(size=shape).astype(f16) for shape in ((3, 256), (256, 256)))
    case = Case("MatMul", x, w)
    assert "native matmul float16s" in {
        s.kernel for s in quantir.load(case.model)._interpreter.steps
    }
    expected = x.astype(float) @ w.astype(float)
    np.testing.assert_allclose(case.quantir()[0], expected, rtol=2**-10, atol=1e-4)
