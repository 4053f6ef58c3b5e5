"""Runs a float model over the data and gathers statistics, here or through an executor."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.progress import progress_bar
from quantir.quantizer.calibration.ranges import Range, Ranges
from quantir.quantizer.calibration.shortening import short_heads
from quantir.quantizer.calibration.statistics import Method, Probe, Statistics
from quantir.quantizer.calibration.taps import Tapped
from quantir.quantizer.calibration.workers import each_task
from quantir.quantizer.planning.network import Network
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array, is_float

Gathered: TypeAlias = dict[str, Statistics]


class Observer:
    """`probes` names each tensor with its network's prefix. It may also try shorter sequences."""

    def __init__(
        self, network: Network, probes: Mapping[str, Probe], method: Method, shortens: bool = False
    ) -> None:
        self.graph, self.shortens = network.graph, shortens
        self.model, self.probes, self.method = Tapped(network, probes), probes, method
        self.always_made = {name for name in probes if name in network.tensors}

    def observe(
        self,
        gathered: Gathered,
        batches: Iterable[Batch],
        count: int | None,
        executor: Executor | None,
        progress: bool,
    ) -> Ranges:
        """Add to `gathered`. A branch that no batch has taken gets no ranges."""
        with progress_bar("Calibrating", count, progress) as advance:
            if executor is None:
                for batch in batches:
                    self._add(gathered, batch)
                    advance(1)
            else:
                for size, part in each_task(self._gather, batches, executor):
                    self._merge(gathered, part)
                    advance(size)
        if self.always_made and not gathered:
            raise InputError("there is no calibration data: every batch has zero elements")
        ranges = {}
        with progress_bar("Choosing ranges", len(self.probes), progress) as advance:
            for name in self.probes:
                if name in gathered:
                    ranges[name] = gathered[name].range()
                elif name in self.always_made:  # it was empty every time
                    ranges[name] = _NOTHING
                advance(1)
        return Ranges(ranges)

    def _gather(self, batches: list[Batch]) -> tuple[int, Gathered]:
        gathered: Gathered = {}
        for batch in batches:
            self._add(gathered, batch)
        return len(batches), gathered

    def _add(self, gathered: Gathered, batch: Batch) -> None:
        def record(name: str, tensor: Array) -> None:
            try:
                if tensor.size:
                    rows = (probe := self.probes[name]).rows(tensor)
                    self._entry(gathered, name, len(rows)).add(rows)
                    if probe.masked and not probe.hides_mask:
                        gathered[name].add_unmasked(probe.masked.hidden(tensor))
            except InputError as error:
                cause = "" if name in batch.inputs else _non_finite_input(batch)
                raise InputError(f"{cause}tensor '{name}' {error}") from error

        self.model.run(batch, record)
        if self.shortens:
            for name, tensor in short_heads(self.model, self.graph, batch):
                with suppress(InputError):  # its channels may depend on the length
                    record(name, tensor)

    def _merge(self, gathered: Gathered, part: Gathered) -> None:
        for name, statistics in part.items():
            try:
                self._entry(gathered, name, len(statistics.low)).merge(statistics)
            except InputError as error:
                raise InputError(f"tensor '{name}' {error}") from error

    def _entry(self, gathered: Gathered, name: str, channels: int) -> Statistics:
        if name not in gathered:
            gathered[name] = Statistics(self.probes[name], self.method, channels)
        return gathered[name]


_NOTHING = Range(np.zeros(()), np.zeros(()))


def _non_finite_input(batch: Batch) -> str:
    """An infinity in an input can be a mask, so it is mentioned only once it has done harm."""
    for name, array in batch.inputs.items():
        if is_float(array.dtype) and not np.isfinite(array).all():
            return f"input '{name}' holds {'NaN' if np.isnan(array).any() else 'infinity'}, and "
    return ""
