"""A model that cannot run ends in a QuantirError that names the cause and the place."""

import pytest

import quantir
from tests.support.models import Case
from tests.support.standard import floats, normal, parse


def graph(nodes, stored="", opset=21):
    return parse(f"g (float[2, 3] x) => (float[2, 3] y) <{stored}> {{ {nodes} }}", opset)


WHOLE = Case("Add", normal(64), normal(64)).model.SerializeToString()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\x14\0\0\0ORTM" + bytes(20), r"\.ort format"),
        (b"PK\x03\x04" + bytes(20), "archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_model(tmp_path, data, message):
    (tmp_path / "file.onnx").write_bytes(data)
    with pytest.raises(quantir.ModelError, match=f"file.onnx.*{message}"):
        quantir.load(tmp_path / "file.onnx")


def test_sources_that_cannot_be_read(tmp_path):
    for source in (tmp_path / "absent.onnx", tmp_path, 7):
        with pytest.raises(quantir.InputError):
            quantir.load(source)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (graph("a = Add(x, y) y = Neg(a)"), "cycle: Add node 'a'"),
        (graph("y = Neg(y)"), "cycle"),
        (graph("y = Neg(ghost)"), "reads 'ghost', which nothing defines"),
        (graph("z = Neg(x)"), "nothing defines the output 'y'"),
        (graph("y = Neg(x) y = Abs(x)"), "'y' is defined twice"),
        (graph("x = Neg(x) y = Abs(x)"), "'x' is defined twice"),
        (graph("y = Add(x, w)", "float w = {1}, float w = {2}"), "'w' is defined twice"),
        (
            graph("y = Add(x, w)", "float[2, 3] w = {1, 2}"),
            "tensor 'w'.*needs 24 bytes, but the data has 8",
        ),
        (graph("y = Add(x, w)", f"float[0, {2**62}, 4] w = {{}}"), "'w'.*not a valid shape"),
        (graph("y = Add(x, w)", "float[2] w = {1, 2}"), "Add.*do not broadcast"),
        (graph("y = Add(x, w)", "int32 w = {1}"), "Add.*types differ"),
        (graph("y = Add(x)"), "Add.*required input"),
        (graph("y = QuantizeLinear(x, s)", "float[2] s = {1, 2}"), "QuantizeLinear.*scale"),
        (graph("y = Concat(x, x)"), "required attribute 'axis'"),
        (graph("y = Softmax<axis = 1.0>(x)"), "'axis' must be INT"),
        (graph("y = Softmax<axis = 5>(x)"), "axis 5 is out of range"),
        (graph("y = Gelu(x)", opset=13), "does not exist in opset 13"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_graphs(model, message):
    with pytest.raises(quantir.ModelError, match=message):
        quantir.load(model)


@pytest.mark.parametrize("size", [0, 7, 9])
def test_raw_data_of_the_wrong_length(size):
    model = Case("Add", floats(1, 2), floats(1, 2)).model
    model.graph.initializer[0].raw_data = bytes(size)
    with pytest.raises(quantir.ModelError, match=f"'x1'.*needs 8 bytes, but the data has {size}"):
        quantir.load(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (graph("y = Relu<leak = 1>(x)"), "Relu.*attribute 'leak'"),
        (graph("y = Mish<leak = 1>(x)"), "Mish.*attribute 'leak'"),
        (graph("y = Relu(x, x)"), "Relu.*input 1"),
        (graph("y, z = Relu(x)"), "Relu.*output 1"),
        (graph('y = Gelu<approximate = "roughly">(x)'), "approximate='roughly'"),
        (graph("y = Relu(x)", opset=99), "opset 99"),
        (graph("y = Add(x, x)", opset=6), "no converter for this version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_is_silently_ignored(model, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        quantir.load(model)


def test_all_blockers_are_listed_at_once():
    model = graph("""
        a = example.First(x)
        b = example.Second(a)
        c = Relu<leak = 1>(b)
        d = Softmax<axis = 5>(x)
        y = If(c) <
            then_branch = t () => (float[2] e) { e = example.InBranch(x) },
            else_branch = e () => (float[2] f) { f = example.First(x) }>
    """)
    with pytest.raises(quantir.UnsupportedError, match="6 blockers") as caught:
        quantir.load(model)
    for cause in ("First", "Second", "'leak'", "axis 5", "InBranch", "likewise 'f'"):
        assert cause in str(caught.value)


def calling(*bodies):
    """A model that calls F0, where each body may call the next function."""
    header = '<domain: "local", opset_import: ["": 21]>'
    functions = (f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return parse("g (float x) => (float y) { y = local.F0(x) }" + " ".join(functions))


def test_recursion_ends_at_the_depth_limit():
    with pytest.raises(quantir.LimitError, match=r"F0.*subgraph_depth=32"):
        quantir.load(calling("y = local.F0(x)"))


def test_the_depth_limit_is_adjustable():
    model = calling("y = local.F1(x)", "y = local.F2(x)", "y = Neg(x)")
    assert quantir.load(model, limits=quantir.Limits(subgraph_depth=3)).run({"x": 2})["y"] == -2
    with pytest.raises(quantir.LimitError, match="subgraph_depth=2"):
        quantir.load(model, limits=quantir.Limits(subgraph_depth=2))


def test_functions_that_double_at_each_level():
    doubling = [f"a = local.F{i + 1}(x) y = local.F{i + 1}(a)" for i in range(25)]
    with pytest.raises(quantir.LimitError, match="expanded_nodes=500"):
        quantir.load(calling(*doubling, "y = Neg(x)"), limits=quantir.Limits(expanded_nodes=500))


def test_an_endless_loop():
    model = graph(
        'y = Loop("", "", x) <body = b (int64 i, bool c, float s) => (bool c, float s) {}>'
    )
    with pytest.raises(quantir.LimitError, match=r"Loop.*loop_iterations=99"):
        quantir.load(model, limits=quantir.Limits(loop_iterations=99)).run({"x": normal(2, 3)})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(huge)",
        "y = Tile(x, huge)",
        "y = Expand(one, huge)",
        "y = Range(one, many, one)",
        'y = Resize(x, "", "", huge)',
        "y = OneHot(x, many, huge)",
        "y = RandomNormal<shape = [1000000, 1000000]>()",
        "pads = Concat<axis = 0>(huge, huge) y = Pad(x, pads)",
    ],
)
def test_huge_tensors_are_not_allocated_even_from_constants(nodes):
    stored = "int64[2] huge = {1000000, 1000000}, int64 one = {1}, int64 many = {1000000000000}"
    with pytest.raises(quantir.LimitError, match="tensor_bytes"):
        quantir.load(graph(nodes, stored)).run({"x": normal(2, 3)})
