"""Each standard operator across its types and optional inputs. Most seeds are ONNX's node tests."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from quantir.op_converters.registry import all_converters
from quantir.scaffolding.schemas import all_schemas
from tests.support.coverage_oracles import OUTSIDE
from tests.support.coverage_rows import QUANTIZED_GROUPS, group_of
from tests.support.coverage_seeds import Seed, seed
from tests.support.standard import floats, ints, normal

with warnings.catch_warnings(action="ignore"):  # the generators overflow on purpose
    NODE_TESTS = {test.name.removeprefix("test_"): test for test in load_model_tests(kind="node")}

F, REALS = np.float32, [np.float16, np.float32, np.float64]

# Where the test with the most inputs is not the usual form, or an oracle is at fault on it: the
# tests to take instead, each with the types that its groups of tensors are held to.
CHOSEN = {
    "Attention": {"attention_3d_with_past_and_present": {("attn_mask",): [F, bool, np.int32]}},
    "Bernoulli": {},  # no two runtimes draw alike
    "BitCast": {"bitcast_float32_to_int32": {("x",): [F, np.uint32], ("y",): [F, np.int32]}},
    "Cast": {},
    "Dropout": {"dropout_default_ratio": {("x",): REALS}},
    "Einsum": {},
    **{name: {} for name in ("Equal", "NonZero", "Trilu")},  # whose tests have no floats
    # onnx.reference truncates integers at each step, and the text says to do so once.
    "GridSample": {"gridsample": {("X",): REALS, ("Grid",): [F]}, "gridsample_nearest": {}},
    "OneHot": {"onehot_with_axis": {("depth",): [F], ("indices",): [F, np.int8, np.int64]}},
    # onnx.reference widens uint32.
    "ReduceSumSquare": {
        "reduce_sum_square_keepdims_random": {("data",): [*REALS, np.int32, np.int64]}
    },
    # onnx.reference rounds interpolated integers, which ONNX Runtime and quantir truncate.
    "Resize": {
        "resize_upsample_scales_nearest": {},
        "resize_upsample_scales_linear": {("X",): [*REALS, np.uint8, np.int8, np.int32]},
        "resize_tf_crop_and_resize": {("X",): REALS, ("roi",): [F]},
    },
}


def operands_of(test):
    """None unless they and the results are all plain tensors of numbers."""
    inputs, outputs = test.data_sets[0]
    if any(x is None or isinstance(x, list) for x in (*inputs, *outputs)):
        return None
    arrays = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in inputs
    ]
    if any(x.dtype.kind in "OU" or not x.size for x in arrays):
        return None
    return {info.name: x for info, x in zip(test.model.graph.input, arrays, strict=True)}


def is_imported(node):
    key = node.domain, node.op_type
    return key in all_converters() or any(each.has_body for each in all_schemas().get(key, ()))


def from_node_tests():
    usable = {}
    for name, test in NODE_TESTS.items():
        node, *others = test.model.graph.node
        if not others and is_imported(node) and (operands := operands_of(test)) is not None:
            is_float = [x.dtype for x in operands.values()][:1] == [F]
            usable.setdefault((node.domain, node.op_type), []).append(
                (not is_float, -len(operands), len(name), name)
            )
    for (domain, op_type), ranked in usable.items():
        if group_of(domain, op_type, standard=True) not in QUANTIZED_GROUPS:
            for name, types in CHOSEN.get(op_type, {min(ranked)[-1]: {}}).items():
                model = NODE_TESTS[name].model
                (opset,) = (each.version for each in model.opset_import if each.domain == domain)
                operands, options = operands_of(NODE_TESTS[name]), {"types": types}
                yield Seed(model.graph.node[0], opset, operands, OUTSIDE, options).param


SEEDS = [
    *from_node_tests(),
    # A float that is out of an integer type's range has no defined result.
    seed("Cast", floats(0.25, 1), to=onnx.TensorProto.INT32),
    seed("CastLike", floats(0.25, 1), ints(0), types={("target_type",): [F, np.int8, bool]}),
    seed("Einsum", normal(2, 3, 4), normal(2, 4, 5), equation="bij,bjk->bik"),
    seed("Einsum", normal(3, 4), equation="ij->i"),
    seed("Equal", floats(1, -2, 3), floats(1, 2, 3)),
    seed("NonZero", floats([1, 0], [0, -3])),
    seed("Trilu", normal(4, 5), np.int64(-1)),
    seed("MaxRoiPool", normal(1, 2, 6, 6), F([[0, 1, 1, 4, 5]]), pooled_shape=[2, 2], version=21),
    seed(
        "Resize", normal(1, 1, 4, 4), floats(0, 0, 0.25, 0, 1, 1, 1, 0.75), None, ints(1, 1, 3, 2),
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_variations(seed, record_property):
    seed.check(record_property)
