"""Differential checks of standard operators against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import pytest

import quantir
from tests.support.models import Case, assert_close


def normal(*shape, dtype=np.float32):
    """Seeded by the shape, so that it can be called where tests are listed."""
    return np.random.default_rng([*shape, 1]).standard_normal(shape).astype(dtype)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, np.float32)


def opsets_of(operator, first=7, last=26):
    """The lowest opset in `first..last` that selects each of the operator's schema versions."""
    versions = {
        max(schema.since_version, first)
        for schema in _SCHEMAS
        if (schema.name, schema.domain) == (operator, "") and not schema.deprecated
    }
    return sorted(version for version in versions if version <= last)


_SCHEMAS = onnx.defs.get_all_schemas_with_history()


def use(operator, *operands, opsets=(7, 26), **options):
    """One test parameter for each schema version that the range of `opsets` selects."""
    mark = pytest.mark.covers(operator, oracle="onnxruntime")
    return [
        pytest.param(
            operator, operands, {**options, "opset": opset}, marks=mark, id=f"{operator}-{opset}"
        )
        for opset in opsets_of(operator, *opsets)
    ]


def assert_like_onnxruntime(operator, *operands, atol=1e-5, **options):
    """With declared sizes and without. `atol` allows for float32 sums of terms near 1."""
    expected = Case(operator, *operands, **options).onnxruntime()
    for symbolic in (False, True):
        actual = Case(operator, *operands, symbolic=symbolic, **options).quantir()
        assert_close(actual, expected, atol=atol)


def parse(text, opset=21):
    """A model from a graph, and any functions after it, in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def run(model, **inputs):
    return list(quantir.load(model).run(inputs).values())
