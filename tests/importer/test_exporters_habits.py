"""What exporters really write gives the same result as the clean form."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import quantir
from tests.support.models import assert_identical
from tests.support.standard import floats, ints, parse, run

X, EXPECTED = floats(1, -2), [floats(3, 0)]


@pytest.fixture
def model():
    return parse("""g (float[N] x) => (float[N] y) <float[1] w = {3}> {
        scaled = Mul(x, w)
        y = Relu(scaled)
    }""")


def test_every_kind_of_source(model, tmp_path):
    path = tmp_path / "un modèle.onnx"
    onnx.save(model, path)
    before = model.SerializeToString()
    for source in (model, before, path, str(path), quantir.from_onnx(model)):
        assert_identical(run(source, x=X), EXPECTED)
    assert model.SerializeToString() == before


def test_unsorted_nodes(model):
    model.graph.node.reverse()
    assert_identical(run(model, x=X), EXPECTED)


def test_sorting_counts_what_a_subgraph_reads():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = t () => (float[2] a) { a = Identity(late) },
            else_branch = e () => (float[2] b) { b = Identity(x) }>
        late = Neg(x)
    }""")
    assert_identical(run(model, c=True, x=X), [-X])


def test_initializers_listed_as_inputs(model):
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [1]))
    assert [info.name for info in quantir.load(model).inputs] == ["x"]
    assert_identical(run(model, x=X), EXPECTED)


def test_stale_declarations(model):
    model.graph.value_info.append(helper.make_tensor_value_info("scaled", TensorProto.INT8, [7, 7]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [99]))
    assert_identical(run(model, x=X), EXPECTED)


@pytest.mark.parametrize(
    "imports", [[], [("ai.onnx", 13)], [("", 13), ("unused", 99)], [("", 9), ("", 13)]]
)
def test_odd_opset_imports(model, imports):
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports)
    assert_identical(run(model, x=X), EXPECTED)


def test_no_opset_is_guessed_where_the_meaning_depends_on_it():
    model = parse("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }")
    del model.opset_import[:]
    with pytest.raises(quantir.ModelError, match="imports no ONNX opset"):
        quantir.load(model)


def test_a_domain_that_is_not_imported():
    model = parse(
        "g (int16[1, 1] x) => (int32[1, 1] y) { y = com.microsoft.MatMulInteger16(x, x) }"
    )
    assert_identical(run(model, x=[[300]]), [ints([90000], dtype=np.int32)])


@pytest.mark.parametrize("arguments", ["x, s", 'x, s, ""', "x, s, z"])
def test_optional_inputs_and_parameters_of_shape_one(arguments):
    model = parse(f"""g (uint8[2] x) => (float[2] y) <float[1] s = {{0.5}}, uint8[1] z = {{0}}> {{
        y = DequantizeLinear({arguments})
    }}""")
    assert_identical(run(model, x=[1, 4]), [floats(0.5, 2)])


def test_outputs_that_are_inputs_or_initializers():
    model = parse("g (float[2] x) => (float[2] x, float[1] w) <float[1] w = {3}> {}")
    assert_identical(run(model, x=X), [X, floats(3)])


def test_one_loaded_model_runs_at_any_size(model):
    loaded = quantir.load(model)
    for size in (3, 0, 1, 3):
        assert_identical([loaded.run({"x": np.ones(size, np.float32)})["y"]], [floats(*[3] * size)])


def test_a_long_chain_needs_no_recursion():
    steps = "\n".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(3001)))
    assert_identical(run(parse(f"g (float[2] v0) => (float[2] v3001) {{ {steps} }}"), v0=X), [-X])


HEADER = '<domain: "local", opset_import: ["": 21]>'


def test_local_functions_with_attributes_defaults_and_omitted_inputs():
    model = parse(f"""g (float[2] x) => (float[2] a, float[2] b) <float top = {{0.5}}> {{
        a = local.Outer<slope = 0.5>(x, top)
        b = local.Outer(x)
    }}
    {HEADER} Outer <slope: float = 0.25> (x, high) => (y) {{
        a = local.Inner<alpha: float = @slope>(x)
        y = Clip(a, "", high)
    }}
    {HEADER} Inner <alpha> (x) => (a) {{ a = LeakyRelu<alpha: float = @alpha>(x) }}""")
    assert_identical(run(model, x=X), [floats(0.5, -1), floats(1, -0.5)])


def test_a_functions_attribute_reaches_into_its_subgraphs():
    model = parse(f"""g (bool c, float[2] x) => (float[2] y) {{ y = local.F<slope = 2.0>(c, x) }}
    {HEADER} F <slope> (c, x) => (y) {{
        y = If(c) <
            then_branch = t () => (float[2] a) {{ a = LeakyRelu<alpha: float = @slope>(x) }},
            else_branch = e () => (float[2] b) {{ b = Identity(x) }}>
    }}""")
    assert_identical(run(model, c=True, x=X), [floats(1, -4)])


def test_a_function_keeps_its_own_opset():
    model = parse("""g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = local.Old(x) }
    <domain: "local", opset_import: ["": 11]> Old (x) => (y) { y = Softmax(x) }""")
    assert (run(model, x=np.zeros((1, 2, 2), np.float32))[0] == 0.25).all()
