"""What quantir's tensors are compared with: onnxruntime made exact, or a dump from elsewhere."""

import re
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from quantir.comparison.baselines.cases import Case
from quantir.comparison.baselines.conventions import Stored
from quantir.comparison.baselines.dump_storage import Storage
from quantir.comparison.bounds.doubts import Doubt, NodeData, doubt_about_onnxruntime
from quantir.comparison.differences import is_equal
from quantir.comparison.walk.containers import as_fed
from quantir.data.feeds import as_container, as_type
from quantir.oracles.exact_runtime import exact_session, import_onnxruntime
from quantir.runtime.errors import InputError
from quantir.runtime.ir.containers import any_of, kind_of
from quantir.runtime.ir.dtypes import Array, DType, is_float
from quantir.runtime.ir.graph import Graph

_NOISE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : |\S+\.(cc|h):\d+ .*?\) ")  # its C++ source


class NoBaselineError(Exception):
    """The baseline has no results for a node, which therefore stays unchecked."""


class Baseline(Protocol):
    name: str
    takes_inputs: bool
    """Whether it computes from the inputs that it is given, even those that it lacks itself."""

    def results(self, cut: Callable[[], Case], ours: Mapping[str, Array]) -> dict[str, Array]:
        """Its versions of the tensors in `ours`, which the node that `cut` gives has made."""

    def doubt(self, data: NodeData) -> Doubt | None:
        """Why a difference in this node may be the baseline's own doing."""


class ExactRuntime:
    takes_inputs = True

    def __init__(self, graph: Graph) -> None:
        self.name = f"onnxruntime {import_onnxruntime().__version__} (exact)"
        nested = {v.name: v.dtype for op in graph.walk() for v in (*op.inputs, *op.outputs)}
        self._dtypes = nested | {name: value.dtype for name, value in graph.tensors.items()}

    def results(self, cut: Callable[[], Case], ours: Mapping[str, Array]) -> dict[str, Array]:
        case = cut()
        graph = case.model.graph
        # onnxruntime's Python interface takes and gives only numpy's own types.
        feeds = {name: as_fed(x) for name, x in case.inputs.items() if not _is_narrow(x.dtype)}
        for info in [info for info in graph.input if info.name not in feeds]:
            graph.initializer.append(numpy_helper.from_array(case.inputs[info.name], info.name))
            graph.input.remove(info)
        _name_omitted_zero_point(graph.node[-1])
        narrow = {name: x.dtype for name, x in ours.items() if _is_narrow(x.dtype)}
        names = [info.name for info in graph.output]
        for info in (info for info in graph.output if info.name in narrow):
            wide = f"{info.name}/as float"
            graph.node.append(helper.make_node("Cast", [info.name], [wide], to=TensorProto.FLOAT))
            info.name = wide
        try:
            arrays = exact_session(case.model, self._dtypes).run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no other base
            reason = _NOISE.sub("", " ".join(str(error).split()))
            raise NoBaselineError(f"onnxruntime cannot run it: {reason[:300]}") from error
        return {
            name: as_container(array, any_of(ours[name].dtype), name)
            if name in ours and kind_of(ours[name].dtype)
            else array.astype(narrow.get(name, array.dtype), copy=False)
            for name, array in zip(names, arrays, strict=True)
        }

    def doubt(self, data: NodeData) -> Doubt | None:
        return doubt_about_onnxruntime(data)


def _is_narrow(dtype: DType) -> bool:
    return not dtype.type.__module__.startswith("numpy")


def _name_omitted_zero_point(node: onnx.NodeProto) -> None:
    """Without its last input, even an empty one, onnxruntime aborts the whole process."""
    if node.op_type in ("QLinearSigmoid", "QLinearLeakyRelu"):
        node.input.extend([""] * (5 - len(node.input)))


class Dump:
    name = "the dumped tensors"
    takes_inputs = False

    def __init__(self, arrays: Mapping[str, ArrayLike]) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError(f"a dump must be a dict of arrays, not {type(arrays).__name__}")
        self.arrays = {name: as_type(x, None, f"dumped '{name}'") for name, x in arrays.items()}
        self.storage = Storage()

    def results(self, cut: Callable[[], Case], ours: Mapping[str, Array]) -> dict[str, Array]:
        found = {name: self.like(name, x) for name, x in ours.items() if name in self.arrays}
        if not found:
            raise NoBaselineError("it is not in the dump")
        return found

    def like(self, name: str, ours: Array) -> Array:
        """Hardware often dumps a flat buffer, or a wider type. Neither changes a value."""
        array = self.storage.read(name, self.arrays[name], ours)
        if array.ndim == 1 and array.size == ours.size:
            array = array.reshape(ours.shape)
        if is_float(array.dtype) and is_float(ours.dtype):
            with np.errstate(over="ignore"):
                return array.astype(ours.dtype, copy=False)
        try:
            return as_type(array, ours.dtype, name)
        except InputError:
            return array  # which is then reported as being of another type

    def stored(self, name: str, ours: Array, found: Array) -> Stored | None:
        """How it holds `found`, if that is from here and not from one of quantir's own runs."""
        if name in self.arrays and is_equal(self.like(name, ours), found):
            return self.storage.of(name, self.arrays[name], ours)
        return None

    def doubt(self, data: NodeData) -> Doubt | None:
        return None
