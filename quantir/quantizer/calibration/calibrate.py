"""Finds the range of each float tensor of a model by running it on sample data."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

from quantir.importer.files.loading import Source
from quantir.quantizer.calibration.data import Batches, Data
from quantir.quantizer.calibration.observation import Observer
from quantir.quantizer.calibration.ranges import Ranges
from quantir.quantizer.calibration.statistics import Method, Probe
from quantir.quantizer.planning.channels import find_channels
from quantir.quantizer.planning.masks import Masking
from quantir.quantizer.planning.network import Network
from quantir.runtime.errors import InputError
from quantir.runtime.ir.graph import Value
from quantir.runtime.limits import Limits, enforcing


def calibrate(
    source: Source,
    batches: Data,
    *,
    method: str = "minmax",
    per_channel: bool = False,
    symmetric: bool = False,
    percentile: float | None = None,
    op_types: Iterable[str] | None = None,
    channel_axis: int | Mapping[str, int] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    limits: Limits | None = None,
) -> Ranges:
    """The range of every float tensor that is not a constant, by name.

    `method` is "minmax", "percentile", "entropy" or "mse". `op_types` keeps only the inputs and
    outputs of those operators. The channel axis follows the consumer, unless `channel_axis` sets
    it for every tensor that has such an axis, or for some by name.
    """
    chosen = Method(method, symmetric, percentile)
    with enforcing(limits):
        root = Network.read(source)
        observed = _observed(root, op_types)
        axes = _axes(root, channel_axis)
        if isinstance(channel_axis, Mapping) and (idle := channel_axis.keys() - set(observed)):
            raise InputError(f"channel_axis names {min(idle)!r}, which op_types leaves out")
        if isinstance(channel_axis, int) and axes.keys().isdisjoint(observed):
            raise InputError(f"no tensor has an axis {channel_axis}")
        masked = {x.prefix + k: each for x in root.walk() for k, each in Masking(x).masked.items()}
        probes = {
            name: Probe(
                axes.get(name), per_channel and name in axes, masked.get(name), hides_mask=False
            )
            for name in observed
        }
        data = Batches(batches, root.graph)
        ranges = Observer(root, probes, chosen).observe({}, data, data.total, executor, progress)
    if not ranges:
        raise InputError("there is nothing to calibrate: no batch takes a branch with such tensors")
    return ranges


def _activations(root: Network) -> dict[str, Value]:
    return {
        network.prefix + name: value
        for network in root.walk()
        for name, value in network.tensors.items()
        if network.is_activation(name)
    }


def _observed(root: Network, op_types: Iterable[str] | None) -> list[str]:
    names = list(_activations(root))
    if op_types is None:
        if not names:
            raise InputError("the model has no float tensors to calibrate")
        return names
    wanted = [op_types] if isinstance(op_types, str) else list(op_types)
    nodes = [node for network in root.walk() for node in network.nodes]
    touched: set[str] = set()
    for op_type in wanted or [""]:
        chosen = (node for node in nodes if op_type in (node.origin.op_type, node.origin.operator))
        ends = {x.network.prefix + n for x in chosen for n in (*x.proto.input, *x.proto.output)}
        if ends.isdisjoint(names):
            present = ", ".join(sorted({node.origin.operator for node in nodes}))
            raise InputError(f"{op_type!r} selects no float tensor; the model has {present}")
        touched |= ends
    return [name for name in names if name in touched]


def _axes(root: Network, chosen: int | Mapping[str, int] | None) -> dict[str, int]:
    values = _activations(root)
    if isinstance(chosen, int):
        axes = {name: _from_end(value, chosen) for name, value in values.items()}
        return {name: axis for name, axis in axes.items() if axis is not None}
    if not isinstance(chosen, Mapping | None):
        raise InputError(f"channel_axis must be an integer or a dict of them, not {chosen!r}")
    found = {
        network.prefix + name: channels.axis
        for network in root.walk()
        for name, channels in find_channels(network).items()
    }
    for name, given in (chosen or {}).items():
        if name not in values:
            raise InputError(
                f"channel_axis names {name!r}, which is not a float tensor that varies"
            )
        if not isinstance(given, int) or (axis := _from_end(values[name], given)) is None:
            raise InputError(f"'{name}' ({values[name].type}) has no axis {given!r}")
        found[name] = axis
    return found


def _from_end(value: Value, axis: int) -> int | None:
    shape = value.shape
    if shape is None:
        return axis if axis < 0 else None
    return axis % len(shape) - len(shape) if -len(shape) <= axis < len(shape) else None
