"""Finds masked means, which must hold for sequences shorter than those of calibration."""

from quantir.quantizer.planning.steps import Role, StaticPlan, Step
from quantir.runtime import primitives as p

_SUM = p.REDUCE(kind=p.Reduction.SUM) | p.REDUCE(kind=p.Reduction.MEAN)


def divisor_of(step: Step) -> str | None:
    """If the step divides one activation by another."""
    is_pair = step.kind is Role.OTHER and len(step.inputs) == 2
    match = step.node.match(p.DIV("x", "divisor")) if is_pair else None
    return step.node.name_of(match["divisor"]) if match else None


def divided_sums(plan: StaticPlan) -> set[str]:
    """The sums that are divided by sums or fed lengths, and what they pass through on the way.

    Both are small for a short sequence, while their quotient is not.
    """
    found: set[str] = set()
    for step in filter(divisor_of, plan.steps.values()):
        chains = [_chain(plan, name) for name in step.inputs]
        sums = [plan.makers.get(x[-1]) for x in chains if x[-1] not in plan.unrounded]
        if sums and all(x and (x.kind is Role.PRODUCT or x.node.match(_SUM)) for x in sums):
            found.update(*chains)
    return found


def averaged(plan: StaticPlan, name: str) -> str:
    """What the tensor is a masked or weighted mean of, if anything. It may be any one of those."""
    if not ((step := plan.makers.get(name)) and (divisor := divisor_of(step))):
        return ""
    (dividend,) = set(step.inputs) - {divisor}
    total, count = plan.makers.get(dividend), plan.makers.get(_chain(plan, divisor)[-1])
    if not (total and count and total.node.match(_SUM) and count.node.match(_SUM)):
        return ""
    terms, weights = total.inputs[0], _chain(plan, count.inputs[0])[-1]
    if (product := plan.makers.get(terms)) and product.kind is Role.MUL:
        others = [x for x in product.inputs if _chain(plan, x)[-1] != weights]
        if len(others) == 1:
            return others[0]
    return terms if weights in plan.unrounded else ""


def _chain(plan: StaticPlan, name: str) -> list[str]:
    """The tensor, and those that it comes from by moves and functions."""
    names = [name]
    while (step := plan.makers.get(names[-1])) and step.kind in (Role.FUNCTION, Role.SELECTION):
        names.append(step.inputs[0])
    return names
