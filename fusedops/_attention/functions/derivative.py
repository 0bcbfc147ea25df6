"""The derivative of a score function, as further nodes of its program."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .lowering import Program
from .program import Builder, Node, Nodes

_CONSTANT = ("detach", "floor", "ceil", "round", "trunc", "floordiv")
"""Float operations that pass no gradient on."""


class Derivative(NamedTuple):
    nodes: Nodes
    """The program's, and then more. The node "gradient" is that of the program's result."""
    of_score: int
    of_loads: dict[int, int]
    """This maps each load from a learned tensor to the node of its gradient."""


class _Rules(Builder):
    def _slope(self, place: int) -> int:
        """Returns the node of the derivative of a function of one operand."""
        node, apply = self.nodes[place], self.apply
        x = node.operands[0]

        def number(value: float) -> int:
            return self.constant(value, node.dtype)

        one = number(1)
        match node.operation:
            case "exp":
                return place
            case "exp2":
                return apply("mul", place, number(math.log(2)))
            case "expm1":
                return apply("add", place, one)
            case "log" | "log2" | "log10":
                return apply("div", number(1 / math.log(float(node.operation[3:] or math.e))), x)
            case "log1p":
                return apply("div", one, apply("add", one, x))
            case "sqrt":
                return apply("div", number(0.5), place)
            case "sin":
                return apply("cos", x)
            case "cos":
                return apply("neg", apply("sin", x))
            case "atan":
                return apply("div", one, apply("add", one, apply("mul", x, x)))
            case "tanh":
                return apply("sub", one, apply("mul", place, place))
            case "sigmoid":
                return apply("mul", place, apply("sub", one, place))
            case "erf":
                return apply("mul", number(2 / math.sqrt(math.pi)), apply("exp", apply("neg", apply("mul", x, x))))
            case "abs":
                above = apply("where", self.compare("lt", number(0), x), one, number(0))
                return apply("where", self.compare("lt", x, number(0)), number(-1), above)
        raise AssertionError(f"{node.operation} has no derivative")

    def shares(self, place: int, gradient: int) -> Iterator[tuple[int, int]]:
        """Each operand, with its share of the node's gradient."""
        node, apply = self.nodes[place], self.apply
        zero = self.constant(0, node.dtype)
        match node.operation, node.operands:
            case "add", (x, y):
                yield from ((x, gradient), (y, gradient))
            case "sub", (x, y):
                yield from ((x, gradient), (y, apply("neg", gradient)))
            case "mul", (x, y):
                yield from ((x, apply("mul", gradient, y)), (y, apply("mul", gradient, x)))
            case "div", (x, y):
                share = apply("div", gradient, y)
                yield from ((x, share), (y, apply("neg", apply("mul", share, place))))
            case "mod", (x, y):
                yield from ((x, gradient), (y, apply("neg", apply("mul", gradient, apply("floordiv", x, y)))))
            case "pow", (x, y):
                lowered = apply("pow", x, apply("sub", y, self.constant(1, node.dtype)))
                by_base = apply("mul", gradient, apply("mul", y, lowered))
                by_exponent = apply("mul", gradient, apply("mul", place, apply("log", x)))
                yield x, apply("where", self.compare("eq", y, zero), zero, by_base)
                yield y, apply("where", self.compare("eq", x, zero), zero, by_exponent)
            case "minimum" | "maximum", (x, y):  # a tie shares it
                half = apply("mul", gradient, self.constant(0.5, node.dtype))
                won = apply("where", self.compare("eq", x, y), half, gradient)
                yield from ((each, apply("where", self.compare("eq", each, place), won, zero)) for each in (x, y))
            case "where", (condition, x, y):
                yield x, apply("where", condition, gradient, zero)
                yield y, apply("where", condition, zero, gradient)
            case "neg", (x,):
                yield x, apply("neg", gradient)
            case "cast", (x,):
                yield x, self.put(Node("cast", self.nodes[x].dtype, (gradient,)))
            case "to_float16" | "to_bfloat16", (x,):
                yield x, gradient
            case _, (x,):
                yield x, apply("mul", gradient, self._slope(place))


def _varying(program: Program) -> set[int]:
    """The nodes through which a gradient reaches the score or a learned tensor."""
    found: set[int] = set()
    for place, node in enumerate(program.nodes):
        is_source = node.operation == "score" or (node.operation == "load" and node.source in program.learned)
        passes_on = node.dtype.is_floating_point and node.operation not in (*_CONSTANT, "load")
        if is_source or (passes_on and found.intersection(node.operands)):
            found.add(place)
    return found


@functools.lru_cache(1024)
def derivative(program: Program) -> Derivative:
    rules, varying = _Rules(program.nodes), _varying(program)
    dtype = program.nodes[program.result].dtype
    incoming, zero = rules.put(Node("gradient", dtype)), rules.constant(0, dtype)

    def unless_hidden(gradient: int) -> int:
        """A hidden score has a gradient of 0, and its slope may be anything."""
        if gradient == incoming:
            return gradient
        nothing = rules.constant(0, rules.nodes[gradient].dtype)
        return rules.apply("where", rules.compare("eq", incoming, zero), nothing, gradient)

    gradients = {program.result: incoming}
    of_score, of_loads = zero, {}
    for place in sorted(varying, reverse=True):
        if place not in gradients:
            continue
        if program.nodes[place].operation == "score":
            of_score = unless_hidden(gradients[place])
        elif program.nodes[place].operation == "load":
            of_loads[place] = unless_hidden(gradients[place])
        else:
            for operand, share in rules.shares(place, gradients[place]):
                if operand in varying:
                    gradients[operand] = (
                        rules.apply("add", gradients[operand], share) if operand in gradients else share
                    )
    return Derivative(tuple(rules.nodes), of_score, of_loads)
