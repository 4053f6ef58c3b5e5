"""Finds masked means, which must hold for sequences shorter than those of calibration."""

from quantir.quantizer.planning.steps import Role, StaticPlan, Step
from quantir.runtime import primitives as p

_SUM = p.REDUCE(kind=p.Reduction.SUM) | p.REDUCE(kind=p.Reduction.MEAN)


def divisor_of(step: Step) -> str | None:
    """If the step divides one activation by another."""
    match = step.node.match(p.DIV("x", "divisor")) if len(step.inputs) == 2 else None
    return step.node.name_of(match["divisor"]) if match else None


def divided_sums(plan: StaticPlan) -> set[str]:
    """The sums that are divided by sums, and what they pass through on the way.

    Both are small for a short sequence, while their quotient is not.
    """
    found: set[str] = set()
    for step in filter(divisor_of, plan.steps.values()):
        chains = [_chain(plan, name) for name in step.inputs]
        sums = (plan.makers.get(chain[-1]) for chain in chains)
        if all(x and (x.kind is Role.PRODUCT or x.node.match(_SUM)) for x in sums):
            found.update(*chains)
    return found


def _chain(plan: StaticPlan, name: str) -> list[str]:
    """The tensor, and those that it comes from by moves and functions."""
    names = [name]
    while (step := plan.makers.get(names[-1])) and step.kind in (Role.FUNCTION, Role.SELECTION):
        names.append(step.inputs[0])
    return names
