"""Two small axes, and the value of an integer expression at a point on them."""

from sdpa_graph.nodes.elements import runtime_axis
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import Constant, Parameter, walk

ROWS, KEYS = 23, 31
i, j = runtime_axis("i", ROWS), runtime_axis("j", KEYS)


def evaluate(root, known):
    numbers = dict(known)
    for value in walk([root], stop=known.__contains__):
        if value in known:
            continue
        if isinstance(value, Constant | Parameter):
            numbers[value] = value.number
            continue
        args = [numbers[operand] for operand in value.operands]
        if value.op is Op.SELECT:
            numbers[value] = args[1] if args[0] else args[2]
        else:
            numbers[value] = args[0] if value.op is Op.CAST else value.op.fold(*args)
    return numbers[root]
