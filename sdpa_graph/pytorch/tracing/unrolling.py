"""Rewrites the steps on short vectors as steps on their elements."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from sdpa_graph.pytorch.tracing.program import Step, needed_for_last
from sdpa_graph.pytorch.tracing.shapes import Shape


def unrolled(steps: Mapping[str, Step]) -> dict[str, Step]:
    unrolling = _Unrolling()
    for name, step in steps.items():
        unrolling.add(name, step)
    return needed_for_last(unrolling.steps)


def _places(shape: Shape) -> Iterator[Shape]:
    return product(*map(range, shape))


class _Unrolling:
    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self._shapes: dict[str, Shape] = {}
        # The operand that stands for each element of a value, in row-major order.
        self._elements: dict[str, list[str]] = {}

    def add(self, name: str, step: Step) -> None:
        first, *others = step.operands
        if step.op == "lanes":
            elements = [str(int(first) + n * int(others[0])) for n in range(step.shape[0])]
        elif step.op.startswith("fold_"):
            elements = list(self._folded(step, first, {*map(int, others)}))
        elif step.op == "pick":
            table = self._elements.get(first, [first]), self._shapes.get(first, ())
            elements = [
                self._picked(*table, [self._element(index, at) for index in others], step.dtype)
                for at in _places(step.shape)
            ]
        else:
            elements = [
                self._step(step.op, step.dtype, *(self._element(x, at) for x in step.operands))
                for at in _places(step.shape)
            ]
        self._shapes[name], self._elements[name] = step.shape, elements

    def _step(self, op: str, dtype: str, *operands: str) -> str:
        name = f"%{len(self.steps)}"
        self.steps[name] = Step(op, dtype, operands)
        return name

    def _element(self, name: str, at: Shape) -> str:
        """The value is broadcast."""
        shape, flat = self._shapes.get(name, ()), 0
        for size, index in zip(shape, at[len(at) - len(shape) :], strict=False):
            flat = flat * size + index % size
        return self._elements.get(name, [name])[flat]

    def _folded(self, step: Step, name: str, axes: set[int]) -> Iterator[str]:
        groups: dict[Shape, list[str]] = defaultdict(list)
        for at, element in zip(_places(self._shapes[name]), self._elements[name], strict=True):
            groups[tuple(n for axis, n in enumerate(at) if axis not in axes)].append(element)
        for first, *others in groups.values():
            total = self._step("cast", step.dtype, first)
            for element in others:
                total = self._step(step.op.removeprefix("fold_"), step.dtype, element, total)
            yield total

    def _picked(self, table: Sequence[str], shape: Shape, indices: list[str], dtype: str) -> str:
        """As from a tensor: a negative index counts from the end, and one out of range gives 0."""
        if not shape:
            return table[0]
        size, stride, index = shape[0], math.prod(shape[1:]), indices[0]

        def part(n: int) -> str:
            return self._picked(table[n * stride :], shape[1:], indices[1:], dtype)

        if index.lstrip("-").isdigit():
            return part(int(index) % size)
        result = "0"
        for n in range(size):
            tests = (self._step("eq", "int64", index, str(each)) for each in (n, n - size))
            result = self._step("where", dtype, self._step("or", "bool", *tests), part(n), result)
        return result
