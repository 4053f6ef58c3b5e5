"""What spellings emit with: each value's tensor, symbolic sizes, and checks at run time."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from tvm import relax, sym, tirx
from tvm.relax import op as R
from tvm_ffi import StructuralKey

from quantir import ir, legalizing
from quantir.ir import primitives as p
from quantir.relax.export import is_narrow

Tensor: TypeAlias = Any
Size: TypeAlias = Any  # a number, or a formula in the symbolic sizes

_LARGEST = 2**31 - 1  # as in the IR, a size is taken to fit 32 bits
# With such formulas kernels take minutes to compile, or TVM allocates for a minimum's upper bound.
_UNWIELDY = re.compile(r"Select|-|min\(|.{60}")
_ON_SIZES: dict[ir.Primitive, Callable[..., Size]] = {
    p.ADD: operator.add, p.SUB: operator.sub, p.MUL: operator.mul, p.DIV: tirx.truncdiv,
    p.MOD: tirx.floormod, p.MIN: tirx.min, p.MAX: tirx.max, p.LESS: tirx.LT, p.CAST: lambda x: x,
    p.WHERE: tirx.Select, p.AND: operator.and_, p.OR: operator.or_,
    p.EQUAL: lambda a, b: tirx.EQ(a.astype("int64"), b.astype("int64")),
}  # fmt: skip


def carrier(dtype: Any) -> str:
    """The type in TVM. Narrow integers travel as their values, and narrow floats as their bits."""
    return str(dtype) if not is_narrow(dtype) else "int8" if dtype.name[0] == "i" else "uint8"


@np.errstate(all="ignore")
def constant(data: Any, dtype: Any) -> Tensor:
    stored = carrier((array := np.asarray(data).astype(str(dtype))).dtype)
    if not array.size:  # which TVM could not save
        return R.zeros(array.shape, stored)
    return relax.const(array.view(stored) if "float" in str(dtype) else array, stored)


def known(size: Size) -> int | None:
    return int(size) if isinstance(size, int | tirx.IntImm) else None


def choose(condition: Size, first: Size, second: Size) -> Size:
    return tirx.Select(condition, relax.prim_value(first), relax.prim_value(second))


def product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes, start=relax.prim_value(1))


class Writer:
    """Of one function. `op` is the operation that is being written."""

    def __init__(self, builder: Any, op: Any = None) -> None:
        self.builder, self.op, self._analyzer = builder, op, sym.Analyzer()
        self.proves = self._analyzer.can_prove
        self._tensors: dict[ir.Value, Tensor] = {}
        self._contents: dict[ir.Value, list[Size]] = {}
        self._settled: dict[StructuralKey, Size] = {}
        self._required: set[StructuralKey] = set()

    def bind(self, values: Sequence[ir.Value], results: Sequence[Tensor | list[Size]]) -> None:
        for value, result in zip(values, results, strict=True):
            if isinstance(result, list):
                self._contents[value] = result
                result = R.reshape(R.astype(self.vector(*result), value.dtype.name), value.dims)
            self._tensors[value] = self[result]

    def __getitem__(self, x: Tensor | ir.Value) -> Tensor:
        """A variable or a constant, whose type Relax has inferred."""
        if isinstance(x, ir.Value):
            if x not in self._tensors:
                self._tensors[x] = self[constant(x.constant, x.dtype)]
            return self._tensors[x]
        if not isinstance(x, relax.Call):
            return x
        sizes = self.shape(x := self.builder.emit(x))  # many kernels cannot be built for size 0
        return self.builder.emit(R.zeros(sizes, x.ty.dtype)) if 0 in map(known, sizes) else x

    def shape(self, x: Tensor) -> list[Size]:
        return list(self[x].ty.shape.values)

    def opaque(self, x: Tensor) -> Tensor:
        """The same bits. TVM folds, fuses and simplifies nothing across a view."""
        dtype = (x := self[x]).ty.dtype
        other = f"{'uint' if str(dtype).startswith('int') else 'int'}{dtype.dtype.bits}"
        return self[R.memory.view(R.memory.view(x, dtype=other), dtype=str(dtype))]

    def simplify(self, size: Size) -> Size:
        return self._analyzer.simplify(relax.prim_value(size))

    def variable(self, name: str = "size", largest: int = _LARGEST) -> Size:
        size = tirx.Var(re.sub(r"\W+", "_", name, flags=re.ASCII), "int64")
        self._analyzer.update(size, sym.ConstIntBound(0, largest))
        return size

    def vector(self, *sizes: Size) -> Tensor:
        formulas = [self.simplify(size).astype("int64") for size in sizes]
        if None in map(known, formulas):
            return self.opaque(R.shape_to_tensor(relax.ShapeExpr(formulas)))  # TVM fails to fuse it
        return constant(list(map(int, formulas)), "int64")

    def read(self, counts: Tensor, name: str = "size", largest: int = _LARGEST) -> list[Size]:
        """Variables for the elements of an int64 tensor. TVM assumes that none is negative."""
        (length,) = self.shape(counts := self.opaque(R.flatten(counts)))  # or they may be folded
        sizes = [self.variable(name, largest) for _ in range(int(length))]
        self.builder.match_cast(R.tensor_to_shape(counts), relax.ShapeType(sizes))
        return sizes

    def count(self, flags: Tensor, name: str = "size") -> Size:
        """How many are set. The 0 is there because TVM leaves a sum of nothing unwritten."""
        ones = self[R.flatten(R.astype(flags, "int64"))]
        return self.read(R.sum(R.concat([ones, constant([0], "int64")])), name)[0]

    def refuse(self, faults: Tensor, message: str) -> None:
        """Fail a run if any is set. TVM's error quotes the name of the variable."""
        count = self.count(faults, f"{self.op.where}: {message}")
        # TVM would take a bare variable for a definition, and drop the check.
        self.builder.match_cast(relax.ShapeExpr([0]), relax.ShapeType([tirx.min(count, 1)]))

    def require(self, condition: Size, message: str) -> None:
        if not self.proves(condition) and StructuralKey(condition) not in self._required:
            self._required.add(StructuralKey(condition))
            self.refuse(self.vector(choose(condition, 0, 1)), message)

    def settled(self, size: Size) -> Size:
        """As the size of an axis: simplified, or else a variable that stands for it."""
        self.require((size := self.simplify(size)) >= 0, "a size is negative")
        if known(size) is None and _UNWIELDY.search(str(size)):
            if (key := StructuralKey(size)) not in self._settled:
                (self._settled[key],) = self.read(self.vector(size))
            return self._settled[key]
        return size

    def least(self, a: Size, b: Size) -> Size:
        return a if self.proves(a <= b) else b if self.proves(b <= a) else tirx.min(a, b)

    def arange(self, count: Size) -> Tensor:
        return self[R.arange(0, self.settled(count), 1, "int64")]

    def fit(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """`x` with these very formulas as its sizes, which must equal its own."""
        for own, size in zip(self.shape(x := self[x]), shape, strict=True):
            self.require(own.equal(size), "sizes differ")
        return self.builder.match_cast(x, relax.TensorType(shape, x.ty.dtype))

    def aligned(self, *operands: Tensor, but_last: int = 0) -> list[Tensor]:
        """The operands, fit to broadcast. Relax would suppose that no symbolic size is 1."""
        tensors = [self[x] for x in operands]
        columns = zip_longest(*(self.shape(x)[::-1] for x in tensors), fillvalue=product([]))
        for back, sizes in list(enumerate(columns, 1))[but_last:]:
            size = reduce(self._broadcast, sizes)
            for n, (x, own) in enumerate(zip(tensors, sizes, strict=True)):
                if known(own) is None and not own.same_as(size):
                    shape, same = self.shape(x), self.proves(own.equal(size))
                    shape[-back] = size
                    stretched = x if same else R.take(x, self.arange(size), -back, "clip")
                    tensors[n] = self.fit(stretched, shape)
        return tensors

    def _broadcast(self, a: Size, b: Size) -> Size:
        def decides(size: Size, other: Size) -> bool:
            with self._analyzer.constraint_scope(size.equal(1)):
                return known(size) != 1 and bool(self.proves(other.equal(1)))

        a, b = (b, a) if known(a) == 1 or known(b) not in (1, None) or decides(b, a) else (a, b)
        if known(a) is None and not decides(a, b):
            a = self.settled(choose(a.equal(1), b, a))
        self.require(tirx.any(b.equal(a), b.equal(1)), "sizes do not broadcast")
        return a

    def contents(self, operand: str) -> list[Size]:
        """The elements of an int64 operand, limited to 32 bits. The run reads any that are data."""
        if (found := self.tracked(value := self.op[operand])) is not None:
            limited = (tirx.max(tirx.min(n, _LARGEST), -_LARGEST) for n in found)
            return [n if known(n) is None else each for n, each in zip(found, limited, strict=True)]
        raised = R.clip(self[value], -_LARGEST, _LARGEST) + constant(_LARGEST, "int64")
        return [size - _LARGEST for size in self.read(raised, "data", 2 * _LARGEST)]

    def tracked(self, value: ir.Value) -> list[Size] | None:
        if value.constant is None or not _may_hold_sizes(value):
            return self._contents.get(value)
        dtype = "bool" if value.dtype == bool else "int64"
        return [tirx.const(element, dtype) for element in value.constant.ravel().tolist()]

    def track(self, op: ir.Op) -> list[Size] | None:
        """Shapes are tensors in the IR. Following their elements gives formulas for the sizes."""
        if op.primitive is p.SHAPE:
            return self.shape(op["x"])
        moves = op.carried if ir.Trait.MOVES in op.primitive.traits else []
        if not (moves or op.primitive in _ON_SIZES) or not _may_hold_sizes(op.output):
            return None
        pool: list[Size] = []
        arrays: list[Any] = [value.constant for value in op.inputs]
        for n in moves or range(len(arrays)):  # numpy moves or broadcasts their places in the pool
            if (elements := self.tracked(op.inputs[n])) is None:
                return None
            arrays[n] = len(pool) + np.arange(len(elements)).reshape(legalizing.sizes(op.inputs[n]))
            pool += elements
        if op.primitive is p.CHECK or any(array is None for array in arrays):
            return None
        if moves:
            return [pool[n] for n in np.ravel(op.primitive.compute(*arrays, **op.attributes))]
        rows = [[pool[n] for n in places] for places in np.broadcast(*arrays)]
        may_trap = op.primitive in (p.DIV, p.MOD) and not all(known(by) for _, by in rows)
        if may_trap or (op.primitive is p.CAST and bool in (op["x"].dtype, op.output.dtype)):
            return None
        found = [self.simplify(_ON_SIZES[op.primitive](*row)) for row in rows]
        fits = (self.proves(tirx.all(n >= -_LARGEST, n <= _LARGEST)) for n in found)
        return found if op.output.dtype != np.int32 or all(fits) else None


def _may_hold_sizes(value: ir.Value) -> bool:
    count = math.prod(size if isinstance(size, int) else math.inf for size in value.dims)
    return count <= 64 and value.dtype.name in ("int64", "int32", "bool")
