"""Groups the tensors that must share a scale, and those whose channels must share their ratios.

A group's range is the union of observed ranges, never of ranges that were already changed, so the
order of the nodes cannot matter.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from quantir.quantizer.planning.channels import Channels
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import Network
from quantir.quantizer.planning.steps import COPIES, POOLS, Role, StaticPlan, Step
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.primitive import Trait

POLICIES = ("largest_input", "output", "none")
DEFAULT_POLICIES = {
    "Add": "none",
    "AveragePool": "none",
    "Concat": "largest_input",
    "GlobalAveragePool": "none",
    "MaxPool": "largest_input",
}

T = TypeVar("T", bound=Hashable)


def read_policies(align: str | Mapping[str, str] | None) -> dict[str, str]:
    given = dict.fromkeys(DEFAULT_POLICIES, align) if isinstance(align, str) else align or {}
    if not isinstance(given, Mapping):
        raise InputError(f"align must be a policy, or a dict from operator to policy: {align!r}")
    for op_type, policy in given.items():
        if op_type not in DEFAULT_POLICIES:
            raise InputError(f"only {', '.join(DEFAULT_POLICIES)} are aligned, not {op_type!r}")
        if policy not in POLICIES:
            raise InputError(f"a policy must be one of {', '.join(POLICIES)}, not {policy!r}")
    return {**DEFAULT_POLICIES, **given}


class _Sets(Generic[T]):
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def root(self, item: T) -> T:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)  # halves the path
            item = self._parents[item]
        return item

    def join(self, first: T, second: T) -> None:
        self._parents[self.root(first)] = self.root(second)

    def split(self, items: Iterable[T]) -> list[list[T]]:
        parts = defaultdict(list)
        for item in items:
            parts[self.root(item)].append(item)
        return list(parts.values())


class _Tie(NamedTuple):
    """A step computes on two tensors' codes, so their channels must have the same ratios."""

    first: str
    second: str
    channels: list[tuple[int, int]] | None
    """Which channel of the one goes with which of the other. None if they do not line up."""


@dataclass
class Group:
    """Tensors with one scale and zero point."""

    members: list[str]
    deciders: dict[str, str]
    """Those that decide the range, each with the tensor to observe for it."""
    rounded: list[str]
    """Those that are not mere copies of others' codes."""
    bounds: tuple[float, float]
    """What the clamps before the deciders let through."""
    is_last: bool
    """Whether no layer comes after it."""


@dataclass(eq=False)
class Family:
    """Groups whose channels have the same ratios. Channels that go together are one slot."""

    network: Network
    groups: list[Group]
    channels: dict[str, Channels | None]
    places: dict[str, list[int]]
    """The slot of each channel of each tensor. There is only one if the channels do not line up."""
    readers: list[Layer]
    is_folded: bool
    """Whether the weights of layers can take up the ratios, so that they cost nothing to run."""

    @property
    def size(self) -> int:
        return 1 + max(map(max, self.places.values()))

    @property
    def deciders(self) -> dict[str, str]:
        return {name: x for group in self.groups for name, x in group.deciders.items()}


class Alignment:
    def __init__(
        self, plan: StaticPlan, policies: Mapping[str, str], channels: Mapping[str, Channels]
    ) -> None:
        self._plan, self._channels = plan, channels
        self.aligned: set[str] = set()
        """The outputs of the steps whose policy is not "none"."""
        self.tied: set[str] = set()
        """Those of the steps that pass their inputs' ratios on."""
        self._deciders: dict[str, str] = {}
        self._scales, self._ties = _Sets[str](), list[_Tie]()
        for step in filter(lambda step: step.keeps_ratios, plan.steps.values()):
            selects = step.kind is Role.SELECTION
            self._align(step, "largest_input" if selects else policies.get(step.kind, "none"))
        quantized = set(plan.quantized)
        compared = (pair for names in plan.decisions.values() for pair in pairwise(names))
        for pair in filter(quantized.issuperset, (*plan.shared, *compared)):
            self._ties.append(_Tie(*pair, None))
            self._scales.join(*pair)
            self._deciders |= {name: self._deciders.get(name, name) for name in pair}
        related, self._slots = _Sets[str](), _Sets[tuple[str, int]]()
        for first, second, pairs in self._ties:
            related.join(first, second)
            for ours, theirs in pairs or ():
                self._slots.join((first, ours), (second, theirs))
        self._makers = {step.output: step for step in plan.steps.values()}
        self._unusable, self._early = set(self._without_usable_channels()), _before_layers(plan)
        self.families = list(map(self._family, related.split(plan.quantized)))

    @property
    def deciders(self) -> dict[str, str]:
        return {name: x for family in self.families for name, x in family.deciders.items()}

    def _align(self, step: Step, policy: str) -> None:
        # Where floats end there is a Mul anyway, and each addend is better off with its own.
        if step.kind is Role.ADD and policy == "none" and not self._plan.coded >= {*step.inputs}:
            return
        self.tied.add(step.output)
        start = 0
        for name in step.inputs:
            self._ties.append(_Tie(name, step.output, self._lined_up(step, name, start)))
            start += self._channels[name].size if name in self._channels else 0
        if policy == "none":
            return
        self.aligned.add(step.output)
        if policy == "output":  # before any Relu, or an Add would lose its negative inputs
            self._deciders[step.output] = step.unclamped
        else:
            self._deciders |= {name: self._deciders.get(name, name) for name in step.inputs}
        # A sum can outgrow its largest input, so it keeps a scale of its own.
        apart = step.kind is Role.ADD and policy == "largest_input"
        for name in step.inputs:
            self._scales.join(name, step.inputs[0] if apart else step.output)

    def _family(self, names: list[str]) -> Family:
        plan, numbers = self._plan, dict[tuple[str, int], int]()
        places = {name: [0] for name in names}
        for name in names if self._unusable.isdisjoint(names) else ():
            slots = (self._slots.root((name, index)) for index in range(self._channels[name].size))
            places[name] = [numbers.setdefault(slot, len(numbers)) for slot in slots]
        readers = [plan.steps.get(node) for name in names for node in plan.value_readers(name)]
        steps = [*readers, *map(self._makers.get, names)]
        return Family(
            plan.network,
            list(map(self._group, self._scales.split(names))),
            {name: self._channels.get(name) for name in names},
            places,
            [step.layer for step in readers if step and step.layer],
            all(step and (step.output in self.tied or step.layer) for step in steps)
            and all(step.layer.product for step in steps if step and step.layer)
            and set(names).isdisjoint(plan.network.outputs),
        )

    def _group(self, members: list[str]) -> Group:
        deciders = {name: self._deciders[name] for name in members if name in self._deciders}
        deciders = deciders if members[1:] else {members[0]: members[0]}
        makers = {name: self._makers.get(name) for name in (*members, *deciders.values())}
        lows, highs = zip(
            *(
                x.bounds if (x := makers[name]) else (-math.inf, math.inf)
                for name in deciders.values()
            ),
            strict=True,
        )
        copies = (name for name, step in makers.items() if step and step.kind in COPIES)
        rounded = sorted({*members} - self.aligned.intersection(copies) - self._plan.unrounded)
        last = self._early.isdisjoint(members)
        return Group(members, deciders, rounded, (min(lows), max(highs)), last)

    def _lined_up(self, step: Step, source: str, start: int) -> list[tuple[int, int]] | None:
        """`start` is the number of channels in the inputs before `source`."""
        ours, theirs = self._channels.get(source), self._channels.get(step.output)
        before, after = (self._plan.network.tensors[name].shape for name in (source, step.output))
        if ours is None or theirs is None or before is None or after is None:
            return None
        rank, ops = len(before), step.ops
        if step.kind is Role.CONCAT and ops[0].attributes["axis"] % rank - rank == ours.axis:
            fits = theirs.axis == ours.axis
            return [(index, start + index) for index in range(ours.size)] if fits else None
        if step.kind in POOLS:  # which may drop the other axes
            ours = Channels(1 - len(after), ours.size) if ours.axis == 1 - rank else None
        elif step.kind is Role.SELECTION and ops:
            if not all(Trait.REARRANGES in op.primitive.traits for op in ops):
                return None
            if all(op.primitive is not p.TRANSPOSE for op in ops):
                return _reshaped(before[ours.axis :], after[theirs.axis :])
            if ops[1:]:
                return None
            ours = Channels(ops[0].attributes["perm"].index(ours.axis + rank) - rank, ours.size)
        return [(index, index) for index in range(theirs.size)] if ours == theirs else None

    def _without_usable_channels(self) -> Iterator[str]:
        channels = self._channels
        yield from (name for name in self._plan.quantized if name not in channels)
        yield from (name for name, each in channels.items() if not each.size)
        yield from (tie.first for tie in self._ties if tie.channels is None)
        for step in self._plan.steps.values():
            if step.layer:
                ends = (step.layer.input, step.layer.reads), (step.output, step.layer.writes)
                yield from (name for name, needed in ends if channels.get(name) != needed)


def _before_layers(plan: StaticPlan) -> set[str]:
    found: set[str] = set()
    for node in reversed(plan.network.nodes):
        if node in plan.layers or not found.isdisjoint(node.proto.output):
            found.update(node.proto.input)
    return found


def _reshaped(
    before: tuple[object, ...], after: tuple[object, ...]
) -> list[tuple[int, int]] | None:
    """Both shapes start at their channel axis. Each new channel must lie within an old one."""
    old, new = ([size for size in shape if isinstance(size, int)] for shape in (before, after))
    if len(old + new) < len(before + after) or not 0 < math.prod(old) == math.prod(new):
        return None
    parts, rest = divmod(new[0], old[0])
    return None if rest else [(index // parts, index) for index in range(new[0])]
