"""A seeded fuzzer. Whatever is done to a valid model or its inputs, numpy and the native kernels,
which run under sanitizers, must promptly give the same result or an error in quantir's own words.
A mutant that runs is then given a history, which must not change a bit of any result.

    python -m tests.support.fuzzer FIRST_SEED COUNT

That runs with the whole extension sanitized. The tests also call `outcome` on the ordinary build.
"""

import faulthandler
import os
import random
import re
import sys
import traceback
from collections import Counter
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

import quantir
from quantir.data.array_files import flattened
from quantir.model import Model
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.types import shapes_conflict
from quantir.runtime.native.library import INSTRUCTION_SETS, open_library
from tests.support import fuzz_corpus
from tests.support.histories import check_history
from tests.support.kernel_builds import engine_on, run_sanitized, served, server_program
from tests.support.random_programs import RandomProgram

LIMITS = quantir.Limits(tensor_bytes=1 << 22, expanded_nodes=2000, loop_iterations=300)
HANG_SECONDS = 60
INTEGERS = [
    -(2**63),
    -(2**31),
    -5,
    -2,
    -1,
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    7,
    16,
    1000,
    2**31 - 1,
    2**40,
    2**63 - 1,
]
FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-45, 1e9, 3e38, np.inf, -np.inf, np.nan]
DTYPES = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64]


@cache
def corpus():
    """Groups that are drawn from equally often."""
    others = fuzz_corpus.contrib_operators() + fuzz_corpus.exporters_leftovers()
    return fuzz_corpus.node_tests(), fuzz_corpus.networks(), others


class Mutant:
    def __init__(self, seed):
        self.random = random.Random(seed)
        # A program's loops and branches amplify last bits, so it is held only against itself.
        self.is_program = self.random.random() < 0.2
        if self.is_program:
            original, inputs = RandomProgram(seed).case()
        else:
            original, inputs = self.pick(self.pick([corpus()[0], *corpus()]))
        self.model, self.inputs = onnx.ModelProto(), dict(inputs)
        self.model.CopyFrom(original)
        self.graph = self.model.graph
        self.rearrange_inputs()
        mutations = [self.attribute] * 3 + [self.input_array] * 3 + [self.stored_array] * 3
        mutations += [self.wiring, self.operator, self.tensor_header, self.new_attribute]
        for _ in range(self.pick([0, 1, 1, 1, 2, 3])):
            self.pick(mutations)()
        self.data = bytearray(self.model.SerializeToString())
        if self.random.random() < 0.12:
            self.bytes()

    def pick(self, options):
        return self.random.choice(options) if len(options) else None

    def node(self):
        node = self.pick(self.graph.node)
        nested = [inner for attribute in node.attribute for inner in attribute.g.node]
        return self.pick([node, *nested])

    def rearrange_inputs(self):
        """Store some inputs and hide others' sizes, so that faults get past the first checks."""
        for info in list(self.graph.input):
            roll, tensor = self.random.random(), info.type.tensor_type
            if roll < 0.3 and self.inputs[info.name].dtype != object:
                self.graph.initializer.append(
                    numpy_helper.from_array(self.inputs.pop(info.name), info.name)
                )
            elif roll < 0.4:
                tensor.ClearField("shape")
            elif roll < 0.8:
                for dim in tensor.shape.dim:
                    dim.Clear()

    def changed(self, array):
        array, roll = np.array(array), self.random.random()
        if array.dtype.kind in "OU":
            return array
        if roll < 0.5 and array.size:
            number = self.pick(INTEGERS if array.dtype.kind in "iu" else FLOATS)
            where = self.pick([slice(None), self.random.randrange(array.size)])
            array.reshape(-1)[where] = np.array(number).astype(array.dtype)
            return array
        if roll < 0.9 and array.ndim:
            shape = list(array.shape)
            axis = self.random.randrange(array.ndim)
            shape[axis] = self.pick(
                [0, 1, shape[axis] + 1, max(shape[axis] - 1, 0), 2 * shape[axis], 17]
            )
            return np.resize(array, shape)
        others = [array[None], array[..., None], array.ravel(), array.T]
        return self.pick([*others, np.zeros(array.shape, self.pick(DTYPES)) + True])

    def input_array(self):
        if name := self.pick(sorted(self.inputs)):
            self.inputs[name] = self.changed(self.inputs[name])

    def stored_array(self):
        constants = [a.t for node in self.graph.node for a in node.attribute if a.HasField("t")]
        if (tensor := self.pick([*self.graph.initializer, *constants])) is None:
            return
        try:
            array = numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError):  # an earlier mutation has already broken it
            return
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(self.changed(array)), tensor.name))

    def tensor_header(self):
        if (tensor := self.pick(self.graph.initializer)) is None:
            return
        roll = self.random.random()
        if roll < 0.4:
            tensor.data_type = self.random.randrange(31)
        elif roll < 0.8:
            tensor.dims[:1] = [self.pick(INTEGERS)]
        elif roll < 0.9:
            tensor.raw_data = tensor.raw_data[:-1]
        else:
            tensor.data_location = TensorProto.EXTERNAL

    def attribute(self):
        node = self.node()
        if (attribute := self.pick(node.attribute)) is None:
            self.new_attribute()
        elif self.random.random() < 0.1:
            node.attribute.remove(attribute)
        else:
            self.fill(attribute)

    def fill(self, attribute):
        attribute.i, attribute.f = self.pick(INTEGERS), self.pick(FLOATS)
        attribute.s = self.pick(
            [b"", b"\xff", b"SAME_UPPER", b"reflect", b"linear", b"reverse", b"max"]
        )
        for numbers, options in ((attribute.ints, INTEGERS), (attribute.floats, FLOATS)):
            start = self.random.randrange(len(numbers) + 1)
            numbers[start : start + 1] = [
                self.pick(options) for _ in range(self.pick([1, 1, 1, 0, 2]))
            ]

    def new_attribute(self):
        node, name, kind = (
            self.node(),
            self.pick(["axis", "strides", "group", "x"]),
            self.random.randrange(15),
        )
        if onnx.defs.has(node.op_type) and (known := onnx.defs.get_schema(node.op_type).attributes):
            name = self.pick(sorted(known))
            kind = self.pick([int(known[name].type)] * 9 + [kind])
        if name not in [attribute.name for attribute in node.attribute]:
            node.attribute.append(AttributeProto(name=name, type=kind))
            self.fill(node.attribute[-1])

    def wiring(self):
        node, names = self.node(), ["", "undefined", *self.node().input, *self.node().output]
        ends = self.pick([node.input, node.input, node.output])
        start = self.random.randrange(len(ends) + 1)
        ends[start : start + 1] = [self.pick(names) for _ in range(self.pick([1, 1, 0, 2]))]

    def operator(self):
        if self.random.random() < 0.4:
            self.pick(self.model.opset_import).version = self.random.randrange(-1, 32)
        else:
            node, other = self.node(), self.pick(self.pick(self.pick(corpus()))[0].graph.node)
            node.op_type, node.domain = other.op_type, other.domain

    def bytes(self):
        place = self.random.randrange(len(self.data))
        if self.random.random() < 0.1:
            del self.data[place:]
        else:
            self.data[place] = self.random.randrange(256)


def check_deliberate(error):
    """An error must come from a check, and not from a crash that was caught and passed on."""
    assert type(error) is not quantir.QuantirError, error  # a primitive broke its own type rule
    assert "native kernel" not in str(error), error  # the guard must let nothing unfit through
    assert not re.search(r"\b[A-Z]\w*Error: ", str(error)), error


def model_on(graph, library):
    return Model(graph, engine_on(library, threads=1, limits=LIMITS))


def run_mutant(graph, inputs, library):
    try:
        results = (model := model_on(graph, library)).run(inputs)
    except quantir.QuantirError as error:
        check_deliberate(error)
        return error
    for info in model.outputs:
        if (result := results[info.name]) is None:
            assert "optional" in info.containers
            continue
        for tensor in result if "seq" in info.containers else [result]:
            assert info.dtype == tensor.dtype
            assert not shapes_conflict(info.shape, tensor.shape)
    return flattened(results)


def extreme_sizes(arrays):
    """The magnitudes near or past float32's largest that some of the arrays hold."""
    reals = [x.astype(np.float64).ravel() for x in arrays if x is not None and is_float(x.dtype)]
    sizes = np.abs(np.concatenate([[], *reals]))
    return sizes[sizes > 1e30]


def check_same(name, actual, expected, extremes):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if not is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected, name)
        return
    share = max(1e-4, 2 * float(ml_dtypes.finfo(expected.dtype).eps))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if np.isinf(extremes).any():  # infinity times a weight that may underflow is NaN or infinity
        actual, expected = (np.where(np.isinf(x), np.nan, x) for x in (actual, expected))
    if np.isfinite(extremes).any():  # a sum may overflow in one order and not in another
        finite = np.isfinite(actual) & np.isfinite(expected)
        actual, expected = actual[finite], expected[finite]
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # Sums cancel, so an element is also held to the usual size, or to the last bits of 1.
    floor = max(share * np.median(sizes) if sizes.size else 0, 1e-6)
    np.testing.assert_allclose(actual, expected, share, floor, err_msg=name)


def outcome(seed):
    """What became of one mutant: "refused", "stopped" or "ran". Raises if that was wrong."""
    with np.errstate(all="ignore"):
        mutant = Mutant(seed)
    try:
        graph = quantir.from_onnx(bytes(mutant.data), limits=LIMITS)
    except quantir.QuantirError as error:
        check_deliberate(error)
        return "refused"
    instruction_set = INSTRUCTION_SETS[seed % len(INSTRUCTION_SETS)]
    defined = run_mutant(graph, mutant.inputs, None)
    natives = [
        run_mutant(graph, mutant.inputs, served("sanitized", instruction_set, 2)),
        run_mutant(graph, mutant.inputs, library := open_library(instruction_set, 1)),
    ]
    if isinstance(defined, quantir.LimitError):  # a fused kernel may never make that tensor
        return "stopped"
    assert all(type(defined) is type(native) for native in natives), (defined, natives)
    if isinstance(defined, Exception):
        return "stopped"
    if all(op.primitive.deterministic for op in graph.walk()):
        arrays = [*mutant.inputs.values(), *(v.constant for op in graph.walk() for v in op.inputs)]
        for native, (name, expected) in product(
            natives, () if mutant.is_program else defined.items()
        ):
            check_same(name, native[name], expected, extreme_sizes(arrays))
        check_history(model_on(graph, library), mutant.inputs, np.random.default_rng(seed))
    return "ran"


def main(first, count):
    tally = Counter()
    server_program("sanitized")  # compiling it is no hang, and nor is building the corpus
    corpus()
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            tally[outcome(seed)] += 1
        except Exception:
            tally["FAILED"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(dict(tally))
    return 1 if tally["FAILED"] else 0


if __name__ == "__main__":
    if "ASAN_OPTIONS" not in os.environ:
        sys.exit(run_sanitized("tests.support.fuzzer", *sys.argv[1:]))
    sys.exit(main(*map(int, sys.argv[1:])))
