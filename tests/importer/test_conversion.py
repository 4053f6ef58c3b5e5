import quantir
from tests.support.standard import parse


def test_an_output_that_is_listed_twice_keeps_both_places():
    model = parse(
        "g (float[1] x) => (float[1] a, float[1] a, float[1] b) { a = Neg(x) b = Abs(x) }"
    )
    graph = quantir.from_onnx(model)
    assert graph.output_names == ("a", "a", "b")
    assert graph.outputs == tuple(graph.tensors[name] for name in "aab")
