"""What a planned stage holds."""

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.values import Parameter, walk


def settings_of(stage):
    """What is compiled in, by dotted name."""
    return stage.spec.find(int | str | tuple | DataType | type(None))


def parameters_of(stage):
    """The numbers that it is given at launch, by name."""
    values = walk(root for hook in stage.hooks.values() for root in hook.roots)
    return {x.name: x.number for x in values if isinstance(x, Parameter)}
