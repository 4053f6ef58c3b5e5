"""A seeded fuzzer: whatever is done to a valid model or its inputs, the outcome must be a result or
a `QuantirError`, promptly. Each mutant runs on numpy and on the native kernels under sanitizers.

    python -m tests.support.fuzzer FIRST_SEED COUNT
"""

import faulthandler
import random
import sys
import traceback
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

import quantir
from quantir.model import Model
from quantir.runtime.engine import Engine
from quantir.runtime.native.library import INSTRUCTION_SETS
from tests.support import fuzz_corpus
from tests.support.kernel_builds import served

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
    return fuzz_corpus.node_tests(), fuzz_corpus.networks(), fuzz_corpus.contrib_operators()


class Mutant:
    def __init__(self, seed):
        self.random = random.Random(seed)
        original, inputs = self.pick(self.pick([corpus()[0], *corpus()]))
        self.model, self.inputs = onnx.ModelProto(), dict(inputs)
        self.model.CopyFrom(original)
        self.graph = self.model.graph
        self.rearrange_inputs()
        mutations = [self.attribute] * 3 + [self.input_array] * 3 + [self.stored_array] * 3
        mutations += [self.wiring, self.operator, self.tensor_header, self.new_attribute]
        for _ in range(self.pick([1, 1, 1, 2, 3])):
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


def outcomes(seed):
    """What became of one mutant on each kernel set. Raises whatever is not a `QuantirError`."""
    with np.errstate(all="ignore"):
        mutant = Mutant(seed)
    try:
        graph = quantir.from_onnx(bytes(mutant.data), limits=LIMITS)
    except quantir.QuantirError:
        return ["refused"]
    found = []
    for library in (None, served("sanitized", INSTRUCTION_SETS[seed % len(INSTRUCTION_SETS)], 2)):
        engine = Engine("numpy", 1, LIMITS)
        engine.library = library
        try:
            model = Model(graph, engine)
            results = model.run(mutant.inputs)
        except quantir.QuantirError as error:
            if "native kernel" in str(error):  # the guard must let nothing unfit through
                raise
            found.append("stopped")
            continue
        for info, result in zip(model.outputs, results.values(), strict=False):
            assert info.dtype == result.dtype
            if info.shape is not None:
                pairs = zip(info.shape, result.shape, strict=True)
                assert all(dim == size for dim, size in pairs if isinstance(dim, int))
        found.append("ran")
    return found


def main(first, count):
    tally = Counter()
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            tally[" and ".join(outcomes(seed))] += 1
        except Exception:
            tally["FAILED"] += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(dict(tally))
    return 1 if tally["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
