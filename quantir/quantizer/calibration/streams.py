"""Takes a streaming model through its batches, with each state fed back."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from quantir.quantizer.calibration.data import Batch, Batches, Data
from quantir.quantizer.calibration.taps import Tapped
from quantir.quantizer.planning.network import Network
from quantir.runtime.errors import DATA_ERRORS, InputError, explain
from quantir.runtime.ir.dtypes import Array, is_float
from quantir.runtime.ir.types import static_shape

_STEPS = 64


def check_states(root: Network, states: Mapping[str, str]) -> None:
    inputs = {value.name: value for value in root.graph.inputs}
    for output, name in states.items():
        if output not in root.outputs or name not in inputs:
            raise InputError(
                f"states must map an output ({', '.join(root.outputs)}) to the input that it feeds"
                f" ({', '.join(inputs)}), not {output!r} to {name!r}"
            )
        if list(states.values()).count(name) > 1:
            raise InputError(f"states has several outputs that feed '{name}'")
        if root.tensors[output].dtype != inputs[name].dtype:
            raise InputError(f"output '{output}' cannot feed '{name}', which has another type")


class Stream(Batches):
    """A batch that leaves a state out, or only repeats the last one given, continues the stream."""

    def __init__(self, data: Data, root: Network, states: Mapping[str, str], purpose: str) -> None:
        super().__init__(data, root.graph, purpose)
        self._states, self._model = states, Tapped(root, (), list(states))
        self._carried: dict[str, Array] = {}
        self._is_new = True
        self._liveliest: list[Batch] = []

    def __iter__(self) -> Iterator[Batch]:
        self._carried, most = {}, -1.0
        recent, changes = deque[Batch](maxlen=_STEPS), deque[float](maxlen=_STEPS)
        for batch in super().__iter__():
            results = self._model.run(batch, lambda name, x: None)
            self._carried = {name: results[output] for output, name in self._states.items()}
            changes.append(_change(recent[-1], batch) if recent else 0)
            continues = recent and not self._is_new
            recent.append(replace(batch, follows=recent[-1].label) if continues else batch)
            if len(recent) > len(self._liveliest) or sum(changes) > most:
                self._liveliest, most = list(recent), sum(changes)
            yield recent[-1]

    def liveliest(self) -> list[Batch]:
        """Consecutive steps to score on, over which errors build up. Silence would tell nothing."""
        if not self._liveliest:
            deque(self, maxlen=0)
        return self._liveliest

    def _labelled(self) -> Iterator[tuple[str, Mapping[str, ArrayLike], str]]:
        before: dict[str, Array] = {}
        for label, inputs, folder in super()._labelled():
            if not isinstance(inputs, Mapping):
                raise InputError(f"{label} must be a dict from input name to array")
            names = self._states.values()
            given = {name: _array(label, name, inputs[name]) for name in names if name in inputs}
            self._is_new = any(not np.array_equal(x, before.get(k, [])) for k, x in given.items())
            carried = {} if self._is_new else self._carried
            states, before = {**self._zeros(label, inputs), **given, **carried}, given
            yield label, {**inputs, **states}, folder

    def _zeros(self, label: str, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """For the states whose sizes are fixed, or named as those of another input are."""
        sizes: dict[str, int] = {}
        for x in (x for x in self._graph.inputs if x.name in inputs):
            shape = _array(label, x.name, inputs[x.name]).shape
            sizes |= {str(k): size for k, size in zip(x.shape or (), shape, strict=False) if k}
        zeros = {}
        for x in (x for x in self._graph.inputs if x.name in self._states.values()):
            dims = [dim if isinstance(dim, int) else sizes.get(str(dim)) for dim in x.shape or ()]
            if x.shape is not None and (known := static_shape(dims)) is not None:
                zeros[x.name] = np.zeros(known, x.dtype)
            elif not (x.name in inputs or self._carried):
                raise InputError(f"{label} must give the state '{x.name}', whose sizes are open")
        return zeros


@np.errstate(all="ignore")
def _change(before: Batch, after: Batch) -> float:
    pairs = ((x, after.inputs[name]) for name, x in before.inputs.items() if is_float(x.dtype))
    return sum(float(np.square(x - y, dtype=float).sum()) for x, y in pairs if x.shape == y.shape)


def _array(label: str, name: str, given: ArrayLike) -> Array:
    try:
        return np.array(given)
    except DATA_ERRORS as error:
        raise InputError(f"{label}: input '{name}' is no array: {explain(error)}") from error
