"""Holds the variations of a case against oracles."""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto

from quantir.importer.operators import Operator
from quantir.model import load
from quantir.op_converters.registry import all_converters
from quantir.runtime.errors import InputError, QuantirError, UnsupportedError, explain
from quantir.runtime.ir.dtypes import FLOAT_TYPES, Array, is_integer
from quantir.scaffolding.schemas import Port, Schema, all_schemas
from quantir.testing.cases import Case, Types, allowed_types, variations
from quantir.testing.reach import reach
from quantir.testing.rows import Outcome

Oracle: TypeAlias = Callable[[ModelProto, dict[str, Array]], Sequence[ArrayLike] | None]
"""The outputs of a model whose operands are all fed, or None if it cannot tell."""


def verify(
    node: NodeProto,
    inputs: Mapping[str, ArrayLike],
    oracles: Mapping[str, Oracle],
    *,
    opset: int | None = None,
    fed: Collection[str] | None = None,
    types: Types | None = None,
    off_by_one: float = 0,
    rtol: float = 1e-5,
) -> list[dict[str, Any]]:
    """Raises AssertionError if a variation of the seed differs from the first oracle that runs it.

    Gives an outcome for each case, in the plain form that the table is made from.
    """
    operands = {name: np.asarray(x) for name, x in inputs.items()}
    if fed is None:
        shape = next((x.shape for x in operands.values() if x.ndim), ())
        fed = [name for name, x in operands.items() if x.shape == shape]
    if opset is None:
        known = all_schemas().get((node.domain, node.op_type), ())
        opset = min((each.version for each in known), default=1)
    seed = Case(node, opset, _schema_of(node, opset), operands, fed)
    allowed = allowed_types(seed) or types or {}
    outcomes = []
    for case, pairing in variations(seed, {**allowed, **(types or {})}):
        oracle, expected = _expected(case, oracles, is_seed=case is seed)
        outcome = Outcome(oracle, None, seed.schema.version, pairing)
        try:
            actual = list(load(case.model).run(case.inputs).values())
        except QuantirError as error:
            if case is seed:
                raise
            # A variation that no oracle runs may be invalid, unless the schema lists its types.
            if expected is not None or (pairing and isinstance(error, UnsupportedError)):
                outcomes.append(replace(outcome, refusal=str(error)))
            continue
        if expected is None:
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            _assert_agrees(ours, np.asarray(theirs), off_by_one, rtol, f"{case}, against {oracle}")
        if case is seed:
            count = math.prod(map(len, allowed.values()))
            outcome = replace(outcome, allowed=count, reach=reach(seed, actual))
        outcomes.append(outcome)
    return [asdict(outcome) for outcome in outcomes]


def _schema_of(node: NodeProto, opset: int) -> Schema:
    """Where none is known, the converter's signature tells the inputs' names, and the optional."""
    if known := all_schemas().get((node.domain, node.op_type)):
        if opset < (first := min(each.version for each in known)):
            raise InputError(f"{node.op_type} needs opset={first} or later, not {opset}")
        return max((each for each in known if each.version <= opset), key=lambda s: s.version)
    version = Operator(node.domain, node.op_type, opset).version
    if (converter := all_converters().get((node.domain, node.op_type), {}).get(version)) is None:
        raise InputError(f"{node.op_type}-{version} has no converter: import its module first")
    _, *parameters = inspect.signature(converter.function).parameters.values()
    inputs = (Port(p.name, "None" in str(p)) for p in parameters if p.kind is not p.KEYWORD_ONLY)
    return Schema(tuple(inputs), (), version=version)


def _expected(
    case: Case, oracles: Mapping[str, Oracle], *, is_seed: bool
) -> tuple[str, Sequence[ArrayLike] | None]:
    model = replace(case, fed=case.operands).model
    for name, oracle in oracles.items():
        try:
            if (expected := oracle(model, dict(case.operands))) is not None:
                return name, expected
        except Exception as error:  # an oracle may lack a type, and raises whatever it likes
            if is_seed:
                raise
            warnings.warn(f"{name} cannot run {case}: {explain(error)}", stacklevel=3)
    if is_seed:
        raise AssertionError(f"no oracle runs {case}")
    return "", None


def _assert_agrees(ours: Array, theirs: Array, off_by_one: float, rtol: float, where: str) -> None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        found = (f"{x.dtype}{list(x.shape)}" for x in (ours, theirs))
        advice = "If the schema says that the oracle is wrong, correct that, or give fewer types"
        raise AssertionError(f"{where}: the result is {', not '.join(found)}. {advice}")
    if ours.dtype.itemsize < 8:  # numpy cannot compare every narrow type
        actual, expected = ours.astype(float), theirs.astype(float)
    else:
        actual, expected = ours, theirs
    if ours.dtype in FLOAT_TYPES:  # sums may be taken in another order, and rounded more often
        rtol = max(rtol, 2 * float(ml_dtypes.finfo(ours.dtype).eps))
        sizes = np.abs(expected[np.isfinite(expected)])
        atol = rtol * sizes.sum() / max(sizes.size, 1)
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=where)
    elif ours.itemsize <= 2 and np.sum(actual != expected) <= off_by_one * ours.size:
        np.testing.assert_allclose(actual, expected, 0, is_integer(ours.dtype), err_msg=where)
    else:
        np.testing.assert_array_equal(actual, expected, where)
