"""A wide net: the cases that test the converters, exported and run again."""

import importlib
import warnings
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import quantir
from quantir.exporter.export import FORMS, prepare
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.primitives.elementwise import write_fma
from tests.support.containers import assert_same_values
from tests.support.exporting import checked_export, in_onnxruntime, reimported
from tests.support.models import Case, assert_close, assert_identical
from tests.support.quantized import Sampler, assert_within_one_step

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
    NODE_TESTS = load_model_tests(kind="node")


def test_every_primitive_has_an_export_rule():
    primitives = [value for value in vars(p).values() if isinstance(value, Primitive)]
    assert len(primitives) > 90
    assert [each for each in primitives if not (each.export or each.decompose)] == []


def test_onnx_node_tests_survive_export_and_import():
    exported = 0
    for case in NODE_TESTS:
        if "bernoulli" in case.name:  # two runs draw different numbers
            continue
        try:
            model = quantir.load(case.model, kernels="numpy")
        except quantir.UnsupportedError:
            continue
        arrays = [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for x in case.data_sets[0][0]
        ]
        inputs = {info.name: x for info, x in zip(model.inputs, arrays, strict=True)}
        try:
            actual = reimported(checked_export(case.model), inputs, kernels="numpy")
            # The case's own tolerance, but at least two steps of a 16-bit float.
            steps = {"float16": 2**-9, "bfloat16": 2**-6}.get(model.outputs[0].dtype.name, 0)
            expected = model.run(inputs).values()
            assert_same_values(actual, expected, rtol=max(case.rtol, steps), atol=case.atol)
        except Exception as error:
            error.add_note(case.name)
            raise
        exported += 1
    assert exported > 2000


MS = "com.microsoft."
# The tests whose random cases are borrowed, with their arguments, and whether onnxruntime has
# kernels for all their types and layouts.
BORROWED = [
    ("quantize_linear", "quantize_matches_onnxruntime", [""], True),
    ("quantize_linear", "dequantize_matches_onnxruntime", [""], True),
    ("quantize_linear", "dequantize_rounds_once_to_output_dtype", [], False),
    ("quantize_linear", "blocks_along_several_axes", [], False),
    ("convolution", "conv_integer_matches_onnxruntime", [], True),
    ("convolution", "qlinear_conv_matches_onnxruntime", [MS], True),
    ("convolution", "per_channel_zero_points_in_every_pairing", [], False),
    ("elementwise", "binary_operators_broadcast", [MS + "QLinearAdd"], True),
    ("elementwise", "binary_operators_broadcast", [MS + "QLinearMul"], True),
    ("elementwise", "binary_operators_on_every_pair_of_codes", [MS + "QLinearAdd"], True),
    ("activations", "unary_operators_on_every_code", [MS + "QLinearSigmoid"], True),
    ("activations", "unary_operators_on_every_code", [MS + "QLinearLeakyRelu"], True),
    ("elementwise", "qlinear_concat", [], True),
    ("elementwise", "qlinear_where", [], True),
    ("matmul", "per_row_and_per_column_parameters_in_every_pairing", [], False),
    ("matmul", "qlinear_matmul_matches_onnxruntime", [], True),
    ("matmul", "qgemm_matches_onnxruntime", [], True),
    ("matmul", "matmul_integer_to_float_matches_onnxruntime", [], True),
    ("matmul", "dynamic_quantize_matmul", [], True),
    ("matmul", "matmul_integer16_wraps_in_32_bits", [], True),
    ("pooling", "average_pool", [0], True),
    ("pooling", "average_pool", [1], True),
    ("pooling", "global_average_pool", [], True),
    ("activations", "softmax", [], True),
    ("reductions", "reduce_sum_integer", [], True),
    ("low_bit_matmul", "every_combination_of_optional_inputs", [4], True),
    ("low_bit_matmul", "accuracy_level_4_rounds_each_block_of_the_input", [], True),
    ("low_bit_matmul", "bnb4_weights_match_onnxruntime_either_way_round", [], True),
    ("low_bit_gather", "packed_bytes", [], True),
    ("low_bit_gather", "four_bit_integers_along_any_axes", [], True),
]  # fmt: skip


def borrowed_cases(module, name, arguments, monkeypatch):
    tests = importlib.import_module(f"tests.op_converters.quantized.test_{module}")
    test = getattr(tests, f"test_{name}")
    cases, run = [], Case.quantir

    def recording(case, **options):
        cases.append((case, run(case, **options)))
        return cases[-1][1]

    monkeypatch.setattr(Case, "quantir", recording)
    for seed in range(16):
        test.hypothesis.inner_test(*arguments, Sampler(seed))
    assert cases
    return cases


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind != "f":
            assert_within_one_step(ours, theirs)
        else:  # float sums in another order, whose terms may be some 100 times the largest result
            peak = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=1))
            assert_close([ours], [theirs], atol=peak * (1e-4 if theirs.itemsize > 2 else 1e-2))


@pytest.mark.parametrize(("module", "name", "arguments", "runs"), BORROWED)
def test_quantized_operators(module, name, arguments, runs, monkeypatch):
    for case, expected in borrowed_cases(module, name, arguments, monkeypatch):
        for form in FORMS:
            model = checked_export(case.model, form=form)
            caveats = prepare(case.model, form, True, None).caveats
            agree = assert_identical if form == "integer" and not caveats else assert_near
            agree(reimported(model, case.inputs), expected)
            if runs and not any(x.dtype.kind == "V" for x in case.inputs.values()):  # no int4 feeds
                agree(in_onnxruntime(model, case.inputs), expected)


def test_a_fused_multiply_add_is_not_rounded_twice():
    # Each product is a float32 tie, and each addend is too small to show in a float64 sum.
    a = np.float32([3, 3, 3, 3])
    b = np.float32([1 + 2.0**-23, 1 + 2.0**-23, 1 + 3 * 2.0**-23, 1 + 3 * 2.0**-23])
    c = np.float32([1e-30, -1e-30, 1e-30, -1e-30])
    builder = Builder()
    total = write_fma(builder, *(builder.input(name, np.float32, [4]) for name in "abc"))
    model = checked_export(builder.finish({"y": total}), form="integer")
    (actual,) = in_onnxruntime(model, {"a": a, "b": b, "c": c})
    for x, y, z, result in zip(*(v.tolist() for v in (a, b, c, actual)), strict=True):
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        assert abs(Fraction(result) - exact) < Fraction(1, 2**23)  # half a step between 2 and 4


@pytest.mark.parametrize(("primitive", "function"), [(p.EXPM1, np.expm1), (p.LOG1P, np.log1p)])
def test_functions_that_onnx_lacks_keep_their_digits_near_zero(primitive, function):
    x = np.float32([-0.9, -1e-6, 0, 1e-20, 1e-7, 0.3, 20, np.inf])
    b = Builder()
    model = checked_export(b.finish({"y": b.emit(primitive, b.input("x", x.dtype, x.shape))}))
    assert_close(in_onnxruntime(model, {"x": x}), [function(x)], atol=0)
