"""The import paths that released guides and generated plugins use. Names are only ever added."""

import importlib

import numpy as np
import onnx
import pytest

from tests.support.models import Case
from tests.support.plugins import python

NAMES = {
    "quantir": "InferenceSession Limits backend calibrate check compare export from_onnx load"
    " load_plugin quantize",
    "quantir.op_converters.registry": "Floats Node Results Strings Subgraph converter load_plugin",
    "quantir.quantizer": "DataFolder Ranges",
    "quantir.runtime": "primitives",
    "quantir.runtime.errors": "UnsupportedError check_choice",
    "quantir.runtime.ir.builder": "Builder",
    "quantir.runtime.ir.dtypes": "FLOAT_TYPES",
    "quantir.runtime.ir.graph": "Value",
    "quantir.runtime.ir.primitive": "Primitive check_dtype check_rank common_dtype",
    "quantir.runtime.ir.types": "Ints TensorType equal_dim",
    "quantir.runtime.ir.writer": "Writer as_node",
    "quantir.runtime.primitives": "Reduction SQRT",
}

# As the first release's `quantir new-converter CDist` writes it.
GENERATED = '''"""The converter of CDist."""

from quantir.op_converters.registry import converter
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value


@converter("CDist", versions=(1,), domain="com.microsoft")
def cdist(
    b: Builder,
    a: Value,
    input_b: Value,
    /,
    *,
    metric: str = "sqeuclidean",
) -> Value:
    # Emit primitives through `b`, and return the output.
    # Delete the parameters that you do not implement: a node that uses them is then refused.
    raise UnsupportedError("this converter is not written yet")
'''


@pytest.mark.parametrize("module", NAMES)
def test_the_names_are_where_the_guides_say(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


def test_a_generated_plugin_is_loaded_and_called(tmp_path):
    (tmp_path / "quantir_cdist.py").write_text(GENERATED)
    case = Case("com.microsoft.CDist", *np.ones((2, 1, 4), np.float32), metric="euclidean")
    onnx.save(case.model, tmp_path / "model.onnx")
    command = ["coverage", "model.onnx", "--plugin", "quantir_cdist.py"]
    status, output = python("-m", "quantir", *command, cwd=tmp_path)
    assert status == 1
    assert "CDist: this converter is not written yet" in output
