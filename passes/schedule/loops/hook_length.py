"""How much code a region's tiles take. A kernel has a copy for each score that a thread holds."""

from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import BackwardRegion, ForwardRegion, Sweep
from sdpa_graph.nodes.values import Pointwise, Value, walk

# Past this many instructions a score, large tiles spill, and take minutes to compile.
MAX_INSTRUCTIONS = 300
# Roughly, for the ops that take more than one. A sine has branches too.
_INSTRUCTIONS = {
    **dict.fromkeys((Op.SIN, Op.COS), 100),
    **dict.fromkeys((Op.POW, Op.LOG, Op.LOG2, Op.ERF), 25),
    **dict.fromkeys((Op.MOD, Op.FLOORDIV, Op.FLOORMOD, Op.TANH, Op.SIGMOID, Op.COARSE_EXP), 5),
}
# With its address and its mask, a load takes as long to compile as this many.
_LOAD_INSTRUCTIONS = 40
# What varies along one axis alone serves about this many of a thread's scores.
_SHARING = 2


def is_long(work: ForwardRegion | BackwardRegion | Sweep) -> bool:
    axes = {work.domain.i, work.domain.j}
    shares = (0, 1 / _SHARING, 1)
    total = sum(instructions(x) * shares[len(axes & x.axes)] for x in walk(_tiles(work)))
    return total > MAX_INSTRUCTIONS


def _tiles(work: ForwardRegion | BackwardRegion | Sweep) -> list[Value]:
    if isinstance(work, Sweep):
        return [work.term, *work.scatters]
    if isinstance(work, BackwardRegion):
        return [accumulation.weight for accumulation in work.accumulations.values()]
    return [work.accumulation.weight, *([work.softmax.score] if work.softmax else [])]


def instructions(value: Value) -> int:
    if isinstance(value, Pointwise):
        return _INSTRUCTIONS.get(value.op, 1)
    return _LOAD_INSTRUCTIONS if isinstance(value, Load) else 0
