"""The import paths that released guides and generated plugins use. Names are only ever added."""

import importlib

import pytest

NAMES = {
    "quantir": "InferenceSession Limits backend calibrate check compare export from_onnx load"
    " load_plugin quantize",
    "quantir.ir": "Builder Primitive Trait Value",
    "quantir.op_converters.formulas": "formula",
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
    "quantir.testing": "verify",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_names_are_where_the_guides_say(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []
