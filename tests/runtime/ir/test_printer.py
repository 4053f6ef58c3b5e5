import re

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import quantir
from quantir import ir
from quantir.runtime import primitives as p
from quantir.runtime.ir.printer import format_number


def imported(text):
    return quantir.from_onnx(onnx.parser.parse_model(f'<opset_import: ["": 21]> {text}'))


def test_the_printout_shows_types_and_origins_and_escapes_names():
    b = ir.Builder(ir.Origin("Softplus", name="soft\x1b[0m"))
    x = b.input("x\n\u202e", np.float32, ["n\a", 3])
    assert str(b.finish({"y": b.add(b.emit(p.EXP, x), 1)})).splitlines() == [
        r"graph graph(%0: float32[n\x07, 3]) {",
        r"  %1: float32[n\x07, 3] = exp(%0)  # Softplus soft\x1b[0m",
        r"  %y: float32[n\x07, 3] = add(%1, float32(1.0))  # Softplus soft\x1b[0m",
        "  return %y",
        "}",
        "",
        "ONNX tensors:",
        r"  %0     x\n\u202e",
    ]


def test_long_and_numeric_names_become_numbers_that_the_index_explains():
    graph = imported("""g (float[9] x) => (float[9] y, float[9] z, float one)
        <float[9] "/block/weight" = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float k = {1}> {
            "1" = Exp(x)
            a_name_of_more_than_24_letters = Mul("1", "/block/weight")
            y = Neg(a_name_of_more_than_24_letters)
            z = Identity(y)
            one = Identity(k)
        }""")
    assert str(graph).splitlines()[1:] == [
        "  %0: float32[9] = exp(%x)  # Exp",
        "  %2: float32[9] = mul(%0, $1: float32[9])  # Mul",
        "  %y: float32[9] = neg(%2)  # Neg",
        "  return %y, %y, one=float32(1.0)",
        "}",
        "",
        "ONNX tensors:",
        "  %0     1",
        "  $1     /block/weight",
        "  %2     a_name_of_more_than_24_letters",
        "  %y     z",
    ]


def test_operands_are_named_and_numbers_keep_all_their_digits():
    text = str(
        imported("""g (uint8[2, 4] q) => (float[2, 4] y)
        <float s = {0.0039215689}, uint8 z = {3}, float[4] gain = {1, 2, 3, 4}> {
            x = DequantizeLinear(q, s, z)
            y = LayerNormalization<epsilon = 1e-5>(x, gain)
        }""")
    )
    assert "dequantize(%q, x_scale=float32(0.003921569), x_zero_point=uint8(3))" in text
    assert "epsilon=float32(1e-05)" in text


def test_many_inputs_get_a_line_each():
    b = ir.Builder()
    inputs = [b.input(f"past.{n}", np.float32, ["batch", "length"]) for n in range(4)]
    assert str(b.finish({"past.0": inputs[0]})).splitlines()[:6] == [
        "graph graph(",
        *(f"    %past.{n}: float32[batch, length]," for n in range(4)),
        ") {",
    ]


@pytest.mark.parametrize(
    "kind",
    [
        np.float16,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e8m0fnu,
        ml_dtypes.float4_e2m1fn,
        np.float32,
        np.float64,
    ],
)
def test_a_number_reads_back_as_itself(kind):
    for number in np.frombuffer(np.random.default_rng(0).bytes(4000), kind):
        back = kind(float(format_number(number)))
        assert float(back).hex() == float(number).hex()


def test_a_number_has_the_fewest_digits_for_its_type():
    kinds = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
    texts = ["0.334", "0.3333", "0.33333334", "0.3333333333333333"]
    assert [format_number(kind(1 / 3)) for kind in kinds] == texts
    assert format_number(ml_dtypes.int4(-8)) == "-8"


def test_a_value_keeps_its_label_in_nested_graphs_and_no_other_takes_it():
    graph = imported("""g (bool c, int64 n, float[2] a, float[2] b) => (float[2] y) {
        "/chosen" = If(c) <
            then_branch = first () => (float[2] t) { t = Exp(a) },
            else_branch = second () => (float[2] t) { t = Neg(b) }>
        y = Loop(n, c, a) <body = step (int64 i, bool go, float[2] s) => (bool go, float[2] r) {
            r = Add(s, "/chosen")
        }>
    }""")
    text = re.sub(r": \w+\[.*?\]|  #.*", "", str(graph))
    assert text.splitlines()[1:10] == [
        "  %0 = if(%c, captured0=%a, captured1=%b)",
        "    then_branch(%a) {",
        "      %t = exp(%a)",
        "      return %t",
        "    }",
        "    else_branch(%b) {",
        "      %1 = neg(%b)",
        "      return %1",
        "    }",
    ]
    state = re.search(r"body\(%\w+, (%\w+), %0\)", text)[1]
    assert state != "%a"
    assert f"%r = add({state}, %0)" in text


def test_a_region_shares_its_inputs_and_outputs_with_the_host():
    def driver(x):
        return x

    b = ir.Builder()
    x = b.input("x", np.float32, [2])
    graph = b.finish({"y": b.emit(p.NEG, b.emit(p.EXP, b.emit(p.ABS, x)))})
    parts = ir.partition(graph, lambda op: op.primitive is p.EXP, lambda body: driver)
    assert str(parts).splitlines()[2:8] == [
        "  %1: float32[2] = region(%0, function=driver)  # Region region0",
        "    body(%0: float32[2]) {",
        "      %1: float32[2] = exp(%0)",
        "      return %1",
        "    }",
        "  %y: float32[2] = neg(%1)",
    ]
