"""Float products."""

import numpy as np
import pytest

from quantir.ir import primitives as p


@pytest.mark.parametrize(
    "product",
    [
        lambda x, y: p.MATMUL.compute(x, y.swapaxes(2, 3)),
        lambda x, y: p.EINSUM.compute(x[0, 0], y[0, 0], equation="ik,jk->ij"),
        lambda x, y: p.ATTENTION.compute(x, y, y, scale=0.1),
    ],
)
def test_a_product_does_not_depend_on_whether_its_operands_share_memory(product, rng):
    for length in range(2, 24):
        x = rng.normal(size=(1, 1, length, 8)).astype(np.float32)
        assert product(x, x).tobytes() == product(x, x.copy()).tobytes()
