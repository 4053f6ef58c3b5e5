import pytest

from tests.support.fused import assert_agrees, covers, floats
from tests.support.models import Case


@pytest.mark.parametrize(
    ("op_type", "biased", "attributes"),
    [
        pytest.param(*case, marks=covers(case[0]))
        for case in [
            ("Gelu", False, {}),
            ("BiasGelu", True, {}),
            ("FastGelu", False, {}),
            ("FastGelu", True, {}),
            ("QuickGelu", False, {}),
            ("QuickGelu", False, {"alpha": 1.0}),
        ]
    ],
)
def test_gelu_family(rng, op_type, biased, attributes):
    operands = [3 * floats(rng, 2, 9, 17), *[floats(rng, 17)] * biased]
    assert_agrees(Case(f"com.microsoft.{op_type}", *operands, **attributes))
